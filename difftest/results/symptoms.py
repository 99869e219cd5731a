"""When two failures are the same failure, as far as their results can tell."""

import re
from dataclasses import dataclass

from difftest.results.records import Result
from difftest.results.verdicts import STRUCTURAL, Kind, Verdict

VALUES = "values"

# What varies with the program's sizes and names, or from run to run.
_INCIDENTAL = (
    (re.compile(r"/[\w./-]+|0x[0-9a-f]+|\btensor\(\w+\)"), "_"),
    (re.compile(r"\b(node|val|x|arg|buf|tmp|input|output|s|u)_?\w*?\d+(_\d+)?\b|\bnode_\w+"), "_"),
    (re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?"), "N"),
    (re.compile(r"[\[({](N|_|[, ])*[\])}]"), "[]"),
)
_TELLING = 160


def gist(message: str) -> str:
    """A compiler's error message without its numbers, names and paths."""
    for pattern, replacement in _INCIDENTAL:
        message = pattern.sub(replacement, message)
    return message[:_TELLING]


@dataclass(frozen=True)
class Symptom:
    verdict: Verdict
    sort: str = ""
    """For a mismatch, `values` or the structure that is wrong. For an error, the gist of its message."""
    kind: Kind | None = None
    """The pattern of wrong values, where there is one."""

    @classmethod
    def of(cls, result: Result) -> "Symptom":
        verdict, kind = result.verdict, result.kind
        if verdict == "mismatch":
            # Almost any wrong backend also loses a zero's sign on some values, so a reduction must not drift to that.
            is_apart = kind is not None and (kind in STRUCTURAL or kind == "sign of zero")
            return cls(verdict, str(kind)) if is_apart else cls(verdict, VALUES, kind)
        # Corrupted memory kills a process by one signal now and by another later.
        return cls(verdict, gist(result.message or "") if verdict == "error" else "")

    def resembles(self, other: "Symptom") -> bool:
        """The same but for the pattern of wrong values."""
        return (self.verdict, self.sort) == (other.verdict, other.sort)
