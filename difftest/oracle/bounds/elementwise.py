"""Bounds for operators that map, move or select elements: evaluate them at the ends of their operands' bounds."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten import functional, traits
from difftest.aten.dtypes import promoted
from difftest.aten.tables import Table, Trait
from difftest.inputs.domains import is_inexact
from difftest.oracle.arithmetic import all_finite
from difftest.oracle.bounds.operation import Alternatives, Key, Operation, Rule
from difftest.oracle.exemptions import (
    NAN_OR_INFINITY,
    OVERFLOW,
    SIGNED_ZERO,
    SINGULARITY,
    UNDEFINED,
    UNSURE_INTEGER,
    Exemption,
)
from difftest.oracle.ledger import OPEN, distance, plus, rounding, shifted
from difftest.oracle.scans import any_of, is_equal, is_finite, is_greater

RULES: Table[Rule] = Table()
Bounds = dict[Key, Tensor]
# What a function that repeats, or has a pole, can give inside a bound and at neither of its ends.
_inside: Table[Callable[[Operation, Bounds], Tensor | None]] = Table()
# The relative and the absolute error that an underflow or overflow on the way adds.
_out_of_range: Table[Callable[[Operation], tuple[float, float]]] = Table()
# What regrouping with the calls around it adds, given the result and the relative size of its rounding.
_regrouped: Table[Callable[[Operation, Tensor, float], Tensor | None]] = Table()
# Where a function may have any value inside its operands' bounds.
_singular: Table[Callable[[Operation, Bounds], Tensor]] = Table()

_EXACT = Trait(
    "abs neg positive sign signbit copysign floor ceil trunc round frac relu clamp clamp_min clamp_max hardtanh "
    "maximum minimum fmax fmin fmod nan_to_num conj_physical heaviside threshold hardshrink"
)
_BASIC = Trait("add sub mul remainder square leaky_relu")
_QUOTIENTS = Trait("div true_divide reciprocal sqrt rsqrt")
# Several roundings hide inside these, so they are analysed through their formulas.
_COMPOSITE = Trait(
    "gelu silu mish elu celu selu softplus softshrink hardsigmoid addcmul addcdiv lerp rsub logit logaddexp "
    "logaddexp2 xlogy special_xlog1py special_entr sinc mvlgamma special_ndtr special_log_ndtr"
)
# Common approximations of these keep the absolute error small, but not the relative one.
_ABSOLUTE = Trait("sigmoid tanh erf erfc expm1 log log1p log2 log10 sin cos sinh asinh atanh acosh")
# These have zeros where no implementation keeps its relative accuracy.
_ILL_CONDITIONED = Trait("*gamma* *bessel* *airy* *polynomial*")
# The argument whose zero is a pole.
_POLES = Table({"div true_divide remainder fmod": "other", "reciprocal": "self"})
_ORDERS = Trait(
    "sort topk kthvalue median cummax cummin amax amin aminmax max min maximum minimum fmax fmin clamp clamp_min "
    "clamp_max max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
# The argument that each of these converts to its result's dtype.
_CASTS = Table({"_to_copy": "self", "copy": "src", "fill": "value"})
_EMBEDS = Trait("slice_scatter select_scatter diagonal_scatter")
# On integers, the ends of an operand's bound say nothing of what these give between them.
_SCRAMBLES = Trait("bitwise_* __*shift__ remainder fmod gcd lcm pow mul multiply square")
# At 0 these take a value that need not lie between those on either side.
_TESTS_FOR_ZERO = Trait("heaviside pow atan2")
_SEES_SIGN_OF_ZERO = Trait("div reciprocal rsqrt pow copysign signbit atan2")
_EQUALITIES = Trait("eq ne")
# Each operand moves the result by the same amount wherever the other is.
_LINEAR = Trait("add sub")
# exp(x) / 2 overflows a little before the function does.
_OVERFLOWS_EARLY = Trait("sinh cosh")
# These are no functions to approximate, but reduce their operand's range as those do.
_REDUCES_RANGE = Trait("remainder")
_UNTAGGED = Trait(
    "hardswish floor_divide ldexp heaviside rsub hardswish_backward hardsigmoid_backward hardtanh_backward "
    "elu_backward leaky_relu_backward softplus_backward mish_backward threshold_backward hardshrink_backward "
    "softshrink_backward"
)
# The smallest constant factor that is allowed for, such as attention's 1 / sqrt(head size).
_LEAST_SCALE = 1 / 32


def is_elementwise(op: OpOverload) -> bool:
    # Some in-place forms lack the tag.
    pure = functional(op) if traits.is_in_place(op) else None
    return any(torch.Tag.pointwise in each.tags for each in (op, pure or op)) or op in _UNTAGGED


def rule_for(op: OpOverload) -> Rule | None:
    is_primitive = torch.Tag.pointwise in op.tags and op not in _COMPOSITE and op not in traits.BACKWARD
    return RULES.get(op) or (mapped if is_primitive else None)


def _movement(operation: Operation, keys: Iterable[Key], bounds: Bounds) -> list[Tensor]:
    """How far each result moves when these operands go to either end of their bounds together."""
    keys = list(keys)
    up, down = (
        operation.rerun({key: shifted(operation.operands[key], bounds[key], sign) for key in keys}) for sign in (1, -1)
    )
    probes = [up, down]
    if operation.results[0].dtype == torch.bool or operation.op in _TESTS_FOR_ZERO:
        # A test for zero can flip between the ends.
        values = {key: operation.operands[key] for key in keys if operation.operands[key].dtype != torch.bool}
        # An exact zero keeps its sign. An open value may be zero even where the reference has NaN.
        reaches_zero = {
            key: ((value.abs() <= bounds[key]) & (bounds[key] > 0)) | (bounds[key] == OPEN)
            for key, value in values.items()
        }
        for zero in (0.0, -0.0) if operation.op in _SEES_SIGN_OF_ZERO else (0,):
            at_zero = {key: value.masked_fill(reaches_zero[key], zero) for key, value in values.items()}
            probes.append(operation.rerun(at_zero))
    movements = [
        functools.reduce(torch.maximum, [distance(probe[position], result) for probe in probes])
        for position, result in enumerate(operation.results)
    ]
    # An integer has no NaN with which to carry an open value through.
    if any(not is_inexact(operation.operands[key].dtype) and not all_finite(bounds[key]) for key in keys):
        return [movement.masked_fill(movement > 0, OPEN) for movement in movements]
    return [_granted(operation, keys, *each) for each in zip(movements, operation.results, strict=True)]


def _granted(operation: Operation, keys: list[Key], movement: Tensor, result: Tensor) -> Tensor:
    """The movement, with the exemptions that it needs where the ends of a bound are not alike in being finite."""
    ledger = operation.ledger
    if NAN_OR_INFINITY.id not in ledger.granted and not all_finite(result):
        is_loose = ~is_finite(result) & is_greater(movement, 0) & is_finite(movement)
        if any_of(is_loose) and not ledger.grants(NAN_OR_INFINITY):
            movement = movement.masked_fill(is_loose, 0.0)
    if SINGULARITY.id in ledger.granted or all_finite(movement):
        return movement
    is_new = all(all_finite(operation.bounds[key]) for key in keys if key in operation.bounds)
    return movement.nan_to_num(posinf=0.0) if is_new and not ledger.grants(SINGULARITY) else movement


@RULES(
    "clone copy lift_fresh_copy _unsafe_view cat stack flip roll repeat repeat_interleave tril triu constant_pad_nd "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d im2col "
    "index _unsafe_index index_select gather take embedding scatter.src scatter.value index_copy index_fill "
    "slice_scatter select_scatter diagonal_scatter slice_backward select_backward where masked_fill fill zero "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d pixel_shuffle pixel_unshuffle "
    "full full_like new_full zeros zeros_like new_zeros ones ones_like new_ones scalar_tensor eye _to_copy "
    "amax amin aminmax max min argmax argmin any all topk sort argsort kthvalue median cummax cummin "
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
def moved(operation: Operation) -> Sequence[Tensor | None]:
    """Each result is one of the operands' elements, or a constant, so nothing is rounded."""
    bounds: list[Tensor | None] = [None] * len(operation.results)
    masks = [key for key in operation.bounds if operation.operands[key].dtype == torch.bool]
    data = [key for key in operation.bounds if key not in masks]
    for keys in (data, masks, data + masks if data and masks else []):
        if keys:
            bounds = list(map(plus, bounds, _movement(operation, keys, operation.bounds)))
    if converted := _CASTS.get(operation.op):
        bounds[0] = plus(bounds[0], _undefined_cast(operation, converted))
    elif operation.op in _ORDERS:
        bounds[0] = plus(bounds[0], _out_of_order(operation))
        bounds = [plus(old, _among_subnormals(operation, r)) for old, r in zip(bounds, operation.results, strict=True)]
    elif operation.op in _EMBEDS and (undefined := _undefined_cast(operation, "src")) is not None:
        nowhere = torch.zeros_like(operation.results[0], dtype=torch.float64)
        bounds[0] = plus(bounds[0], operation.rerun({("self", 0): nowhere, ("src", 0): undefined})[0])
    return bounds


def _among_subnormals(operation: Operation, result: Tensor) -> Tensor | None:
    """Where subnormals compare as zero, an operator that chooses by order may take any of them for a zero."""
    below = operation.precision.flush_below
    return (
        (result.abs() < below).double() * below if below and operation.bounds and result.is_floating_point() else None
    )


def _out_of_order(operation: Operation) -> Tensor | None:
    """An element that is open, or as well NaN as infinite, may rank first or last, and moves the others along."""
    values, bound = operation.arguments.self, operation.bounds.get(("self", 0))
    if bound is None or not values.is_floating_point() or (all_finite(values) and all_finite(bound)):
        return None
    unsure = (bound == OPEN) | (~values.isfinite() & (bound > 0))
    up, down = (shifted(values, bound, sign) for sign in (1, -1))
    # A NaN hides the others from a minimum, and an infinity may hide that the result can be finite.
    ends = [up.masked_fill(unsure, math.nan), up.masked_fill(unsure, math.inf), down.masked_fill(unsure, -math.inf)]
    ends += [end.masked_fill(bound == OPEN, 0.0) for end in ends[1:]]
    results = (operation.rerun({("self", 0): end})[0] for end in ends)
    return functools.reduce(torch.maximum, (distance(result, operation.results[0]) for result in results))


def _undefined_cast(operation: Operation, argument: str) -> Tensor | None:
    """Open where a float may lie outside the range of the integers that it becomes."""
    source, dtype = operation.operands.get((argument, 0)), operation.results[0].dtype
    if source is None or not source.is_floating_point() or is_inexact(dtype) or dtype == torch.bool:
        return None
    limits, bound = torch.iinfo(dtype), operation.bounds.get((argument, 0), 0.0)
    fits = (source - bound > limits.min - 1.0) & (source + bound < limits.max + 1.0)
    return operation.ledger.opened(UNDEFINED, None, ~fits)


def mapped(operation: Operation) -> Sequence[Tensor | None]:
    op, precision, bounds = operation.op, operation.precision, dict(operation.bounds)
    is_function = not any(op in each for each in (_EXACT, _BASIC, _QUOTIENTS))
    if precision.careless and (is_function or op in _REDUCES_RANGE) and is_inexact(operation.results[0].dtype):
        # A careless range reduction is exact for a nearby operand, as long as that operand is near.
        for key, operand in operation.operands.items():
            if is_inexact(operand.dtype):
                nearby = rounding(operand, 4 * precision.fine_unit, 0.0)
                bounds[key] = nearby.masked_fill_(nearby > 2**-6, 0.0).add_(bounds.get(key, 0.0))
    totals: list[Tensor | None] = [None] * len(operation.results)
    for key in bounds:
        totals = list(map(plus, totals, _movement(operation, [key], bounds)))
    if len(bounds) > 1 and op not in _LINEAR:
        joint = _movement(operation, bounds, bounds)
        totals = [
            both if total is None else torch.maximum(total, both) for total, both in zip(totals, joint, strict=True)
        ]
    for position, result in enumerate(operation.results):
        total = plus(totals[position], _own_rounding(operation, result, is_function))
        for known in operation.bounds.values():
            if not all_finite(known):
                total = plus(total, torch.where(is_equal(known, OPEN), OPEN, 0.0).double())
        for exemption, where in _open_places(operation, bounds, result):
            total = operation.ledger.opened(exemption, total, where)
        totals[position] = total
    if op in _SEES_SIGN_OF_ZERO:
        _other_signs(operation)
    if precision.careless and op in _OVERFLOWS_EARLY:
        (result,) = operation.results
        operation.let_escape(OVERFLOW, 0, result.isfinite() & (result.abs() > precision.largest / 2))
    if bounds and totals[0] is not None:
        totals[0] = plus(totals[0], _between_the_ends(operation, bounds))
    return totals


def _between_the_ends(operation: Operation, bounds: Bounds) -> Tensor | None:
    """What the operator can give inside a bound and at neither of its ends."""
    result = operation.results[0]
    if result.dtype == torch.bool:
        return _nearly_equal(operation) if operation.op in _EQUALITIES else None
    if not is_inexact(result.dtype):
        unsure = functools.reduce(torch.add, bounds.values()) > 0
        return operation.ledger.opened(UNSURE_INTEGER, None, unsure) if operation.op in _SCRAMBLES else None
    if operation.op in _ORDERS:
        return _among_subnormals(operation, result)
    rule = _inside.get(operation.op)
    return None if rule is None or result.is_complex() else rule(operation, bounds)


def _crosses(low: Tensor, high: Tensor) -> Tensor:
    return (low.floor() != high.floor()) & low.isfinite() & high.isfinite()


def _sawtooth(operation: Operation, bounds: Bounds, jumps_at_zero: bool = False) -> Tensor:
    a, bound = operation.arguments, bounds.get(("self", 0), 0.0)
    period = torch.as_tensor(getattr(a, "other", 1), device=operation.results[0].device).double().abs()
    spread, size = bounds.get(("other", 0), 0.0), torch.as_tensor(a.self).double()
    size = size if jumps_at_zero else size.abs()
    ends = [(size + sign * bound) / (period + other * spread) for sign in (1, -1) for other in (1, -1)]
    low, high = (functools.reduce(extreme, ends) for extreme in (torch.minimum, torch.maximum))
    return torch.where(_crosses(low if jumps_at_zero else low.clamp(min=0), high), 2 * period, 0.0)


_inside("frac fmod")(_sawtooth)
_inside("remainder")(functools.partial(_sawtooth, jumps_at_zero=True))


@_singular("pow")
def _power(operation: Operation, bounds: Bounds) -> Tensor:
    a, bound = operation.arguments, bounds.get(("self", 0), 0.0)
    if ("exponent", 0) in bounds:
        # A negative base has a power at whole exponents alone.
        base = torch.as_tensor(a.self).to(operation.results[0].device)
        return (bounds["exponent", 0] > 0) & (base - bound <= 0)
    found: Tensor = (bound > 0) & (bound >= a.self.abs()) & (a.exponent < 0)
    return found


def _unary(keys: str, size: float, where: Callable[[Tensor, Tensor], Tensor]) -> None:
    """The result may move by `size` at the places that `where` finds from the operand and its bound."""
    _inside(keys)(lambda operation, bounds: torch.where(where(operation.arguments.self, bounds["self", 0]), size, 0.0))


_unary("sin cos", 2.0, lambda x, bound: bound > 0.5)
_unary("sinc", 2.0, lambda x, bound: bound > 0.15)


@_singular("tan")
def _pole_of_tan(operation: Operation, bounds: Bounds) -> Tensor:
    x, bound = operation.arguments.self, bounds["self", 0]
    return _crosses((x - bound) / math.pi + 0.5, (x + bound) / math.pi + 0.5)


@_singular("lgamma digamma")
def _pole_of_gamma(operation: Operation, bounds: Bounds) -> Tensor:
    x, bound = operation.arguments.self, bounds["self", 0]
    return _crosses(x - bound, x + bound).logical_and_(x <= bound)


def _own_rounding(operation: Operation, result: Tensor, is_function: bool) -> Tensor | None:
    op, precision = operation.op, operation.precision
    if not is_inexact(result.dtype):
        return None
    is_complex = any(tensor.is_complex() for tensor in operation.operands.values())
    if op in _EXACT and not is_complex:
        return None
    relative, absolute = lost(operation) if (lost := _out_of_range.get(op)) else (0.0, 0.0)
    relative += precision.unit * precision.roundings[2 if is_function else 1 if op in _QUOTIENTS else 0]
    absolute += precision.smallest
    if op in _ILL_CONDITIONED:
        # The roundings are those of terms near 1 that cancel.
        absolute += max(16, precision.roundings[2]) * precision.fine_unit
    elif (precision.careless and op in _ABSOLUTE) or (is_complex and is_function):
        absolute += 16 * precision.fine_unit
    bound = rounding(result, relative * (4 if is_complex else 1), absolute)
    if (rule := _regrouped.get(op)) and (more := rule(operation, result, relative)) is not None:
        bound += more
    return bound


@_out_of_range("sigmoid")
def _sigmoid(operation: Operation) -> tuple[float, float]:
    """1 / (1 + exp(-x)) is 0 once exp overflows."""
    return 0.0, 1 / operation.precision.largest


def _subnormal_factor(operation: Operation, divides: bool = False) -> tuple[float, float]:
    """A factor such as 1 / N can be subnormal, and so keep few digits. A normal divisor is never lost altogether."""
    precision, factor = operation.precision, operation.arguments.other
    if not (isinstance(factor, int | float) and factor and math.isfinite(factor)):
        return 0.0, 0.0
    underflow = min(precision.smallest, precision.stored_smallest)
    return min(1.0, underflow * abs(factor) if divides else precision.smallest / abs(factor)), 0.0


_out_of_range("mul")(_subnormal_factor)
_out_of_range("div")(functools.partial(_subnormal_factor, divides=True))


@_regrouped("add sub")
def _distributed(operation: Operation, result: Tensor, relative: float) -> Tensor | None:
    """Inside a call, (a - b) * c may be computed as a * c - b * c, so even an exact difference is not."""
    if not operation.context.depth:
        return None
    lost = rounding(torch.as_tensor(operation.arguments.other).double(), relative, 0)
    return lost if all_finite(result) else torch.where(is_finite(result), lost, 0)


@_regrouped("mul")
def _reassociated(operation: Operation, result: Tensor, relative: float) -> Tensor | None:
    """(a * scale) * b may be computed as a * (scale * b), which flushes a b that is barely normal."""
    if not operation.precision.careless or len(operation.operands) != 2:
        return None
    least = min(operation.precision.flush_below, torch.finfo(torch.float32).tiny) / _LEAST_SCALE
    lost = torch.zeros_like(result, dtype=torch.bool)
    for factor, other in itertools.permutations(operation.operands.values()):
        if is_inexact(factor.dtype) and _is_computed(operation, other):
            lost |= factor.abs() < least
    return result.abs().nan_to_num_(0.0, 0.0).mul_(lost)


def _is_computed(operation: Operation, operand: Tensor) -> bool:
    return operand.untyped_storage().data_ptr() not in operation.context.exact_storages


def _nearly_equal(operation: Operation) -> Tensor:
    slack, a = sum(operation.bounds.values()), operation.arguments
    gap: Tensor = a.self.to(promoted(a.self.dtype, torch.float64)) - a.other * 1.0
    return ((gap.abs() <= slack) & (slack > 0)).double()


def _other_signs(operation: Operation) -> None:
    """Which zero max(0.0, -0.0) or a sum of zeros gives is not specified, and nor is the sign of a computed NaN."""
    flipped = {}
    for key, operand in operation.operands.items():
        if (
            _is_computed(operation, operand)
            and operand.is_floating_point()
            and not (operand.all() and all_finite(operand))
        ):
            free = operand.isnan() if operation.ledger.is_signed(operand) else operand.isnan() | (operand == 0)
            flipped[key] = torch.where(free, -operand, operand)
    subsets = (keys for size in (1, 2) for keys in itertools.combinations(flipped, size))
    if others := [operation.rerun({key: flipped[key] for key in keys})[0] for keys in subsets]:
        slack = _own_rounding(operation, functools.reduce(torch.maximum, map(torch.abs, others)), True)
        operation.alternatives.append(Alternatives(SIGNED_ZERO, 0, others, slack))


def _open_places(operation: Operation, bounds: Bounds, result: Tensor) -> Iterable[tuple[Exemption, Tensor]]:
    for key, bound in operation.bounds.items():
        if _POLES.get(operation.op) == key[0]:
            yield SINGULARITY, (bound >= operation.operands[key].abs()) & (bound > 0)
    if bounds and result.is_floating_point() and (rule := _singular.get(operation.op)):
        yield SINGULARITY, rule(operation, bounds)
    if operation.precision.largest > 1e300 and operation.context.depth and not all_finite(result):
        # An f64 intermediate that overflows does so in the reference too, which then has no finite value to offer.
        overflowed = result.isinf()
        for operand in operation.operands.values():
            overflowed = overflowed & operand.isfinite()
        yield OVERFLOW, overflowed
