"""A model's failure, made to happen again: as a program if some part of the model fails alone, or else whole."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from difftest.aten import InvalidCall
from difftest.inputs import NotRunnable, prepare
from difftest.models.expecting import SPECIAL
from difftest.program import ParseError
from difftest.program.models import ModelFile
from difftest.program.operators import operator_name
from difftest.results.blame import Blame
from difftest.results.outcomes import InternalFault, Outcome, WorkerLost, skipped
from difftest.results.symptoms import Symptom
from difftest.results.verdicts import OUT_OF_BOUNDS
from difftest.runner.model_draws import ModelDraws
from difftest.sources.model_files import source_text
from difftest.triage import reproducer
from difftest.triage.grouping import Failure
from difftest.triage.model_script import model_source
from difftest.triage.probe import Probe
from difftest.triage.specimen import Specimen
from difftest.worker.experiments import Notebook
from difftest.worker.model_triage import Examine, ModelEvidence, WriteModelScript
from difftest.worker.tensor_files import load

# A program has no Python, and is differentiated apart from its model.
_NEEDS_THE_MODEL = ("dynamo", "aot-autograd", "exporter")


class ModelProbe:
    def __init__(self, probe: Probe, failure: Failure) -> None:
        self._probe, self._lane, self._failure = probe, probe.lane, failure
        result = failure.result
        self.file = ModelFile(failure.case.file or "", failure.case.mode)
        index = next((n for n, which in enumerate(SPECIAL) if str(which) == result.draw), 0)
        self._draw = (result.values, index if result.values == "special" else 0)
        self._parts = self._lane.draw_file.with_suffix(".parts")
        self.outcome: Outcome = skipped("no verdict")
        self._evidence: ModelEvidence | None = None

    def _examine(self, file: ModelFile, with_parts: bool = False) -> tuple[Outcome, ModelEvidence | None]:
        if not file.path:
            return skipped("its graph was not saved"), None
        eager = ModelDraws(self._lane, file).expect(self._draw, judges=False)
        if eager.verdict == "skipped":
            return eager, None
        try:
            request = Examine(file, self._lane.draw_file, self._parts if with_parts else None)
            return self._lane.call(self._probe.label, request)
        except (WorkerLost, InternalFault) as error:
            return error.outcome, None

    def recurs(self) -> bool:
        self._parts.unlink(missing_ok=True)
        where = self._failure.result.where
        self.outcome, self._evidence = self._examine(self.file, not where or where["stage"] not in _NEEDS_THE_MODEL)
        return self.outcome.verdict == self._failure.symptom.verdict

    def specimens(self) -> Iterator[Specimen]:
        """The smallest first."""
        for program, inputs in load(self._parts) if self._parts.exists() else ():
            with contextlib.suppress(InvalidCall, NotRunnable, ParseError):
                for call in program.calls:
                    operator_name(call.op)
                ready = prepare(program, self._lane.device, None, None).dense().program
                if [(name, s.shape, s.dtype) for name, s in ready.inputs] == [
                    (n, s.shape, s.dtype) for n, s in program.inputs
                ]:
                    yield Specimen.of(ready, inputs)

    def drop_calls(self) -> tuple[int, int]:
        """Keep only the calls that the failure needs. Returns how many there were, and are."""
        count, symptom = self.outcome.calls or 1, Symptom.of(self.outcome)
        wrong = ((self.outcome.where and self.outcome.where["call"]) or count) - 1
        kept = list(range(count))
        for dropped in [range(wrong + 1, count), *([number] for number in range(wrong))]:
            fewer = replace(self.file, calls=tuple(number for number in kept if number not in dropped))
            if dropped and symptom.resembles(Symptom.of((found := self._examine(fewer))[0])):
                self.file, kept, (self.outcome, self._evidence) = fewer, list(fewer.calls or ()), found
        return count, len(kept)

    def blame(self) -> tuple[Blame, Notebook]:
        draws = ModelDraws(self._lane, self.file)
        draws.expect(self._draw, judges=False)
        self.outcome = draws.explain(self._probe.label, self.outcome)
        return self.outcome.blame or Blame(), Notebook.read(draws.notes)

    def script(self, title: str, blame: Blame) -> tuple[str | None, str]:
        """The reproducer's text, or None and why."""
        lane, label = self._lane, self._probe.label
        if self.outcome.verdict == "mismatch" and self.outcome.kind != OUT_OF_BOUNDS and self._evidence is None:
            return None, "no part of the model fails alone, and rounding hides the fault in the whole model's results"
        try:
            part = lane.call(label, WriteModelScript(lane.draw_file, blame, self._parts))
        except (WorkerLost, InternalFault) as error:
            part = str(error.outcome.reason)
        if isinstance(part, str):
            return None, part
        part, stored = reproducer.with_setup(part, lane.workers[label].spec.setup), self._failure.result
        result = replace(self.outcome, seed=stored.seed, device=part.device or stored.device)
        text, timeout = source_text(Path(self.file.path)), lane.settings.timeout
        return model_source(title, self.file, text, load(self._parts), part, result, self._evidence, timeout), ""
