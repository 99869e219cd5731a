"""Asking a lane's workers about specimens, so that nothing they do can end the triage."""

import contextlib
from collections.abc import Collection
from typing import Any

from torch import Tensor

from difftest.backend.triage import Script
from difftest.inputs import Draw, NotRunnable, copies, draw_calls
from difftest.oracle.judge.evidence import Evidence
from difftest.program import Program
from difftest.results.blame import Blame
from difftest.results.hello import Feature
from difftest.results.outcomes import InternalFault, Outcome, WorkerLost, skipped
from difftest.runner.draws import Draws, answer
from difftest.runner.lane import Lane
from difftest.settings import EAGER
from difftest.triage.specimen import Specimen
from difftest.worker.experiments import (
    FindBlame,
    FindEvidence,
    Notebook,
    SaveDraw,
    SaveIntermediates,
    WriteScript,
    as_given,
)
from difftest.worker.requests import Check, Expect, Release, RunEager
from difftest.worker.tensor_files import load, save

# Each death answers one experiment, and costs a new process.
_MOST_DEATHS = 20


class Probe:
    """One backend in one lane."""

    def __init__(self, lane: Lane, label: str, features: Collection[Feature] = ()) -> None:
        self.lane, self.label, self.features, self.device = lane, label, features, lane.device
        self._inputs = lane.draw_file.with_suffix(".inputs")
        self._is_fresh = False

    def draw(self, program: Program, seed: int, which: Draw) -> list[list[Tensor]]:
        """On the CPU, with the bits that a run on this device had. A backward's saved tensors came from its kernels."""
        if self.device == "cpu":
            return draw_calls(program, seed, which)
        try:
            self.lane.call(EAGER, SaveDraw(program, seed, which, self._inputs))
        except WorkerLost as lost:
            raise NotRunnable(f"its inputs could not be drawn again: {lost}") from None
        return [copies(inputs) for inputs in load(self._inputs)]

    def _hand_over(self, specimen: Specimen) -> None:
        save(specimen.all_inputs(), self._inputs)

    def run(self, specimen: Specimen) -> Outcome:
        self._hand_over(specimen)
        if specimen.earlier:  # what one call leaves for the next must not be left from the last specimen
            with contextlib.suppress(WorkerLost):
                self.lane.call(self.label, Release())
        # An earlier specimen may have corrupted the process, so a crash counts only if a new one has it too.
        draws = Draws(self.lane, specimen.whole, rerun=not self._is_fresh)
        found = draws.run(self._inputs, [] if self.label == EAGER else [self.label])
        outcome = found.get(self.label, skipped("no verdict")) if isinstance(found, dict) else found
        outcome = draws.ended.get(self.label, outcome)
        self._is_fresh = outcome.verdict == "crash" and not outcome.flaky
        return outcome

    def intermediates(self, specimen: Specimen) -> dict[str, Any]:
        """The value of each call's results in eager; none if eager cannot run the specimen."""
        self._hand_over(specimen)
        path = self.lane.draw_file.with_suffix(".results")
        try:
            self.lane.call(EAGER, SaveIntermediates(specimen.program, self._inputs, path))
        except (WorkerLost, InternalFault):
            return {}
        values: dict[str, Any] = {}
        for call, result in zip(specimen.program.calls, load(path), strict=True):
            if call.names:
                values |= zip(call.names, [result] if isinstance(call.target, str) else result, strict=True)
        return values

    def focus(self, specimen: Specimen) -> bool:
        """Make the specimen the subject of the methods below. False if it has no reference."""
        self._hand_over(specimen)
        self._program = specimen.whole
        self.lane.draw_file.unlink(missing_ok=True)
        for runs_eager in (True, False):
            with contextlib.suppress(WorkerLost, InternalFault):
                if runs_eager:
                    self.lane.call(EAGER, RunEager(self._program, self._inputs))
                self.lane.call(EAGER, Expect(self._program, self._inputs, self.lane.draw_file))
                break
        return self.lane.draw_file.exists()

    def on_one_thread(self) -> Outcome | None:
        """The verdict in a process that has a single thread."""
        if (worker := self.lane.workers[self.label].on_one_thread()) is None:
            return None
        with self.lane.quiet.working():
            outcome = answer(lambda: worker.call(Check(self._program, self.lane.draw_file)))
            with contextlib.suppress(WorkerLost, InternalFault):
                if outcome.verdict not in ("crash", "timeout"):
                    worker.call(Release())
            worker.recycle()
        return outcome

    def calls(self) -> list[tuple[Program, list[Tensor]]]:
        """What the adapter's script is to be called with: each call, with its inputs and cotangents."""
        program, drawn = as_given(self.features, self._program, load(self.lane.draw_file))
        return [(program.at(call.number), call.tensors) for call in drawn.calls]

    def evidence(self, tries: int) -> Evidence | None:
        for _ in range(tries):
            with contextlib.suppress(WorkerLost, InternalFault):
                if found := self.lane.call(self.label, FindEvidence(self._program, self.lane.draw_file)):
                    return found
        return None

    def blame(self, outcome: Outcome) -> tuple[Blame, Notebook]:
        notes = self.lane.draw_file.with_suffix(".notes")
        notes.unlink(missing_ok=True)
        blame, known = Blame(detail="the experiments kept killing the process"), None
        for _ in range(_MOST_DEATHS):
            try:
                blame = self.lane.call(
                    self.label, FindBlame(self._program, self.lane.draw_file, outcome.result(), notes)
                )
                break
            except InternalFault as fault:
                blame = Blame(detail=f"the experiments stopped on a fault of difftest: {fault.last_line}")
                break
            except WorkerLost:
                before, known = known, notes.read_bytes() if notes.exists() else b""
                if known == before:
                    break
        return blame, Notebook.read(notes)

    def script(self, blame: Blame) -> Script | str:
        """The backend's part of the reproducer, or why there is none."""
        try:
            return self.lane.call(self.label, WriteScript(self._program, self.lane.draw_file, blame))
        except WorkerLost as lost:
            return str(lost)
        except InternalFault as fault:
            return f"a fault of difftest: {fault.last_line}"
