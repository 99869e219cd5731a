"""When two failures are the same failure, as far as their results can tell."""

import enum
import re
from dataclasses import dataclass

from difftest.results.records import Result
from difftest.results.verdicts import OUT_OF_BOUNDS, STRUCTURAL, Kind, Verdict

VALUES = "values"

# What varies with the program's sizes and names, or from run to run.
_INCIDENTAL = (
    (re.compile(r"/[\w./-]+|0x[0-9a-f]+|\btensor\(\w+\)"), "_"),
    (re.compile(r"\b(node|val|x|arg|buf|tmp|input|output|s|u)_?\w*?\d+(_\d+)?\b|\bnode_\w+"), "_"),
    (re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?"), "N"),
    (re.compile(r"[\[({](N|_|[, ])*[\])}]"), "[]"),
)
_TELLING = 160
# What varies with the program's dtypes and operators, where the code that raises is the same.
_PARTICULAR = (
    (re.compile(r" target: .*| args\[0\]: .*| While executing .*"), ""),
    (re.compile(r"<[^<>]*(<[^<>]*(<[^<>]*>[^<>]*)*>[^<>]*)*>(?=[:&'\u2019,) ])"), ""),
    (re.compile(r"\boperator[-+*/%&|^~!<>=]+"), "operator"),
    (
        re.compile(
            r"\b(torch\.|c10::|at::)?(u?int\d*(_t)?|b?float\d*\w*|(bf|fp)\d+\w*|complex\w*|bool|half|double|long"
            r"|short|byte|char)\b",
            re.IGNORECASE,
        ),
        "T",
    ),
)
_REPEATED = re.compile(r"(.{20,}?)(; \1)+")
_ESSENTIAL = 300


def gist(message: str, length: int | None = _TELLING) -> str:
    """A compiler's error message without its numbers, names and paths."""
    for pattern, replacement in _INCIDENTAL:
        message = pattern.sub(replacement, message)
    return message[:length]


def essence(message: str) -> str:
    """Its gist, also without dtypes, C++ template arguments and the operands that it quotes."""
    for pattern, replacement in _PARTICULAR:
        message = pattern.sub(replacement, message)
    return _REPEATED.sub(r"\1", gist(message, None))[:_ESSENTIAL]


class Severity(enum.IntEnum):
    """The worst first."""

    WRONG_VALUES = enum.auto()
    CRASH = enum.auto()
    WRONG_STRUCTURE = enum.auto()
    HANG = enum.auto()
    ERROR = enum.auto()
    SIGN_OF_ZERO = enum.auto()
    STRIDES = enum.auto()

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")


# By a mismatch's sort, and else by verdict. Any other mismatch leaves wrong values behind.
_SEVERITIES = {
    **dict.fromkeys(["crash", OUT_OF_BOUNDS], Severity.CRASH),
    **dict.fromkeys(["shape", "dtype", "aliasing", "absent gradient"], Severity.WRONG_STRUCTURE),
    "timeout": Severity.HANG,
    "error": Severity.ERROR,
    "sign of zero": Severity.SIGN_OF_ZERO,
    "strides": Severity.STRIDES,
}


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

    @property
    def severity(self) -> Severity:
        return _SEVERITIES.get(self.sort if self.verdict == "mismatch" else self.verdict, Severity.WRONG_VALUES)

    def resembles(self, other: "Symptom") -> bool:
        """The same but for the pattern of wrong values."""
        return (self.verdict, self.sort) == (other.verdict, other.sort)
