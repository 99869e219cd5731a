"""From a backend's exception to a verdict with a short reason."""

import dis
import errno
import os
import re
import shutil
import tempfile
import traceback

from difftest.backend.protocol import Declined, Failed, OutOfBounds, Unsupported
from difftest.results.outcomes import Outcome
from difftest.results.verdicts import OUT_OF_BOUNDS, Phase

# After one of these, every later CUDA call in the process fails too.
_STICKY = re.compile(
    "device-side assert|illegal memory access|illegal instruction was encountered|misaligned address|"
    "unspecified launch failure|CUDA_ERROR_(ILLEGAL_|LAUNCH_FAILED|ASSERT|MISALIGNED)"
)
_ADVICE = re.compile(r"\s*(Set TORCH|You can suppress|For more details|Developer debug context|from user code|Hint:)")
_PASSING = re.compile(
    r"too large|out of memory|enough memory|allocat|bad_alloc|MemoryError|RESOURCE_EXHAUSTED|ALLOC_FAILED|No space|"
    r"quota|temporarily|open files|Errno|OSError|ImportError|Permission denied|No such file|killed|terminated|signal|"
    r"time.?out|timed out",
    re.IGNORECASE,
)
_QUOTED_SOURCE = re.compile(r"at \d+:\d+:\n.*\n *\^", re.DOTALL)
_LONGEST = 500
_TELLING = 60
# A compiler removes what it had written, and a precompiled header is about this large.
_LITTLE_ROOM = 2**29
# They pass on what any operator or check raises.
_GO_BETWEENS = re.compile(r"torch(\._ops|\._library\..*|\.utils\._stats)?|sympy\..*|contextlib")
_GENERATED = "torch._inductor.runtime.compile_tasks."
_OUR_PACKAGES = ("difftest", "difftest_backends")


def _unwrapped(error: BaseException) -> BaseException:
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def _words(error: BaseException) -> str:
    try:
        return str(error).encode(errors="backslashreplace").decode()
    except Exception:  # its __str__ is the backend's code too
        return ""


def summary(error: BaseException) -> str:
    """The exception's own words, without wrappers and boilerplate."""
    error = _unwrapped(error)
    words = re.sub(r"\x1b\[[0-9;]*m", "", _words(error))
    # Triton quotes the kernel's source, and says what is wrong after that or in the exception's cause.
    if quoted := _QUOTED_SOURCE.match(words):
        words = words[quoted.end() :].strip() or (summary(error.__cause__) if error.__cause__ else words)
    lines: list[str] = []
    for line in words.splitlines():
        if _ADVICE.match(line):
            break
        lines += [line.strip()] if line.strip() else []
    # A C++ compiler's complaint follows a very long command line.
    complaints = [line[line.index("error:") :] for line in lines[1:] if ": error: " in line]
    text = " ".join([lines[0], complaints[0]] if complaints else lines[:4])
    if not isinstance(error, Declined | Unsupported | Failed):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."


def poisons_device(error: BaseException) -> bool:
    return _STICKY.search(_words(error)) is not None


def fills_device(error: BaseException) -> bool:
    """torch's allocator, the driver and NVIDIA's libraries each say so in their own words."""
    return re.search("CUDA (error: )?out of memory|_STATUS_ALLOC_FAILED", _words(error)) is not None


def is_transient(error: BaseException) -> bool:
    """Whether the machine's state at the time may explain it. Libraries and compilers often say so only in words."""
    return isinstance(_unwrapped(error), MemoryError | OSError | ImportError) or bool(_PASSING.search(summary(error)))


def is_out_of_room(error: BaseException) -> bool:
    """Whether it says that a disk is full, and one that the compilers write to is."""
    folders = (tempfile.gettempdir(), os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
    free = (shutil.disk_usage(folder).free for folder in folders if os.path.isdir(folder))
    return os.strerror(errno.ENOSPC) in _words(error) and min(free, default=0) < _LITTLE_ROOM


def is_slip(error: BaseException) -> bool:
    """Whether it is a slip in difftest or in a bundled adapter: one of Python's own errors, raised in our frame."""
    if isinstance(error, Declined | Unsupported | Failed):
        return False
    error = _unwrapped(error)
    if error.__cause__ is not None:
        return is_slip(error.__cause__)
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_builtin = (
        type(error).__module__ == "builtins"
        and not isinstance(error, SystemExit | KeyboardInterrupt | GeneratorExit)
        and not is_transient(error)
    )
    return is_builtin and bool(modules) and str(modules[-1]).partition(".")[0] in _OUR_PACKAGES


def _origin(error: BaseException) -> str | None:
    """The line that raised it, unless that stands for much else: generated code, or a call of a native library."""
    last, entry = None, error.__traceback__
    while entry is not None:
        last = last if _GO_BETWEENS.fullmatch(str(entry.tb_frame.f_globals.get("__name__"))) else entry
        entry = entry.tb_next
    if last is None:
        return None
    code, module = last.tb_frame.f_code, str(last.tb_frame.f_globals.get("__name__"))
    # Python's own errors are about their line. So are a library's that say enough, unlike "PassManager::run failed".
    is_vague = type(error).__module__ != "builtins" or (type(error) is RuntimeError and len(_words(error)) < _TELLING)
    is_native = is_vague and dis.opname[code.co_code[last.tb_lasti]] != "RAISE_VARARGS"
    if is_native or module.startswith(_GENERATED) or code.co_filename.startswith("<"):
        return None
    return None if module.partition(".")[0] in _OUR_PACKAGES else f"{module}:{last.tb_lineno}"


def outcome_of(error: BaseException, phase: Phase) -> Outcome:
    message, transient = summary(error), is_transient(error)
    if isinstance(error, Declined | Unsupported):
        return Outcome(
            "skipped" if isinstance(error, Declined) else "unsupported", message, fatal=True, transient=transient
        )
    if isinstance(error, OutOfBounds):
        return Outcome("mismatch", message, OUT_OF_BOUNDS, phase=phase)
    raised = _unwrapped(error.__cause__ or error if isinstance(error, Failed) else error)
    return Outcome(
        "error",
        f"while {phase}: {message}",
        phase=phase,
        exception=type(raised).__name__,
        message=message,
        origin=None if isinstance(error, Failed) else _origin(raised),
        transient=transient,
        fatal=phase == "compiling",
    )
