"""Fused attention. torch's decomposition returns the weights where eager returns their logsumexp."""

import math

import jax.numpy as jnp
from jax import Array, lax

from .registry import Inexpressible, Site, lowers, wide


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(wide(a), wide(b), precision=lax.Precision.HIGHEST)


def _shared(x: Array, query: Array) -> Array:
    """Keys or values, repeated for the query heads that share them."""
    return jnp.repeat(x, query.shape[1] // x.shape[1], 1)


def _factor(query: Array, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _scores(query: Array, key: Array, dropout: float, causal: bool, mask: Array | None, scale: float | None) -> Array:
    if dropout:
        raise Inexpressible("dropout")
    scores = _dot(query, _shared(key, query).mT) * _factor(query, scale)
    if causal:
        scores = jnp.where(jnp.arange(key.shape[2]) > jnp.arange(query.shape[2])[:, None], -math.inf, scores)
    return scores if mask is None else scores + mask.astype(scores.dtype)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    site: Site,
    query: Array,
    key: Array,
    value: Array,
    dropout: float,
    causal: bool,
    mask: Array | None,
    scale: float | None,
) -> tuple[Array, Array]:
    scores = _scores(query, key, dropout, causal, mask, scale)
    # A row that is masked whole gives zeros, and a logsumexp of 0.
    empty = jnp.all(scores == -math.inf, -1, keepdims=True)
    shift = jnp.where(empty, 0, jnp.max(scores, -1, keepdims=True))
    powers = jnp.exp(scores - shift)
    total = jnp.where(empty, 1, jnp.sum(powers, -1, keepdims=True))
    return _dot(powers, _shared(value, query)) / total, (shift + jnp.log(total))[..., 0]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    site: Site,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    dropout: float,
    causal: bool,
    mask: Array | None,
    scale: float | None,
) -> tuple[Array, Array, Array]:
    def per_key_head(x: Array) -> Array:
        return jnp.sum(x.reshape(*key.shape[:2], -1, *key.shape[2:]), 2)

    weights = jnp.exp(_scores(query, key, dropout, causal, mask, scale) - logsumexp[..., None])
    slopes = weights * (_dot(grad, _shared(value, query).mT) - jnp.sum(wide(grad) * wide(out), -1, keepdims=True))
    return (
        _dot(slopes, _shared(key, query)) * _factor(query, scale),
        per_key_head(_dot(slopes.mT, query)) * _factor(query, scale),
        per_key_head(_dot(weights.mT, grad)),
    )
