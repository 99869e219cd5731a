"""One case on one backend: compiled once, and called many times."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from difftest.aten.shapes import written_inputs
from difftest.backend.protocol import Declined, Executable, Unsupported
from difftest.inputs.drawing import constants_of
from difftest.oracle.expected import Observation
from difftest.oracle.judge.elements import same_bits
from difftest.program import Program, format_program
from difftest.results.hello import Feature
from difftest.worker.fired import Fired
from difftest.worker.harness import Harness

Compiler = Callable[[Program, Sequence[Any]], Executable]


class Compilation:
    """A backend without the feature `calls` compiles for each call's shapes and numbers instead."""

    def __init__(
        self,
        harness: Harness,
        program: Program,
        compiler: Compiler,
        features: Collection[Feature],
        fired: Fired | None = None,
    ) -> None:
        self.program, self.fired = program, fired or Fired()
        self.latest: Executable | None = None
        self.seconds: float | None = None
        self._harness, self._compiler, self._features = harness, compiler, features
        self._executables: dict[str, Executable] = {}
        self._constants: dict[str, Tensor] = {}

    def call(self, number: int) -> Program:
        """That call, as the backend sees it."""
        program = self.program.at(number)
        return program if "calls" in self._features else program.inlined()

    def executable(self, number: int, tensors: Sequence[Tensor], names_only: bool = False) -> Executable:
        """What runs that call. The first call must be asked for first."""
        call, is_whole = self.call(number), "calls" in self._features
        constants = constants_of(call, tensors)
        # Triage changes values, and those of constants may have been compiled in.
        if not all(same_bits(old, constants[name]) for name, old in self._constants.items()):
            self._executables.clear()
        self._constants = constants
        key = "" if is_whole or not self.program.later else format_program(call)
        if key not in self._executables:
            examples = self._harness.arguments(call, tensors)
            with self._harness.backend_work("compiling"):
                self._require_features(call)
                start = time.perf_counter()
                with self.fired.watching(names_only):
                    self._executables[key] = self._compiler(self.program if is_whole else call, examples)
                self.seconds = (self.seconds or 0) + time.perf_counter() - start
        self.latest = self._executables[key]
        return self.latest

    def _require_features(self, call: Program) -> None:
        if call.mode == "train" and "train" not in self._features:
            raise Unsupported("the backend cannot train")
        if call.autocast and "autocast" not in self._features:
            raise Declined("the program runs under autocast, which the backend is not given")
        sharing = {name for name, spec in call.inputs if spec.shares}
        if sharing and "calls" not in self._features and sharing & written_inputs(call):
            raise Declined("the program writes to inputs that share memory, and the backend takes each input apart")

    def observe(self, number: int, tensors: Sequence[Tensor]) -> Observation:
        executable = self.executable(number, tensors)
        with self.fired.watching():  # a call may compile again
            return self._harness.run(executable, self.call(number), tensors)
