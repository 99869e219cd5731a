"""Matrix products, convolutions and Fourier transforms."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from .registry import Inexpressible, Ints, Scalar, Site, along, lowers, opmath, per_dim, pullback, wide


@lowers("mm bmm mv dot")
def matmul(site: Site, a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST, preferred_element_type=opmath(a.dtype))


@lowers("addmm baddbmm addmv")
def addmm(site: Site, bias: Array, a: Array, b: Array, beta: Scalar, alpha: Scalar) -> Array:
    # As in BLAS, a factor of 0 means that its term is not read, even if it holds NaN.
    if alpha == 0 or a.shape[-1] == 0:
        product = jnp.zeros(site.shape, opmath(site.dtype))
    else:
        product = matmul(site, a, b) if alpha == 1 else site.unrounded(alpha) * matmul(site, a, b)
    if beta == 0:
        return product
    return product + (site.operand(bias) if beta == 1 else site.unrounded(beta) * site.operand(bias))


@lowers("_scaled_mm")
def scaled_mm(
    site: Site, a: Array, b: Array, scale_a: Array, scale_b: Array, bias: Array | None, scale: Array | None, *_: object
) -> Array:
    if scale_a.ndim == 2 and scale_a.shape[1] > 1:
        raise Inexpressible("scales by block")
    result = lax.dot(a, b, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32) * scale_a * scale_b
    if bias is not None:
        result += wide(bias)
    if scale is None or site.results[0].dtype.itemsize > 1:
        return result
    return result / scale if site.on_cpu else result * scale  # as eager's kernels do


@lowers("_grouped_mm")
def grouped_mm(site: Site, a: Array, b: Array, ends: Array | None, bias: Array | None, *_: object) -> Array:
    """Each group's product is taken whole and then selected from, so that a NaN stays in its group."""
    if bias is not None:
        raise Inexpressible("a bias")
    if ends is None:
        return matmul(site, a, b)

    def groups(count: int) -> Array:
        return jnp.sum(jnp.arange(count)[:, None] >= ends, 1)

    each = jnp.arange(len(ends))[:, None, None]
    if a.ndim == b.ndim:
        inner = groups(a.shape[1])
        return matmul(site, jnp.where(inner == each, a, 0), jnp.where(inner[:, None] == each, b, 0))
    owners = groups(a.shape[0])[:, None] if a.ndim == 2 else groups(b.shape[1])
    return jnp.sum(jnp.where(owners == each, matmul(site, a, b), 0), 0)


def _convolve(
    x: Array, weight: Array, stride: Ints, padding: Ints, dilation: Ints, transposed: bool, extra: Ints, groups: int
) -> Array:
    rank = weight.ndim - 2
    stride, padding, dilation, extra = (per_dim(values, rank) for values in (stride, padding, dilation, extra))
    spread, pads = [1] * rank, [(pad, pad) for pad in padding]
    if transposed:
        # The same as convolving the input, spread out by the stride, with the kernel flipped.
        inputs, outputs, *kernel = weight.shape
        weight = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
        weight = lax.rev(weight.reshape(groups * outputs, inputs // groups, *kernel), range(2, 2 + rank))
        reach = [step * (size - 1) - pad for step, size, pad in zip(dilation, kernel, padding, strict=True)]
        spread, stride, pads = stride, spread, [(low, low + more) for low, more in zip(reach, extra, strict=True)]
    return lax.conv_general_dilated(
        x, weight, stride, pads, spread, dilation, feature_group_count=groups, precision=lax.Precision.HIGHEST
    )


@lowers("convolution")
def convolution(
    site: Site,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Array:
    if x.size == 0:
        return jnp.zeros(site.shape, site.dtype)
    result = _convolve(wide(x), wide(weight), stride, padding, dilation, transposed, extra, groups)
    return result if bias is None else result + along(wide(bias), 1, result.ndim)


@lowers("convolution_backward")
def convolution_backward(
    site: Site,
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Array | None, Array | None, Array | None]:
    geometry = (stride, padding, dilation, transposed, extra, groups)
    return (
        pullback(lambda x: _convolve(x, wide(weight), *geometry), x.shape, grad) if wanted[0] else None,
        pullback(lambda weight: _convolve(wide(x), weight, *geometry), weight.shape, grad) if wanted[1] else None,
        jnp.sum(wide(grad), (0, *range(2, grad.ndim))) if wanted[2] else None,
    )


def _transform(x: Array, dims: Ints, forward: bool) -> Array:
    """Unscaled in both directions. XLA transforms at most three dimensions at once."""
    for start in range(0, len(dims), 3):
        axes = dims[start : start + 3]
        x = jnp.fft.fftn(x, axes=axes) if forward else jnp.fft.ifftn(x, axes=axes, norm="forward")
    return x


def _normalised(result: Array, shape: Ints, dims: Ints, normalization: int) -> Array:
    if normalization not in (0, 1, 2):
        raise Inexpressible(f"the normalization {normalization}")
    return result * math.prod(shape[dim] for dim in dims) ** (-normalization / 2) if normalization else result


@lowers("_fft_c2c")
def fft_c2c(site: Site, x: Array, dims: Ints, normalization: int, forward: bool) -> Array:
    return _normalised(_transform(x, dims, forward), x.shape, dims, normalization)


@lowers("_fft_r2c")
def fft_r2c(site: Site, x: Array, dims: Ints, normalization: int, onesided: bool) -> Array:
    last = (jnp.fft.rfft if onesided else jnp.fft.fft)(wide(x), axis=dims[-1])
    return _normalised(_transform(last, dims[:-1], True), x.shape, dims, normalization)


@lowers("_fft_c2r")
def fft_c2r(site: Site, x: Array, dims: Ints, normalization: int, length: int) -> Array:
    result = jnp.fft.irfft(_transform(x, dims[:-1], False), length, dims[-1], norm="forward")
    return _normalised(result, site.shape, dims, normalization)
