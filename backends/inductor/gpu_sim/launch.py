"""One launch of a kernel in Triton's interpreter, on CPU tensors. Triton's compiler stays usable between launches."""

import functools
import inspect
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from difftest.backend import Declined, Failed, SimulatedRun, summary

from . import combining
from .arithmetic import rounded
from .lockstep import Diverged, Lockstep
from .memory import Memory
from .syntax import interpreted

# As many programs run at once as have this many elements in their blocks.
_ELEMENTS = 2**17
_FRONT_END = ("triton.language.core", "triton.language.semantic")


def _uniform(scalar: tl.tensor) -> Any:
    """For a branch or a loop, which Python takes for all the programs together."""
    data = scalar.handle.data
    if data[0].size > 1:
        raise NotImplementedError("a block is used as a condition")
    if len(data) > 1 and (data != data.flat[0]).any():
        raise Diverged(data.ravel())
    return data.flat[0]


def _truth(value: tl.tensor) -> bool:
    """Triton's own code only asks whether an optional argument was given."""
    return sys._getframe(1).f_globals["__name__"] in _FRONT_END or bool(_uniform(value))


@functools.cache
def _replacements() -> list[tuple[Any, str, Any]]:
    """Those that Triton's interpreter makes in the language for each launch, and then ours."""
    scope, semantic = interpreter._LangPatchScope(), interpreter.interpreter_semantic
    # Triton 3.6 would give each function a semantic of its own, whose builder could not be replaced.
    with patch.object(interpreter, "TritonSemantic", lambda _: semantic):
        for function in (tl.standard.sum.fn, tl.random.rand.fn, _uniform):
            scope._changes += interpreter._patch_lang(function)._changes
    found = {(id(owner), name): (owner, name, getattr(owner, name)) for owner, name, _ in scope._changes}
    scope.restore()
    externs = [(name, extern) for name, extern in inspect.getmembers(cuda_libdevice, tl.core.is_builtin)]
    return [
        *found.values(),
        *((libdevice, name, functools.partial(extern, _semantic=semantic)) for name, extern in externs),
        *((lang, name, getattr(combining, name)) for lang in (tl, tl.core) for name in ("reduce", "associative_scan")),
        (tl.tensor, "__bool__", _truth),
        (tl.tensor, "__index__", lambda scalar: int(_uniform(scalar))),
        (tl.tensor, "T", property(tl.trans)),
        (JITFunction, "__call__", lambda jit, *args, **kwargs: interpreted(jit.fn)(*args, **kwargs)),
    ]


@contextmanager
def _interpreting(builder: Lockstep) -> Iterator[None]:
    replacements, scope = _replacements(), interpreter._LangPatchScope()
    try:
        for replacement in (*replacements, (interpreter.interpreter_semantic, "builder", builder)):
            scope.set_attr(*replacement)
        with np.errstate(all="ignore"):
            yield
    finally:
        scope.restore()


def _argument(memory: Memory, name: str, kind: str, value: Any) -> Any:
    """A scalar has the width that the kernel's signature gives it."""
    if kind == "constexpr":
        return value
    dtype = tl.str_to_ty(kind, None)
    if isinstance(value, Tensor):
        return combining.tensor_of(np.array([memory.pointer(name, value)], np.uint64), dtype)
    return tl.tensor(rounded(np.array([value]), dtype), dtype)


def launch(
    name: str,
    kernel: JITFunction,
    values: Mapping[str, tuple[str, Any]],
    grid: Sequence[int],
    block: int,
    run: SimulatedRun,
) -> None:
    """`values` has each argument with its type. `block` is the number of elements that one program works on."""
    memory, count = Memory(name), math.prod(grid)
    builder = Lockstep(run, memory, grid)
    arguments = {key: _argument(memory, key, *value) for key, value in values.items()}

    together = max(1, _ELEMENTS // block)
    pending = [np.arange(first, min(first + together, count)) for first in reversed(range(0, count, together))]
    try:
        with _interpreting(builder):
            while pending:
                builder.programs = pending.pop()
                try:
                    kernel(**arguments)
                    memory.commit()
                except Diverged as diverged:
                    memory.undo()
                    pending += reversed(np.split(builder.programs, diverged.starts))
    except (Declined, Failed, MemoryError):
        raise
    except Exception as error:  # the kernel has been compiled, so it is the interpreter that falls short
        raise Declined(f"Triton's interpreter cannot run {name}: {summary(error)}") from error
