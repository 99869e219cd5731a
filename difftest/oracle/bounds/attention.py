"""The formulas of fused attention and of its gradient."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from difftest.oracle.bounds.formulas import FORMULAS
from difftest.oracle.bounds.operation import Context
from difftest.oracle.exemptions import ZERO_TIMES_INFINITY
from difftest.oracle.ledger import OPEN

# A rounding error's standard deviation is at most 0.58 units, so this is six of them.
_SPREAD = 3.5


def _scale(a: dict[str, Any]) -> float:
    return float(a["query"].shape[-1] ** -0.5 if a["scale"] is None else a["scale"])


def _per_query_head(a: dict[str, Any], name: str) -> Tensor:
    tensor: Tensor = a[name]
    return tensor.unsqueeze(2).expand(-1, -1, a["query"].shape[1] // tensor.shape[1], -1, -1).flatten(1, 2)


def _scores(a: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The scores with their masks added, and which of them a mask hides."""
    query, key = a["query"], _per_query_head(a, "key")
    scores = query @ key.mT * _scale(a)
    with _disable_current_modes():
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        causal = torch.where(later, -math.inf, 0.0).to(scores.dtype)
        hidden = later & a["is_causal"]
        hidden = hidden if a["attn_mask"] is None else hidden | (a["attn_mask"] == -math.inf)
    scores = scores if a["attn_mask"] is None else scores + a["attn_mask"]
    return scores + causal if a["is_causal"] else scores, hidden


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


@FORMULAS("_scaled_dot_product_flash_attention_for_cpu")
def _attention(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    (scores, hidden), value = _scores(a), _per_query_head(a, "value")
    with _disable_current_modes():
        # A row that is hidden whole gives zeros. The shift cancels, so its own error does not count.
        empty = (scores == -math.inf).all(-1, keepdim=True)
        shift = scores.amax(-1, keepdim=True).masked_fill(empty, 0.0)
    powers = (scores - shift).exp()
    total = powers.sum(-1, keepdim=True).masked_fill(empty, 1.0)
    output, logsumexp = _weighted(context, powers, value) / total, total.log() + shift
    with _disable_current_modes():
        # The total may be that of the rounded weights.
        context.ledger.widen(logsumexp, torch.where(logsumexp.isfinite() & ~empty, context.precision.stored_unit, 0.0))
        # One kernel skips what is hidden, and another adds -inf to it and multiplies it by 0.
        bound = context.ledger.get(scores)
        spoilt = (hidden & (scores.isnan() | (bound is not None and bound == OPEN))).any(-1, keepdim=True)
        unseen = hidden.expand(scores.shape).double() @ (~value.isfinite()).double() > 0
        context.ledger.leave_open(ZERO_TIMES_INFINITY, output, spoilt | unseen)
        context.ledger.leave_open(ZERO_TIMES_INFINITY, logsumexp, spoilt)
    return output, logsumexp.squeeze(-1)


@FORMULAS("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(context: Context, op: OpOverload, a: dict[str, Any]) -> Any:
    (scores, hidden), grad = _scores(a), a["grad_out"]
    weights = (scores - a["logsumexp"].unsqueeze(-1)).exp()
    slopes = weights * (grad @ _per_query_head(a, "value").mT - (grad * a["out"]).sum(-1, keepdim=True))

    def over_queries(left: Tensor, right: Tensor) -> Tensor:
        """The query heads that share a key head are one long sum."""
        left, right = (t.unflatten(1, (a["key"].shape[1], -1)).flatten(2, 3) for t in (left, right))
        return _weighted(context, left.mT, right)

    gradients = (
        _weighted(context, slopes, _per_query_head(a, "key")) * _scale(a),
        over_queries(slopes, a["query"]) * _scale(a),
        over_queries(weights, grad),
    )
    with _disable_current_modes():
        for gradient in gradients if hidden.any() else ():
            context.ledger.leave_open(ZERO_TIMES_INFINITY, gradient, ~gradient.isfinite())
    return gradients
