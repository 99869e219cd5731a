"""Fused attention. torch's decomposition returns the weights where eager returns their logsumexp."""

import math
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .registry import Inexpressible, Site, lowers, overloads, wide

_KERNELS = [
    f"_scaled_dot_product_{name}"
    for name in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]
# Their causal mask lets the last query see the last key.
_MASKS_FROM_LAST = overloads("_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward")


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(wide(a), wide(b), precision=lax.Precision.HIGHEST)


def _shared(x: Array, query: Array) -> Array:
    """Keys or values, repeated for the query heads that share them."""
    return jnp.repeat(x, query.shape[1] // x.shape[1], 1)


def _factor(query: Array, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _scores(site: Site, a: SimpleNamespace) -> Array:
    if a.dropout_p:
        raise Inexpressible("dropout")
    scores = _dot(a.query, _shared(a.key, a.query).mT) * _factor(a.query, a.scale)
    if a.is_causal:
        queries, keys = scores.shape[2:]
        shift = keys - queries if site.op in _MASKS_FROM_LAST else 0
        scores = jnp.where(jnp.arange(keys) > jnp.arange(queries)[:, None] + shift, -math.inf, scores)
    mask = getattr(a, "attn_mask", getattr(a, "attn_bias", None))
    return scores if mask is None else scores + mask.astype(scores.dtype)


def _named(site: Site, arguments: tuple[Any, ...]) -> SimpleNamespace:
    """The kernels' arguments have much the same names, in different orders."""
    names = (parameter.name.removesuffix("_") for parameter in site.op._schema.arguments)
    return SimpleNamespace(**dict(zip(names, arguments, strict=True)))


@lowers(" ".join(_KERNELS))
def attention(site: Site, *arguments: Any) -> list[Array | None]:
    a = _named(site, arguments)
    scores = _scores(site, a)
    # A row that is masked whole gives zeros, and a logsumexp of 0.
    empty = jnp.all(scores == -math.inf, -1, keepdims=True)
    shift = jnp.where(empty, 0, jnp.max(scores, -1, keepdims=True))
    powers = jnp.exp(scores - shift)
    total = jnp.where(empty, 1, jnp.sum(powers, -1, keepdims=True))
    _, saved, *state = site.results
    # CUDA's efficient kernel pads the rows with inf, or leaves them out.
    rows = (shift + jnp.log(total))[:, :, : saved.shape[2], 0]
    rows = jnp.pad(rows, [(0, 0), (0, 0), (0, saved.shape[2] - rows.shape[2])], constant_values=math.inf)
    unused = [meta and jnp.zeros(meta.shape) for meta in state]
    return [_dot(powers, _shared(a.value, a.query)) / total, rows.reshape(saved.shape), *unused]


@lowers(" ".join(f"{kernel}_backward" for kernel in _KERNELS))
def attention_backward(site: Site, *arguments: Any) -> list[Array]:
    a = _named(site, arguments)

    def per_key_head(x: Array) -> Array:
        return jnp.sum(x.reshape(*a.key.shape[:2], -1, *x.shape[2:]), 2)

    grad, factor = a.grad_out, _factor(a.query, a.scale)
    logsumexp = a.logsumexp.reshape(*grad.shape[:2], -1, 1)[:, :, : grad.shape[2]]
    weights = jnp.exp(_scores(site, a) - logsumexp)
    slopes = weights * (_dot(grad, _shared(a.value, a.query).mT) - jnp.sum(wide(grad) * wide(a.out), -1, keepdims=True))
    gradients = [
        _dot(slopes, _shared(a.key, a.query)) * factor,
        per_key_head(_dot(slopes.mT, a.query)) * factor,
        per_key_head(_dot(weights.mT, grad)),
        slopes,  # the mask's, which only the efficient kernel gives
    ]
    return gradients[: len(site.results)]
