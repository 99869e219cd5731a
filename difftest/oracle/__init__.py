"""The reference result and the verdict. Nothing here knows a backend. docs/verdicts.md gives the method."""

from difftest.oracle.expected import Observation, Reference
from difftest.oracle.power import weaknesses
from difftest.oracle.reference import memory_needed, reference
from difftest.oracle.verdict import Judgement, judge

__all__ = ["Judgement", "Observation", "Reference", "judge", "memory_needed", "reference", "weaknesses"]
