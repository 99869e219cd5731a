"""The eager worker's further duties: planning a case, drawing its inputs and computing its reference."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from difftest.aten import InvalidCall, execute
from difftest.backend.failures import poisons_device, summary
from difftest.inputs import Draw, NotRunnable, copy_of, draw, draws, validate
from difftest.oracle.expected import Observation
from difftest.oracle.judge import weaknesses
from difftest.oracle.reference import memory_needed, reference
from difftest.program import Program
from difftest.results.outcomes import Outcome, Plan, Poisoned, Source, failure
from difftest.worker.service import BackendRaised, ReferenceDraw, Service
from difftest.worker.tensor_files import load, save


class BaselineService(Service):
    _observed: tuple[Draw, list[Tensor], Observation | None] | None = None

    def problems(self, programs: Sequence[Program]) -> list[str | None]:
        """For each program, why the installed torch cannot call it."""

        def problem(program: Program) -> str | None:
            try:
                validate(program)
            except InvalidCall as error:
                return str(error)
            return None

        return [problem(program) for program in programs]

    def invoke(self, module: str, function: str, *args: Any) -> Any:
        """Do some work of the coordinator's that needs torch, or that may crash."""
        with self.own_work():
            return getattr(importlib.import_module(module), function)(*args)

    def plan(self, program: Program) -> Plan:
        """Allocates no tensor."""
        try:
            prepared = self.prepared(program)
        except (NotRunnable, InvalidCall) as error:
            return Plan(refusal=str(error))
        dense = prepared.dense()
        facts = {"ran_as": prepared.ran_as(), "scaled": prepared.scaled, "elements": prepared.elements}
        counts = {profile: len(draws(prepared.program, profile)) for profile in self.settings.values}
        memory = memory_needed(dense.program, dense.nbytes)
        plan = Plan(counts, memory, facts | {"budget": self.budget})
        if self.device == "cuda" and memory > (room := torch.cuda.mem_get_info()[1]):
            plan.refusal = (
                f"too large: checking it needs about {memory / 2**30:,.1f} GiB, and the GPU has {room / 2**30:,.1f}"
            )
        return plan

    def release(self) -> None:
        self._observed = None
        super().release()

    def _drawn(self, program: Program, source: Source) -> tuple[Draw, list[Tensor]]:
        if isinstance(source, Path):
            return Draw("normal", "ordinary"), [copy_of(tensor) for tensor in load(source)]
        profile, index = source
        runnable = self.prepared(program).program
        which = draws(runnable, profile)[index]
        with self.own_work():
            return which, draw(runnable, self.settings.seed, which)

    def intermediates(self, program: Program, inputs: Path, path: Path) -> None:
        """Save what each call gives in eager, before any later call writes to it."""
        results = []

        def kept(tensor: Tensor) -> Tensor | None:
            return copy_of(tensor.resolve_conj().resolve_neg(), "cpu") if tensor.layout == torch.strided else None

        def step(index: int, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
            result = op(*args, **kwargs)
            results.append(tree_map_only(Tensor, kept, result))
            return result

        execute(program, self.copies(load(inputs)), self.device, step)
        save(results, path)

    def run_eager(self, program: Program, source: Source) -> Outcome | None:
        """Run eager on a draw, and keep what it gives for `expect`. Returns only a failure."""
        prepared = self.prepared(program)
        self._observed = None
        which, inputs = self._drawn(program, source)
        try:
            self._observed = (which, inputs, self.observe(prepared, inputs))
        except BackendRaised as raised:
            self._observed = (which, inputs, None)
            return self.failed(prepared, raised)
        return None

    def expect(self, program: Program, source: Source, path: Path | None) -> Outcome | None:
        """Compute the draw's reference, and save it for the other backends.

        Returns eager's verdict if eager ran, or a `skipped` one if there is no reference.
        """
        prepared = self.prepared(program)
        which, inputs, seen = self._observed or (*self._drawn(program, source), None)
        self._observed = None
        dtypes = [getattr(output, "dtype", torch.float32) for output in seen.outputs] if seen else []
        try:
            with self.own_work():
                expected = reference(prepared.dense().program, inputs, self.device, dtypes)
        except (RuntimeError, MemoryError) as error:
            if poisons_device(error):
                raise Poisoned(summary(error)) from None
            return failure("skipped", f"no reference: eager cannot run the program in f64: {summary(error)}")
        drawn = ReferenceDraw(which, expected, seen)
        if path is not None:
            save(drawn, path)
        if seen is None:
            return None
        outcome = self.judged(prepared, seen, drawn)
        outcome.fields |= dict.fromkeys(("max_abs", "max_rel", "max_ulp"), 0.0)
        with self.own_work():
            outcome.weaknesses = frozenset(weaknesses(expected))
        return outcome
