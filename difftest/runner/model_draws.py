"""One draw of a whole model, through eager and the other backends."""

from dataclasses import replace

from difftest.program.models import ModelFile
from difftest.results.outcomes import InternalFault, Outcome, WorkerLost, bad_model
from difftest.results.times import Times
from difftest.runner.draws import Crew, answer
from difftest.settings import EAGER
from difftest.worker.model_requests import CheckModel, ExpectModel, ExplainModel, PlanModel, ScreenModel, TimeModel
from difftest.worker.plan import Plan, Source
from difftest.worker.requests import Request

# Each death answers one experiment, and costs a new process.
_MOST_DEATHS = 3


class ModelDraws:
    """As `Draws`. A draw costs all of a model's checks, so none is made that could change no result."""

    def __init__(self, crew: Crew, file: ModelFile) -> None:
        self._crew, self._file = crew, file
        self.ended: dict[str, Outcome] = {}
        self.notes = crew.draw_file.with_suffix(".notes")
        """Where experiments are written down."""
        self._is_fixed = False
        self._last: dict[str, Outcome] | Outcome | None = None
        self._wrong: dict[tuple[str, str], Outcome] = {}

    def plan(self) -> Plan | Outcome:
        try:
            plan = self._crew.call(EAGER, PlanModel(self._file))
        except WorkerLost as lost:
            return self._lost(lost, "it was loaded")
        self._is_fixed = plan.is_fixed
        return plan if plan.refusal is None else bad_model(plan.refusal)

    def _lost(self, lost: WorkerLost, when: str) -> Outcome:
        return bad_model(f"{self._file.path}: as {when}, {lost}", transient=True)

    def screening(self) -> Request[list[str] | None]:
        return ScreenModel(self._file)

    def timing(self, against_eager: bool, on_device: bool = False) -> Request[Times | Outcome]:
        return TimeModel(self._file, against_eager, on_device)

    def expect(self, draw: tuple[str, int], judges: bool = True) -> Outcome:
        try:
            return self._crew.call(EAGER, ExpectModel(self._file, draw, self._crew.draw_file, judges))
        except InternalFault as fault:
            return fault.outcome
        except WorkerLost as lost:
            return self._lost(lost, "eager ran it")

    def run(self, source: Source, others: list[str]) -> dict[str, Outcome] | Outcome:
        assert isinstance(source, tuple)
        others = [label for label in others if label not in self.ended]
        if self._is_fixed and isinstance(self._last, dict) and self._last.keys() >= set(others):
            return self._last
        known = {label: self._wrong[label, source[0]] for label in others if (label, source[0]) in self._wrong}
        if others and len(known) == len(others):
            return known
        eager = self.expect(source)
        if eager.verdict == "skipped":
            return eager
        self._last = found = {EAGER: eager} | known
        for label in (label for label in others if label not in known):
            found[label] = self.check(label)
            if found[label].verdict == "mismatch":
                found[label] = self._wrong[label, source[0]] = self.explained(label, found[label])
        return found

    def check(self, label: str) -> Outcome:
        """A crash is tried again in a new process."""
        request = CheckModel(self._file, self._crew.draw_file)
        outcome = answer(lambda: self._crew.call(label, request))
        if outcome.verdict == "crash":
            outcome.recurred = answer(lambda: self._crew.call(label, request)).verdict == "crash"
            outcome.flaky = not outcome.recurred
        return outcome

    def explained(self, label: str, outcome: Outcome) -> Outcome:
        """With its stage and place. What experiments showed for another draw holds for the same tensor."""
        where = outcome.where
        if where is not None and where["stage"] not in (None, "backend") and (where["source"] or where["module"]):
            return outcome
        for (other, _), earlier in self._wrong.items():
            if other == label and where and earlier.where and earlier.where["tensor"] == where["tensor"]:
                where = earlier.where | {"call": where["call"]}
                return replace(outcome, where=where, source_text=earlier.source_text, blame=earlier.blame)
        return self.explain(label, outcome)

    def explain(self, label: str, outcome: Outcome) -> Outcome:
        crew, notes = self._crew, self.notes
        notes.unlink(missing_ok=True)
        for _ in range(_MOST_DEATHS):
            try:
                return crew.call(label, ExplainModel(self._file, crew.draw_file, outcome, notes))
            except WorkerLost:
                continue
            except InternalFault as fault:
                return replace(outcome, reason=f"{outcome.reason}; its stage is unknown, since {fault.outcome.reason}")
        return outcome
