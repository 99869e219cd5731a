"""Gathers and scatters. Sums are accumulated in the wide dtype."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .registry import Inexpressible, Operand, Site, along, axis, cast, is_float, lowers, wide


def _key(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (jnp.bool_, jnp.uint8)


@lowers("index.Tensor")
def index(site: Site, x: Array, indices: Sequence[Array | None]) -> Array:
    return x[_key(indices)] if x.size else jnp.zeros(site.shape, x.dtype)


@lowers("index_put")
def index_put(site: Site, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    if x.size == 0 or values.size == 0:
        return x
    values = cast(values, x.dtype)
    if any(map(_is_mask, indices)):
        indices = _positions(x, indices, values)
    while values.ndim and values.shape[0] == 1:
        values = values[0]
    if not accumulate:
        return x.at[_key(indices)].set(values, mode="drop")
    return _add(x, _key(indices), values)


def _add(x: Array, key: Any, values: Array) -> Array:
    place = wide(x).at[key]
    return place.max(values, mode="drop") if x.dtype == jnp.bool_ else place.add(wide(values), mode="drop")


def _positions(x: Array, indices: Sequence[Array | None], values: Array) -> list[Array | None]:
    """A lone mask as integer indices, padded with out-of-range ones that the scatter drops."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, mask = given[0]
    if len(given) > 1 or mask.ndim == 0:
        raise Inexpressible("a mask that is 0-dim or stands beside other indices")
    after = x.ndim - dim - mask.ndim
    count = values.shape[-1 - after] if values.ndim > after else 1
    return [*[None] * dim, *jnp.nonzero(mask, size=mask.size if count == 1 else count, fill_value=max(mask.shape))]


@lowers("nonzero_static")
def nonzero_static(site: Site, x: Array, size: int, fill: int) -> Array:
    if x.ndim == 0 or x.size == 0:
        return jnp.full(site.shape, fill)
    return jnp.stack(jnp.nonzero(x, size=size, fill_value=fill), 1)


@lowers("masked_scatter")
def masked_scatter(site: Site, x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    if source.size == 0:
        return x
    return jnp.where(mask, source.ravel()[jnp.maximum(jnp.cumsum(mask.ravel()) - 1, 0)].reshape(x.shape), x)


@lowers("index_select")
def index_select(site: Site, x: Array, dim: int, index: Array) -> Array:
    if x.size == 0:
        return jnp.zeros(site.shape, x.dtype)
    return jnp.take(jnp.atleast_1d(x), index.ravel(), axis(x, dim), mode="clip").reshape(site.shape)


@lowers("repeat_interleave.Tensor")
def repeat_interleave(site: Site, repeats: Array, size: int) -> Array:
    return jnp.repeat(jnp.arange(repeats.size), repeats.ravel(), total_repeat_length=size)


@lowers("gather")
def gather(site: Site, x: Array, dim: int, index: Array, *_: object) -> Array:
    if index.size == 0:
        return jnp.zeros(site.shape, x.dtype)
    dim = axis(x, dim)
    x, index = jnp.atleast_1d(x, index)
    x = x[tuple(slice(None if d == dim else size) for d, size in enumerate(index.shape))]
    return jnp.take_along_axis(x, index, dim, mode="clip").reshape(site.shape)


def _scatter(x: Array, dim: int, index: Array, src: Operand, reduce: str | None, include_self: bool = True) -> Array:
    if index.size == 0:
        return x
    shape, dim = x.shape or (1,), axis(x, dim)
    index, src = jnp.atleast_1d(index), cast(src, x.dtype)
    src = src[tuple(map(slice, index.shape))] if src.ndim else jnp.broadcast_to(src, index.shape)
    # One linear address for each element takes less memory than one index for each dimension.
    at = jnp.zeros(index.shape, jnp.int64)
    for d, size in enumerate(shape):
        at = at * size + (index if d == dim else lax.broadcasted_iota(jnp.int64, index.shape, d))
    if reduce is None:
        return x.ravel().at[at].set(src).reshape(x.shape)
    if x.dtype == jnp.bool_:
        reduce = "amin" if reduce in ("prod", "multiply", "amin") else "amax"
    flat, src = wide(x).ravel(), wide(src)
    if not include_self:
        # Any one of the values can start a maximum or minimum.
        flat = flat.at[at].set(src if reduce in ("amax", "amin") else int(reduce == "prod"))
    method = {"prod": "multiply", "sum": "add", "mean": "add", "amax": "max", "amin": "min"}.get(reduce, reduce)
    flat = getattr(flat.at[at], method)(src)
    if reduce == "mean":
        count = jnp.maximum(jnp.full(flat.shape, int(include_self)).at[at].add(1), 1)
        flat = flat / count.astype(flat.dtype) if jnp.issubdtype(flat.dtype, jnp.inexact) else flat // count
    return flat.reshape(x.shape)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(site: Site, x: Array, dim: int, index: Array, src: Operand, reduce: str | None = None) -> Array:
    return _scatter(x, dim, index, src, reduce)


@lowers("scatter_add")
def scatter_add(site: Site, x: Array, dim: int, index: Array, src: Array) -> Array:
    return _scatter(x, dim, index, src, "sum")


@lowers("scatter_reduce.two")
def scatter_reduce(site: Site, x: Array, dim: int, index: Array, src: Array, reduce: str, include_self: bool) -> Array:
    return _scatter(x, dim, index, src, reduce, include_self)


@lowers("embedding")
def embedding(site: Site, weight: Array, indices: Array, *_: object) -> Array:
    return index_select(site, weight, 0, indices)


@lowers("embedding_dense_backward")
def embedding_backward(site: Site, grad: Array, indices: Array, rows: int, padding: int, by_frequency: bool) -> Array:
    indices = indices.ravel()
    grad = wide(grad).reshape(indices.size, site.shape[1])
    if by_frequency:
        grad = grad / jnp.zeros(rows, grad.dtype).at[indices].add(1)[indices, None]
    return _add(jnp.zeros(site.shape, grad.dtype), jnp.where(indices == padding, rows, indices), grad)


def bags_of(offsets: Array, count: int) -> Array:
    """The bag of each index."""
    return jnp.cumsum(jnp.zeros(count, jnp.int64).at[offsets[1:]].add(1, mode="drop"))


@lowers("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    site: Site,
    weight: Array,
    indices: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Array | None,
    include_last_offset: bool,
    padding: int,
) -> tuple[Array, None, None, None]:
    """The other three results are each kernel's private notes for its backward."""
    count = site.shape[0]
    bags = jnp.where(indices == padding, count, bags_of(offsets, indices.size))
    rows = wide(weight[indices])
    rows = rows if scales is None else rows * wide(scales)[:, None]
    sizes = _add(jnp.zeros(count, rows.dtype), bags, jnp.ones((), rows.dtype))[:, None]
    if mode == 2:
        largest = jnp.full(site.shape, -math.inf, rows.dtype).at[bags].max(rows, mode="drop")
        return jnp.where(sizes == 0, 0, largest), None, None, None
    total = _add(jnp.zeros(site.shape, rows.dtype), bags, rows)
    return total / jnp.maximum(sizes, 1) if mode == 1 else total, None, None, None


@lowers("_embedding_bag_per_sample_weights_backward")
def embedding_bag_scales_backward(
    site: Site, grad: Array, weight: Array, indices: Array, offsets: Array, bags: Array, mode: int, padding: int
) -> Array:
    bags = bags if bags.size else bags_of(offsets, indices.size)
    return jnp.where(indices == padding, 0, jnp.sum(wide(grad[bags]) * wide(weight[indices]), 1))


@lowers("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    site: Site, grad: Array, x: Array, target: Array, weight: Array | None, reduction: int, ignored: int, total: Array
) -> Array:
    # Selecting keeps the other classes at 0 under an infinite gradient; torch's decomposition multiplies a mask.
    dim = min(x.ndim - 1, 1)
    target = target.reshape(*x.shape[:dim], 1, *x.shape[dim + 1 :]).astype(jnp.int64)
    grad = wide(grad).reshape(target.shape if reduction == 0 else ())
    grad = grad / wide(total).reshape(()) if reduction == 1 else grad
    grad = grad if weight is None else grad * wide(weight)[target]
    return jnp.where((along(jnp.arange(x.shape[dim]), dim, x.ndim) == target) & (target != ignored), -grad, 0)


@lowers("histc")
def histc(site: Site, x: Array, bins: int, low: Any, high: Any) -> Array:
    if x.size == 0:
        return jnp.zeros(bins, jnp.int64)
    x = wide(x).ravel() if is_float(x.dtype) else x.ravel().astype(jnp.float64)
    if low == high:
        low, high = jnp.min(x), jnp.max(x)
        low, high = low - (low == high), high + (low == high)
    place = jnp.minimum(((x - low) * bins / (high - low)).astype(jnp.int64), bins - 1)
    return jnp.zeros(bins, jnp.int64).at[jnp.where((x >= low) & (x <= high), place, bins)].add(1, mode="drop")
