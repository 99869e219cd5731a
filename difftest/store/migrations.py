"""Reading runs of earlier formats. This is the one place that takes facts from a result's reason."""

import re
from typing import cast

from difftest.results import Result
from difftest.results.records import Spread, Subject
from difftest.results.verdicts import Phase

_PHASE = re.compile(r"while (starting|being prepared|compiling|running|being timed|being checked)")
_ERROR = re.compile(r"while [a-z ]+: (.*?)(?:; flaky: [^;]*)?$", re.DOTALL)
_DIFFER = re.compile(r"([\d,]+) of ([\d,]+) elements differ \((the last)?")


def from_format_1(result: Result) -> None:
    """Fill the fields that format 1 had only in words."""
    reason = result.reason or ""

    def found(pattern: str | re.Pattern[str]) -> str | None:
        match = re.search(pattern, reason)
        return match and match[1]

    if result.verdict in ("error", "crash", "timeout"):
        result.phase = cast(Phase | None, found(_PHASE))
    if result.verdict == "error":
        result.message = found(_ERROR) or reason
        result.exception = result.message.partition(":")[0]
    elif result.verdict == "crash":
        result.signal = found(r"was killed by (SIG\w+)")
    elif result.verdict == "timeout" and (limit := found(r"within ([\d.e+]+) s")):
        result.timeout_s = float(limit)
    elif result.verdict in ("mismatch", "imprecise"):
        if position := found(r"^(?:with [^,]+, )?output (\d+)"):
            result.subject = Subject(role="output", position=int(position))
        if differ := _DIFFER.search(reason):
            wrong, total = (int(count.replace(",", "")) for count in differ.groups()[:2])
            result.spread = Spread(wrong=wrong, total=total, tail=bool(differ[3]))
