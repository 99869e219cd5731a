"""The gradient of fused attention."""

import math

import torch
from torch import Tensor

from .rules import rewrites, widened

aten = torch.ops.aten


@rewrites(aten._scaled_dot_product_flash_attention_for_cpu_backward.default, "matmuls, exp and arithmetic")
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout: float,
    causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, ...]:
    dtype, (batch, heads, keys, size), queries = query.dtype, key.shape, query.shape[2]
    factor = 1 / math.sqrt(size) if scale is None else scale

    def stacked(x: Tensor) -> Tensor:
        """The rows of all the query heads that share a key head, one head after another."""
        return widened(x).reshape(batch, heads, -1, x.shape[-1])

    scores = (stacked(query) @ widened(key).mT * factor).reshape(batch, -1, queries, keys)
    if causal:
        places = torch.arange(max(queries, keys), device=query.device)
        scores = scores.masked_fill(places[:keys] > places[:queries, None], -math.inf)
    scores = scores if mask is None else scores + widened(mask)
    weights = stacked((scores - logsumexp.unsqueeze(-1)).exp())
    grad = stacked(grad)
    slopes = weights * (grad @ widened(value).mT - (grad * stacked(out)).sum(-1, keepdim=True))
    gradients = (
        (slopes @ widened(key) * factor).reshape(query.shape),
        slopes.mT @ stacked(query) * factor,
        weights.mT @ grad,
    )
    return tuple(gradient.to(dtype) for gradient in gradients)
