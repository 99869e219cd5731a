"""Bounds for operators that map, move or select elements: evaluate them at the ends of their operands' bounds."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten.tables import Table, base_name, functional
from difftest.inputs.domains import is_inexact
from difftest.oracle.arithmetic import all_finite
from difftest.oracle.bounds.operation import Key, Operation, Rule
from difftest.oracle.ledger import OPEN, distance, plus, rounding, shifted

RULES: Table[Rule] = Table()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT = _names(
    "abs neg positive sign signbit copysign floor ceil trunc round frac relu clamp clamp_min clamp_max hardtanh "
    "maximum minimum fmax fmin fmod nan_to_num conj_physical heaviside threshold hardshrink"
)
_BASIC = _names("add sub mul remainder square leaky_relu")
_QUOTIENTS = _names("div true_divide reciprocal sqrt rsqrt")
# Several roundings hide inside these, so they are analysed through their formulas.
_COMPOSITE = _names(
    "gelu silu mish elu celu selu softplus softshrink hardsigmoid addcmul addcdiv lerp rsub logit logaddexp "
    "logaddexp2 xlogy special_xlog1py special_entr sinc mvlgamma special_ndtr special_log_ndtr"
)
# Common approximations of these keep the absolute error small, but not the relative one.
_ABSOLUTE = _names("sigmoid tanh erf erfc expm1 log log1p log2 log10 sin cos sinh asinh atanh acosh")
# These have zeros where no implementation keeps its relative accuracy.
_ILL_CONDITIONED = re.compile("gamma|bessel|airy|polynomial")
_POLES = {"div": "other", "true_divide": "other", "reciprocal": "self", "remainder": "other", "fmod": "other"}
_ORDERS = _names(
    "sort topk kthvalue median cummax cummin amax amin aminmax max min maximum minimum fmax fmin clamp clamp_min "
    "clamp_max max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"
)
# The argument that each of these converts to its result's dtype.
_CASTS = {"_to_copy": "self", "copy": "src", "fill": "value"}
_EMBEDS = _names("slice_scatter select_scatter diagonal_scatter")
# On integers, the ends of an operand's bound say nothing of what these give between them.
_SCRAMBLES = re.compile("bitwise|shift|remainder|fmod|gcd|lcm|pow|mul|square")
# At 0 these take a value that need not lie between those on either side.
_TESTS_FOR_ZERO = _names("heaviside pow atan2")
_SEES_SIGN_OF_ZERO = _names("div reciprocal rsqrt pow copysign signbit atan2")
# The smallest constant factor that is allowed for, such as attention's 1 / sqrt(head size).
_LEAST_SCALE = 1 / 32


def is_elementwise(op: OpOverload) -> bool:
    extra = ("hardswish", "floor_divide", "ldexp", "heaviside", "rsub")
    activations = ("hardswish", "hardsigmoid", "hardtanh", "elu", "leaky_relu", "softplus", "mish", "threshold")
    name = base_name(op)
    # Some in-place forms lack the tag.
    is_tagged = any(torch.Tag.pointwise in each.tags for each in (op, functional(op) or op))
    return is_tagged or name in extra or name in [f"{each}_backward" for each in activations]


def rule_for(op: OpOverload) -> Rule | None:
    name = base_name(op)
    is_primitive = torch.Tag.pointwise in op.tags and name not in _COMPOSITE and not name.endswith("_backward")
    return RULES.get(op) or (_mapped if is_primitive else None)


def _movement(operation: Operation, keys: Iterable[Key], bounds: dict[Key, Tensor]) -> list[Tensor]:
    """How far each result moves when these operands go to either end of their bounds together."""
    keys = list(keys)
    up, down = (
        operation.rerun({key: shifted(operation.operands[key], bounds[key], sign) for key in keys}) for sign in (1, -1)
    )
    probes = [up, down]
    if operation.results[0].dtype == torch.bool or base_name(operation.op) in _TESTS_FOR_ZERO:
        # A test for zero can flip between the ends.
        values = {key: operation.operands[key] for key in keys if operation.operands[key].dtype != torch.bool}
        # An exact zero keeps its sign. An open value may be zero even where the reference has NaN.
        reaches_zero = {
            key: ((value.abs() <= bounds[key]) & (bounds[key] > 0)) | (bounds[key] == OPEN)
            for key, value in values.items()
        }
        for zero in (0.0, -0.0) if base_name(operation.op) in _SEES_SIGN_OF_ZERO else (0,):
            at_zero = {key: value.masked_fill(reaches_zero[key], zero) for key, value in values.items()}
            probes.append(operation.rerun(at_zero))
    movements = [
        functools.reduce(torch.maximum, [distance(probe[position], result) for probe in probes])
        for position, result in enumerate(operation.results)
    ]
    # An integer has no NaN with which to carry an open value through.
    if any(not is_inexact(operation.operands[key].dtype) and not all_finite(bounds[key]) for key in keys):
        return [movement.masked_fill(movement > 0, OPEN) for movement in movements]
    return movements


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
    name = base_name(operation.op)
    if name in _CASTS:
        bounds[0] = plus(bounds[0], _undefined_cast(operation, _CASTS[name]))
    elif name in _ORDERS:
        bounds[0] = plus(bounds[0], _out_of_order(operation))
        bounds = [plus(old, _among_subnormals(operation, r)) for old, r in zip(bounds, operation.results, strict=True)]
    elif name in _EMBEDS and (undefined := _undefined_cast(operation, "src")) is not None:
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
    ends = (shifted(values, bound, sign).masked_fill(unsure, end) for sign, end in ((1, math.nan), (-1, -math.inf)))
    return torch.maximum(*(distance(operation.rerun({("self", 0): end})[0], operation.results[0]) for end in ends))


def _undefined_cast(operation: Operation, argument: str) -> Tensor | None:
    """Open where a float may lie outside the range of the integers that it becomes."""
    source, dtype = operation.operands.get((argument, 0)), operation.results[0].dtype
    if source is None or not source.is_floating_point() or is_inexact(dtype) or dtype == torch.bool:
        return None
    limits, bound = torch.iinfo(dtype), operation.bounds.get((argument, 0), 0.0)
    return torch.where((source - bound > limits.min - 1.0) & (source + bound < limits.max + 1.0), 0.0, OPEN).double()


def _mapped(operation: Operation) -> Sequence[Tensor | None]:
    name, precision, bounds = base_name(operation.op), operation.precision, dict(operation.bounds)
    is_function = name not in _EXACT | _BASIC | _QUOTIENTS
    if precision.careless and (is_function or name == "remainder") and is_inexact(operation.results[0].dtype):
        # A careless range reduction is exact for a nearby operand, as long as that operand is near.
        for key, operand in operation.operands.items():
            if is_inexact(operand.dtype):
                nearby = rounding(operand, 4 * precision.fine_unit, 0.0)
                bounds[key] = nearby.masked_fill_(nearby > 2**-6, 0.0).add_(bounds.get(key, 0.0))
    totals: list[Tensor | None] = [None] * len(operation.results)
    for key in bounds:
        totals = list(map(plus, totals, _movement(operation, [key], bounds)))
    if len(bounds) > 1 and name not in ("add", "sub"):
        joint = _movement(operation, bounds, bounds)
        totals = [
            both if total is None else torch.maximum(total, both) for total, both in zip(totals, joint, strict=True)
        ]
    for position, result in enumerate(operation.results):
        total = plus(totals[position], _own_rounding(operation, result, name, is_function))
        for anything in _open_places(operation, result, name):
            total = torch.where(
                anything, OPEN, torch.zeros_like(anything, dtype=torch.float64) if total is None else total
            )
        totals[position] = total
    if bounds and totals[0] is not None:
        totals[0] = plus(totals[0], _between_the_ends(operation, name, bounds))
    return totals


def _between_the_ends(operation: Operation, name: str, bounds: dict[Key, Tensor]) -> Tensor | None:
    """What a function that repeats, or has a pole, can give inside a bound and at neither of its ends."""
    result = operation.results[0]
    if not is_inexact(result.dtype):
        is_scrambled = result.dtype != torch.bool and _SCRAMBLES.search(name)
        return (
            torch.where(functools.reduce(torch.add, bounds.values()) > 0, OPEN, 0.0).double() if is_scrambled else None
        )
    if name in _ORDERS:
        return _among_subnormals(operation, result)
    if result.is_complex():
        return None
    x, bound = getattr(operation.arguments, "self", None), bounds.get(("self", 0), 0.0)

    def crosses(low: Tensor, high: Tensor) -> Tensor:
        return (low.floor() != high.floor()) & low.isfinite() & high.isfinite()

    if name in ("frac", "remainder", "fmod"):
        period = torch.as_tensor(getattr(operation.arguments, "other", 1), device=result.device).double().abs()
        spread, size = bounds.get(("other", 0), 0.0), torch.as_tensor(x).double()
        size = size if name == "remainder" else size.abs()
        ends = [(size + sign * bound) / (period + other * spread) for sign in (1, -1) for other in (1, -1)]
        low, high = (functools.reduce(extreme, ends) for extreme in (torch.minimum, torch.maximum))
        return torch.where(crosses(low if name == "remainder" else low.clamp(min=0), high), 2 * period, 0.0)
    if name == "pow" and ("exponent", 0) in bounds:
        # A negative base has a power at whole exponents alone.
        return torch.where((bounds["exponent", 0] > 0) & (torch.as_tensor(x).to(result.device) - bound <= 0), OPEN, 0.0)
    if not isinstance(x, Tensor) or not isinstance(bound, Tensor):
        return None
    if name in ("sin", "cos", "sinc"):
        return torch.where(bound > (0.15 if name == "sinc" else 0.5), 2.0, 0.0)
    if name == "tan":
        return torch.where(crosses((x - bound) / math.pi + 0.5, (x + bound) / math.pi + 0.5), OPEN, 0.0)
    if name in ("lgamma", "digamma"):
        return torch.where(crosses(x - bound, x + bound) & (x <= bound), OPEN, 0.0)
    if name == "pow":
        return torch.where((bound > 0) & (bound >= x.abs()) & (operation.arguments.exponent < 0), OPEN, 0.0)
    return None


def _own_rounding(operation: Operation, result: Tensor, name: str, is_function: bool) -> Tensor | None:
    precision = operation.precision
    if not is_inexact(result.dtype):
        return None
    is_complex = any(tensor.is_complex() for tensor in operation.operands.values())
    if name in _EXACT and not is_complex:
        return None
    relative = precision.unit * precision.roundings[2 if is_function else 1 if name in _QUOTIENTS else 0]
    absolute = precision.smallest
    if name == "sigmoid":
        absolute += 1 / precision.largest  # 1 / (1 + exp(-x)) is 0 once exp overflows
    factor = getattr(operation.arguments, "other", None)
    if name in ("mul", "div") and isinstance(factor, int | float) and factor and math.isfinite(factor):
        # A factor such as 1 / N can be subnormal, and so keep few digits. A normal divisor is never lost altogether.
        underflow = min(precision.smallest, precision.stored_smallest)
        relative += min(1.0, underflow * abs(factor) if name == "div" else precision.smallest / abs(factor))
    if _ILL_CONDITIONED.search(name):
        # The roundings are those of terms near 1 that cancel.
        absolute += max(16, precision.roundings[2]) * precision.fine_unit
    elif (precision.careless and name in _ABSOLUTE) or (is_complex and is_function):
        absolute += 16 * precision.fine_unit
    bound = rounding(result, relative * (4 if is_complex else 1), absolute)
    if name == "mul" and precision.careless and len(operation.operands) == 2:
        bound += _lost_by_regrouping(operation, result)
    if name in ("add", "sub") and operation.context.depth:
        # Inside a call, (a - b) * c may be computed as a * c - b * c, so even an exact difference is not.
        bound += torch.where(
            result.isfinite(), rounding(torch.as_tensor(operation.arguments.other).double(), relative, 0), 0
        )
    return bound


def _lost_by_regrouping(operation: Operation, result: Tensor) -> Tensor:
    """(a * scale) * b may be computed as a * (scale * b), which flushes a b that is barely normal."""
    least = min(operation.precision.flush_below, torch.finfo(torch.float32).tiny) / _LEAST_SCALE
    lost = torch.zeros_like(result, dtype=torch.bool)
    for factor, other in itertools.permutations(operation.operands.values()):
        if is_inexact(factor.dtype) and _is_computed(operation, other):
            lost |= factor.abs() < least
    return result.abs().nan_to_num_(0.0, 0.0).mul_(lost)


def _is_computed(operation: Operation, operand: Tensor) -> bool:
    return operand.untyped_storage().data_ptr() not in operation.context.exact_storages


def _open_places(operation: Operation, result: Tensor, name: str) -> Iterable[Tensor]:
    for key, bound in operation.bounds.items():
        if not all_finite(bound):
            yield bound == OPEN
        if _POLES.get(name) == key[0]:
            yield (bound >= operation.operands[key].abs()) & (bound > 0)
    if name in ("eq", "ne") and operation.bounds and result.dtype == torch.bool:
        slack, a = sum(operation.bounds.values()), operation.arguments
        gap = a.self.to(torch.promote_types(a.self.dtype, torch.float64)) - a.other * 1.0
        yield (gap.abs() <= slack) & (slack > 0)
    if name in ("sinh", "cosh") and operation.precision.careless:
        # exp(x) / 2 overflows a little before the function does.
        yield result.isfinite() & (result.abs() > operation.precision.largest / 2)
    if name in _SEES_SIGN_OF_ZERO:
        # Which zero max(0.0, -0.0) or a sum of zeros gives is not specified, and nor is the sign of a computed NaN.
        for key, operand in operation.operands.items():
            computed = _is_computed(operation, operand)
            if computed and operand.is_floating_point() and not (operand.all() and all_finite(operand)):
                flipped = torch.where((operand == 0) | operand.isnan(), -operand, operand)
                yield distance(operation.rerun({key: flipped})[0], result) > 0
    if operation.precision.largest > 1e300 and operation.context.depth and not all_finite(result):
        # An f64 intermediate that overflows does so in the reference too.
        overflowed = result.isinf()
        for operand in operation.operands.values():
            overflowed = overflowed & operand.isfinite()
        yield overflowed
