"""From a backend's exception to a verdict with a short reason."""

import re

from difftest.backend.protocol import Declined, Unsupported
from difftest.results.outcomes import Outcome, failure

# After one of these, every later CUDA call in the process fails too.
_STICKY = re.compile(
    "device-side assert|illegal memory access|illegal instruction was encountered|misaligned address|"
    "unspecified launch failure|CUDA_ERROR_(ILLEGAL_|LAUNCH_FAILED|ASSERT|MISALIGNED)"
)
_ADVICE = re.compile(r"\s*(Set TORCH|You can suppress|For more details|Developer debug context|from user code|Hint:)")
_LONGEST = 500


def summary(error: BaseException) -> str:
    """The exception's own words, without wrappers and boilerplate."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    lines: list[str] = []
    for line in re.sub(r"\x1b\[[0-9;]*m", "", str(error)).splitlines():
        if _ADVICE.match(line):
            break
        lines += [line.strip()] if line.strip() else []
    # A C++ compiler's complaint follows a very long command line.
    complaints = [line[line.index("error:") :] for line in lines[1:] if ": error: " in line]
    text = " ".join([lines[0], complaints[0]] if complaints else lines[:4])
    if not isinstance(error, Declined | Unsupported):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def poisons_device(error: BaseException) -> bool:
    return _STICKY.search(str(error)) is not None


def outcome_of(error: BaseException, phase: str) -> Outcome:
    if isinstance(error, Declined):
        return failure("skipped", summary(error))
    if isinstance(error, Unsupported):
        return failure("unsupported", summary(error))
    return failure("error", f"while {phase}: {summary(error)}", fatal=phase == "compiling")
