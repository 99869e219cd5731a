"""Reductions, scans and sorting."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .registry import Ints, Site, axis, cast, is_complex, is_float, lowers, wide

Dims = Ints | int | None


def axes_of(x: Array, dims: Dims) -> tuple[int, ...]:
    """No dimensions means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(axis(x, dim) for dim in dims) if dims and x.ndim else tuple(range(x.ndim))


def _count(x: Array, dims: Dims) -> int:
    return math.prod(x.shape[dim] for dim in axes_of(x, dims))


def _over(site: Site, function: Any, x: Array, dims: Dims, **options: Any) -> Array:
    result: Array = function(x, axes_of(x, dims), **options)
    return result.reshape(site.shape)


@lowers("sum.dim_IntList")
def sum_(site: Site, x: Array, dims: Dims, *_: object) -> Array:
    return _over(site, jnp.sum, site.operand(x), dims)


@lowers("sum")
def sum_all(site: Site, x: Array, *_: object) -> Array:
    return sum_(site, x, None)


@lowers("mean.dim")
def mean(site: Site, x: Array, dims: Dims, *_: object) -> Array:
    x = site.unrounded(x) if site.on_cpu else site.operand(x)
    return _over(site, jnp.sum, x, dims) / _count(x, dims)


@lowers("mean")
def mean_all(site: Site, x: Array, *_: object) -> Array:
    return mean(site, x, None)


@lowers("prod.dim_int")
def prod(site: Site, x: Array, dims: Dims, *_: object) -> Array:
    return _over(site, jnp.prod, site.operand(x), dims)


@lowers("prod")
def prod_all(site: Site, x: Array, *_: object) -> Array:
    return prod(site, x, None)


@lowers("amax max")
def amax(site: Site, x: Array, dims: Dims = None, *_: object) -> Array:
    return _over(site, jnp.max, x, dims)


@lowers("amin min")
def amin(site: Site, x: Array, dims: Dims = None, *_: object) -> Array:
    return _over(site, jnp.min, x, dims)


@lowers("any any.dim any.dims", combine=jnp.any)
@lowers("all all.dim all.dims", combine=jnp.all)
def any_or_all(site: Site, x: Array, dims: Dims = None, *_: object, combine: Any) -> Array:
    # Unlike the other reductions, these take an empty list to mean no dimension.
    if dims is not None and not isinstance(dims, int) and not dims:
        return x != 0
    return _over(site, combine, x != 0, dims)


@lowers("argmax", find=jnp.argmax)
@lowers("argmin", find=jnp.argmin)
def argument(site: Site, x: Array, dim: int | None, *_: object, find: Any) -> Array:
    return find(x, dim if x.ndim else None).reshape(site.shape)


@lowers("max.dim", find=jnp.argmax)
@lowers("min.dim", find=jnp.argmin)
def extreme(site: Site, x: Array, dim: int, *_: object, find: Any) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    return _picked(site, x, find(x, dim, keepdims=True), dim)


def _picked(site: Site, x: Array, indices: Array, dim: int) -> tuple[Array, Array]:
    return jnp.take_along_axis(x, indices, dim, mode="clip").reshape(site.shape), indices.reshape(site.shape)


@lowers("var_mean.correction")
def var_mean(site: Site, x: Array, dims: Dims, correction: float | None, *_: object) -> tuple[Array, Array]:
    x, count = wide(x), _count(x, dims)
    centre = jnp.sum(x, axes_of(x, dims), keepdims=True) / count
    squares = _over(site, jnp.sum, _squared(x - centre), dims)
    return squares / max(count - (1 if correction is None else correction), 0), centre.reshape(site.shape)


def _squared(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


@lowers("var.correction")
def var(site: Site, *args: Any) -> Array:
    return var_mean(site, *args)[0]


@lowers("std.correction")
def std(site: Site, *args: Any) -> Array:
    return jnp.sqrt(var(site, *args))


@lowers("std_mean.correction")
def std_mean(site: Site, *args: Any) -> tuple[Array, Array]:
    variance, centre = var_mean(site, *args)
    return jnp.sqrt(variance), centre


@lowers("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype norm.Scalar")
def norm(site: Site, x: Array, order: float | None, dims: Dims = None, *_: object) -> Array:
    size = site.unrounded(jnp.abs(wide(x)))
    if order in (math.inf, -math.inf):
        return _over(site, jnp.max, size, dims, initial=0) if order == math.inf else _over(site, jnp.min, size, dims)
    if order == 0:
        return _over(site, jnp.sum, size != 0, dims)
    if order == 1 or _count(x, dims) == 1:
        return _over(site, jnp.sum, size, dims)
    if order is None or order == 2:
        return jnp.sqrt(_over(site, jnp.sum, size * size, dims))
    return _over(site, jnp.sum, size ** float(order), dims) ** (1 / order)


def _distance(site: Site, gaps: Array, order: float) -> Array:
    if order == 0:  # unlike a norm, this count keeps a NaN
        return _over(site, jnp.sum, jnp.where(gaps != gaps, gaps, gaps != 0), -1)
    return norm(site, gaps, order, -1)


@lowers("_cdist_forward")
def cdist(site: Site, x: Array, y: Array, order: float, *_: object) -> Array:
    return _distance(site, wide(x)[..., :, None, :] - wide(y)[..., None, :, :], order)


@lowers("_pdist_forward")
def pdist(site: Site, x: Array, order: float) -> Array:
    first, second = jnp.triu_indices(x.shape[0], 1)
    return _distance(site, wide(x)[first] - wide(x)[second], order) if x.size else jnp.zeros(site.shape)


@lowers("cumsum")
def cumsum(site: Site, x: Array, dim: int, *_: object) -> Array:
    return jnp.cumsum(jnp.atleast_1d(site.operand(x)), dim).reshape(site.shape)


@lowers("cumprod")
def cumprod(site: Site, x: Array, dim: int, *_: object) -> Array:
    return jnp.cumprod(jnp.atleast_1d(site.operand(x)), dim).reshape(site.shape)


@lowers("logcumsumexp")
def logcumsumexp(site: Site, x: Array, dim: int) -> Array:
    return lax.cumlogsumexp(jnp.atleast_1d(wide(x)), axis(x, dim)).reshape(site.shape)


@lowers("cummax", scan=lax.cummax)
@lowers("cummin", scan=lax.cummin)
def running_extreme(site: Site, x: Array, dim: int, *, scan: Any) -> tuple[Array, Array]:
    """The index is that of the latest element that was the extreme so far, or NaN."""
    x, dim = jnp.atleast_1d(x), axis(x, dim)
    keys = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x
    best = scan(keys, dim)
    places = lax.broadcasted_iota(jnp.int64, x.shape, dim)
    indices = lax.cummax(jnp.where((keys == best) | (keys != keys), places, 0), dim)
    return best.reshape(site.shape), indices.reshape(site.shape)


@lowers("median.dim")
def median(site: Site, x: Array, dim: int, *_: object) -> tuple[Array, Array]:
    """The lower of two middle elements, or the first NaN."""
    x, dim = jnp.atleast_1d(x), axis(x, dim)
    middle = lax.index_in_dim(jnp.argsort(x, dim, stable=True), (x.shape[dim] - 1) // 2, dim)
    is_nan = x != x
    indices = jnp.where(is_nan.any(dim, keepdims=True), jnp.argmax(is_nan, dim, keepdims=True), middle)
    return _picked(site, x, indices, dim)


@lowers("sort")
def sort(site: Site, x: Array, dim: int, descending: bool) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    return _picked(site, x, jnp.argsort(x, dim, stable=True, descending=descending), dim)


@lowers("sort.stable")
def stable_sort(site: Site, x: Array, stable: bool | None, dim: int, descending: bool) -> tuple[Array, Array]:
    return sort(site, x, dim, descending)


@lowers("topk")
def topk(site: Site, x: Array, k: int, dim: int, largest: bool, *_: object) -> tuple[Array, Array]:
    x, dim = jnp.atleast_1d(x), axis(x, dim)
    if 0 in site.shape:
        return jnp.zeros(site.shape, x.dtype), jnp.zeros(site.shape, jnp.int64)
    if not largest:
        return _picked(site, x, lax.slice_in_dim(jnp.argsort(x, dim, stable=True), 0, k, axis=dim), dim)
    # ATen ranks every NaN highest, whereas XLA ranks one with its sign bit set lowest.
    keys = jnp.where(jnp.isnan(x), cast(math.nan, x.dtype), x) if is_float(x.dtype) else x
    return _picked(site, x, jnp.moveaxis(lax.top_k(jnp.moveaxis(keys, dim, -1), k)[1], -1, dim), dim)
