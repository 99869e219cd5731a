"""The pattern of a mismatch's wrong values, as far as its size lets one show."""

from difftest.results import Result
from difftest.results.verdicts import STRUCTURAL

UNTOLD = "too small to tell"
NONE = "none"
_TELLING = 8


def pattern(result: Result) -> str:
    """The result's kind, made steady: one fault has one pattern at every size that shows it."""
    kind, spread = result.kind, result.spread
    if spread is None or kind in STRUCTURAL:
        return UNTOLD
    if kind not in (None, "zeroed", "tail"):
        return str(kind)
    if spread["total"] < _TELLING:
        return UNTOLD
    return "tail" if spread["tail"] else kind or NONE


def compatible(first: str, second: str) -> bool:
    """A uniform scale is seen only where rounding leaves it clear."""
    return first == second or UNTOLD in (first, second) or {first, second} == {NONE, "scale"}
