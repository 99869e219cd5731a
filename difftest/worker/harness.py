"""Calling a backend: its copies of the inputs, the phase that a failure belongs to, and what it gave back."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from difftest.backend.failures import fills_device, is_out_of_room, is_slip, outcome_of, poisons_device, summary
from difftest.backend.protocol import Executable
from difftest.errors import UsageError
from difftest.inputs import copies
from difftest.inputs.scaling import BUDGET
from difftest.oracle.expected import Observation
from difftest.oracle.judge.outputs import comparable
from difftest.program import Program
from difftest.results.outcomes import InternalFault, NoRoom, Poisoned
from difftest.results.verdicts import Phase
from difftest.settings import Settings
from difftest.worker import numerics

# Freeing and allocating again is slow, so torch may keep this much of a GPU's memory between requests.
_MOST_CACHED = 2**30


class BackendRaised(Exception):
    def __init__(self, error: BaseException, phase: Phase) -> None:
        self.error = error
        self.outcome = outcome_of(error, phase)


class Harness:
    def __init__(self, settings: Settings, device: str, announce: Callable[[Phase], None]) -> None:
        self.settings, self.device, self.announce = settings, device, announce
        self.budget = None if settings.full_size or device == "cuda" else BUDGET
        self.owns_slips = True
        """Whether an error in a bundled adapter's own code is a fault of difftest, and no verdict."""
        self.is_disturbed = False
        """Whether a case has changed the numeric settings. Threads that started meanwhile may keep them for good."""
        self.held = 0
        """By how many bytes its requests have lowered the GPU's free memory."""
        self.paused = 0.0
        """The seconds of all interludes."""
        self._phase: Phase = "being checked"
        self._ours = self._at_start = self._theirs = numerics.current()

    def backend_started(self) -> None:
        """The numeric settings that the backend has made so far hold for all its own work, and not for ours."""
        self._at_start = self._theirs = numerics.current()
        numerics.change(self._theirs, self._ours)

    def end_case(self) -> None:
        self._theirs = self._at_start

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """At the scaled size, difftest's many small steps are quicker on one thread."""
        torch.set_num_threads(1 if self.budget else self.settings.threads)
        try:
            yield
        finally:
            torch.set_num_threads(self.settings.threads)

    @contextmanager
    def backend_work(self, phase: Phase) -> Iterator[None]:
        self._phase = phase
        self.announce(phase)
        numerics.change(self._ours, self._theirs)
        try:
            yield
            self.synchronise()
        except (Exception, SystemExit, KeyboardInterrupt, GeneratorExit) as error:
            if isinstance(error, KeyboardInterrupt) and self.settings.in_process:
                raise
            if isinstance(error, InternalFault):
                raise
            if is_out_of_room(error):
                raise UsageError(f"a disk is full: {summary(error)}. Make room, then run it again.") from None
            if poisons_device(error) or not self._device_works():
                raise Poisoned(summary(error)) from None
            if self.owns_slips and is_slip(error):
                raise
            raise BackendRaised(error, phase) from None
        finally:
            self._theirs = numerics.current()
            self.is_disturbed |= self._theirs != self._at_start
            numerics.change(self._theirs, self._ours)
            torch.set_num_threads(self.settings.threads)
            self._phase = "being checked"
            self.announce(self._phase)

    @contextmanager
    def interlude(self) -> Iterator[None]:
        """difftest's own work in the middle of the backend's, on neither its clock nor its numeric settings."""
        began = time.perf_counter()
        self.announce("being checked")
        numerics.change(theirs := numerics.current(), self._ours)
        try:
            yield
        finally:
            numerics.change(numerics.current(), theirs)
            self.announce(self._phase)
            self.paused += time.perf_counter() - began

    def synchronise(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _device_works(self) -> bool:
        try:
            self.synchronise()
        except RuntimeError:
            return False
        return True

    def device_memory(self) -> tuple[int, int]:
        """The GPU's free bytes, and all its bytes."""
        return torch.cuda.mem_get_info()

    def give_back(self, may_keep: int = 0) -> None:
        """What torch has cached on the GPU is of no use to the other workers."""
        if self.device == "cuda" and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > may_keep:
            torch.cuda.empty_cache()

    def room(self) -> int | None:
        """The GPU's free bytes, once this process has given back most of what it does not use."""
        self.give_back(_MOST_CACHED)
        return self.device_memory()[0] if self.device == "cuda" else None

    @contextmanager
    def request(self) -> Iterator[None]:
        """Around each request. The GPU may also fail during difftest's own work."""
        try:
            before = self.room()
            yield
            self.held += (before or 0) - (self.room() or 0)
        except RuntimeError as error:
            if fills_device(error):
                raise NoRoom(summary(error)) from None
            if poisons_device(error):
                raise Poisoned(summary(error)) from None
            raise

    def arguments(self, program: Program, tensors: Sequence[Tensor]) -> list[Any]:
        """For a program that is called once: a copy of its inputs on the device, its numbers, then any cotangents."""
        own, count = copies(tensors, self.device), len(program.inputs)
        return [*own[:count], *(number for _, number in program.numbers), *own[count:]]

    def run(self, executable: Executable, program: Program, tensors: Sequence[Tensor]) -> Observation:
        """One call, on the backend's own copy of the tensors."""
        own = self.arguments(program, tensors)
        with self.backend_work("running"):
            outputs = comparable(executable.fetch(executable.run(executable.load(own)), own), self.device)
        gradients = zip(reversed(program.gradients), reversed(outputs), strict=False)
        return Observation(
            [output for output in outputs if output is not None],
            [argument for argument in own if isinstance(argument, Tensor)],
            frozenset(position for position, gradient in gradients if gradient is None),
        )
