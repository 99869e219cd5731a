"""When two failures are the same failure, as far as their results can tell."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

STRUCTURAL = ("shape", "dtype", "strides", "aliasing", "mutation", "distribution")
VALUES = "values"

# What varies with the program's sizes and names, or from run to run.
_INCIDENTAL = (
    (re.compile(r"^(with [^,]+, )?while [a-z ]+: |; flaky: .*$"), ""),
    (re.compile(r"/[\w./-]+|0x[0-9a-f]+|\btensor\(\w+\)"), "_"),
    (re.compile(r"\b(node|val|x|arg|buf|tmp|input|output|s|u)_?\w*?\d+(_\d+)?\b|\bnode_\w+"), "_"),
    (re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?"), "N"),
    (re.compile(r"[\[({](N|_|[, ])*[\])}]"), "[]"),
)
_TELLING = 160


def gist(reason: str) -> str:
    """An error message without its numbers, names and paths."""
    for pattern, replacement in _INCIDENTAL:
        reason = pattern.sub(replacement, reason)
    return reason[:_TELLING]


@dataclass(frozen=True)
class Symptom:
    verdict: str
    sort: str = ""
    """For a mismatch, `values` or the structure that is wrong. For an error, the gist of its message."""
    kind: str | None = None
    """The pattern of wrong values, where there is one."""

    @classmethod
    def of(cls, verdict: str, fields: Mapping[str, Any]) -> "Symptom":
        kind = fields.get("kind")
        if verdict == "mismatch":
            return cls(verdict, kind) if kind in STRUCTURAL else cls(verdict, VALUES, kind)
        # Corrupted memory kills a process by one signal now and by another later.
        return cls(verdict, gist(fields.get("reason") or "") if verdict == "error" else "")

    def resembles(self, other: "Symptom") -> bool:
        """The same but for the pattern of wrong values."""
        return (self.verdict, self.sort) == (other.verdict, other.sort)
