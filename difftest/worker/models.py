"""What a worker does with a whole model: eager's records it, and each other one checks its backend against that."""

import functools
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from difftest.aten.dtypes import equal
from difftest.backend.models import Arguments, Audits, CompiledModel, CompilesModels, Model
from difftest.backend.protocol import Backend, Declined
from difftest.inputs import Draw
from difftest.inputs.tensors import fill
from difftest.models import calling
from difftest.models.audit import Audit
from difftest.models.calling import Item, Seen
from difftest.models.comparing import Compared, compare
from difftest.models.concluding import concluded, eager_outcome, searched
from difftest.models.expecting import SPECIAL, Expectation, Start, as_it_is, expect, floating_inputs, redraw
from difftest.models.exporting import Export, ExportedModel
from difftest.models.loading import complaint, load_model, seed_all
from difftest.program.models import ModelFile
from difftest.results.outcomes import InternalFault, Outcome, bad_model
from difftest.results.times import Times
from difftest.results.verdicts import FAULTLESS, PASSED, Phase
from difftest.worker import device_timing, timing
from difftest.worker.fired import Fired
from difftest.worker.harness import BackendRaised, Harness
from difftest.worker.model_timing import timed
from difftest.worker.plan import Plan
from difftest.worker.simulated import simulated, simulator_of
from difftest.worker.tensor_files import load, save

# Its state and inputs are held this many times over, some of them in f64.
_COPIES = 14
# Timing calls a model more often than is worth doing again.
_OFTEN = 8
Build = Callable[[Model], CompiledModel]


@dataclass
class Built:
    file: ModelFile
    model: Model
    compiled: CompiledModel
    fired: Fired
    exported: ExportedModel | None = None
    seconds: float | None = None
    """What its first calls took, once they have been made."""
    uses: int = 0
    """How often its calls have been made."""


@dataclass
class Checked:
    outcome: Outcome
    audit: Audit | None = None
    compared: Compared | None = None
    seen: Seen | None = None


def start_of(path: Path) -> Start:
    """It is apart from the rest of the draw, so that no backend can find eager's results in its process."""
    start: Start = load(path.with_suffix(".start"))
    return replace(start, written=load(path.with_suffix(".written")))


def _restore(compiled: CompiledModel, calls: Sequence[Arguments], start: Start) -> None:
    """The file's own code may not give the same values twice."""
    for item, tensor in calling.starting(compiled, calls).items():
        if (old := start.tensors.get(item)) is None:
            continue
        if (old.shape, old.dtype) != (tensor.shape, tensor.dtype):
            raise Declined(f"{item.label} has another shape or dtype than eager was given")
        if not equal(old.to(tensor.device), tensor):
            fill(tensor.detach(), old)


class ModelService:
    def __init__(self, backend: Backend, harness: Harness) -> None:
        self.backend, self.harness, self._seed = backend, harness, harness.settings.seed
        self._planned: tuple[ModelFile, Model] | None = None
        self._built: Built | None = None

    def release(self) -> None:
        if self._planned or self._built:
            self._planned = self._built = None
            gc.collect()

    @contextmanager
    def _users_code(self) -> Iterator[None]:
        """A call with the wrong arguments raises in our frame."""
        self.harness.owns_slips = False
        try:
            with self.harness.backend_work("running"):
                yield
        finally:
            self.harness.owns_slips = True

    def _load(self, file: ModelFile) -> Model:
        self.release()
        with self._users_code():
            return load_model(file, self._seed, self.harness.device)

    def _calls(self, model: Model) -> list[Arguments]:
        with self._users_code():
            return model.make_calls()

    def plan(self, file: ModelFile) -> Plan:
        try:
            calls = self._calls(model := self._load(file))
        except BackendRaised as raised:
            return Plan(refusal=complaint(file, raised.error))
        self._planned = file, model
        tensors = {id(t): t for t in calling.starting(as_it_is(model), calls).values()}.values()
        is_fixed = not floating_inputs(model, calls)
        counts = {"normal": 1, "special": 1 if is_fixed else len(SPECIAL)}
        elements, memory = sum(t.numel() for t in tensors), _COPIES * sum(t.numel() * t.element_size() for t in tensors)
        return Plan(counts, memory, elements=elements, is_fixed=is_fixed)

    def expect(self, file: ModelFile, draw: tuple[str, int], path: Path, judges: bool) -> Outcome:
        which = SPECIAL[draw[1]] if draw[0] == "special" else Draw("normal", "ordinary")
        try:
            model = self._planned[1] if self._planned and self._planned[0] == file else self._load(file)
            self._planned, calls = None, self._calls(model)
            if which.profile == "special":
                redraw(floating_inputs(model, calls), self._seed, which)
            tensors = calling.starting(as_it_is(model), calls)
            save(
                Start(which, {item: t.detach() for item, t in tensors.items() if t.layout == torch.strided}),
                path.with_suffix(".start"),
            )
            seed_all(self._seed + 2)
            expected = expect(model, calls, lambda _: self.harness.backend_work("running"))
        except BackendRaised as raised:
            return bad_model(complaint(file, raised.error) + ", in eager", transient=raised.outcome.transient)
        save(frozenset(expected.seen.tensors), path.with_suffix(".written"))
        save(expected, path)
        recording = replace(expected.recording, outputs=[y.new_empty(0) for y in expected.recording.outputs])
        del expected
        outcome = eager_outcome(recording, Audit()) if judges else Outcome("match")
        outcome.draw = None if outcome.verdict == "match" else str(which)
        return outcome

    def build(self, file: ModelFile, start: Start | None, build: Build | None = None) -> Built:
        """A new model. It is the backend's own compilation unless `build` is given."""
        model, backend, fired = self._load(file), self.backend, Fired(None if build else self.backend)
        with self.harness.backend_work("compiling"), fired.watching():
            if start is not None:
                _restore(as_it_is(model), [((), {})], start)
            build = build or (backend.compile_model if isinstance(backend, CompilesModels) else None)
            if build is not None:
                return Built(file, model, build(model), fired)
            exported = ExportedModel(model, backend.compile)
            return Built(file, model, exported.compiled, fired, exported)

    def run(self, built: Built, start: Start, audit: Audit | None = None) -> Seen:
        """Make the calls. The first to be made may compile."""
        calls, began, paused = self._calls(built.model), time.perf_counter(), self.harness.paused
        with self.harness.backend_work("running"):
            _restore(built.compiled, calls, start)

        @contextmanager
        def running(number: int) -> Iterator[None]:
            phase: Phase = "compiling" if built.seconds is None and not number else "running"
            backend, looks = self.backend, nullcontext()
            if audit is not None and isinstance(backend, Audits):
                audit.call, looks = number, backend.auditing(lambda *_: audit)  # type: ignore[assignment]
            with self.harness.backend_work(phase), built.fired.watching(), looks:
                yield
            if audit is not None:
                audit.compare_graphs()

        def is_written(item: Item, _: Tensor) -> bool:
            return item in start.written

        if built.exported is not None:
            built.exported.calls.clear()
        seed_all(self._seed + 2)
        seen = calling.make_calls(built.compiled, calls, built.model.mode, running, is_written, start.tensors)
        built.uses += 1
        if built.seconds is None:
            built.seconds = time.perf_counter() - began - (self.harness.paused - paused)
        if audit is not None and audit.fault:
            raise InternalFault(audit.fault)
        return seen

    def screen(self, file: ModelFile) -> list[str] | None:
        """What fires in the file's own calls. Nothing is judged."""
        built = None
        with suppress(BackendRaised):
            self.run(built := self.build(file, None), Start(Draw("normal", "ordinary"), {}))
        return built.fired.names if built else None

    def exported_calls(self) -> list[tuple[Export, list[Tensor]]]:
        """Those of the last check, if the backend took the model as a program."""
        return self._built.exported.calls if self._built and self._built.exported else []

    def expectation(self, path: Path) -> Expectation:
        expected: Expectation = load(path)
        return replace(expected, recording=expected.recording.to(self.harness.device))

    def check(self, file: ModelFile, path: Path) -> Checked:
        """On a simulated device, only the file's own inputs go through every candidate."""
        if (simulator := simulator_of(self.backend)) is None:
            return self._check(file, path)
        kept: list[Checked] = []

        def attempt() -> Outcome:
            checked = self._check(file, path)
            if not kept or kept[0].outcome.verdict in FAULTLESS:
                kept[:] = [checked]
            return checked.outcome

        outcome = simulated(simulator, attempt, tries_all=start_of(path).which.profile == "normal")
        return replace(kept[0], outcome=outcome)

    def _check(self, file: ModelFile, path: Path) -> Checked:
        """The last draw's compilation serves this one too, but a failure there may come from the model's own memory."""
        start, stale, uses = start_of(path), None, 0
        if self._built is not None and self._built.file == file:
            uses, is_seen = self._built.uses, self._built.compiled.state is not None
            checked = self._checked(self._built, start, path)
            if checked.outcome.verdict in FAULTLESS:
                return checked
            is_plain = is_seen and not any(item.role == "state" for item in start.written)
            stale = checked.outcome if checked.outcome.verdict == "mismatch" and is_plain else None
            del checked
        try:
            built = self._built = self.build(file, start)
            checked = self._checked(built, start, path)
            if stale is not None and checked.outcome.verdict in PASSED and self._forgets(file, start, path, uses):
                return Checked(replace(stale, reason=f"after calls with other values, {stale.reason}"))
        except BackendRaised as raised:
            return Checked(replace(raised.outcome, fatal=True))
        return checked

    def _forgets(self, file: ModelFile, start: Start, path: Path, uses: int) -> bool:
        """Whether eager gives the same after the calls have been made that many times."""
        eager = self.build(file, start, as_it_is)
        for _ in range(uses):
            self.run(eager, start)
        return compare(self.run(eager, start), self.expectation(path), eager.compiled).outcome.verdict in PASSED

    def _checked(self, built: Built, start: Start, path: Path) -> Checked:
        compiled, audit = built.compiled, Audit(self.harness.interlude, compares_graphs=start.which.theme != "NaN")
        try:
            seen = self.run(built, start, audit)
            with self.harness.backend_work("running"):
                graphs = compiled.count_graphs() if compiled.count_graphs else (None, None)
            expected = self.expectation(path)
            if isinstance(self.backend, Audits):
                traced = functools.partial(self._as_traced, built, start, expected)
                outcome, compared = concluded(functools.partial(compare, seen, expected, compiled), audit, traced)
            else:
                compared = compare(seen, expected, compiled)
                with self.harness.backend_work("running") if built.exported else nullcontext():
                    outcome = searched(compared, built.exported, audit)
        except BackendRaised as raised:
            self._built = None
            draw = None if raised.outcome.fatal else str(start.which)
            return Checked(replace(raised.outcome, draw=draw, fired=built.fired.names))
        outcome.graphs, outcome.graph_breaks = graphs
        outcome.calls, outcome.compile_s, outcome.fired = seen.calls, built.seconds, built.fired.names
        outcome.ran_as = "\n".join(f"# {note}" for note in compiled.notes) or None
        outcome.cpu_nodes = built.exported.cpu_nodes() if built.exported else None
        outcome.dense_copies = not compiled.keeps_aliasing
        # A run keeps the last profile's code, and a pass must not take the place of a wrong kernel.
        is_kept = start.which.profile == "normal" or outcome.verdict in ("imprecise", "mismatch")
        outcome.code = outcome.code or (compiled.code if is_kept else "")
        outcome.draw = None if outcome.verdict == "match" else str(start.which)
        return Checked(outcome, audit, compared, seen)

    def _as_traced(self, built: Built, start: Start, expected: Expectation) -> Compared:
        """The calls again, with eager's kernels for each graph."""
        audit = Audit()
        audit.runs_traced = True
        found = compare(self.run(built, start, audit), expected, built.compiled)
        if found.outcome.verdict == "mismatch":  # which Python's state from the first time may explain
            built = self._built = self.build(built.file, start)
            found = compare(self.run(built, start, audit), expected, built.compiled)
        return found

    def time(self, file: ModelFile, against_eager: bool, on_device: bool = False) -> Times | Outcome:
        """The first call, with its backward pass."""
        harness = self.harness
        try:
            if self._built is None or self._built.file != file:
                self._built = self.build(file, None)
            built, model = self._built, self._built.model
            first = self._calls(model)[0]
            with harness.backend_work("being timed"), built.compiled.conditions():
                sides = [timed(built.compiled, model, first, built.exported)]
                sides += [timed(as_it_is(model), model, first, None)] if against_eager else []
                flush = timing.cache_flusher(harness.device)
                return (device_timing.GPU.measure if on_device else timing.measure)(
                    *(timing.Clock(*side, harness.synchronise, harness.announce, flush) for side in sides)
                )
        except BackendRaised as raised:
            return raised.outcome
        finally:
            if self._built is not None:
                self._built.uses = _OFTEN
