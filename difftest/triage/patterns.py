"""The pattern of a mismatch's wrong values, as far as its size lets one show."""

import re
from collections.abc import Mapping
from typing import Any

from difftest.results.symptoms import STRUCTURAL

UNTOLD = "too small to tell"
NONE = "none"
_DIFFER = re.compile(r"of ([\d,]+) elements differ \((the last)?")
_TELLING = 8


def pattern(fields: Mapping[str, Any]) -> str:
    """The result's kind, made steady: one fault has one pattern at every size that shows it."""
    kind, differ = fields.get("kind"), _DIFFER.search(fields.get("reason") or "")
    if differ is None or kind in STRUCTURAL:
        return UNTOLD
    if kind not in (None, "zeroed", "tail"):
        return str(kind)
    if int(differ[1].replace(",", "")) < _TELLING:
        return UNTOLD
    return "tail" if differ[2] else kind or NONE


def compatible(first: str, second: str) -> bool:
    return first == second or UNTOLD in (first, second)
