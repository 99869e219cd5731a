"""The eager worker's further duties: planning a case, drawing its inputs and computing its reference."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from difftest.aten import InvalidCall
from difftest.backend.failures import is_transient, poisons_device, summary
from difftest.backend.protocol import Backend
from difftest.inputs import Draw, NotRunnable, Prepared, copies, draw_calls, draws, validate
from difftest.inputs.asserts import checked_operands
from difftest.inputs.domains import is_inexact
from difftest.inputs.preparing import nbytes_of
from difftest.oracle.expected import Observation
from difftest.oracle.judge import power, weaknesses
from difftest.oracle.reference import memory_needed, reference_of_call
from difftest.program import Program
from difftest.results.outcomes import Outcome, Poisoned, skipped
from difftest.results.records import Way
from difftest.sources.notation import Inexpressible
from difftest.worker.compilation import Compilation
from difftest.worker.harness import BackendRaised, Harness
from difftest.worker.plan import Plan, Source
from difftest.worker.reference_draw import ReferenceCall, ReferenceDraw
from difftest.worker.service import Service
from difftest.worker.sharing import Sharer
from difftest.worker.tensor_files import load

# A backward pass computes about twice as much again, and the reference holds it all.
_TRAINING = 3


@dataclass
class _Observed:
    which: Draw
    tensors: list[list[Tensor]]
    """For each call."""
    seen: dict[int, Observation]


class Baseline(Service):
    def __init__(self, backend: Backend, harness: Harness) -> None:
        super().__init__(backend, harness)
        self._observed: _Observed | None = None
        self._sharer = Sharer()

    def problem(self, program: Program) -> str | None:
        try:
            validate(program)
        except InvalidCall as error:
            return str(error)
        return None

    def plan(self, program: Program, resized: bool) -> Plan:
        try:
            prepared = self.prepared(program)
        except (NotRunnable, InvalidCall) as error:
            return Plan(refusal=str(error))
        dense = prepared.dense()
        counts = {profile: len(draws(prepared.program, profile)) for profile in self.settings.values}
        whole = dense.resized.program if resized else dense.program
        calls = [whole.at(number).inlined() for number in range(1, whole.times_called)]
        memory = memory_needed(dense.program, dense.nbytes) + sum(
            memory_needed(call, nbytes_of(call)) for call in calls
        )
        memory *= _TRAINING if program.mode == "train" else 1
        plan = Plan(counts, memory, prepared.ran_as(), prepared.scaled, prepared.elements, self.harness.budget)
        plan.prepared = pickle.dumps(prepared)
        if self.harness.device == "cuda" and memory > (room := self.harness.device_memory()[1]):
            plan.refusal = (
                f"too large: checking it needs about {memory / 2**30:,.1f} GiB, and the GPU has {room / 2**30:,.1f}"
            )
        return plan

    def release(self) -> None:
        self._observed = None
        self._sharer.release()
        super().release()

    def _drawn(self, prepared: Prepared, source: Source) -> _Observed:
        if isinstance(source, Path):
            return _Observed(Draw("normal", "ordinary"), [copies(inputs) for inputs in load(source)], {})
        profile, index = source
        which = draws(prepared.program, profile)[index]
        with self.harness.own_work():
            return _Observed(which, draw_calls(prepared.program, self.settings.seed, which, self.harness.device), {})

    def _complete(self, whole: Program, observed: _Observed, number: int) -> list[Tensor]:
        """The call's tensors, with its cotangents from now on."""
        if len(observed.tensors[number]) == len(whole.inputs):
            observed.tensors[number] = self.with_cotangents(whole.at(number), observed.tensors[number])
        return observed.tensors[number]

    def run_eager(self, program: Program, source: Source, resized: bool) -> Outcome | None:
        prepared = self.prepared(program)
        whole = prepared.resized if resized else prepared
        self._observed = None
        self._sharer.release()
        observed = self._observed = self._drawn(whole, source)
        own = self.compilation(prepared)
        further = Compilation(self.harness, whole.program, self.backend.compile, self.features)
        for number in range(whole.program.times_called):
            is_own = number < prepared.program.times_called
            try:
                with checked_operands(whole.program, self.harness.device):
                    tensors = self._complete(whole.program, observed, number)
                    observed.seen[number] = (own if is_own else further).observe(number, tensors)
            except BackendRaised as raised:
                # A size that difftest chose, and that eager rejects, is left out.
                if is_own:
                    self.locate(raised.outcome, prepared.program, number)
                    return self.with_facts(prepared, raised.outcome)
        return None

    def expect(
        self, program: Program, source: Source, path: Path | None, resized: bool, way: Way = "file"
    ) -> Outcome | None:
        prepared = self.prepared(program)
        whole = prepared.resized if resized else prepared
        observed, self._observed = self._observed or self._drawn(whole, source), None
        count, calls = prepared.program.times_called, []
        for number in sorted({*range(count), *observed.seen}):
            found = self._reference(whole.dense().program, observed, number)
            if isinstance(found, ReferenceCall):
                calls.append(found)
            elif number < count:
                return found
        drawn = ReferenceDraw(observed.which, calls)
        judged = [(call, self.judged(call.eager, call)) for call in calls[:count] if call.eager is not None]
        for call, each in judged:
            call.eager_ulp = each.ref_max_ulp if each.verdict == "match" else None
        if path is not None:  # now, so that the other workers get what judging eager has worked out
            self._sharer.share(drawn, path, way, self.harness.room())
        if len(judged) < count:
            return None
        outcome = self.concluded(prepared, drawn, judged)
        outcome.max_abs = outcome.max_rel = outcome.max_ulp = 0.0
        with self.harness.own_work():
            outcome.weaknesses = frozenset(set.intersection(*(weaknesses(call.reference) for call in calls[:count])))
        return outcome

    def _reference(self, whole: Program, observed: _Observed, number: int) -> ReferenceCall | Outcome:
        seen = observed.seen.get(number)
        dtypes = [getattr(output, "dtype", torch.float32) for output in seen.outputs] if seen else []
        try:
            tensors = self._complete(whole, observed, number)
            with self.harness.own_work():
                expected = reference_of_call(whole.at(number), tensors, self.harness.device, dtypes)
                power(expected)  # once, for all the workers
        except BackendRaised as raised:
            return raised.outcome
        except Inexpressible as error:
            return skipped(f"no reference: a program cannot hold eager's backward pass, since {error}")
        except (RuntimeError, MemoryError) as error:
            if poisons_device(error):
                raise Poisoned(summary(error)) from None
            reason = f"no reference: eager cannot run the program in f64: {summary(error)}"
            return skipped(reason, transient=is_transient(error))
        if whole.mode == "train" and not any(is_inexact(output.dtype) for output in expected.outputs):
            return skipped("nothing to train: no output can have a gradient")
        return ReferenceCall(number, tensors, expected, seen)
