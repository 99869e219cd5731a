"""Triage's work inside a worker: an adapter's experiments on one failure, its script, and the evidence."""

import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from difftest.aten import execute
from difftest.backend.protocol import Declined, Executable
from difftest.backend.triage import Blames, Fact, Reproduces, Script
from difftest.inputs import Draw, copies, copy_of, draw_calls
from difftest.oracle.judge.evidence import Evidence, evidence
from difftest.program import Program, format_program
from difftest.results import PASSED, Result
from difftest.results.blame import Blame, Experiment
from difftest.results.combining import worst_of
from difftest.results.hello import Feature
from difftest.results.symptoms import Symptom
from difftest.worker.compilation import Compilation
from difftest.worker.reference_draw import ReferenceDraw
from difftest.worker.requests import Request
from difftest.worker.service import Service
from difftest.worker.tensor_files import load, save


@dataclass
class Notebook:
    """What a lab has learnt. It is kept in a file, to outlive the process."""

    experiments: dict[str, Experiment] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> "Notebook":
        # The file is this command's own, in a folder that only its user can open.
        found: Notebook = pickle.loads(file.read_bytes()) if file.exists() else cls()
        return found


def as_given(features: Collection[Feature], program: Program, drawn: ReferenceDraw) -> tuple[Program, ReferenceDraw]:
    """The case as the adapter's `compile` got it, and the calls that the result of that took.

    One that compiles for each call's shapes and numbers gets the last call, and those before it that have the same.
    """
    if "calls" in features:
        return program, drawn
    last = program.at(drawn.calls[-1].number)
    same = (call for call in drawn.calls if format_program(program.at(call.number)) == format_program(last))
    return last.inlined(), ReferenceDraw(drawn.which, [replace(call, number=0) for call in same])


class Notes:
    """Before each step it writes down what a death would mean, for the process that comes after."""

    def __init__(self, result: Result, file: Path) -> None:
        self.result, self.verdict, self._file = result, result.verdict, file
        self.notebook = Notebook.read(file)

    def _save(self) -> None:
        self._file.write_bytes(pickle.dumps(self.notebook))

    def experiment(self, name: str, attempt: Callable[[], Result]) -> bool | None:
        experiments = self.notebook.experiments
        if name not in experiments:
            dies = self.verdict in ("crash", "timeout") or None
            experiments[name] = Experiment(name, dies, "the process died or ran out of time")
            self._save()
            found = attempt()
            answer = False if found.verdict in PASSED else Symptom.of(self.result).resembles(Symptom.of(found)) or None
            experiments[name] = Experiment(name, answer, found.verdict + (f": {found.reason}" if found.reason else ""))
            self._save()
        return experiments[name].fails

    def recall(self, name: str, find: Callable[[], Fact]) -> Fact | None:
        facts = self.notebook.facts
        if name not in facts:
            facts[name] = None
            self._save()
            facts[name] = find()
            self._save()
        found: Fact | None = facts[name]
        return found


class WorkerLab(Notes):
    """A `Lab`."""

    def __init__(self, service: Service, program: Program, drawn: ReferenceDraw, result: Result, file: Path) -> None:
        super().__init__(result, file)
        self.program, self._drawn = as_given(service.features, program, drawn)
        self._service = service

    def inputs(self) -> list[Any]:
        return self.calls()[0]

    def calls(self) -> list[list[Any]]:
        return [self._service.harness.arguments(self.program.at(c.number), c.tensors) for c in self._drawn.calls]

    def fails(self, name: str, build: Callable[[], Executable], *, keeps_layout: bool | None = None) -> bool | None:
        return self.experiment(name, lambda: self._try(build, keeps_layout))

    def _try(self, build: Callable[[], Executable], keeps_layout: bool | None) -> Result:
        service, harness = self._service, self._service.harness
        compilation = Compilation(harness, self.program, lambda *_: build(), service.features)
        # An adapter's own interpreters and variants may well raise, which decides nothing.
        harness.owns_slips = False
        try:
            return worst_of([outcome for _, outcome in service.outcomes(compilation, self._drawn.calls, keeps_layout)])
        finally:
            harness.owns_slips = True


@dataclass(frozen=True)
class FindBlame(Request[Blame]):
    program: Program
    path: Path
    """The draw, as `Expect` saved it."""
    result: Result
    notebook: Path

    def answer(self, service: Service) -> Blame:
        if not isinstance(service.backend, Blames):
            return Blame(detail="the backend's adapter has no experiments")
        program = service.prepared(self.program).program
        return service.backend.blame(WorkerLab(service, program, load(self.path), self.result, self.notebook))


@dataclass(frozen=True)
class WriteScript(Request[Script | str]):
    """The adapter's script, or why there is none."""

    program: Program
    path: Path
    blame: Blame

    def answer(self, service: Service) -> Script | str:
        if not isinstance(service.backend, Reproduces):
            return "the backend's adapter writes no scripts"
        program, drawn = as_given(service.features, service.prepared(self.program).program, load(self.path))
        try:
            return service.backend.script(
                program, service.harness.arguments(program, drawn.calls[0].tensors), self.blame
            )
        except Declined as error:
            return str(error)


@dataclass(frozen=True)
class FindEvidence(Request[Evidence | None]):
    """What is wrong with the last call."""

    program: Program
    path: Path

    def answer(self, service: Service) -> Evidence | None:
        if self.program.later:
            service.release()  # as in a script, the calls must find the compiler as new
        compilation = service.compilation(service.prepared(self.program))
        drawn: ReferenceDraw = load(self.path)
        if service.simulator:  # it is left running the candidate that fails
            list(service.outcomes(compilation, drawn.calls))
        for call in drawn.calls:
            seen = compilation.observe(call.number, call.tensors)
        return evidence(
            service.comparable(seen, call), call.reference, call.eager if service.backend.keeps_layout else None
        )


@dataclass(frozen=True)
class SaveDraw(Request[None]):
    """Save at `path` the inputs of each call, drawn on the worker's device."""

    program: Program
    seed: int
    which: Draw
    path: Path

    def answer(self, service: Service) -> None:
        save(draw_calls(self.program, self.seed, self.which, service.harness.device), self.path)


@dataclass(frozen=True)
class SaveIntermediates(Request[None]):
    """Save at `path` what each operator call gives in eager, before any later one writes to it."""

    program: Program
    inputs: Path
    path: Path

    def answer(self, service: Service) -> None:
        results = []

        def kept(tensor: Tensor) -> Tensor | None:
            return copy_of(tensor.resolve_conj().resolve_neg(), "cpu") if tensor.layout == torch.strided else None

        def step(index: int, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
            result = op(*args, **kwargs)
            results.append(tree_map_only(Tensor, kept, result))
            return result

        device = service.harness.device
        execute(self.program, copies(load(self.inputs)[-1], device), device, step)
        save(results, self.path)
