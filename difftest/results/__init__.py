"""What a run finds, as types: verdicts, results, symptoms and blame. Nothing here imports torch."""

from difftest.results.records import COMPARED, FINDINGS, PASSED, VERDICTS, CaseRecord, KnownRecord, Result

__all__ = ["COMPARED", "FINDINGS", "PASSED", "VERDICTS", "CaseRecord", "KnownRecord", "Result"]
