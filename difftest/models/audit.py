"""What looking inside a compiled model has found: the second check, and the third, of each kernel on what it read."""

import linecache
import math
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from difftest.backend.failures import poisons_device, summary
from difftest.backend.models import Graph, Place, Step, WrongKernel
from difftest.inputs import copies
from difftest.models.closeness import distance
from difftest.models.graphs import GraphCall, NotCompared, WrongGraph
from difftest.models.judging import Judgement, in_f64
from difftest.models.recording import Recording, record
from difftest.results import COMPARED, VERDICTS, Result
from difftest.results.blame import Blame
from difftest.results.outcomes import Outcome, skipped
from difftest.results.records import Layer, Where

# With this share of its kernels judged, a model's inside is known.
_ENOUGH = 0.95
_SIGMAS = 7
_PROFILED = 2**20


class Audit:
    """An `Auditor`, for the calls of one draw."""

    def __init__(
        self, pause: Callable[[], AbstractContextManager[None]] = nullcontext, compares_graphs: bool = True
    ) -> None:
        self._pause, self._compares_graphs = pause, compares_graphs
        self.runs_traced = False
        self.call = 0
        """The call that is being made, from 0."""
        self.judged = self.unjudged = 0
        self.not_compared: list[str] = []
        self.fault: str | None = None
        self.kernel: WrongKernel | None = None
        self.suspect: Recording | None = None
        """The first step that was wrong."""
        self.graph: WrongGraph | None = None
        self._kernel_call = self._graph_call = 0
        self._imprecise: tuple[Result, Place] | None = None
        self._explained: dict[Hashable, tuple[float, Outcome]] = {}
        self._layers: dict[tuple[str | None, bool], Layer] = {}
        self._pending: list[tuple[int, GraphCall]] = []

    @contextmanager
    def working(self) -> Iterator[None]:
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with ExitStack() as stack:
            for context in (self._pause(), _disable_current_modes(), torch.random.fork_rng(devices)):
                stack.enter_context(context)
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            for device in ("cpu", *["cuda"] * len(devices)):
                stack.enter_context(torch.autocast(device, enabled=False))
            # The model's own hooks, such as those of checkpointing, count the tensors that they are given.
            if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            try:
                yield
            except Exception as error:
                if poisons_device(error):
                    raise
                self.fault = self.fault or traceback.format_exc()

    def judge(self, step: Step, place: Place | None = None) -> Result:
        try:
            recording = record(step.function, step.inputs)
        except Exception as error:  # it is no operator that eager has
            if poisons_device(error):
                raise
            return skipped(summary(error))
        if [(y.shape, y.dtype) for y in recording.outputs] != [(y.shape, y.dtype) for y in step.outputs]:
            return skipped("its buffers are not its operators' results")
        if recording.random:
            return _as_sample(recording, step)
        return self.judge_recording(recording, step.outputs, step.names, place)

    def judge_recording(
        self,
        recording: Recording,
        got: Sequence[Tensor],
        names: Sequence[str],
        place: Place | None,
        kind: Hashable = None,
    ) -> Result:
        """Analysing an imprecise result is slow. For steps of one `kind`, it is done again only for a larger error."""
        judgement = Judgement(recording, got, names)
        outcome = judgement.outcome(known=self._explained.get(kind))
        if kind is not None and outcome.verdict == "imprecise" and judgement.left_error is not None:
            self._explained[kind] = judgement.left_error, outcome
        if outcome.verdict == "mismatch" and self.suspect is None:
            self.suspect = replace(recording, inputs=copies(recording.inputs))
        if place is not None and outcome.verdict in COMPARED:
            error = judgement.error
            # Eager's own result will do for a verdict. For the profile, f64 is better where it is cheap.
            wide = judgement.wide or (in_f64(recording) if recording.elements <= _PROFILED else "")
            if recording.elements <= _PROFILED or outcome.verdict != "match":
                pairs = zip(got, recording.outputs if isinstance(wide, str) else wide, strict=True)
                error = max(distance(y, wanted, y.dtype, anyway=True) or 0.0 for y, wanted in pairs)
            self._note(place, outcome, error)
        return outcome

    def _note(self, place: Place, result: Result, error: float) -> None:
        key = place.module, place.backward
        layer = self._layers.setdefault(key, Layer(module=key[0], backward=key[1], error=0.0, verdict="match"))
        is_finite = math.isfinite(error) and layer["error"] is not None
        layer["error"] = max(layer["error"] or 0.0, float(f"{error:.3g}")) if is_finite else None
        layer["verdict"] = max(layer["verdict"], result.verdict, key=VERDICTS.index)
        if result.verdict == "imprecise" and self._imprecise is None:
            self._imprecise = result, place

    def kernels_ran(self, judged: int, unjudged: int) -> None:
        self.judged, self.unjudged = self.judged + judged, self.unjudged + unjudged

    def kernel_is_wrong(self, describe: Callable[[], WrongKernel]) -> None:
        if self.kernel is None:
            self.kernel, self._kernel_call = describe(), self.call
            self._note(self.kernel.place, self.kernel.result, 0.0)

    def graph_will_run(self, graph: Graph) -> None:
        if not self._compares_graphs:
            self.not_compared.append("its values are special")
        elif any(
            isinstance(t, Tensor) and (type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__)
            for t in graph.inputs
        ):
            self.not_compared.append("an input is a tensor subclass")
        elif any(isinstance(t, Tensor) and (t.layout != torch.strided or t.is_nested) for t in graph.inputs):
            self.not_compared.append("an input is not dense")
        else:
            self._pending.append((self.call, GraphCall(graph)))

    @property
    def is_waiting(self) -> bool:
        return bool(self._pending)

    def compare_graphs(self, only_complete: bool = False) -> list[GraphCall]:
        """Returns the calls that it took. Those that are complete wait for no backward pass."""
        ready = [each for each in self._pending if not only_complete or each[1].graph.is_complete()]
        for entry in ready:
            self._pending.remove(entry)
            with self.working():
                self._compare(*entry)
        return [call for _, call in ready]

    def _compare(self, number: int, call: GraphCall) -> None:
        try:
            found = None if self.graph else call.compare()
        except NotCompared as why:
            self.not_compared.append(str(why))
        except Exception as error:  # an operator has no f64 kernel, or the graph has a part that only a compiler takes
            if poisons_device(error):
                raise
            self.not_compared.append(summary(error))
        else:
            if found is not None:
                self.graph, self._graph_call = found, number

    @property
    def doubt(self) -> str | None:
        """What keeps these two checks from vouching for all that the compiler did after tracing."""
        if self.not_compared:
            return f"a graph was not compared, since {self.not_compared[0]}"
        if self.judged < _ENOUGH * (self.judged + self.unjudged):
            return f"{self.unjudged:,} of {self.judged + self.unjudged:,} kernels were not judged"
        return None

    def finding(self) -> Outcome | None:
        """The worst that was found, with its place."""
        # Kernels are held to what their graph was compiled for, so a wrong graph may be why one is wrong.
        if self.kernel is not None and (self.graph is None or self._kernel_call < self._graph_call):
            kernel = self.kernel
            outcome = replace(
                Outcome(**vars(kernel.result)), reason=f"in the kernel {kernel.name}, {kernel.result.reason}"
            )
            outcome.code = kernel.code
            return placed(outcome, kernel.place, kernel.blame, self._kernel_call, kernel.name)
        if self.graph is not None:
            wrong = self.graph
            return placed(Outcome("mismatch", wrong.reason), wrong.place, wrong.blame, self._graph_call)
        if self._imprecise is not None:
            return placed(Outcome(**vars(self._imprecise[0])), self._imprecise[1], None, None)
        return None

    def fill(self, outcome: Outcome) -> None:
        outcome.kernels_judged, outcome.kernels_unjudged = self.judged, self.unjudged
        outcome.layers = list(self._layers.values()) or None


def placed(outcome: Outcome, place: Place, blame: Blame | None, call: int | None, kernel: str | None = None) -> Outcome:
    stage = None if blame is None or blame.stage == "unknown" else blame.stage
    number = None if call is None else call + 1
    where = Where(call=number, tensor=None, module=place.module, source=place.source, stage=stage, kernel=kernel)
    file, _, line = (place.source or "").rpartition(":")
    text = linecache.getline(file, int(line)).strip() if file else ""
    return replace(outcome, where=where, source_text=text or None, blame=blame)


def _as_sample(recording: Recording, step: Step) -> Outcome:
    """What comes from random numbers alone is then simply given, but it must have the mean that eager's has."""
    if any(isinstance(given, Tensor) and given.is_floating_point() for given in step.inputs):
        return skipped("it reads random numbers that are not stored")
    for name, got, wanted in zip(step.names, step.outputs, recording.outputs, strict=True):
        (theirs, mean), (ours, right) = (torch.var_mean(each.double(), correction=0) for each in (got, wanted))
        # A few values may all be alike by chance.
        slack = _SIGMAS * ((theirs + ours) / max(got.numel(), 1)).sqrt() + _SIGMAS**2 / max(got.numel(), 1)
        if got.numel() > 2**8 and not (mean - right).abs() <= slack:
            reason = f"{name} is a random sample with the mean {float(mean):.4g}; eager's has {float(right):.4g}"
            return Outcome("mismatch", reason, "distribution")
    return Outcome("match")
