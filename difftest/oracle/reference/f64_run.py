"""A program run in f64 on the same bits, with a bound beside every value."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils.weak import WeakIdKeyDictionary

from difftest.aten import attention, bind, execute, flatten, resolve, traits
from difftest.aten.dtypes import BITS, FP8, promoted, workable
from difftest.aten.interpret import tensors_in, written_tensors
from difftest.aten.shapes import Shapes
from difftest.aten.tables import Trait
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import copies
from difftest.oracle import exemptions
from difftest.oracle.arithmetic import Arithmetic, Precision, all_finite, kept, narrowest_of, precision, ulp, widened
from difftest.oracle.bounds import elementwise, fp8
from difftest.oracle.bounds.analysis import Analysis, only_relabels
from difftest.oracle.bounds.calls import bounded_call
from difftest.oracle.exemptions import Exemption
from difftest.oracle.expected import Expected, Positions, Reference, Statistics, TensorRule, Unordered
from difftest.oracle.ledger import ANY_ESCAPE, OPEN, Ledger, flushing, plus, rounding
from difftest.oracle.reference.exponentials import Exponentials
from difftest.oracle.reference.f64_arguments import as_recorded, first_cast, why_also_right, widen
from difftest.oracle.reference.independent import Sample, independent
from difftest.oracle.rules.answers import Answers
from difftest.oracle.rules.latitude import SAVES_STATISTICS, latitude
from difftest.oracle.rules.positions import distribution, positions, unsure
from difftest.oracle.rules.signs import defines_sign
from difftest.oracle.scans import any_of, is_equal, is_finite, is_greater
from difftest.program import Program

# BLAS may multiply an operand by alpha, and not the sum.
_SCALED_PRODUCTS = Trait("addmm addmv addbmm baddbmm")
# A 16-bit sum inside these would make the bounds so wide that they excused anything.
_STATISTICS = Trait(
    f"{SAVES_STATISTICS.keys} var std var_mean std_mean _softmax _log_softmax _safe_softmax _fused_rms_norm "
    f"{attention.ON_CPU.keys} {attention.ON_CUDA.keys}"
)
# The dtype of its result says nothing of its sums.
_SUMS_WIDE = Trait("_scaled_mm")
# A norm that multiplies its operands before it normalises them overflows much earlier than its formula does.
_NORMS = Trait("*_norm*")
# If a formula's results and their bounds are finite, these were granted only in a branch that it did not take.
_ALWAYS_SHOW = {
    each.id
    for each in (exemptions.OVERFLOW, exemptions.SINGULARITY, exemptions.NAN_OR_INFINITY, exemptions.UNINITIALISED)
}


@contextmanager
def f64_by_default(device: torch.device) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            # `torch.manual_seed` visits every kind of device, which takes longer than a small program.
            (torch.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(0)
            yield
    finally:
        torch.set_default_dtype(before)


class F64Run:
    def __init__(
        self,
        program: Program,
        shapes: Shapes,
        arithmetic: Arithmetic,
        dtypes: Mapping[str, torch.dtype],
        without: Exemption | None = None,
    ) -> None:
        """`dtypes` has the dtypes that eager gave, by name; meta kernels tell the others."""
        self._program, self._shapes, self._arithmetic, self._named = program, shapes, arithmetic, dtypes
        self._ledger = Ledger(without)
        self._exponentials = Exponentials(self._ledger)
        self._loosened_by = WeakIdKeyDictionary()
        """For each storage, the ids of the exemptions on the way to it."""
        self._choices: list[tuple[Tensor, int, list[Expected]]] = []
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
            self._ledger.set_signed(tensor, True)
        self._input_storages = [tensor.untyped_storage().data_ptr() for tensor in wide]
        with f64_by_default(device):
            names = execute(self._program, wide, device, self._call)
            leaves = flatten([self._numbers.get(name, names[name]) for name in self._program.outputs])
            outputs = [torch.as_tensor(leaf, device=device) for leaf in leaves if leaf is not None]
        changed = {n: view for n, view in enumerate(views) if self._input_storages[n] in self._written and view.numel()}
        self._ledger.granted.clear()
        expected = [self._expected(tensor) for tensor in outputs]
        written = {n: self._expected(view) for n, view in changed.items()}
        used = frozenset(self._on_the_way([*outputs, *changed.values()]))
        return Reference(self._program, list(inputs), expected, written, self._has_sums, exemptions=used)

    def _on_the_way(self, tensors: Sequence[Tensor]) -> set[str]:
        """The exemptions that were just granted, and those that loosened these tensors."""
        return self._ledger.granted.union(*(self._loosened_by.get(each.untyped_storage(), ()) for each in tensors))

    def _dtype(self, tensor: Tensor) -> torch.dtype:
        """The dtype that the value has when the program runs as recorded."""
        stored: torch.dtype = self._stored_as.get(tensor.untyped_storage(), tensor.dtype)
        if stored.is_complex != tensor.is_complex():
            return stored.to_complex() if tensor.is_complex() else stored.to_real()
        return stored

    def _expected(self, tensor: Tensor) -> Expected:
        ledger, dtype = self._ledger, self._dtype(tensor)
        rules = [rule for seen, version, rule in self._rules if seen.is_set_to(tensor) and seen._version == version]
        rule, bound = rules[-1] if rules else None, ledger.get(tensor)
        if bound is not None:
            bound = None if isinstance(rule, Positions) else _compact(bound, dtype)
        value = kept(tensor, dtype)
        if rule is not None and not isinstance(rule, Statistics):
            return Expected(value, bound, dtype, rule)
        found = Answers(value, bound, dtype, rule)
        if (escapes := ledger.escapes(tensor)) is not None and (radius := ledger.radius(tensor)) is not None:
            found.escapes, found.radius = escapes.clone(), _compact(radius, dtype)
        for seen, version, choices in self._choices:
            if seen.is_set_to(tensor) and seen._version == version:
                found.choices = choices
        if dtype.is_complex:
            ledger.grants(exemptions.NAN_OR_INFINITY, not all_finite(value))
        elif dtype.is_floating_point:
            found.signed = ledger.is_signed(tensor)
            if not found.signed and _has_zeros(value, bound):
                found.signed = not ledger.grants(exemptions.SIGNED_ZERO)
        return found

    def _call(self, index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._ledger.granted.clear()
        is_bits = op is torch.ops.aten.view.dtype
        result = self._reinterpreted(*args, **kwargs) if is_bits else self._computed(index, op, args, kwargs)
        if self._ledger.granted or self._loosened_by:
            operands = tensors_in([args, list(kwargs.values())])
            used = self._on_the_way(operands)
            for tensor in (*tensors_in(result), *written_tensors(op, bind(op, args, kwargs))):
                self._note_loosened(tensor, used)
        return result

    def _note_loosened(self, tensor: Tensor, used: set[str]) -> None:
        """What leaves a tensor exact has loosened nothing."""
        bound, storage = self._ledger.get(tensor), tensor.untyped_storage()
        if (bound is not None and any_of(bound)) or any(seen is tensor for seen, *_ in self._rules):
            self._loosened_by[storage] = used.union(self._loosened_by.get(storage, ()))
        elif tensor.is_contiguous() and tensor.nbytes == storage.nbytes():
            self._loosened_by.pop(storage, None)

    def _is_plain(self, tensor: Tensor) -> bool:
        bound = self._ledger.get(tensor)
        return is_inexact(tensor.dtype) and all_finite(tensor) and (bound is None or all_finite(bound))

    def _computed(self, index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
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
        limits = self._limits(op, narrowest, operands)
        self._allow_overflow(op, operands, arguments.get("alpha"), limits, narrowest)
        analysis = Analysis(self._ledger, limits, [each for each in self._input_storages if each not in self._written])
        is_read_later, targets = self._is_read_later(index), written_tensors(op, arguments)
        is_signed = defines_sign(self._ledger, op, arguments)
        exponent = self._exponentials.exponent(op, arguments, limits) if len(self._program.calls) > 1 else None
        cancelled = self._exponentials.cancelled(op, arguments, exponent)
        chosen = as_recorded(op, (args, kwargs), self._dtype)
        sample = independent(op, arguments, set(map(self._dtype, operands)), self._shapes.steps[index].result)
        reason = why_also_right(op, (args, kwargs), self._dtype) if alternatives else None
        result, made = bounded_call(analysis, op, args, kwargs)
        if analysis.rewritten and self._ledger.granted & _ALWAYS_SHOW and all(map(self._is_plain, made)):
            self._ledger.granted -= _ALWAYS_SHOW
        if chosen is not None:
            result.copy_(chosen)
        if sample is not None and not analysis.choices:
            self._correct(result, sample, limits)
        if cancelled is not None and result.is_floating_point():
            other = torch.where(result.isfinite() | cancelled[0].isnan(), result, cancelled[0])
            self._ledger.admit(exemptions.CANCELLED_EXPONENTIAL, result, other, cancelled[1])
        for tensor in made:
            for other in alternatives:
                assert reason is not None
                self._ledger.admit(reason, tensor, other)
            self._ledger.set_signed(tensor, is_signed and (self._ledger.is_signed(tensor) or not targets))
            self._exponentials.forget(tensor)
        self._exponentials.note(result, exponent if is_read_later else None)
        if isinstance(result, float) and op in traits.READS_A_NUMBER:
            number = self._numbers[self._program.calls[index].names[0]] = args[0].reshape(()).clone()
            bound = analysis.operand_bound(args[0])
            self._ledger.set(number, None if bound is None else bound.reshape(()))
        self._has_sums |= analysis.has_sums
        self._written |= {tensor.untyped_storage().data_ptr() for tensor in targets}
        self._note_dtypes(self._program.calls[index].names, flatten(result), declared, narrowest)
        # An output may be one more ULP off, and a later call may pass that error on to a finer dtype.
        ulps = 1.5 if limits.careless and is_read_later else 0.5

        def stored(value: Tensor, bound: Tensor | None, dtype: torch.dtype) -> Tensor | None:
            return _after_storing(value, plus(bound, flushing(value, limits.flush_below)), dtype, ulps)

        for tensor in made:
            if (dtype := self._dtype(tensor)) in FP8:
                sources = {self._dtype(each) for each in operands if is_inexact(each.dtype)}
                converts = not elementwise.RULES.get(op) or bool(sources - {dtype})
                may_fuse = is_read_later and not fp8.is_rounding_cast(op, dtype)
                fp8.store(self._ledger, tensor, dtype, converts=converts, may_fuse=may_fuse)
                analysis.choices = []
                continue
            bound = stored(tensor, self._ledger.radius(tensor), self._dtype(tensor))
            self._ledger.set(tensor, bound, self._ledger.escapes(tensor))
        if analysis.choices and made and not alternatives and cancelled is None:
            dtype = self._dtype(made[0])
            bounds = ((value, stored(value, bound, dtype)) for value, bound in analysis.choices)
            choices = [Expected(kept(v, dtype), b if b is None else _compact(b, dtype), dtype) for v, b in bounds]
            self._choices.append((made[0], made[0]._version, choices))
        self._open_other_dtypes(targets)
        self._note_latitude(index, analysis, op, arguments, tensors_in(result))
        return result

    def _correct(self, result: Tensor, sample: Sample, limits: Precision) -> None:
        changed, radius = sample.correct(result), self._ledger.radius(result)
        if radius is not None and result.is_floating_point() and any_of(changed):
            # The bound was that of eager's value, which may have been far smaller or not finite.
            least = rounding(result, limits.unit * limits.roundings[2], 0.0) * changed
            self._ledger.set(result, torch.maximum(radius, least), self._ledger.escapes(result))

    def _cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        analysis = Analysis(self._ledger, precision(self._arithmetic, self._narrowest([dtype], [tensor])), [])
        result: Tensor = analysis.apply(torch.ops.aten._to_copy.default, [tensor], {"dtype": widened(dtype)})
        self._stored_as[result.untyped_storage()] = dtype
        if is_inexact(dtype):
            bound, escapes = _after_storing(result, self._ledger.radius(result), dtype), self._ledger.escapes(result)
            self._ledger.set(result, *self._ledger.overflowing(result, bound, escapes, torch.finfo(dtype).max))
        return result

    def _is_read_later(self, index: int) -> bool:
        call, *rest = self._program.calls[index:]
        later = {name for each in rest for name in each.uses}
        # What is written in place can be read under the name of any view.
        return bool(later if resolve(call.op)._schema.is_mutable else later & set(call.names))

    def _narrowest(self, results: list[torch.dtype | None], operands: list[Tensor]) -> torch.dtype:
        """The floating dtype that sets the call's precision. As in type promotion, 0-d operands count last."""
        ranked = [*results, *(self._dtype(t) for t in operands if t.dim())], [self._dtype(t) for t in operands]
        return narrowest_of(ranked[0]) or narrowest_of(ranked[1]) or torch.float32

    def _limits(self, op: OpOverload, dtype: torch.dtype, operands: list[Tensor]) -> Precision:
        limits = precision(self._arithmetic, dtype)
        if op in _STATISTICS and torch.finfo(dtype).bits < 64:
            return replace(limits, sum_unit=limits.fine_unit)
        if op in _SUMS_WIDE:
            limits = replace(limits, sum_unit=limits.fine_unit)
        if op in traits.CASTS:
            # A cast has no intermediate to overflow: what does not fit must become infinite.
            return replace(limits, largest=math.inf)
        return replace(limits, on_gpu=not all(tensor.is_cpu for tensor in operands))

    def _allow_overflow(
        self, op: OpOverload, operands: list[Tensor], alpha: Any, limits: Precision, dtype: torch.dtype
    ) -> None:
        early = limits.careless and op in _NORMS
        root = torch.finfo(promoted(dtype, torch.float32)).max ** 0.5 / 4 if early else math.inf
        if limits.careless and op in _SCALED_PRODUCTS and abs(alpha) > 1:
            early, root = True, torch.finfo(dtype).max / abs(alpha)
        for tensor in operands:
            bound, before = self._ledger.radius(tensor), self._ledger.escapes(tensor)
            if is_inexact(tensor.dtype) and (early or bound is not None):
                largest = min(root, torch.finfo(workable(self._dtype(tensor))).max)
                radius, escapes = self._ledger.overflowing(tensor, bound, before, largest)
                if escapes is not None and early:
                    escapes = (escapes != 0) * ANY_ESCAPE
                if radius is not bound or escapes is not before:
                    self._ledger.set(tensor, None if radius is None else radius.clone(), escapes)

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
            self._ledger.leave_open(exemptions.BITS, result)
        elif not self._is_as_drawn(tensor) and recorded.is_floating_point() and not dtype.is_complex:
            marks = torch.zeros_like(recorded).view(BITS[recorded.element_size()]).masked_fill_(recorded.isnan(), -1)
            self._ledger.leave_open(exemptions.BITS, result, marks.view(BITS[dtype.itemsize]) != 0)
            if not self._ledger.is_signed(tensor):
                flipped = torch.where(recorded == 0, -tensor, tensor).to(recorded.dtype)
                self._ledger.admit(exemptions.SIGNED_ZERO, result, flipped.view(dtype).to(result.dtype))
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
                        self._ledger.leave_open(exemptions.BITS, other)
                        self._ledger.set_signed(other, False)
                        self._note_loosened(other, {exemptions.BITS.id})
                        self._written.add(other.untyped_storage().data_ptr())

    def _note_latitude(
        self, index: int, analysis: Analysis, op: OpOverload, arguments: dict[str, Any], results: list[Tensor]
    ) -> None:
        rule, grants = latitude(op, arguments), self._ledger.grants
        if rule is exemptions.RANDOM:
            self._rules += [(t, t._version, distribution(op, arguments)) for t in results]
        elif rule is exemptions.STATISTICS:
            self._rules += [
                (t, t._version, Statistics()) for t in results[1:] if grants(rule, self._dtype(t).itemsize == 2)
            ]
        elif rule in (exemptions.TIES, exemptions.NEAR_TIES) and results[-1].numel():
            indices = results[-1]
            bound = analysis.operand_bound(arguments["self"])
            if not grants(rule, rule is exemptions.TIES or bound is not None):
                self._ledger.set(indices, None)
                return
            found = positions(op, arguments, indices, bound)
            self._rules.append((indices, indices._version, found))
            if not found.ordered:
                self._rules.append((results[0], results[0]._version, Unordered(found.dim)))
            if self._is_read_later(index):
                self._ledger.set(indices, unsure(found, indices))
                if not found.ordered:
                    self._ledger.leave_open(rule, results[0])


def _has_zeros(value: Tensor, bound: Tensor | None) -> bool:
    """Whether there are any that are not open."""
    zeros = is_equal(value, 0)
    return any_of(zeros) and (bound is None or any_of(zeros & (bound != OPEN)))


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
    step = ulp(size + bound, dtype).mul_(ulps)
    if not (bound.numel() and bound.amin() > 0):
        step.masked_fill_(~is_greater(bound, 0) & is_equal(value.to(dtype).to(value.dtype), value), 0.0)
    if not all_finite(size):
        step.masked_fill_(~is_finite(size), 0.0)
    return step.add_(bound)


def _compact(bound: Tensor, dtype: torch.dtype) -> Tensor:
    """The bound in few bytes, rounded up. A bound needs range, not digits."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return bound.clone()
    small = torch.bfloat16 if dtype == torch.float16 else torch.float32
    limits = torch.finfo(small)
    padded = (bound * (1 + limits.eps)).clamp_(min=limits.tiny * limits.eps)
    if padded.numel() and not padded.amax() <= limits.max and padded.nan_to_num(0.0, 0.0).max() > limits.max:
        return bound.clone()
    return torch.where(is_equal(bound, 0), 0.0, padded).to(small)
