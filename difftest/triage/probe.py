"""Asking a lane's workers about specimens, so that nothing they do can end the triage."""

import pickle
from typing import Any

from difftest.backend.investigation import Blame, Notebook, Script
from difftest.oracle.judge.evidence import Evidence
from difftest.results.outcomes import InternalFault, Outcome, WorkerLost, failure
from difftest.results.symptoms import Symptom
from difftest.runner.draws import Draws
from difftest.runner.lane import Lane
from difftest.settings import EAGER
from difftest.triage.specimen import Specimen
from difftest.worker.tensor_files import load, save

# Each death answers one experiment, and costs a new process.
_MOST_DEATHS = 20


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]


class Probe:
    """One backend in one lane."""

    def __init__(self, lane: Lane, label: str) -> None:
        self.lane, self.label, self.device = lane, label, lane.device
        self._inputs = lane.draw_file.with_suffix(".inputs")
        self._is_fresh = False

    def _hand_over(self, specimen: Specimen) -> None:
        save(list(specimen.inputs), self._inputs)

    def run(self, specimen: Specimen) -> Outcome:
        self._hand_over(specimen)
        # An earlier specimen may have corrupted the process, so a crash counts only if a new one has it too.
        draws = Draws(self.lane, specimen.program, rerun=not self._is_fresh)
        found = draws.run(self._inputs, [] if self.label == EAGER else [self.label])
        outcome = found.get(self.label, failure("skipped", "no verdict")) if isinstance(found, dict) else found
        outcome = draws.ended.get(self.label, outcome)
        self._is_fresh = outcome.verdict == "crash" and not outcome.fields.get("flaky")
        return outcome

    def intermediates(self, specimen: Specimen) -> dict[str, Any]:
        """The value of each call's results in eager; none if eager cannot run the specimen."""
        self._hand_over(specimen)
        path = self.lane.draw_file.with_suffix(".results")
        try:
            self.lane.call(EAGER, "intermediates", specimen.program, self._inputs, path)
        except (WorkerLost, InternalFault):
            return {}
        values: dict[str, Any] = {}
        for call, result in zip(specimen.program.calls, load(path), strict=True):
            if call.names:
                values |= zip(call.names, [result] if isinstance(call.target, str) else result, strict=True)
        return values

    def focus(self, specimen: Specimen) -> bool:
        """Make the specimen the subject of `evidence`, `blame` and `script`. False if it has no reference."""
        self._hand_over(specimen)
        self._program = specimen.program
        self.lane.draw_file.unlink(missing_ok=True)
        for runs_eager in (True, False):
            try:
                if runs_eager:
                    self.lane.call(EAGER, "run_eager", specimen.program, self._inputs)
                self.lane.call(EAGER, "expect", specimen.program, self._inputs, self.lane.draw_file)
                break
            except (WorkerLost, InternalFault):
                continue
        return self.lane.draw_file.exists()

    def _ask(self, task: str, *args: Any) -> Any:
        return self.lane.call(self.label, "investigate", task, self._program, self.lane.draw_file, *args)

    def evidence(self, tries: int) -> Evidence | None:
        for _ in range(tries):
            try:
                found: Evidence | None = self._ask("evidence")
            except (WorkerLost, InternalFault):
                continue
            if found is not None:
                return found
        return None

    def blame(self, symptom: Symptom, reason: str) -> tuple[Blame, Notebook]:
        notes = self.lane.draw_file.with_suffix(".notes")
        notes.unlink(missing_ok=True)
        blame, known = Blame(detail="the experiments kept killing the process"), None
        for _ in range(_MOST_DEATHS):
            try:
                blame = self._ask("blame", symptom, reason, notes)
                break
            except InternalFault as fault:
                blame = Blame(detail=f"the experiments stopped on a fault of difftest: {_last_line(fault)}")
                break
            except WorkerLost:
                before, known = known, notes.read_bytes() if notes.exists() else b""
                if known == before:
                    break
        return blame, pickle.loads(notes.read_bytes()) if notes.exists() else Notebook()

    def script(self, blame: Blame) -> Script | str:
        """The backend's part of the reproducer, or why there is none."""
        try:
            script: Script | str = self._ask("script", blame)
        except WorkerLost as lost:
            return str(lost)
        except InternalFault as fault:
            return f"a fault of difftest: {_last_line(fault)}"
        return script
