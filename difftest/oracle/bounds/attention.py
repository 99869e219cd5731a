"""The bounds of fused attention and of its gradient."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from difftest.aten.attention import CUDA_BACKWARD, CUDA_FORWARD, ON_CUDA, Attention, as_returned
from difftest.aten.tables import Arguments
from difftest.oracle.bounds.formulas import FORMULAS
from difftest.oracle.bounds.operation import Context
from difftest.oracle.exemptions import EMPTY_ROW, ZERO_TIMES_INFINITY
from difftest.oracle.ledger import OPEN

# A rounding error's standard deviation is at most 0.58 units, so this is six of them.
_SPREAD = 3.5


def _weighted(context: Context, weights: Tensor, values: Tensor) -> Tensor:
    """A product whose computed operand is first rounded to the stored dtype, as a 16-bit matmul needs it."""
    result = weights @ values
    with _disable_current_modes():
        left, right = (tensor.abs().nan_to_num(0.0, 0.0) for tensor in (weights, values))
        walk = torch.minimum(left @ right, _SPREAD * (left.square() @ right.square()).sqrt())
        underflow = left.clamp(max=context.precision.stored_smallest) @ right
        extra = (walk * context.precision.stored_unit + underflow).nan_to_num(OPEN, OPEN)
        context.ledger.widen(result, torch.where(result.isfinite(), extra, 0.0))
    return result


def _returned(context: Context, op: OpOverload, a: Arguments, values: list[Tensor]) -> tuple[Any, ...]:
    if op not in ON_CUDA:
        return tuple(values)
    return as_returned(op, a, values, lambda result, value: context.ledger.copy(result.copy_(value), value))


@FORMULAS(f"_scaled_dot_product_flash_attention_for_cpu {CUDA_FORWARD.keys}")
def _attention(context: Context, op: OpOverload, arguments: dict[str, Any]) -> Any:
    a, ledger = Arguments(**arguments), context.ledger
    call = Attention(op, a, partial(_weighted, context))
    output, logsumexp = call.forward()
    with _disable_current_modes():
        # The total may be that of the rounded weights.
        ledger.widen(logsumexp, torch.where(logsumexp.isfinite() & ~call.empty, context.precision.stored_unit, 0.0))
        # One kernel skips what is hidden, and another adds -inf to it and multiplies it by 0.
        bound = ledger.get(call.scores)
        spoilt = (call.hidden & (call.scores.isnan() | (bound is not None and bound == OPEN))).any(-1)
        unseen = call.hidden.expand(call.scores.shape).double() @ (~call.value.isfinite()).double() > 0
        ledger.leave_open(ZERO_TIMES_INFINITY, output, spoilt[..., None] | unseen)
        ledger.leave_open(ZERO_TIMES_INFINITY, logsumexp, spoilt)
        ledger.let_escape(EMPTY_ROW, logsumexp, call.empty & (op in ON_CUDA))
        return _returned(context, op, a, [output, logsumexp])


@FORMULAS(f"_scaled_dot_product_flash_attention_for_cpu_backward {CUDA_BACKWARD.keys}")
def _attention_backward(context: Context, op: OpOverload, arguments: dict[str, Any]) -> Any:
    a = Arguments(**arguments)
    call = Attention(op, a, partial(_weighted, context))
    gradients = call.backward()
    with _disable_current_modes():
        for gradient in gradients if call.hidden.any() else ():
            context.ledger.leave_open(ZERO_TIMES_INFINITY, gradient, ~gradient.isfinite())
        return _returned(context, op, a, gradients)
