"""What a worker does for one backend: compile a case, run it on each draw, judge it and time it."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from difftest.aten import flatten, to_graph, written
from difftest.aten.shapes import Shapes
from difftest.backend.failures import outcome_of, poisons_device, summary
from difftest.backend.protocol import Backend, Executable, Unavailable
from difftest.cache.footprint import Tracker
from difftest.inputs import Draw, Prepared, copy_of, draw, prepare
from difftest.inputs.scaling import BUDGET
from difftest.oracle.arithmetic import widened
from difftest.oracle.expected import Observation, Reference
from difftest.oracle.judge import judge
from difftest.program import Program, format_program, parse_program
from difftest.results.outcomes import OWN_PHASE, Footprint, Outcome, Poisoned
from difftest.settings import Settings
from difftest.worker import timing
from difftest.worker.tensor_files import load

_WARM_UP = "x = T([64], f32)\nr = aten.add.Tensor(x, x)\nreturn r"


class BackendRaised(Exception):
    def __init__(self, error: BaseException, phase: str) -> None:
        self.error = error
        self.outcome = outcome_of(error, phase)


@dataclass
class ReferenceDraw:
    """One draw of a case, as the baseline hands it to the other backends."""

    which: Draw
    reference: Reference
    eager: Observation | None


class Service:
    tracker: Tracker

    def __init__(self, backend: Backend, settings: Settings, device: str, announce: Callable[[str], None]) -> None:
        self.backend = backend
        self.settings = settings
        self.device = device
        self.announce = announce
        self.budget = None if settings.full_size or device == "cuda" else BUDGET
        self._text: str | None = None
        self._executable: Executable | None = None
        self._compile_s: float | None = None

    def warm_up(self, strict: bool) -> None:
        """Pay a compiler's one-off costs now, so that neither --timeout nor a case's compile time counts them."""
        announce, self.announce = self.announce, lambda _: None
        try:
            prepared = self.prepared(parse_program(_WARM_UP))
            self.observe(prepared, draw(prepared.program))
        except BackendRaised as raised:
            if strict and raised.outcome.verdict == "error":
                raise Unavailable(f"it cannot add two tensors: {summary(raised.error)}") from None
        finally:
            self.announce = announce
            self.release()

    def prepared(self, program: Program) -> Prepared:
        """The case as this backend gets it. Every request names its case, so a new worker can take over."""
        text = format_program(program)
        if text != self._text:
            self.release()
            prepared = prepare(program, self.device, self.settings.dtype, self.budget)
            self._prepared, self._text = prepared if self.backend.has_sparse else prepared.dense(), text
        return self._prepared

    def release(self) -> None:
        self._text = self._executable = self._compile_s = None
        if self.budget is None:
            gc.collect()
        if self.device == "cuda":
            torch.cuda.empty_cache()

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """At the scaled size, difftest's many small steps are quicker on one thread."""
        torch.set_num_threads(1 if self.budget else self.settings.threads)
        try:
            yield
        finally:
            torch.set_num_threads(self.settings.threads)

    @contextmanager
    def backend_work(self, phase: str) -> Iterator[None]:
        self.announce(phase)
        try:
            yield
            self.synchronise()
        except (Exception, SystemExit) as error:
            if poisons_device(error) or not self._device_works():
                raise Poisoned(summary(error)) from None
            raise BackendRaised(error, phase) from None
        finally:
            self.announce(OWN_PHASE)

    def synchronise(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _device_works(self) -> bool:
        try:
            self.synchronise()
        except RuntimeError:
            return False
        return True

    def copies(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [copy_of(tensor, self.device) for tensor in inputs]

    def _compiled(self, prepared: Prepared, inputs: Sequence[Tensor]) -> Executable:
        if self._executable is None:
            examples = self.copies(inputs)
            with self.backend_work("compiling"):
                start = time.perf_counter()
                self._executable = self.backend.compile(prepared.program, examples)
                self._compile_s = time.perf_counter() - start
        return self._executable

    def observe(self, prepared: Prepared, inputs: Sequence[Tensor]) -> Observation:
        """Run the backend on its own copy of the inputs."""
        return self.run(self._compiled(prepared, inputs), inputs)

    def run(self, executable: Executable, inputs: Sequence[Tensor]) -> Observation:
        own = self.copies(inputs)
        with self.backend_work("running"):
            outputs = flatten(executable.fetch(executable.run(executable.load(own)), own))
            for output in outputs:
                if isinstance(output, Tensor) and output.device.type != self.device:
                    raise RuntimeError(f"an output is on {output.device}, not on {self.device}")
        return Observation([self._comparable(output) for output in outputs if output is not None], own)

    def _comparable(self, output: Any) -> Any:
        if isinstance(output, bool | int | float | complex):
            dtype = {float: torch.float64, complex: torch.complex128}.get(type(output))
            return torch.tensor(output, dtype=dtype, device=self.device)
        if isinstance(output, Tensor) and output.layout != torch.strided:
            # Summing duplicate entries in the narrow dtype would add errors that the sparse tensor does not have.
            return output.to(widened(output.dtype)).to_dense().to(output.dtype)
        return output

    def facts(self, prepared: Prepared) -> dict[str, Any]:
        executable = self._executable
        return {
            "ran_as": prepared.ran_as(*(executable.notes if executable else ())),
            "executed_as": executable and executable.executed_as,
            "dense_copies": not self.backend.keeps_layout,
            "compile_s": self._compile_s,
        }

    def judged(self, prepared: Prepared, seen: Observation, drawn: ReferenceDraw) -> Outcome:
        eager = None if drawn.eager is seen else drawn.eager
        with self.own_work():
            fields = asdict(judge(seen, drawn.reference, eager, self.backend.keeps_layout))
        verdict = fields.pop("verdict")
        if verdict == "mismatch":
            del seen
            try:
                again = self.observe(prepared, drawn.reference.inputs)
                with self.own_work():
                    fields["flaky"] = judge(again, drawn.reference, eager, self.backend.keeps_layout).verdict != verdict
            except BackendRaised:
                fields["flaky"] = True
        fields["draw"] = None if verdict == "match" else str(drawn.which)
        code = self._executable.code if self._executable and verdict != "match" else ""
        return Outcome(verdict, fields | self.facts(prepared), code)

    def failed(self, prepared: Prepared, raised: BackendRaised) -> Outcome:
        raised.outcome.fields |= self.facts(prepared)
        return raised.outcome

    def check(self, program: Program, path: Path) -> Outcome:
        """The verdict on the draw that the baseline saved at `path`."""
        prepared = self.prepared(program)
        drawn: ReferenceDraw = load(path)
        try:
            return self.judged(prepared, self.observe(prepared, drawn.reference.inputs), drawn)
        except BackendRaised as raised:
            if not raised.outcome.fatal:  # then other values may well work
                raised.outcome.fields["draw"] = str(drawn.which)
            return self.failed(prepared, raised)

    def investigate(self, task: str, program: Program, path: Path, *args: Any) -> Any:
        """One of triage's requests about the draw that the baseline saved at `path`."""
        from difftest.worker import experiments

        return experiments.TASKS[task](self, self.prepared(program), load(path), *args)

    def footprint(self, program: Program) -> tuple[Footprint, bool]:
        """What the backend has newly used, and whether this process is the one that ran the program."""
        return self.tracker.news(), self._text == format_program(program)

    def ready(self, program: Program) -> Outcome:
        """Compile the program ahead of `time`, while other lanes may still work."""
        prepared = self.prepared(program)
        try:
            self._compiled(prepared, draw(prepared.program, self.settings.seed))
        except BackendRaised as raised:
            return raised.outcome
        return Outcome("match")

    def time(self, program: Program, against_eager: bool) -> Outcome:
        """The timing fields. Eager runs the very program that this backend runs."""
        prepared = self.prepared(program)
        inputs = draw(prepared.program, self.settings.seed)
        shapes = Shapes(prepared.program)
        writes = any(written(step.op, vars(step.arguments)) for step in shapes.steps)
        forward = to_graph(prepared.program, self.device).forward
        try:
            sides = [self._compiled(prepared, inputs), *[Executable(lambda tensors: forward(*tensors))] * against_eager]
            pristine = self.copies(inputs)
            with self.backend_work("being timed"):
                flush = timing.cache_flusher(self.device)
                fields = timing.measure(
                    *(timing.Clock(side, pristine, writes, self.synchronise, self.announce, flush) for side in sides)
                )
        except BackendRaised as raised:
            return self.failed(prepared, raised)
        if sides[0].executed_as != "view" and (moved := timing.traffic(prepared.program, shapes)):
            fields["gb_per_s"] = moved / fields["time_us"] / 1000
        return Outcome("match", fields)
