"""8-bit floats. Their steps are so coarse that one ULP of slack would hide most faults, so the reference rounds too."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from difftest.aten import traits
from difftest.aten.dtypes import FP8, has_infinity
from difftest.aten.scaled_mm import scaled_product
from difftest.inputs.tensors import fill
from difftest.oracle.arithmetic import ulp
from difftest.oracle.bounds.formulas import FORMULAS
from difftest.oracle.bounds.gpu_sums import FP8_SUM_UNIT
from difftest.oracle.bounds.operation import Context
from difftest.oracle.exemptions import FP8_ACCUMULATOR, FP8_OVERFLOW, OVERFLOW
from difftest.oracle.ledger import ESCAPES, OPEN, Ledger, either

# Without `use_fast_accum`, cuBLAS moves the tensor cores' sum into f32 after this many terms.
_TENSOR_CORE_RUN = 128


def nearest(value: Tensor, dtype: torch.dtype) -> Tensor:
    """An f64 tensor rounded to the dtype's steps, ties to even. The steps go on past its largest number."""
    step = ulp(value.abs(), dtype)
    return (value / step).round_().mul_(step)


def is_rounding_cast(op: OpOverload, dtype: torch.dtype | None) -> bool:
    """Whether a call with a result of this dtype is there to round, so that no compiler may fuse the rounding away."""
    return dtype in FP8 and op in traits.CASTS


def store(ledger: Ledger, tensor: Tensor, dtype: torch.dtype, *, converts: bool, may_fuse: bool) -> None:
    """Round a call's result in place. It is then exact, but where its bound reaches the middle between two steps.

    Unless the call `converts`, an infinity is only passed on. If it `may_fuse`, a later call may see it unrounded.
    """
    top, radius, escapes = torch.finfo(dtype).max, ledger.radius(tensor), ledger.escapes(tensor)
    # Eager rounds to f32 first.
    reach = (tensor.float() - tensor).abs_().nan_to_num_(0.0, 0.0)
    reach = reach if radius is None else reach + radius
    finite = tensor.isfinite()
    value, low, high = (nearest(torch.where(finite, tensor + sign * reach, tensor), dtype) for sign in (0, -1, 1))
    value = torch.where(reach == OPEN, tensor, value).copysign_(tensor)
    kept = tensor.isinf() & (has_infinity(dtype) and not converts)
    above, below = (end & ~kept & (reach != OPEN) for end in (high > top, low < -top))
    value, low, high = (torch.where(kept, end, end.clamp(-top, top)) for end in (value, low, high))
    bound = torch.maximum(high - value, value - low)
    if may_fuse:
        bound = torch.maximum(bound, (tensor - value).abs_().add_(reach))
    bound = torch.where(finite & (reach != OPEN), bound, reach)
    # An infinity that saturates is no longer one of several values that are not finite, so anything may follow.
    unsure = ~finite & (reach > 0) & ~kept
    if escapes is not None:
        unsure |= (escapes != 0) & converts
    if ledger.grants(FP8_OVERFLOW, above | below | unsure):
        up, down = (math.inf, -math.inf) if has_infinity(dtype) else (math.nan, math.nan)
        escapes = either(escapes, above * ESCAPES[up] | below * ESCAPES[down])
        bound = bound.masked_fill(unsure, OPEN)
    fill(tensor, value)
    ledger.set(tensor, bound if bound.any() else None, escapes if escapes is not None and escapes.any() else None)


@FORMULAS("_scaled_mm.default")
def _scaled_mm(context: Context, op: OpOverload, a: dict[str, Any]) -> Tensor:
    """Also gives the reference its values."""
    result = scaled_product(a)
    with _disable_current_modes():
        if result.numel() and a["self"].numel():
            sizes = {name: t.abs().nan_to_num(0.0, 0.0) for name, t in a.items() if isinstance(t, Tensor)}
            # A kernel may instead scale the factors, or the sum by the other scale first or by the product of the two.
            first, second = sizes["scale_a"].max(), sizes["scale_b"].max()
            largest = (sizes["self"] @ sizes["mat2"]).clamp_(min=sizes["self"].max().maximum(sizes["mat2"].max()))
            peak = largest.mul_(first.maximum(second)).maximum(first * second)
            context.ledger.let_escape(OVERFLOW, result, peak > context.precision.largest)
            if context.ledger.grants(FP8_ACCUMULATOR, context.precision.on_gpu):
                context.ledger.widen(result, _cut_off(a, sizes) * result.isfinite())
    return result


def _cut_off(a: dict[str, Any], sizes: dict[str, Tensor]) -> Tensor:
    """Terms of mixed signs lose a random walk, and terms of one sign all lose in the same direction."""
    terms = a["self"].shape[1]
    run = terms if a["use_fast_accum"] else min(terms, _TENSOR_CORE_RUN)
    size = scaled_product(a | {"bias": None}).abs().nan_to_num_(0.0, 0.0)
    gross = scaled_product(a | sizes | {"bias": None})
    scatter = scaled_product(a | {name: each.square() for name, each in sizes.items()} | {"bias": None}).sqrt()
    aligned = (size * (size / gross)).nan_to_num_(0.0)
    return FP8_SUM_UNIT * (3 * math.sqrt(run) * size.maximum(scatter) + run * aligned)
