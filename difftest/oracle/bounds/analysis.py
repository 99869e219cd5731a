"""Running error analysis: how far rounding may move each element of a call's results.

The call runs in f64, broken down into primitive operators. Each one's rule passes its operands' bounds on and adds its
own rounding. The inputs are exact, so cancellation earns slack only where something was rounded before it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from difftest.aten import bind, functional, traits
from difftest.aten.any_dtype import in_any_dtype
from difftest.aten.interpret import tensors_in, written_tensors
from difftest.aten.tables import Table, Trait
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import storage_of
from difftest.oracle.arithmetic import Precision
from difftest.oracle.bounds import (  # noqa: F401
    attention,
    distances,
    elementwise,
    escapes,
    experts,
    fp8,
    interpolation,
    opaque,
    overwrites,
    sums,
)
from difftest.oracle.bounds.formulas import FORMULAS
from difftest.oracle.bounds.operation import Operation, Rule
from difftest.oracle.exemptions import UNINITIALISED, UNSURE_INTEGER, Exemption
from difftest.oracle.ledger import OPEN, Ledger, flushing, merged, plus
from difftest.oracle.rules.latitude import is_unconstrained, latitude
from difftest.oracle.scans import any_of

_INDEX_ARGUMENTS = ("index", "indices", "offsets", "offset2bag", "repeats")
# torch's decomposition of this holds the square of its length in elements.
_QUADRATIC = Trait("cumprod")
# The result of a factorisation that is unique: its singular values or eigenvalues.
_SPECTRUM = Table({"_linalg_svd linalg_svd svd": 1, "_linalg_eigh linalg_eigh": 0})


def only_relabels(op: OpOverload) -> bool:
    """Whether the operator never copies. One such as reshape is a view only where it can be."""
    return (op.is_view or torch.Tag.inplace_view in op.tags) and not op._can_decompose()


def _rule(op: OpOverload) -> Rule | None:
    tables = (sums.RULES, interpolation.RULES, experts.RULES, overwrites.RULES)
    return next(filter(None, (table.get(op) for table in tables)), None) or elementwise.rule_for(op)


class Analysis(TorchDispatchMode):
    def __init__(self, ledger: Ledger, precision: Precision, exact_storages: Sequence[int]) -> None:
        super().__init__()
        self.ledger = ledger
        self.precision = precision
        self.exact_storages = exact_storages
        self.depth = 0
        self.has_sums = False
        self.rewritten = False
        """Whether the result came from a formula, and not from the operator's own kernel."""
        self.choices: list[tuple[Tensor, Tensor | None]] = []
        """If an exemption gave the call's first result a few right values: each of them, with its bound."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.apply(op, args, kwargs or {})

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self.depth += 1
        try:
            with self:
                yield
        finally:
            self.depth -= 1

    def apply(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call the operator, and record the bounds of whatever it returns or writes."""
        if op.namespace == "prims":
            with self:
                return op.impl_aten(*args, **kwargs)  # type: ignore[attr-defined]
        if only_relabels(op):
            return op(*args, **kwargs)
        arguments = bind(op, args, kwargs)
        targets = written_tensors(op, arguments)
        if is_unconstrained(op, arguments):
            return self._unconstrained(op, arguments, in_any_dtype(op)(*args, **kwargs), targets)
        if len(targets) == 1 and traits.is_in_place(op) and (pure := functional(op)) is not None:
            result = self.apply(pure, args, kwargs)
            targets[0].copy_(result)
            self.ledger.copy(targets[0], result)
            return targets[0]
        formula, rule = FORMULAS.get(op), _rule(op)
        self.has_sums |= bool(sums.RULES.get(op) or interpolation.RULES.get(op) or arguments.get("accumulate"))
        if formula is not None:
            with self._inside():
                result = formula(self, op, arguments)
            if result is not NotImplemented:
                self.rewritten = True
                return result
        if rule is None or targets:
            result = self._decompose(op, args, kwargs)
            if result is not NotImplemented:
                return result
        return self._primitive(opaque.perturbed if rule is None or targets else rule, op, args, kwargs, targets)

    def _unconstrained(self, op: OpOverload, arguments: dict[str, Any], result: Any, targets: list[Tensor]) -> Any:
        exemption, position = latitude(op, arguments), _SPECTRUM.get(op)
        assert exemption is not None
        for tensor in [*tensors_in(result), *targets]:
            if position is not None and tensor is result[position] and tensor.numel():
                self.ledger.set(tensor, self._spectrum_bound(tensors_in(list(arguments.values()))[0], tensor))
            else:
                self.ledger.leave_open(exemption, tensor, tensor.numel() > 0)
            if exemption is UNINITIALISED:
                storage_of(tensor).zero_()  # no verdict may depend on what the memory happened to hold
        return result

    def _spectrum_bound(self, matrix: Tensor, values: Tensor) -> Tensor:
        """By Weyl's inequality, no value moves by more than the norm of the matrix's error."""
        precision, known = self.precision, self.operand_bound(matrix)
        relative = precision.unit * precision.roundings[2] * (4 + max(matrix.shape[-2:]))
        bound = values.abs().amax(-1, keepdim=True) * relative + precision.smallest + precision.flush_below
        bound = bound if known is None else bound + 2 * known.sum((-2, -1))[..., None]
        return bound.nan_to_num(OPEN, OPEN)

    def admit(
        self, exemption: Exemption, tensor: Tensor, others: Sequence[Tensor], slack: Tensor | None = None
    ) -> None:
        """Make each of the others, within `slack`, as right as the tensor."""
        radius = self.ledger.radius(tensor)
        own = tensor.clone(), None if radius is None else radius.clone()
        others = [other for other in others if self.ledger.admit(exemption, tensor, other, slack)]
        if others and not self.depth:
            self.choices = (self.choices or [own]) + [(other, plus(own[1], slack)) for other in others]

    def _decompose(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        decomposition = decomposition_table.get(op) or (op.decompose if op._can_decompose() else None)
        if decomposition is None or self.depth > 16 or op in _QUADRATIC:
            return NotImplemented
        self.rewritten = True
        with self._inside():
            return decomposition(*args, **kwargs)

    def apply_opaque(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The same as `apply`, for a call that the operator's formula cannot take."""
        arguments = bind(op, args, kwargs)
        targets = written_tensors(op, arguments)
        return self._primitive(opaque.perturbed, op, args, kwargs, targets)

    def operand(self, tensor: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The tensor's radius and escapes, with what may happen to a value as it is read."""
        bound, escapes = self.ledger.radius(tensor), self.ledger.escapes(tensor)
        if bound is not None or self.precision.careless:
            bound, escapes = self.ledger.overflowing(tensor, bound, escapes, self.precision.largest)
        # No processor flushes f16 subnormals between the steps of one kernel.
        below = min(self.precision.flush_below, torch.finfo(torch.float32).tiny if self.depth else math.inf)
        bound = plus(bound, flushing(tensor, below))
        return bound if bound is not None and any_of(bound) else None, escapes

    def operand_bound(self, tensor: Tensor) -> Tensor | None:
        return merged(*self.operand(tensor))

    def _primitive(
        self, rule: Rule, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], targets: list[Tensor]
    ) -> Any:
        operation = Operation(op, args, kwargs, self, targets)
        results = operation.results
        is_map, is_sum = rule is elementwise.mapped, isinstance(rule, sums.Sum)
        if operation.escapes and not (
            (is_map or is_sum or rule is elementwise.moved) and escapes.can_follow(operation)
        ):
            operation.open_escapes()
        unsure_index = any(name in _INDEX_ARGUMENTS for name, _ in operation.bounds)
        tensors = [*results, *operation.operands.values()]
        is_exact = not operation.bounds and not any(is_inexact(tensor.dtype) for tensor in tensors)
        bounds: list[Tensor | None]
        if self.ledger.grants(UNSURE_INTEGER, unsure_index):
            bounds = [torch.full_like(result, OPEN, dtype=torch.float64) for result in results]
        elif is_exact and not (overwrites.RULES.get(op) or interpolation.RULES.get(op)):
            bounds = list(sums.integer_overflow(operation))
        else:
            bounds = list(rule(operation))
        if operation.escapes:
            escapes.follow(operation, bounds, is_map, is_sum)
        for target, result in zip(targets, results[len(results) - len(targets) :], strict=True):
            target.copy_(result)
        made = [*results[: len(results) - len(targets)], *targets]
        for position, (tensor, bound) in enumerate(zip(made, bounds, strict=True)):
            self.ledger.set(tensor, bound, operation.result_escapes.get(position))
        for each in operation.alternatives:
            self.admit(each.exemption, made[each.position], each.others, each.slack)
        if any(each.position or not each.is_complete for each in operation.alternatives):
            self.choices = []
        return operation.returned
