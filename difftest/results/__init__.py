"""What a run finds, as types: verdicts, results, symptoms and blame. Nothing here imports torch."""

from difftest.results.records import CaseRecord, KnownRecord, Result
from difftest.results.verdicts import COMPARED, FINDINGS, INTERNAL, PASSED, VERDICTS, Verdict

__all__ = ["COMPARED", "FINDINGS", "INTERNAL", "PASSED", "VERDICTS", "CaseRecord", "KnownRecord", "Result", "Verdict"]
