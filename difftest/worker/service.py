"""What a worker does for one backend: compile a case, run it on each draw, judge it and time it."""

import functools
import gc
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from textwrap import shorten
from typing import Any

from torch import Tensor

from difftest.aten.shapes import shapes_of, written_inputs
from difftest.backend.eager import in_eager
from difftest.backend.failures import summary
from difftest.backend.passes import HasPasses
from difftest.backend.protocol import Backend, Declined, HasFeatures, Unavailable
from difftest.inputs import NotRunnable, Prepared, draw, draw_calls, draws, prepare
from difftest.inputs.training import cotangents
from difftest.oracle.expected import Observation
from difftest.oracle.judge import judge, qualified
from difftest.oracle.rules.derivatives import excused
from difftest.program import Program, format_program
from difftest.program.printing import format_changes
from difftest.results.combining import worst_of
from difftest.results.hello import Feature
from difftest.results.outcomes import Outcome
from difftest.results.times import Times
from difftest.results.verdicts import JUDGED, PASSED
from difftest.worker import device_timing, timing
from difftest.worker.compilation import Compilation
from difftest.worker.fired import Fired
from difftest.worker.harness import BackendRaised, Harness
from difftest.worker.models import ModelService
from difftest.worker.reference_draw import ReferenceCall, ReferenceDraw
from difftest.worker.sharing import NotShared, receive
from difftest.worker.simulated import simulated, simulator_of


class Service:
    def __init__(self, backend: Backend, harness: Harness) -> None:
        self.backend, self.harness, self.settings = backend, harness, harness.settings
        self.features: frozenset[Feature] = backend.features if isinstance(backend, HasFeatures) else frozenset()
        self.simulator = simulator_of(backend)
        self._text: str | None = None
        self._compilation: Compilation | None = None
        self.models = ModelService(backend, harness)

    def warm_up(self, program: Program, strict: bool) -> None:
        """Pay a compiler's one-off costs now, so that neither --timeout nor a case's compile time counts them."""
        announce, self.harness.announce = self.harness.announce, lambda _: None
        try:
            failure = self.compile(program)
            if failure is None:
                self.compilation(self.prepared(program)).observe(0, draw(program))
        except BackendRaised as raised:
            failure = raised.outcome
        finally:
            self.harness.announce = announce
            self.release()
        if strict and failure is not None and failure.verdict == "error":
            raise Unavailable(f"it cannot add two tensors: {failure.message}")

    def prepared(self, program: Program, planned: bytes | None = None) -> Prepared:
        """The case as this backend gets it."""
        if (text := format_program(program)) != self._text:
            self.release()
            device, budget = self.harness.device, self.harness.budget
            prepared = pickle.loads(planned) if planned else prepare(program, device, self.settings.dtype, budget)
            prepared = prepared if self.backend.has_sparse else prepared.dense()
            self._prepared = prepared.resized if "dynamic" in self.features and self.settings.resize else prepared
            self._text = text
        return self._prepared

    def compilation(self, prepared: Prepared) -> Compilation:
        if self._compilation is None or self._compilation.program is not prepared.program:
            self._compilation = Compilation(
                self.harness, prepared.program, self.backend.compile, self.features, Fired(self.backend)
            )
        return self._compilation

    def release(self) -> None:
        self._text = self._compilation = None
        self.models.release()
        self.harness.end_case()
        if self.harness.budget is None:
            gc.collect()
        self.harness.give_back()

    def with_cotangents(self, call: Program, inputs: list[Tensor]) -> list[Tensor]:
        """The tensors of one call. Finding the shapes of a backward pass's takes a run of eager."""
        if call.mode == "eval":
            return inputs
        with self.harness.backend_work("running"):
            try:
                return [*inputs, *cotangents(call, inputs, self.harness.device)]
            except NotRunnable as error:
                raise Declined(str(error)) from None
            except Exception as error:
                raise Declined(f"no valid input: eager rejects the program: {summary(error)}") from None

    def judged(self, seen: Observation, call: ReferenceCall, keeps_layout: bool | None = None) -> Outcome:
        keeps_layout = self.backend.keeps_layout if keeps_layout is None else keeps_layout
        with self.harness.own_work():
            eager = None if call.eager is seen else call.eager
            outcome = judge(self.comparable(seen, call), call.reference, eager, keeps_layout, call.eager_ulp)
        if self.simulator and keeps_layout and outcome.kind == "strides":  # eager's may differ on that device
            return self.judged(seen, call, keeps_layout=False)
        outcome.exemptions = sorted(call.reference.exemptions) or None
        return outcome

    def comparable(self, seen: Observation, call: ReferenceCall) -> Observation:
        return excused(seen, call.reference) if "own derivatives" in self.features else seen

    def outcomes(
        self, compilation: Compilation, calls: Iterable[ReferenceCall], keeps_layout: bool | None = None
    ) -> Iterator[tuple[ReferenceCall, Outcome]]:
        """Make and judge the calls in order, up to the first that fails."""
        for call in calls:
            if call.number < compilation.program.times_called:
                attempt = functools.partial(self._attempt, compilation, call, keeps_layout)
                outcome = simulated(self.simulator, attempt) if self.simulator else attempt()
                yield call, outcome
                if outcome.verdict not in PASSED:
                    return

    def _attempt(self, compilation: Compilation, call: ReferenceCall, keeps_layout: bool | None) -> Outcome:
        try:
            return self.judged(compilation.observe(call.number, call.tensors), call, keeps_layout)
        except BackendRaised as raised:
            return raised.outcome

    def check(self, program: Program, path: Path, planned: bytes | None = None) -> Outcome:
        prepared = self.prepared(program, planned)
        try:
            drawn, way = receive(path)
        except NotShared as error:
            return Outcome("skipped", f"the draw could not be read: {error}", transient=True, not_shared=True)
        outcome = self.concluded(prepared, drawn, list(self.outcomes(self.compilation(prepared), drawn.calls)))
        outcome.shared_through = None if self.harness.device == "cpu" else way
        return outcome

    def concluded(
        self, prepared: Prepared, drawn: ReferenceDraw, found: list[tuple[ReferenceCall, Outcome]]
    ) -> Outcome:
        """One outcome for the calls of a draw. A call that is wrong is made again.

        Only here does a pass become inconclusive: an experiment asks whether a fault that was seen is still there.
        """
        compilation = self.compilation(prepared)
        found = [(call, qualified(each, call.reference) if each.verdict in JUDGED else each) for call, each in found]
        for call, each in found:
            if each.verdict != "match":
                self.locate(each, prepared.program, call.number)
        outcome = worst_of([each for _, each in found])
        if outcome.verdict == "mismatch":
            wrong = next(call for call, each in found if each.verdict == "mismatch")
            outcome.flaky = next(self.outcomes(compilation, [wrong]))[1].verdict != "mismatch"
        if outcome.verdict in JUDGED:
            outcome.calls, outcome.code = len(found), compilation.latest.code if compilation.latest else ""
        if outcome.verdict != "match" and not outcome.fatal:  # then other values may well work
            outcome.draw = str(drawn.which)
        return self.with_facts(prepared, outcome)

    def locate(self, outcome: Outcome, program: Program, number: int) -> None:
        """Say which call it is, if there are several."""
        if program.later:
            changes = format_changes(program.later[number - 1]) if number else ""
            outcome.call = number + 1
            outcome.reason = (
                f"in call {outcome.call}{f' ({shorten(changes, 160)})' if changes else ''}, {outcome.reason}"
            )

    def with_facts(self, prepared: Prepared, outcome: Outcome) -> Outcome:
        executable = self._compilation.latest if self._compilation else None
        outcome.ran_as = prepared.ran_as(*(executable.notes if executable else ()))
        outcome.executed_as = executable.executed_as if executable else None
        outcome.cpu_nodes = list(executable.cpu_nodes) or None if executable else None
        outcome.fired = self._compilation.fired.names if self._compilation else None
        outcome.dense_copies = not self.backend.keeps_layout
        outcome.compile_s = self._compilation.seconds if self._compilation else None
        return outcome

    def _first_call(self, prepared: Prepared) -> list[Tensor]:
        inputs = draw(prepared.program, self.settings.seed, device=self.harness.device)
        return self.with_cotangents(prepared.program.at(0), inputs)

    def compile(self, program: Program) -> Outcome | None:
        prepared = self.prepared(program)
        try:
            self.compilation(prepared).executable(0, self._first_call(prepared))
        except BackendRaised as raised:
            return raised.outcome
        return None

    def screen(self, program: Program) -> list[str] | None:
        """What fires. Nothing is judged, and the calls are made only where they may compile again."""
        compilation = self.compilation(self.prepared(program))
        whole = compilation.program
        with self.harness.own_work():
            calls = draw_calls(whole, self.settings.seed, draws(whole, "normal")[0], self.harness.device)
        with suppress(BackendRaised):
            for number, inputs in enumerate(calls):
                tensors = self.with_cotangents(whole.at(number), inputs)
                compilation.executable(number, tensors, names_only=True)
                if whole.later and "calls" in self.features:
                    compilation.observe(number, tensors)
        return compilation.fired.names

    def passes(self) -> dict[str, bool]:
        assert isinstance(self.backend, HasPasses)
        try:
            with self.harness.backend_work("compiling"):
                return dict(sorted(self.backend.passes()))
        except BackendRaised:  # a user's patch may break every compilation, which the cases will show
            return {}

    def time(self, program: Program, against_eager: bool, on_device: bool = False) -> Times | Outcome:
        """Eager runs the very program that this backend runs."""
        harness, prepared = self.harness, self.prepared(program)
        compilation = self.compilation(prepared)
        call = compilation.call(0)
        writes = bool(written_inputs(call))
        try:
            tensors = self._first_call(prepared)
            sides = [compilation.executable(0, tensors), *[in_eager(call, harness.device)] * against_eager]
            pristine = harness.arguments(call, tensors)

            def arguments() -> list[Any]:
                # Where they can, both sides read the same memory, so neither is luckier in its alignment or its pages.
                return (
                    harness.arguments(call, [each for each in pristine if isinstance(each, Tensor)])
                    if writes
                    else pristine
                )

            with harness.backend_work("being timed"):
                flush = timing.cache_flusher(harness.device)
                clocks = (
                    timing.Clock(side, arguments, writes, harness.synchronise, harness.announce, flush)
                    for side in sides
                )
                times = (device_timing.GPU.measure if on_device else timing.measure)(*clocks)
        except BackendRaised as raised:
            return self.with_facts(prepared, raised.outcome)
        moved = call.mode == "eval" and sides[0].executed_as != "view" and timing.traffic(call, shapes_of(call))
        return replace(times, gb_per_s=moved / times.time / 1000) if moved and times.time else times
