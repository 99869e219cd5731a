"""The closed sets of words that results are made of. Each is stored as it is spelt here."""

from typing import Final, Literal, TypeAlias, get_args

Verdict: TypeAlias = Literal[
    "match", "skipped", "unsupported", "imprecise", "inconclusive", "error", "timeout", "crash", "mismatch"
]
# From the best to the worst.
VERDICTS: tuple[Verdict, ...] = (
    "match",
    "skipped",
    "unsupported",
    "imprecise",
    "inconclusive",
    "error",
    "timeout",
    "crash",
    "mismatch",
)
# The verdicts that say whether a result is right.
COMPARED: tuple[Verdict, ...] = ("match", "imprecise", "mismatch")
PASSED: tuple[Verdict, ...] = ("match", "imprecise")
# The backend gave a result, and it was held against the reference. In the second, nothing was seen to be wrong.
JUDGED: tuple[Verdict, ...] = (*COMPARED, "inconclusive")
FAULTLESS: tuple[Verdict, ...] = (*PASSED, "inconclusive")
FINDINGS: tuple[Verdict, ...] = ("mismatch", "crash", "timeout", "error")

# What a worker is doing.
Phase: TypeAlias = Literal["starting", "being prepared", "compiling", "running", "being timed", "being checked"]
# Only these count against --timeout.
BACKEND_PHASES: tuple[Phase, ...] = ("compiling", "running", "being timed")

# What is wrong with a result, apart from its values.
Structure: TypeAlias = Literal[
    "shape", "dtype", "strides", "aliasing", "mutation", "distribution", "absent gradient", "out of bounds"
]
STRUCTURAL: tuple[Structure, ...] = get_args(Structure)
OUT_OF_BOUNDS: Final = "out of bounds"
# What its wrong values look like.
Pattern: TypeAlias = Literal[
    "NaN lost",
    "spurious NaN",
    "infinity lost",
    "overflow",
    "flushed subnormals",
    "zeroed",
    "tail",
    "scale",
    "sign of zero",
]
# The arithmetic that explains an imprecise result.
Explanation: TypeAlias = Literal[
    "flushed subnormals", "a less accurate algorithm", "narrow accumulator or intermediates", "rounded to bf16"
]
# Why difftest lost a result.
Loss: TypeAlias = Literal["fault of difftest", "lost nodes", "bad model", "stand-in", "not fired"]
INTERNAL: Final = "fault of difftest"
LOST_NODES: Final = "lost nodes"
BAD_MODEL: Final = "bad model"
STAND_IN: Final = "stand-in"
# A lane's answer for a case that `--fired` leaves out. Such results are never stored.
NOT_FIRED: Final = "not fired"
Kind: TypeAlias = Structure | Pattern | Explanation | Loss
