"""A program run in f64 on the same bits, with a bound beside every value."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils.weak import WeakIdKeyDictionary

from difftest.aten import bind, execute, flatten, resolve, traits
from difftest.aten.interpret import tensors_in, written_tensors
from difftest.aten.shapes import Shapes
from difftest.aten.tables import Trait
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import copies
from difftest.oracle.arithmetic import Arithmetic, Precision, compared_as, precision, ulp, widened
from difftest.oracle.bounds.analysis import Analysis, only_relabels
from difftest.oracle.bounds.calls import bounded_call
from difftest.oracle.expected import Expected, Positions, Reference, Statistics, TensorRule, Unordered
from difftest.oracle.ledger import OPEN, Ledger, distance, flushing, open_on_overflow, plus, unspecified_bits
from difftest.oracle.reference.f64_arguments import as_recorded, first_cast, widen
from difftest.oracle.rules import latitude
from difftest.oracle.rules.positions import distribution, positions, unsure
from difftest.program import Program

# BLAS may multiply an operand by alpha, and not the sum.
_SCALED_PRODUCTS = Trait("addmm addmv addbmm baddbmm")
# These overflow even in the reference, and a compiler that cancels them against a later logarithm does not.
_EXPONENTIALS = Trait("exp exp2 expm1")
# A 16-bit sum inside these would make the bounds so wide that they excused anything.
_STATISTICS = Trait(
    f"{latitude.STATISTICS.ops} var std var_mean std_mean _softmax _log_softmax _safe_softmax _fused_rms_norm "
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"
)
# A norm that multiplies its operands before it normalises them overflows much earlier than its formula does.
_NORMS = Trait("*_norm*")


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


class F64Run:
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
        self._same_bits: list[list[Tensor]] = []
        self._numbers: dict[str, Tensor] = {}
        """Python numbers that were read from a tensor, as tensors that have its bound."""
        self._has_sums = False

    def run(self, inputs: Sequence[Tensor], device: torch.device) -> Reference:
        wide = copies(inputs, device, widened)
        # A call such as unsqueeze_ changes its operand's shape; these views keep the declared ones.
        views = [tensor.detach() for tensor in wide]
        for tensor, given in zip(wide, inputs, strict=True):
            self._stored_as[tensor.untyped_storage()] = given.dtype
        self._input_storages = [tensor.untyped_storage().data_ptr() for tensor in wide]
        with _f64_by_default(device):
            names = execute(self._program, wide, device, self._call)
            leaves = flatten([self._numbers.get(name, names[name]) for name in self._program.outputs])
            outputs = [torch.as_tensor(leaf, device=device) for leaf in leaves if leaf is not None]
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
        if bound is not None:
            bound = None if rules and isinstance(rules[-1], Positions) else _compact(bound, dtype)
        value = tensor.resolve_conj().resolve_neg().to(compared_as(dtype))
        return Expected(value, bound, dtype, rules[-1] if rules else None)

    def _call(self, index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.view.dtype:
            return self._reinterpreted(*args, **kwargs)
        declared = [getattr(meta, "dtype", None) for meta in flatten(self._shapes.steps[index].result)] or [None]
        cast = first_cast(op, (args, kwargs))
        if cast is not None and cast != self._dtype(args[0]):
            args = [self._cast(args[0], cast), *args[1:]]
        (args, kwargs), alternatives = widen(op, (args, kwargs), self._dtype, declared[0])
        if only_relabels(op):
            return op(*args, **kwargs)
        arguments = bind(op, args, kwargs)
        operands = tensors_in(list(arguments.values()))
        narrowest = self._narrowest(declared, operands)
        limits = self._limits(op, narrowest)
        self._allow_overflow(op, operands, arguments.get("alpha"), limits, narrowest)
        analysis = Analysis(self._ledger, limits, [each for each in self._input_storages if each not in self._written])
        may_cancel = args[0].isfinite() if op in _EXPONENTIALS and self._is_read_later(index) else None
        chosen = as_recorded(op, (args, kwargs), self._dtype)
        result, bounds = bounded_call(analysis, op, args, kwargs)
        if chosen is not None:
            result.copy_(chosen)
        if isinstance(result, float) and op in traits.READS_A_NUMBER:
            number = self._numbers[self._program.calls[index].names[0]] = args[0].reshape(()).clone()
            bound = analysis.operand_bound(args[0])
            self._ledger.set(number, None if bound is None else bound.reshape(()))
        self._has_sums |= analysis.has_sums
        self._written |= {tensor.untyped_storage().data_ptr() for tensor in written_tensors(op, arguments)}
        self._note_dtypes(self._program.calls[index].names, flatten(result), declared, narrowest)
        # An output may be one more ULP off, and a later call may pass that error on to a finer dtype.
        ulps = 1.5 if limits.careless and self._is_read_later(index) else 0.5
        for tensor, bound in bounds:
            if alternatives:
                bound = plus(bound, functools.reduce(torch.maximum, (distance(each, tensor) for each in alternatives)))
            bound = plus(bound, flushing(tensor, limits.flush_below))
            self._ledger.set(tensor, _after_storing(tensor, bound, self._dtype(tensor), ulps))
        if may_cancel is not None:
            self._ledger.leave_open(result, may_cancel & result.isinf())
        self._open_other_dtypes(written_tensors(op, arguments))
        self._note_latitude(index, analysis, op, arguments, tensors_in(result))
        return result

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        analysis = Analysis(self._ledger, precision(self._arithmetic, self._narrowest([dtype], [tensor])), [])
        result: Tensor = analysis.apply(torch.ops.aten._to_copy.default, [tensor], {"dtype": widened(dtype)})
        self._stored_as[result.untyped_storage()] = dtype
        if is_inexact(dtype):
            bound = _after_storing(result, self._ledger.get(result), dtype)
            self._ledger.set(result, open_on_overflow(result, bound, torch.finfo(dtype).max))
        return result

    def _is_read_later(self, index: int) -> bool:
        call, *rest = self._program.calls[index:]
        later = {name for each in rest for name in each.uses}
        # What is written in place can be read under the name of any view.
        return bool(later if resolve(call.op)._schema.is_mutable else later & set(call.names))

    def _narrowest(self, results: list[torch.dtype | None], operands: list[Tensor]) -> torch.dtype:
        """The floating dtype that sets the call's precision. As in type promotion, 0-d operands count last."""
        ranked = [*results, *(self._dtype(t) for t in operands if t.dim())], [self._dtype(t) for t in operands]
        for dtypes in ranked:
            if floats := [dtype for dtype in dtypes if dtype and is_inexact(dtype)]:
                return max(floats, key=lambda dtype: torch.finfo(dtype).eps)
        return torch.float32

    def _limits(self, op: OpOverload, dtype: torch.dtype) -> Precision:
        limits = precision(self._arithmetic, dtype)
        if op in _STATISTICS and torch.finfo(dtype).bits < 64:
            return replace(limits, sum_unit=limits.fine_unit)
        if op in traits.CASTS:
            # A cast has no intermediate to overflow: what does not fit must become infinite.
            return replace(limits, largest=math.inf)
        return limits

    def _allow_overflow(
        self, op: OpOverload, operands: list[Tensor], alpha: Any, limits: Precision, dtype: torch.dtype
    ) -> None:
        early = limits.careless and op in _NORMS
        root = torch.finfo(torch.promote_types(dtype, torch.float32)).max ** 0.5 / 4 if early else math.inf
        if limits.careless and op in _SCALED_PRODUCTS and abs(alpha) > 1:
            early, root = True, torch.finfo(dtype).max / abs(alpha)
        for tensor in operands:
            bound = self._ledger.get(tensor)
            if is_inexact(tensor.dtype) and (early or bound is not None):
                largest = min(root, torch.finfo(self._dtype(tensor)).max)
                self._ledger.set(tensor, open_on_overflow(tensor, None if bound is None else bound.clone(), largest))

    def _note_dtypes(
        self, names: Sequence[str], results: list[Any], declared: list[torch.dtype | None], narrowest: torch.dtype
    ) -> None:
        for position, result in enumerate(results):
            if isinstance(result, Tensor) and result.untyped_storage() not in self._stored_as:
                known = self._named.get(names[position]) if len(names) == len(results) else None
                known = known or (declared[position] if len(declared) == len(results) else None)
                if known is None or is_inexact(known) != is_inexact(result.dtype):
                    known = narrowest if is_inexact(result.dtype) else result.dtype
                self._stored_as[result.untyped_storage()] = known

    def _reinterpreted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """The bits as recorded, read as another dtype. They are known only if the value is exact."""
        recorded = tensor.to(self._dtype(tensor))
        result = recorded.view(dtype).to(widened(dtype), copy=True)
        self._stored_as[result.untyped_storage()] = dtype
        bound = self._ledger.get(tensor)
        if bound is not None and bound.any():
            self._ledger.set(result, OPEN)
        elif not self._is_as_drawn(tensor):
            self._ledger.set(result, unspecified_bits(recorded, dtype))
        groups = [group for group in self._same_bits if any(_share(tensor, other) for other in group)]
        if not groups:
            groups.append([])
            self._same_bits += groups
        groups[0] += [tensor, result]
        return result

    def _is_as_drawn(self, tensor: Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        return address in self._input_storages and address not in self._written

    def _open_other_dtypes(self, targets: list[Tensor]) -> None:
        """A write also changes the views of its memory in other dtypes, which here are copies. Its bits are open."""
        for target in targets:
            for group in self._same_bits:
                if any(_share(target, tensor) for tensor in group):
                    for other in (tensor for tensor in group if not _share(target, tensor)):
                        self._ledger.set(other, OPEN)
                        self._written.add(other.untyped_storage().data_ptr())

    def _note_latitude(
        self, index: int, analysis: Analysis, op: OpOverload, arguments: dict[str, Any], results: list[Tensor]
    ) -> None:
        rule = latitude.latitude(op, arguments)
        if rule is latitude.RANDOM:
            self._rules += [(t, t._version, distribution(op, arguments)) for t in results]
        elif rule is latitude.STATISTICS:
            self._rules += [(t, t._version, Statistics()) for t in results[1:] if self._dtype(t).itemsize == 2]
        elif rule in (latitude.TIES, latitude.FIRST_OF_TIES) and results[-1].numel():
            indices = results[-1]
            bound = analysis.operand_bound(arguments["self"])
            if rule is latitude.FIRST_OF_TIES and bound is None:
                return
            found = positions(op, arguments, indices, bound)
            self._rules.append((indices, indices._version, found))
            if not found.ordered:
                self._rules.append((results[0], results[0]._version, Unordered(found.dim)))
            if self._is_read_later(index):
                self._ledger.set(indices, unsure(found, indices))
                if not found.ordered:
                    self._ledger.set(results[0], OPEN)


def _share(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _after_storing(value: Tensor, bound: Tensor | None, dtype: torch.dtype, ulps: float = 0.5) -> Tensor | None:
    """Rounding a result to its dtype is right, and so is fusing it into the next call unrounded."""
    if not is_inexact(dtype):
        return bound
    if bound is None:
        lost = (value.to(dtype).to(value.dtype) - value).abs().nan_to_num_(0.0, math.inf)
        # A value that overflows gets a bound, although one of 0, so that a call that reads it leaves it open.
        return lost.nan_to_num_(posinf=0.0) if lost.any() else None
    size = value.abs()
    inexact = (bound > 0) | (value.to(dtype).to(value.dtype) != value)
    return bound + torch.where(inexact & size.isfinite(), ulp(size + bound, dtype) * ulps, 0.0)


def _compact(bound: Tensor, dtype: torch.dtype) -> Tensor:
    """The bound in few bytes, rounded up. A bound needs range, not digits."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return bound.clone()
    small = torch.bfloat16 if dtype == torch.float16 else torch.float32
    limits = torch.finfo(small)
    padded = (bound * (1 + limits.eps)).clamp_(min=limits.tiny * limits.eps)
    if padded.numel() and padded.nan_to_num(0.0, 0.0).max() > limits.max:
        return bound.clone()
    return torch.where((bound == 0) | (bound == OPEN), bound, padded).to(small)
