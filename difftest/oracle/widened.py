"""A program run in f64 on the same bits, with a bound beside every value."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.utils._pytree import tree_map
from torch.utils.weak import WeakIdKeyDictionary

from difftest.aten import bind, execute, flatten, written
from difftest.aten.shapes import Shapes
from difftest.aten.tables import base_name
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import copy_of
from difftest.oracle import latitude
from difftest.oracle.analysis import Analysis
from difftest.oracle.arithmetic import Arithmetic, Precision, all_finite, compared_as, precision, ulp, widened
from difftest.oracle.elementwise import is_elementwise
from difftest.oracle.errors import NOT_FINITE, OPEN, Ledger, distance, flushing, open_on_overflow, plus, rounding
from difftest.oracle.expected import Expected, Positions, Reference, Statistics, TensorRule, Unordered
from difftest.oracle.positions import distribution, positions, unsure
from difftest.program import Program

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_STATISTICS = (*latitude.STATISTICS.ops.split(), "var", "std", "var_mean", "std_mean", "_softmax", "_log_softmax")


@contextmanager
def _f64_by_default(device: torch.device) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            yield
    finally:
        torch.set_default_dtype(before)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(value) if isinstance(leaf, Tensor)]


class WidenedRun:
    def __init__(
        self, program: Program, shapes: Shapes, arithmetic: Arithmetic, dtypes: Mapping[str, torch.dtype]
    ) -> None:
        """`dtypes` has the dtypes that eager gave, by name; meta kernels tell the others."""
        self._program, self._shapes, self._arithmetic, self._named = program, shapes, arithmetic, dtypes
        self._ledger = Ledger()
        self._stored_as = WeakIdKeyDictionary()
        self._rules: list[tuple[Tensor, int, TensorRule]] = []
        self._input_storages: list[int] = []
        self._written: set[int] = set()
        self._has_sums = False

    def run(self, inputs: Sequence[Tensor], device: torch.device) -> Reference:
        wide = [copy_of(tensor, device, widened(tensor.dtype)) for tensor in inputs]
        # A call such as unsqueeze_ changes its operand's shape; these views keep the declared ones.
        views = [tensor.detach() for tensor in wide]
        for tensor, given in zip(wide, inputs, strict=True):
            self._stored_as[tensor.untyped_storage()] = given.dtype
        self._input_storages = [tensor.untyped_storage().data_ptr() for tensor in wide]
        with _f64_by_default(device):
            names = execute(self._program, wide, device, self._call)
            outputs = [torch.as_tensor(names[name], device=device) for name in self._program.outputs]
        changed = {n: view for n, view in enumerate(views) if self._input_storages[n] in self._written and view.numel()}
        return Reference(
            self._program,
            list(inputs),
            [self._expected(tensor) for tensor in outputs],
            {n: self._expected(view) for n, view in changed.items()},
            self._has_sums,
        )

    def _dtype(self, tensor: Tensor) -> torch.dtype:
        """The dtype that the value has when the program runs as recorded."""
        stored: torch.dtype = self._stored_as.get(tensor.untyped_storage(), tensor.dtype)
        if stored.is_complex != tensor.is_complex():
            return stored.to_complex() if tensor.is_complex() else stored.to_real()
        return stored

    def _expected(self, tensor: Tensor) -> Expected:
        dtype, bound = self._dtype(tensor), self._ledger.get(tensor)
        rules = [rule for seen, version, rule in self._rules if seen.is_set_to(tensor) and seen._version == version]
        if bound is not None and len(self._program.calls) == 1 and dtype.is_floating_point and self._has_sums:
            # Whatever overflowed on the way, a sum that does not fit cannot come out finite.
            size = tensor.abs()
            beyond = (bound == OPEN) & size.isfinite() & (size > 4 * torch.finfo(dtype).max)
            bound = bound.masked_fill(beyond, NOT_FINITE) if beyond.any() else bound
        if bound is not None:
            bound = None if rules and isinstance(rules[-1], Positions) else _compact(bound, dtype)
        value = tensor.resolve_conj().resolve_neg().to(compared_as(dtype))
        return Expected(value, bound, dtype, rules[-1] if rules else None)

    def _call(self, index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if str(op) == "aten.view.dtype":
            return self._reinterpreted(*args, **kwargs)
        args, kwargs = tree_map(lambda v: widened(v) if isinstance(v, torch.dtype) else v, (args, kwargs))
        if base_name(op) in ("_softmax", "_log_softmax"):
            args, kwargs = list((bind(op, args, kwargs) | {"half_to_float": False}).values()), {}
        if (op.is_view or torch.Tag.inplace_view in op.tags) and not op._can_decompose():
            return op(*args, **kwargs)
        arguments = bind(op, args, kwargs)
        operands = _tensors(list(arguments.values()))
        for tensor in operands:
            if is_inexact(tensor.dtype) and (bound := self._ledger.get(tensor)) is not None:
                self._ledger.set(tensor, open_on_overflow(tensor, bound.clone(), torch.finfo(self._dtype(tensor)).max))
        declared = [getattr(meta, "dtype", None) for meta in flatten(self._shapes.steps[index].result)]
        floats = [d for d in [*declared, *(self._dtype(t) for t in operands if t.dim())] if d and is_inexact(d)]
        floats = floats or [self._dtype(t) for t in operands if is_inexact(t.dtype)] or [torch.float32]
        narrowest = max(floats, key=lambda dtype: torch.finfo(dtype).eps)
        limits = precision(self._arithmetic, narrowest)
        alternative = None
        if is_elementwise(op):
            rounded = self._in_common_dtype(op, args, kwargs, declared[0])
            if rounded is not None and base_name(op) in _COMPARISONS and len(operands) == 1 and not limits.careless:
                args, kwargs = rounded
            elif rounded is not None:
                alternative = op(*tree_map(self._own_copy, rounded[0]), **rounded[1])
        if base_name(op) in _STATISTICS:
            # A narrow sum inside these would make the bounds so wide that they excused anything.
            limits = replace(limits, sum_unit=limits.fine_unit if limits.fine_unit > 2**-30 else limits.sum_unit)
        if limits.careless and "_norm" in base_name(op):
            # A formula that multiplies its operands before it normalises them overflows much earlier.
            root = torch.finfo(torch.promote_types(narrowest, torch.float32)).max ** 0.5 / 4
            for tensor in operands:
                self._ledger.set(tensor, open_on_overflow(tensor, self._ledger.get(tensor), root))
        result, bounds = self._analysed(op, args, kwargs, limits)
        targets = _tensors([arguments[name] for name in written(op, arguments)])
        self._written |= {tensor.untyped_storage().data_ptr() for tensor in targets}
        leaves, names = flatten(result), self._program.calls[index].names
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and leaf.untyped_storage() not in self._stored_as:
                named = self._named.get(names[position]) if len(names) == len(leaves) else None
                known = named or (declared[position] if len(declared) == len(leaves) else None)
                fallback = leaf.dtype if not is_inexact(leaf.dtype) else narrowest
                self._stored_as[leaf.untyped_storage()] = (
                    known if known and is_inexact(known) == is_inexact(leaf.dtype) else fallback
                )
        for tensor, bound in bounds:
            if alternative is not None:
                bound = plus(bound, distance(alternative, tensor))
            bound = plus(bound, flushing(tensor, limits.flush_below))
            self._ledger.set(tensor, _after_storing(tensor, bound, self._dtype(tensor)))
        self._note_latitude(index, op, arguments, _tensors(result))
        return result

    def _own_copy(self, value: Any) -> Any:
        return value.clone() if isinstance(value, Tensor) else value

    def _analysed(
        self, op: OpOverload, args: list[Any], kwargs: dict[str, Any], limits: Precision
    ) -> tuple[Any, list[tuple[Tensor, Tensor | None]]]:
        """The operator's own result, and the bound of each tensor that it made or wrote."""
        arguments = bind(op, args, kwargs)
        targets = _tensors([arguments[name] for name in written(op, arguments)])
        copies = {id(tensor): self._ledger.clone(tensor) for tensor in targets}
        trial_args, trial_kwargs = tree_map(lambda value: copies.get(id(value), value), (args, kwargs))
        analysis = Analysis(self._ledger, limits, self._input_storages)
        sees_nan = _nan_in_gradient(op, arguments)
        try:
            modelled = analysis.apply(op, trial_args, trial_kwargs)
        except Exception:
            op(*args, **kwargs)  # an invalid call raises here, in the kernel's own words
            modelled = analysis.apply_opaque(op, trial_args, trial_kwargs)
        self._has_sums |= analysis.has_sums
        result = op(*args, **kwargs) if analysis.rewritten or targets else modelled
        operands = {tensor.untyped_storage().data_ptr() for tensor in _tensors(list(arguments.values()))}
        pairs = [(target, copies[id(target)]) for target in targets] + [
            (real, model)
            for real, model in zip(flatten(result), flatten(modelled), strict=False)
            if isinstance(real, Tensor) and real.untyped_storage().data_ptr() not in operands
        ]
        bounds: list[tuple[Tensor, Tensor | None]] = []
        for real, model in pairs:
            if not isinstance(model, Tensor) or model.numel() != real.numel():
                bounds.append((real, rounding(real.double(), 16 * limits.unit, limits.smallest)))
                continue
            bound = self._ledger.get(model)
            bound = None if bound is None else bound.reshape(real.shape).clone()
            if analysis.rewritten and is_inexact(real.dtype):
                bound = _reconciled(real, model.reshape(real.shape), bound, limits, not is_elementwise(op))
            if sees_nan is not None:
                bound = plus(bound, torch.where(sees_nan, OPEN, 0.0).double())
            bounds.append((real, bound))
        return result, bounds

    def _in_common_dtype(
        self, op: OpOverload, args: list[Any], kwargs: dict[str, Any], result: torch.dtype | None
    ) -> tuple[list[Any], dict[str, Any]] | None:
        """The arguments rounded to the dtype in which the call computes, if that changes any.

        Comparing with a number must round it so, or eq(x, 0.1) would never hold. Elsewhere a kernel may skip the cast.
        """
        numbers = [value for value in args if isinstance(value, Tensor | int | float)]
        stand_ins = [
            torch.empty([1] * min(value.dim(), 1), dtype=self._dtype(value)) if isinstance(value, Tensor) else value
            for value in numbers
        ]
        common = elementwise_dtypes(*stand_ins, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]
        if not any(isinstance(value, Tensor) and is_inexact(value.dtype) for value in numbers):
            # The default dtype is f64 only while the reference runs.
            common = (
                result if result and result.is_floating_point else torch.float32 if common.is_floating_point else common
            )
        if not common.is_floating_point:
            return None
        changed = False

        def rounded(value: Any) -> Any:
            nonlocal changed
            if isinstance(value, Tensor) and value.dtype != torch.bool and self._dtype(value) != common:
                narrow = value.to(common).double()
                if not torch.equal(narrow, value.double()):
                    self._ledger.set(narrow, self._ledger.get(value))
                    changed, value = True, narrow
            elif type(value) in (int, float):
                number = torch.tensor(float(value)).to(common).item()
                if number != value and value == value:
                    changed, value = True, number
            return value

        values = tree_map(rounded, (args, kwargs))
        return values if changed else None

    def _reinterpreted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """The bits as recorded, read as another dtype. They are known only if the value is exact."""
        result = tensor.to(self._dtype(tensor)).view(dtype).to(widened(dtype), copy=True)
        self._stored_as[result.untyped_storage()] = dtype
        bound = self._ledger.get(tensor)
        self._ledger.set(result, OPEN if bound is not None and bound.any() else None)
        return result

    def _note_latitude(self, index: int, op: OpOverload, arguments: dict[str, Any], results: list[Tensor]) -> None:
        rule = latitude.latitude(op, arguments)
        if rule is latitude.RANDOM:
            self._rules += [(t, t._version, distribution(op, arguments)) for t in results]
        elif rule is latitude.STATISTICS:
            self._rules += [(t, t._version, Statistics()) for t in results[1:] if self._dtype(t).itemsize == 2]
        elif rule in (latitude.TIES, latitude.FIRST_OF_TIES) and results[-1].numel():
            indices = results[-1]
            bound = Analysis(self._ledger, precision(self._arithmetic, torch.float32), ()).operand_bound(
                arguments["self"]
            )
            if rule is latitude.FIRST_OF_TIES and bound is None:
                return
            found = positions(op, arguments, indices, bound)
            self._rules.append((indices, indices._version, found))
            if not found.ordered:
                self._rules.append((results[0], results[0]._version, Unordered(found.dim)))
            later = {name for call in self._program.calls[index + 1 :] for name in call.uses}
            if later & set(self._program.calls[index].names):
                self._ledger.set(indices, unsure(found, indices))
                if not found.ordered:
                    self._ledger.set(results[0], OPEN)


def _nan_in_gradient(op: OpOverload, arguments: dict[str, Any]) -> Tensor | None:
    """Where an activation's gradient is taken at NaN. Which branch applies there differs even within one kernel."""
    if not (is_elementwise(op) and base_name(op).endswith("_backward")):
        return None
    point = _tensors(list(arguments.values()))[-1]
    return None if all_finite(point) else point.isnan()


def _reconciled(real: Tensor, model: Tensor, bound: Tensor | None, limits: Precision, mixes: bool) -> Tensor | None:
    """The bound for the operator's own result, from that of its formula."""
    if all_finite(real) and all_finite(model):
        return bound
    bound = torch.zeros_like(real, dtype=torch.float64) if bound is None else bound
    known = torch.where(model.isfinite(), bound, rounding(real, 16 * limits.unit, 0.0))
    loose = torch.where(model.isfinite() | (bound == 0), NOT_FINITE if mixes else 0.0, NOT_FINITE)
    return torch.where(bound == OPEN, OPEN, torch.where(real.isfinite(), known, loose))


def _after_storing(value: Tensor, bound: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Rounding a result to its dtype is right, and so is fusing it into the next call unrounded."""
    if not is_inexact(dtype):
        return bound
    if bound is None:
        lost = (value.to(dtype).to(value.dtype) - value).abs().nan_to_num_(0.0, 0.0)
        return lost if lost.any() else None
    size = value.abs()
    inexact = (bound > 0) | (value.to(dtype).to(value.dtype) != value)
    return bound + torch.where(inexact & size.isfinite(), ulp(size + bound, dtype) / 2, 0.0)


def _compact(bound: Tensor, dtype: torch.dtype) -> Tensor:
    """The bound in few bytes, rounded up. A bound needs range, not digits."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return bound.clone()
    small = torch.bfloat16 if dtype == torch.float16 else torch.float32
    limits = torch.finfo(small)
    padded = (bound * (1 + limits.eps)).clamp_(limits.tiny * limits.eps, limits.max)
    return torch.where((bound == 0) | (bound == OPEN), bound, padded).to(small)
