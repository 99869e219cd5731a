"""Pooling, and the other operators over sliding windows."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .registry import Ints, Site, along, cast, is_float, lowers, per_dim, pullback, wide


def _window(x: Ints, pooled: Ints, rank: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Any:
    """The arguments of `reduce_window`. The far edge is padded to fit the result, which takes care of ceil_mode."""
    outer = len(x) - rank
    kernel, stride, dilation = ([1] * outer + per_dim(values, rank) for values in (kernel, stride or kernel, dilation))
    pads = [
        (low, (count - 1) * step + (size - 1) * gap + 1 - length - low)
        for length, count, size, step, gap, low in zip(
            x, pooled, kernel, stride, dilation, [0] * outer + per_dim(padding, rank), strict=True
        )
    ]
    return {"window_dimensions": kernel, "window_strides": stride, "padding": pads, "window_dilation": dilation}


def _average(
    x: Array,
    pooled: Ints,
    rank: int,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Array:
    window = _window(x.shape, pooled, rank, kernel, stride, padding, [1])
    total = lax.reduce_window(x, np.zeros((), x.dtype), lax.add, **window)
    counts = np.asarray(divisor or 1)
    for dim in range(x.ndim - rank, x.ndim) if divisor is None else ():
        pad = window["padding"][dim][0]
        start = np.arange(pooled[dim]) * window["window_strides"][dim] - pad
        # What ceil_mode adds beyond the declared padding never counts.
        low, high = (-pad, x.shape[dim] + pad) if count_padding else (0, x.shape[dim])
        sizes = np.minimum(start + window["window_dimensions"][dim], high) - np.maximum(start, low)
        counts = counts * (along(sizes, dim, x.ndim) if len(set(sizes)) > 1 else sizes[0])
    return lax.div(total, jnp.broadcast_to(cast(counts, x.dtype), total.shape))


@lowers("avg_pool2d", rank=2)
@lowers("avg_pool3d", rank=3)
def avg_pool(site: Site, x: Array, *geometry: Any, rank: int) -> Array:
    return _average(wide(x), site.shape, rank, *geometry)


@lowers("avg_pool2d_backward", rank=2)
@lowers("avg_pool3d_backward", rank=3)
def avg_pool_backward(site: Site, grad: Array, x: Array, *geometry: Any, rank: int) -> Array:
    return pullback(lambda x: _average(x, grad.shape, rank, *geometry), x.shape, grad)


def _adaptive_windows(length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each starts, and where it ends."""
    return np.arange(count) * length // max(count, 1), -(np.arange(1, count + 1) * -length // max(count, 1))


def _adaptive_average(x: Array, pooled: Ints, rank: int) -> Array:
    for dim in range(x.ndim - rank, x.ndim):
        length, count = x.shape[dim], pooled[dim]
        if count and length % count == 0:
            x = x.reshape(*x.shape[:dim], count, length // count, *x.shape[dim + 1 :]).mean(dim + 1)
            continue
        start, end = _adaptive_windows(length, count)
        windows = start[:, None] + np.arange((end - start).max(initial=0))
        inside = (windows < end[:, None]).reshape(*windows.shape, *[1] * (x.ndim - dim - 1))
        total = jnp.where(inside, jnp.take(x, windows, dim, mode="clip"), 0).sum(dim + 1)
        x = total / cast(along(end - start, dim, x.ndim), x.dtype)
    return x


@lowers("_adaptive_avg_pool2d", rank=2)
@lowers("_adaptive_avg_pool3d", rank=3)
def adaptive_avg_pool(site: Site, x: Array, *_: object, rank: int) -> Array:
    return _adaptive_average(wide(x), site.shape, rank)


@lowers("_adaptive_avg_pool2d_backward", rank=2)
@lowers("_adaptive_avg_pool3d_backward", rank=3)
def adaptive_avg_pool_backward(site: Site, grad: Array, x: Array, *, rank: int) -> Array:
    return pullback(lambda x: _adaptive_average(x, grad.shape, rank), x.shape, grad)


def _larger(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Eager keeps the first of equal values, but the last of several NaNs."""
    (x, i), (y, j) = a, b
    second = jnp.where(y != y, (x == x) | (j > i), (y > x) | ((y == x) & (j < i)))
    return lax.select(second, y, x), lax.select(second, j, i)


@lowers("max_pool2d_with_indices", rank=2)
@lowers("max_pool3d_with_indices", rank=3)
def max_pool(
    site: Site, x: Array, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, *_: object, rank: int
) -> Any:
    plane = x.shape[-rank:]
    positions = jnp.broadcast_to(jnp.arange(math.prod(plane)).reshape(plane), x.shape)
    lowest = np.asarray(-math.inf if is_float(x.dtype) else jnp.iinfo(x.dtype).min, x.dtype)
    window = _window(x.shape, site.shape, rank, kernel, stride, padding, dilation)
    return lax.reduce_window((x, positions), (lowest, np.int64(math.prod(plane))), _larger, **window)


@lowers("adaptive_max_pool2d", rank=2)
@lowers("adaptive_max_pool3d", rank=3)
def adaptive_max_pool(site: Site, x: Array, *_: object, rank: int) -> Any:
    plane = x.shape[-rank:]
    pair = x, jnp.broadcast_to(jnp.arange(math.prod(plane)).reshape(plane), x.shape)
    start_from = np.asarray(-math.inf, x.dtype), np.int64(math.prod(plane))
    for dim in range(x.ndim - len(plane), x.ndim):
        start, end = _adaptive_windows(x.shape[dim], site.shape[dim])
        # A short window repeats its last element.
        width = int((end - start).max(initial=1))
        places = np.minimum(start[:, None] + np.arange(width), end[:, None] - 1).ravel()
        parts = tuple(jnp.take(part, places, dim, mode="clip") for part in pair)
        window = [width if each == dim else 1 for each in range(x.ndim)]
        pair = lax.reduce_window(parts, start_from, _larger, window, window, "VALID")
    return pair


@lowers("max_pool2d_with_indices_backward", rank=2)
@lowers("max_pool3d_with_indices_backward", rank=3)
def max_pool_backward(site: Site, grad: Array, x: Array, *rest: Any, rank: int) -> Array:
    return jnp.zeros(x.size, wide(grad).dtype).at[addresses(x, rest[-1], rank)].add(wide(grad)).reshape(x.shape)


def addresses(x: Array, indices: Array, rank: int) -> Array:
    """From places in each plane to places in the whole."""
    outer = x.shape[:-rank]
    return indices + (jnp.arange(math.prod(outer)) * math.prod(x.shape[-rank:])).reshape(*outer, *[1] * rank)


@lowers("im2col")
def im2col(site: Site, x: Array, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Array:
    for dim, size, gap, pad, step in zip((-2, -1), kernel, dilation, padding, stride, strict=True):
        dim += x.ndim
        x = jnp.pad(x, [(pad, pad) if d == dim else (0, 0) for d in range(x.ndim)])
        windows = gap * np.arange(size)[:, None] + np.arange(0, x.shape[dim] - gap * (size - 1), step)
        x = jnp.take(x, windows, dim, mode="clip")
    *outer, channels, rows, height, columns, width = x.shape
    return x.swapaxes(-3, -2).reshape(*outer, channels * rows * columns, height * width)


@lowers("col2im")
def col2im(site: Site, columns: Array, size: Ints, *geometry: Ints) -> Array:
    return pullback(lambda x: im2col(site, x, *geometry), site.shape, columns)
