"""Operators spelt out in primitives, where torch's own decomposition would hide a rounding or is missing.

These only shape the error bounds. The reference's values come from the operator itself.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from difftest.aten.tables import Table
from difftest.oracle.bounds.operation import Context
from difftest.oracle.exemptions import OVERFLOW, SINGULARITY, ZERO_TIMES_INFINITY
from difftest.oracle.ledger import either

aten = torch.ops.aten
FORMULAS: Table[Callable[[Context, OpOverload, dict[str, Any]], Any]] = Table()


def _dims(a: dict[str, Any]) -> list[int]:
    dims = a.get("dim")
    return [dims] if isinstance(dims, int) else list(dims or range(a["self"].dim()))


@FORMULAS("add sub")
def _scaled_sum(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    if a["alpha"] == 1 or not torch.result_type(a["self"], a["other"]).is_floating_point:
        return NotImplemented
    return op(a["self"], a["other"] * a["alpha"])


@FORMULAS("div.Tensor_mode div.Scalar_mode floor_divide")
def _rounded_quotient(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    mode = a.get("rounding_mode", "floor")
    if mode is not None and not torch.result_type(a["self"], a["other"]).is_floating_point:
        return NotImplemented
    quotient = torch.true_divide(a["self"], a["other"])
    result = quotient if mode is None else getattr(quotient, mode)()
    if mode == "floor":
        with _disable_current_modes():
            _keep_exact(context, result, [a["self"], a["other"]])
    return result


def _keep_exact(context: Context, floor: Tensor, operands: list[Any]) -> None:
    """Floor division takes the exact remainder off first, as Python's does, so it rounds only a large quotient."""
    precision, ledger = context.precision, context.ledger
    unit = min(precision.unit, max(precision.fine_unit, precision.stored_unit))
    is_exact = floor.abs() * unit <= 1 / 8
    for operand in operands:
        if isinstance(operand, Tensor) and (known := context.operand_bound(operand)) is not None:
            is_exact &= known == 0
    if (bound := ledger.radius(floor)) is not None:
        ledger.set(floor, bound.masked_fill(is_exact, 0.0), ledger.escapes(floor))


@FORMULAS("remainder")
def _remainder(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    """Integers that are promoted to floats are reduced as floats, with the errors of those."""
    whole = [name for name, value in a.items() if isinstance(value, Tensor) and not value.is_floating_point()]
    if not whole or not torch.result_type(a["self"], a["other"]).is_floating_point:
        return NotImplemented
    return op(*(value.double() if name in whole else value for name, value in a.items()))


def _scaled_product(combine: Callable[..., Tensor], context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    """Eager scales the first factor on the CPU, and the product on CUDA. Any order may overflow or underflow."""
    if not any(a[name].is_floating_point() for name in ("self", "tensor1", "tensor2")):
        return NotImplemented
    early = a["self"] + combine(a["tensor1"] * a["value"], a["tensor2"])
    orders = [early, a["self"] + combine(a["tensor1"], a["tensor2"]) * a["value"]]
    if context.precision.careless and a["value"] != 1:
        orders.append(a["self"] + a["tensor1"] * combine(torch.full_like(early, a["value"]), a["tensor2"]))
    with _disable_current_modes():
        bounds = [bound for bound in map(context.ledger.radius, orders) if bound is not None]
        escapes = [each for each in map(context.ledger.escapes, orders) if each is not None]
        context.ledger.set(
            early, torch.stack(bounds).amax(0) if bounds else None, reduce(either, escapes) if escapes else None
        )
    return early


FORMULAS("addcmul")(partial(_scaled_product, torch.mul))
FORMULAS("addcdiv")(partial(_scaled_product, torch.div))


@FORMULAS("ldexp")
def _times_power_of_two(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    """The power may overflow or underflow on its own, and a kernel that scales the exponent directly never forms it."""
    if a["other"].is_complex():
        return NotImplemented
    power = torch.exp2(a["other"].double())
    with _disable_current_modes():
        context.ledger.leave_open(OVERFLOW, power, power.isinf() & a["other"].isfinite())
    return a["self"] * power


@FORMULAS("linspace.default")
def _evenly_spaced(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    """Eager counts from the nearer end. Counting from the start throughout rounds at the size of the whole range."""
    if not context.precision.careless:
        return NotImplemented
    with _disable_current_modes():
        result = op(**a)
        if not result.is_floating_point():
            return NotImplemented
        precision = context.precision
        context.ledger.set(result, 2 * precision.roundings[0] * precision.unit * (abs(a["start"]) + abs(a["end"])))
    return result


@FORMULAS("round.decimals")
def _round(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    scale = 10.0 ** a["decimals"]
    return (a["self"] * scale).round() / scale if a["self"].is_floating_point() else NotImplemented


def _matmul_with_bias(multiply: Callable[..., Tensor], context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    bias, left, right, beta, alpha = a.values()
    product = multiply(left, right)
    product = product if alpha == 1 else product * alpha
    if alpha == 0 and product.is_floating_point():
        # BLAS then skips the product, and other kernels multiply its NaN or infinity by 0.
        with _disable_current_modes():
            context.admit(ZERO_TIMES_INFINITY, product, [product.nan_to_num(0.0)])
    # The bias is ignored when beta is 0, even if it holds NaN.
    if beta == 0:
        return product
    result = product + (bias if beta == 1 else bias * beta)
    # A kernel may start its running sum from the bias, and so round at the bias's size with every term.
    with _disable_current_modes():
        precision = context.precision
        steps = 3 * min(left.shape[-1], precision.longest_run) ** 0.5 * precision.sum_unit * abs(beta)
        if result.is_floating_point() or result.is_complex():
            size = bias.abs().nan_to_num(0.0, 0.0)
            context.ledger.widen(result, torch.where(result.isfinite(), size * steps, 0.0))
            # With a bias of this size, that sum may overflow on the way although the product alone does not.
            if size.numel() and size.max() * abs(beta) > precision.largest * precision.unit:
                terms = multiply(*(factor.abs().nan_to_num(0.0, 0.0) for factor in (left, right)))
                context.ledger.let_escape(OVERFLOW, result, size * abs(beta) + terms * abs(alpha) > precision.largest)
    return result


FORMULAS("addmm")(partial(_matmul_with_bias, aten.mm))
FORMULAS("baddbmm")(partial(_matmul_with_bias, aten.bmm))
FORMULAS("addmv")(partial(_matmul_with_bias, aten.mv))


def _mean(values: Tensor, dims: list[int], keepdim: bool, lost: float = 0) -> Tensor:
    total = values.sum(dims, keepdim)
    return total / max(values.numel() / max(total.numel(), 1) - lost, 0)


@FORMULAS("mean")
def _average(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    return _mean(a["self"].to(a["dtype"] or a["self"].dtype), _dims(a), a.get("keepdim", False))


def _variance(context: Context, op: OpOverload, a: dict[str, Any], root: bool = False) -> Any:
    values, dims, keepdim = a["self"], _dims(a), a.get("keepdim", False)
    lost = a.get("correction", a.get("unbiased"))
    lost = 1 if lost is None else lost
    mean = _mean(values, dims, True)
    deviation = (values - mean).abs()
    variance = _mean(deviation * deviation, dims, keepdim, lost)
    if context.precision.careless:
        # E[x^2] - E[x]^2 carries the rounding of both terms.
        raw = _mean(values.abs() * values.abs(), dims, keepdim, lost)
        variance = variance + (raw - raw)
    result = variance.sqrt() if root else variance
    return (result, mean.reshape(variance.shape)) if len(op._schema.returns) == 2 else result


FORMULAS("var var_mean")(_variance)
FORMULAS("std std_mean")(partial(_variance, root=True))


@FORMULAS("linalg_vector_norm")
def _norm_of_one_element(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    """torch's decomposition takes the size of a lone element. A kernel may still take its power and root."""
    values, order, dims = a["self"], a["ord"], _dims(a)
    if order in (0, 1, math.inf, -math.inf) or (values.dim() and any(values.shape[dim] != 1 for dim in dims)):
        return NotImplemented
    return values.abs().pow(order).sum(dims, a["keepdim"]).pow(1 / order)


@FORMULAS("_index_put_impl")
def _index_put(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    return aten.index_put(a["self"], a["indices"], a["values"], a["accumulate"])


def _product(add: Callable[..., Tensor], context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    """Each factor adds its relative error and one rounding. Any order of factors may overflow or underflow."""
    if not (a.get("dtype") or a["self"].dtype).is_floating_point:
        return NotImplemented
    values = a["self"].to(a.get("dtype") or a["self"].dtype)
    with _disable_current_modes():
        precision, settings = context.precision, [value for name, value in a.items() if name not in ("self", "dtype")]
        result = op(values, *settings)
        settings = settings if add is aten.cumsum or not settings else [[settings[0]], *settings[1:]]
        known = context.operand_bound(values)
        relative = torch.full_like(values, precision.unit) + (
            0 if known is None else (known / values.abs()).nan_to_num(0.0)
        )
        bound = (result.abs() * add(relative, *settings).expm1()).nan_to_num(0.0, 0.0) + precision.smallest
        logs = values.abs().log().nan_to_num(0.0, 0.0, 0.0)
        extreme = torch.maximum(add(logs.clamp(min=0), *settings), add(-logs.clamp(max=0), *settings))
        context.ledger.set(result, bound.masked_fill(~result.isfinite(), 0.0))
        # What has underflowed on the way may be multiplied up again, so no few values cover it.
        context.ledger.leave_open(OVERFLOW, result, extreme.exp() > precision.largest / 4)
        context.ledger.leave_open(SINGULARITY, result, add(relative, *settings) > 1)
    return result


FORMULAS("prod")(partial(_product, aten.sum))
FORMULAS("cumprod")(partial(_product, aten.cumsum))


@FORMULAS("multilabel_margin_loss multilabel_margin_loss_forward")
def _margins_of_labels(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    """Eager adds the margins up before it divides them, and torch's decomposition afterwards."""
    scores, labels = torch.atleast_2d(a["self"]), torch.atleast_2d(a["target"])
    with _disable_current_modes():
        is_label, places = (labels >= 0).cumprod(1).bool(), labels.clamp(min=0)
        is_target = torch.zeros_like(places).scatter_add(1, places, is_label.long()) > 0
        counts = is_label[:, :, None] & ~is_target[:, None, :]
    margins = (1 - scores.gather(1, places)[:, :, None] + scores[:, None, :]).clamp(min=0)
    total = margins.masked_fill(~counts, 0).sum([0, 1, 2] if a["reduction"] or a["self"].dim() < 2 else [1, 2])
    loss = total / (scores.numel() if a["reduction"] == 1 else scores.shape[1])
    return (loss, is_target.to(loss.dtype).view(a["target"].shape)) if len(op._schema.returns) == 2 else loss
