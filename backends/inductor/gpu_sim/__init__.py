"""Inductor's code for a pretended H100, run on the CPU in Triton's interpreter. docs/gpu.md says what it can see."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import triton.language as tl
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from triton.runtime.jit import JITFunction

from difftest.backend import Declined, Program, SimulatedRun, summary, to_graph

from .card import CPU, CUDA, pretending
from .graphs import relocating
from .kernel import CHOOSING, Kernel
from .library import Library, as_from_cpu, forms_on
from .wrapper import hosting

# Real sizes get this code by default. Cases that are scaled down for the CPU would never reach it.
_AT_ANY_SIZE = ("triton.mix_order_reduction_non_strict_mode",)
_NO_KERNEL = re.compile(r"'CUDA' backend|DispatchKey\.CUDA")


def can_compile() -> bool:
    return all(isinstance(function, JITFunction) for function in (tl.sum, triton_helpers.maximum))


class Simulation:
    note = "simulated: Inductor's code for an H100, in Triton's interpreter"

    def __init__(self) -> None:
        self.run = SimulatedRun()
        self.options = {name: True for name in _AT_ANY_SIZE if name in config.get_config_copy()}
        self._is_active = False

    def _library(self) -> Library:
        return Library(lambda: setattr(self.run, "uses_eager", True))

    @contextmanager
    def active(self) -> Iterator[None]:
        """What torch.compile compiles and runs in this block is for the card. Blocks may be nested."""
        if self._is_active:
            yield
            return
        kernel_of, self._is_active = functools.partial(Kernel, current=lambda: self.run), True
        try:
            with pretending(), relocating(self._library), hosting(kernel_of, self._library):
                yield
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            needs_kernel = isinstance(cause, NotImplementedError) and _NO_KERNEL.search(str(cause))
            if needs_kernel or (isinstance(cause, Declined) and cause is not error):
                raise Declined(f"it cannot be simulated: {summary(cause)}") from None
            raise
        finally:
            self._is_active = False

    def fetcher(self, program: Program) -> Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]:
        """An `Executable`'s `fetch`, since a few of eager's results have other dtypes or shapes on CUDA."""
        count = len(program.inputs) + len(program.numbers)
        known: dict[str, list[list[Any]]] = {}

        def fetch(outputs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
            if (key := str([getattr(each, "shape", each) for each in inputs])) not in known:
                with self.active():
                    known[key] = [forms_on(on, to_graph(program, on), *inputs[:count]) or [] for on in (CUDA, CPU)]
            return as_from_cpu(outputs, *known[key])

        return fetch

    def setup(self, candidate: int | None) -> list[str]:
        """The lines that a reproducer starts with."""
        return [] if candidate is None else [CHOOSING.format(candidate)]


# Inductor keeps the wrappers that it has loaded, with their kernels, for the whole process.
SIMULATION = Simulation()
