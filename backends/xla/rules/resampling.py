"""Upsampling and grid sampling."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .registry import Inexpressible, Ints, Site, along, cast, is_float, lowers, pullback, wide

_CUBIC = -0.75
_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


def _cubic_weights(t: Any) -> list[Any]:
    def near(x: Any) -> Any:
        return ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1

    def far(x: Any) -> Any:
        return ((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC

    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


def _nearest(length: int, count: int, scale: float | None, exact: bool, double: bool) -> np.ndarray:
    steps = np.arange(count) + (0.5 if exact else 0)

    def pixels(source: np.ndarray) -> np.ndarray:
        return np.minimum(source.astype(np.float32).astype(np.int64), length - 1)

    # Which pixel is nearest depends on this being f32 arithmetic, as it is in eager.
    chosen = pixels(steps * (np.float32(1 / scale) if scale else np.float32(length) / np.float32(count)))
    # Some of eager's kernels ignore the scale at these two sizes, and some keep it in f64 for f64 images.
    others = [pixels(steps * length / count)] if count in (length, 2 * length) else []
    others += [pixels(steps * (1 / scale if scale else length / count))] if double else []
    if any((other != chosen).any() for other in others):
        raise Inexpressible("a scale at which eager's own kernels choose different pixels")
    return chosen


def _taps(length: int, count: int, scale: float | None, corners: bool, cubic: bool) -> list[tuple[Any, Any]]:
    """For each neighbour, its index and its weight at each output position."""
    steps = np.arange(count)
    if length == count > 1 and scale and scale != 1 and not corners:
        raise Inexpressible("a scale that leaves the size unchanged, which only some of eager's kernels ignore")
    if length == count and not cubic:
        return [(steps, np.ones(count)), (steps, np.zeros(count))]
    if corners:
        source = steps * ((length - 1) / max(count - 1, 1))
    else:
        source = (steps + 0.5) * (1 / scale if scale else length / count) - 0.5
    source = source if cubic else np.maximum(source, 0)
    left = np.minimum(np.floor(source).astype(np.int64), length - 1)
    t = (source - left).clip(0, 1)
    weights = enumerate(_cubic_weights(t), -1) if cubic else enumerate([1 - t, t])
    return [((left + shift).clip(0, length - 1), weight) for shift, weight in weights]


def _pick(x: Array, size: Ints, scales: Sequence[Any], exact: bool) -> Array:
    for dim in reversed(range(2, x.ndim)):
        pixels = _nearest(x.shape[dim], size[dim - 2], scales[dim - 2], exact, x.dtype == jnp.float64)
        x = jnp.take(x, pixels, dim, mode="clip")
    return x


def _interpolate(x: Array, size: Ints, options: Sequence[Any], cubic: bool) -> Array:
    if not is_float(x.dtype):
        raise Inexpressible("integers, which eager interpolates in fixed point")
    corners, *scales = options
    for dim in reversed(range(2, x.ndim)):
        first, *others = (
            jnp.take(x, index, dim, mode="clip") * cast(along(weight, dim, x.ndim), x.dtype)
            for index, weight in _taps(x.shape[dim], size[dim - 2], scales[dim - 2], corners, cubic)
        )
        x = sum(others, first)
    return x


def upsample(site: Site, x: Array, size: Ints, *options: Any, resize: Any) -> Array:
    resized: Array = resize(wide(x), size, options)
    return resized


def upsample_backward(site: Site, grad: Array, size: Ints, shape: Ints, *options: Any, resize: Any) -> Array:
    return pullback(lambda x: resize(x, size, options), shape, grad)


for _names, _resize in {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": partial(_pick, exact=False),
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": partial(_pick, exact=True),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": partial(_interpolate, cubic=False),
    "upsample_bicubic2d": partial(_interpolate, cubic=True),
}.items():
    lowers(_names, resize=_resize)(upsample)
    lowers(" ".join(f"{name}_backward" for name in _names.split()), resize=_resize)(upsample_backward)


def _confined(position: Array, length: int, padding: int, corners: bool) -> Array:
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        low, span = (0.0, length - 1) if corners else (-0.5, length)
        distance = jnp.where(position < low, low - position, position - low)
        rest, odd = jnp.fmod(distance, span or 1), jnp.floor(distance / (span or 1)) % 2 == 1
        position = jnp.where(odd, span - rest, rest) + low
    # Selecting gives the border itself no gradient, as in eager.
    return jnp.where(position > 0, jnp.where(position >= length - 1, length - 1, position), 0)


def _neighbours(grid: Array, length: int, mode: int, padding: int, corners: bool) -> list[tuple[Array, Any]]:
    """Positions along one dimension of the image, with their weights."""
    position = (grid + 1) * ((length - 1) / 2) if corners else (grid + 1) * (length / 2) - 0.5
    if mode in (_BILINEAR, _NEAREST):
        position = _confined(position, length, padding, corners)
    if mode == _NEAREST:
        return [(jnp.rint(position), 1)]
    left = jnp.floor(position)
    if mode == _BILINEAR:
        return [(left, 1 - (position - left)), (left + 1, position - left)]
    weights = enumerate(_cubic_weights(position - left), -1)
    return [(_confined(left + shift, length, padding, corners), weight) for shift, weight in weights]


@lowers("grid_sampler_2d grid_sampler_3d")
def grid_sampler(site: Site, x: Array, grid: Array, mode: int, padding: int, corners: bool) -> Array:
    x, grid = jnp.moveaxis(wide(x), 1, -1), wide(grid)
    lengths = x.shape[1:-1]
    dims = [_neighbours(grid[..., -1 - n], length, mode, padding, corners) for n, length in enumerate(lengths)]
    batch = along(jnp.arange(x.shape[0]), 0, grid.ndim - 1)
    total = jnp.zeros((*grid.shape[:-1], x.shape[-1]), x.dtype)
    for taps in itertools.product(*dims):
        inside, weight = jnp.ones(grid.shape[:-1], bool), jnp.ones(grid.shape[:-1], x.dtype)
        for (position, factor), length in zip(taps, lengths, strict=True):
            inside, weight = inside & (position >= 0) & (position < length), weight * factor
        pixel = x[(batch, *(jnp.where(inside, position, 0).astype(jnp.int32) for position, _ in taps))]
        # The CPU's 2-D kernel multiplies a zero by the weight, which may be NaN; the others skip the neighbour.
        weight = weight if site.on_cpu and len(lengths) == 2 else jnp.where(inside, weight, 0)
        total += jnp.where(inside[..., None], pixel, 0) * weight[..., None]
    return jnp.moveaxis(total, -1, 1)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sampler_backward(site: Site, grad: Array, x: Array, grid: Array, *options: Any) -> Any:
    _, backward = jax.vjp(lambda x, grid: grid_sampler(site, x, grid, *options[:3]), wide(x), wide(grid))
    return backward(wide(grad))
