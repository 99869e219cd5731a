"""Finding the stage and the place of a model's failure, where checking it did not."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from difftest.backend.eager import in_eager
from difftest.backend.models import CompiledModel, Model, Place, TriagesModels
from difftest.models.audit import placed
from difftest.models.comparing import compare
from difftest.models.exact import replay
from difftest.models.expecting import Expectation
from difftest.models.exporting import ExportedModel
from difftest.models.locating import AS_RECORDED, Observer, Prints, first_lost
from difftest.program.models import ModelFile
from difftest.results import Result
from difftest.results.blame import Blame
from difftest.results.outcomes import Outcome
from difftest.worker.experiments import Notes
from difftest.worker.harness import BackendRaised
from difftest.worker.models import Build, start_of
from difftest.worker.service import Service

_EXPORT = Blame("exporter", "torch.export: its graph is wrong as eager's kernels run it", "pytorch-compile")


class WorkerModelLab(Notes):
    """A `ModelLab`."""

    def __init__(self, service: Service, file: ModelFile, path: Path, result: Result, notebook: Path) -> None:
        super().__init__(result, notebook)
        self._models, self._model_file, self._path, self._start = service.models, file, path, start_of(path)
        self.first_failing: Build | None = None

    def fails(self, name: str, build: Build) -> bool | None:
        found = self.experiment(name, functools.partial(self._try, build))
        self.first_failing = self.first_failing or (build if found else None)
        return found

    def _try(self, build: Build) -> Result:
        try:
            built = self._models.build(self._model_file, self._start, build)
            seen = self._models.run(built, self._start)
        except BackendRaised as raised:
            return raised.outcome
        return compare(seen, self._models.expectation(self._path), built.compiled).outcome

    def run(self, build: Build | None) -> None:
        try:
            self._models.run(self._models.build(self._model_file, self._start, build), self._start)
        except BackendRaised as raised:
            raise raised.error from None

    def observed(self, build: Build | None) -> Prints | None:
        """The prints of the values that torch sees in such a run."""
        observer = Observer()
        try:
            built = self._models.build(self._model_file, self._start, build)
            conditions = built.compiled.conditions

            @contextmanager
            def observing() -> Iterator[None]:
                with conditions(), observer:
                    yield

            built.compiled.conditions = observing
            seen = self._models.run(built, self._start)
        except BackendRaised:
            return None
        observer.prints(-1, list(seen.tensors.values()))
        return observer.prints


def _place(lab: WorkerModelLab, expected: Expectation, outcome: Outcome) -> Place:
    """Where a tensor of the wrong form was made, or else where the first value goes wrong."""
    recording, where = expected.recording, outcome.where
    wanted = where and (where["tensor"], where["call"])
    position = next((n for n, item in enumerate(expected.items) if (item.label, item.call + 1) == wanted), None)
    if position is None or recording.flaw:
        return Place()
    if outcome.kind in ("shape", "dtype", "aliasing"):
        name = recording.program.outputs[position]
        makers = (
            place for call, place in zip(recording.program.calls, recording.places, strict=True) if name in call.names
        )
        return next(makers, Place())
    if (theirs := lab.observed(lab.first_failing)) is None:
        return Place()
    replay(recording, ours := Prints())
    index = first_lost(recording, ours.by_call, theirs, AS_RECORDED, position)
    return Place() if index is None else recording.places[index]


def explain(service: Service, file: ModelFile, path: Path, outcome: Outcome, notebook: Path) -> Outcome:
    backend, device = service.backend, service.harness.device
    lab = WorkerModelLab(service, file, path, outcome.result(), notebook)

    def exported_in_eager(model: Model) -> CompiledModel:
        return ExportedModel(model, lambda program, _: in_eager(program, device)).compiled

    if isinstance(backend, TriagesModels):
        blame = outcome.blame or backend.blame_model(lab)
    elif hasattr(backend, "compile_model"):
        blame = Blame("backend", "the backend's adapter has no experiments")
    else:
        is_export = lab.fails("the exported model, in eager", exported_in_eager)
        blame = _EXPORT if is_export else outcome.blame or Blame("backend", "the backend: the exported model is right")
    where = outcome.where
    if outcome.verdict != "mismatch" or where is None:
        return replace(outcome, blame=blame)
    place = Place(where["module"], where["source"])
    if place == Place() and (hasattr(backend, "compile_model") or blame is _EXPORT):
        place = lab.recall("place", lambda: _place(lab, service.models.expectation(path), outcome)) or place
    found = placed(outcome, place, blame, None, where["kernel"])
    assert found.where is not None
    found.where["call"], found.where["tensor"] = where["call"], where["tensor"]
    return found
