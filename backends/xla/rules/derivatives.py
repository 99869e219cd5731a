"""What JAX differentiates where a rule's own derivative is not ATen's: at kinks and ties, and beside an overflow.

Only the derivative of these functions counts. Their operands are wide, and comparisons pass no gradient.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from . import indexing, pointwise, pooling, reductions
from .reductions import Dims, axes_of
from .registry import RULES, Inexpressible, Operand, Site, axis, differentiates, is_complex

fixed = lax.stop_gradient


def _where(passes: Any, x: Array) -> Array:
    """Selecting, unlike a product with a mask, stops a gradient that is not finite."""
    return jnp.where(passes, x, 0)


def _rounded(site: Site, value: Operand) -> Array:
    """A number as the operator's own kernel compares it."""
    return replace(site, is_wide=False).operand(value)


@differentiates("view.dtype histc bernoulli floor_divide floor_divide.Scalar sign")
def flat(site: Site, *_: object) -> Array:
    return jnp.zeros(site.shape, site.dtype)


def _silu(x: Array) -> Array:
    return lax.logistic(x) * (1 + x * (1 - lax.logistic(x)))


def _mish(x: Array) -> Array:
    gate = jnp.tanh(jnp.log1p(jnp.exp(x)))
    return gate + x * lax.logistic(x) * (1 - gate * gate)


def _sinc(x: Array) -> Array:
    angle = math.pi * x
    return _where(x != 0, (angle * jnp.cos(angle) - jnp.sin(angle)) / (angle * x))


def _logit(x: Array, eps: float | None) -> Array:
    edge, outside = (0, math.nan) if eps is None else (eps, 0)
    return jnp.where((x < edge) | (x > 1 - edge), outside, 1 / (x * (1 - x)))


# The slope of a function of one tensor, from its arguments.
_SLOPES: dict[str, Callable[..., Any]] = {
    "leaky_relu": lambda x, slope: jnp.where(x > 0, 1, jnp.asarray(slope, x.dtype)),
    "elu": lambda x, alpha, scale, rate: jnp.where(x > 0, scale, alpha * scale * rate * jnp.exp(x * rate)),
    "celu": lambda x, alpha: jnp.where(x > 0, 1, jnp.exp(x / alpha)),
    "softplus": lambda x, beta, limit: jnp.where(x * beta > limit, 1, lax.logistic(x * beta)),
    "logit": _logit,
    "special_entr": lambda x: -1 - jnp.log(x),
    "silu": _silu,
    "mish": _mish,
    "sinc": _sinc,
    "expm1": jnp.exp,
    "reciprocal": lambda x: -jnp.square(1 / x),
    "rsqrt": lambda x: -0.5 * lax.rsqrt(x) ** 3,
}
# Where the gradient passes unchanged.
_GATES: dict[str, Callable[..., Any]] = {
    "relu": lambda x: ~(x <= 0),
    "hardtanh": lambda x, low, high: (x > low) & (x < high),
    "hardshrink softshrink": lambda x, limit: (x < -limit) | (x > limit),
}


def sloped(site: Site, x: Array, *rest: Any, slope: Callable[..., Array]) -> Array:
    x = site.operand(x)
    return x * slope(fixed(x), *rest)


def gated(site: Site, x: Array, *rest: Any, gate: Callable[..., Array]) -> Array:
    return _where(gate(x, *rest), x)


for _names, _function in _SLOPES.items():
    differentiates(_names, slope=_function)(sloped)
for _names, _function in _GATES.items():
    differentiates(_names, gate=_function)(gated)


@differentiates("hardsigmoid")
def hardsigmoid(site: Site, x: Array) -> Array:
    return _where((x > -3) & (x < 3), x) / 6


@differentiates("hardswish")
def hardswish(site: Site, x: Array) -> Array:
    return _where(~(x <= -3), x) * jnp.where(x >= 3, 1, fixed(x) / 3 + 0.5)


@differentiates("_prelu_kernel")
def prelu(site: Site, x: Array, weight: Array) -> Array:
    x, weight = jnp.broadcast_arrays(x, weight)
    return x * jnp.where(x > 0, 1, fixed(weight)) + _where(~(x > 0), weight) * fixed(x)


def _loss(terms: Array, reduction: int) -> Array:
    return terms if reduction == 0 else jnp.sum(terms) / (terms.size if reduction == 1 else 1)


@differentiates("smooth_l1_loss")
def smooth_l1_loss(site: Site, x: Array, target: Array, reduction: int, beta: float) -> Array:
    error = site.operand(x) - site.operand(target)
    return _loss(error * jnp.clip(fixed(error) / beta, -1, 1), reduction)


@differentiates("huber_loss")
def huber_loss(site: Site, x: Array, target: Array, reduction: int, delta: float) -> Array:
    error = site.operand(x) - site.operand(target)
    return _loss(error * jnp.clip(fixed(error), -delta, delta), reduction)


@differentiates("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other")
def xlogy(site: Site, x: Operand, y: Operand) -> Array:
    x, y = jnp.broadcast_arrays(site.operand(x), site.operand(y))
    return _where((x != 0) | ~(y <= 0), x) * jnp.log(fixed(y)) + y * fixed(x / y)


@differentiates("elu_backward")
def elu_backward(site: Site, grad: Array, alpha: float, scale: float, rate: float, is_result: bool, x: Array) -> Array:
    slope = RULES[site.op](site, jnp.ones_like(grad), alpha, scale, rate, is_result, fixed(x))
    return grad * slope + x * fixed(grad * rate * (1 if is_result else slope) * jnp.where(x < 0, 1.0, 0.0))


@differentiates("hardswish_backward")
def hardswish_backward(site: Site, grad: Array, x: Array) -> Array:
    slope = RULES[site.op](site, jnp.ones_like(grad), fixed(x))
    return grad * slope + x * _where((x > -3) & (x < 3), fixed(grad) / 3)


@differentiates("log_sigmoid_forward")
def log_sigmoid(site: Site, x: Array) -> tuple[Array, Array]:
    return x * lax.logistic(-fixed(x)), jnp.zeros(site.results[1].shape, x.dtype)


def _size(x: Array) -> Array:
    return (x * jnp.conj(pointwise.sign(fixed(x)))).real


@differentiates("abs")
def absolute(site: Site, x: Array) -> Array:
    return _size(x)


@differentiates("sgn")
def direction(site: Site, x: Array) -> Array:
    return _where(x != 0, pointwise.sign(jnp.where(x == 0, 1, x))) if is_complex(x.dtype) else flat(site)


@differentiates("copysign.Tensor copysign.Scalar")
def copysign(site: Site, x: Array, y: Operand) -> Array:
    x = site.operand(x)
    return x * fixed(_where(x != 0, jnp.copysign(x, site.operand(y)) / x))


@differentiates("clamp clamp.Tensor")
def clamp(site: Site, x: Array, low: Operand | None, high: Operand | None) -> Array:
    """On a bound, the gradient is the input's."""
    x, start = site.operand(x), _rounded(site, -math.inf if low is None else low)
    end = _rounded(site, math.inf if high is None else high)
    start, end = (site.operand(given) if isinstance(given, Array) else at for given, at in ((low, start), (high, end)))
    inside = _where((x >= start) & (x <= end), x)
    return inside + _where((x < start) & (start < end), start) + _where((x > end) | (end < start), end)


@differentiates("clamp_min clamp_min.Tensor")
def clamp_min(site: Site, x: Array, low: Operand) -> Array:
    return clamp(site, x, low, None)


@differentiates("clamp_max clamp_max.Tensor")
def clamp_max(site: Site, x: Array, high: Operand) -> Array:
    return clamp(site, x, None, high)


@differentiates("maximum", loses=jnp.less)
@differentiates("minimum", loses=jnp.greater)
def extreme_of_two(site: Site, x: Array, y: Array, *, loses: Any) -> Array:
    """Equal operands get half each. With a NaN, both get all."""
    x, y = site.operand(x), site.operand(y)
    return (_where(~loses(x, y), x) + _where(~loses(y, x), y)) * jnp.where(x == y, 0.5, 1).astype(x.dtype)


@differentiates("fmax", wins=jnp.greater_equal)
@differentiates("fmin", wins=jnp.less_equal)
def first_of_two(site: Site, x: Array, y: Array, *, wins: Any) -> Array:
    x, y = site.operand(x), site.operand(y)
    return jnp.where(wins(x, y) | (y != y), x, y)


@differentiates("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(site: Site, x: Operand, y: Operand, mode: str | None = None) -> Array:
    """JAX's own derivative squares the divisor, which may overflow."""
    if mode is not None:
        return flat(site)
    x, y = site.operand(x), site.operand(y)
    return x / fixed(y) - y * fixed(x / y / y)


@differentiates("remainder.Tensor remainder.Scalar", mode="floor")
@differentiates("fmod.Tensor fmod.Scalar", mode="trunc")
def remainder(site: Site, x: Array, y: Operand, *, mode: str) -> Array:
    x, y = site.operand(x), site.operand(y)
    return x - y * pointwise.div(site, fixed(x), fixed(y), mode)


@differentiates("pow.Tensor_Tensor pow.Scalar pow.Tensor_Scalar")
def power(site: Site, x: Operand, y: Operand) -> Array:
    base, exponent = jnp.broadcast_arrays(site.operand(x), site.operand(y))
    a, b = fixed(base), fixed(exponent)
    by_base = jnp.power(a, b - 1) if isinstance(y, Array) else pointwise.power(site, a, y - 1)
    flat_in_exponent = (a == 0) & (b.real >= 0) & (b.imag == 0)
    return _where(b != 0, base) * (b * by_base) + exponent * _where(~flat_in_exponent, jnp.power(a, b) * jnp.log(a))


@differentiates("hypot")
def hypot(site: Site, x: Array, y: Array) -> Array:
    x, y = site.operand(x), site.operand(y)
    size = jnp.hypot(fixed(x), fixed(y))
    return x * (fixed(x) / size) + y * (fixed(y) / size)


@differentiates("_softmax")
def softmax(site: Site, x: Array, dim: int, *options: Any) -> Array:
    y = jnp.atleast_1d(RULES[site.op](site, fixed(x), dim, *options))
    return (y * (x - jnp.sum(x * y, dim, keepdims=True))).reshape(site.shape)


@differentiates("_log_softmax")
def log_softmax(site: Site, x: Array, dim: int, *options: Any) -> Array:
    y = jnp.atleast_1d(RULES[site.op](site, fixed(x), dim, *options))
    return (x - jnp.sum(x * jnp.exp(y), dim, keepdims=True)).reshape(site.shape)


def _shared(x: Array, ties: Array, axes: tuple[int, ...]) -> Array:
    return jnp.sum(_where(ties, x), axes) / jnp.sum(ties, axes).astype(x.dtype)


@differentiates("max", find=jnp.max)
@differentiates("min", find=jnp.min)
def extreme(site: Site, x: Array, *, find: Any) -> Array:
    """Ties share the gradient. If there are NaNs, those do."""
    has_nan = jnp.any(x != x)
    return _shared(x, jnp.where(has_nan, x != x, x == find(x)), tuple(range(x.ndim)))


@differentiates("amax", find=jnp.max)
@differentiates("amin", find=jnp.min)
def extreme_along(site: Site, x: Array, dims: Dims, *_: object, find: Any) -> Array:
    """Ties share the gradient. Nothing ties with a NaN, which makes each share 0 / 0."""
    axes = axes_of(x, dims)
    ties = x == find(x, axes, keepdims=True)
    count = jnp.sum(ties, axes, keepdims=True).astype(x.dtype)
    return jnp.sum(x * jnp.where(count == 0, math.nan, _where(ties, 1 / count)), axes).reshape(site.shape)


@differentiates("cumprod")
def cumprod(site: Site, x: Array, dim: int, *_: object) -> Array:
    """Eager divides by each element, so one that is not finite gets NaN."""
    x = site.operand(x)
    return reductions.cumprod(site, x, dim) + x * _where(~jnp.isfinite(x), jnp.full_like(x, math.nan))


@differentiates("linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype norm.Scalar")
def norm(site: Site, x: Array, order: float | None, dims: Dims = None, *_: object) -> Array:
    """The gradient is 0 where an element or the norm is."""
    order, axes = 2 if order is None else order, axes_of(x, dims)
    if order == 0 or x.size == 0:
        return flat(site)
    size, moving = jnp.abs(fixed(x)), _size(x)
    total = jnp.expand_dims(reductions.norm(site, size, order, dims).reshape(jnp.sum(size, axes).shape), axes)
    if math.isinf(order):
        return _shared(moving, (size == total) | (size != size), axes).reshape(site.shape)
    slope = 1 if order == 1 else _where((size != 0) & (total != 0), (size / total) ** (order - 1))
    return jnp.sum(moving * slope, axes).reshape(site.shape)


@differentiates("_cdist_forward")
def cdist(site: Site, x: Array, y: Array, order: float, *_: object) -> Array:
    return norm(site, x[..., :, None, :] - y[..., None, :, :], order, -1)


@differentiates("_pdist_forward")
def pdist(site: Site, x: Array, order: float) -> Array:
    first, second = jnp.triu_indices(x.shape[0], 1)
    return norm(site, x[first] - x[second], order, -1) if x.size else flat(site)


@differentiates("std_mean.correction")
def std_mean(site: Site, *args: Any) -> tuple[Array, Array]:
    variance, centre = reductions.var_mean(site, *args)
    return _where(variance != 0, variance) * (0.5 * lax.rsqrt(fixed(variance))), centre


@differentiates("std.correction")
def std(site: Site, *args: Any) -> Array:
    return std_mean(site, *args)[0]


@differentiates("cummax cummin")
def running_extreme(site: Site, x: Array, dim: int) -> tuple[Array, Array]:
    indices = RULES[site.op](site, fixed(x), dim)[1]
    return indexing.gather(site, x, axis(x, dim), indices), indices


@differentiates("max_pool2d_with_indices adaptive_max_pool2d", rank=2)
@differentiates("max_pool3d_with_indices adaptive_max_pool3d", rank=3)
def max_pool(site: Site, x: Array, *geometry: Any, rank: int) -> tuple[Array, Array]:
    """The gradient goes to the one element that the indices name."""
    indices = RULES[site.op](site, fixed(x), *geometry)[1]
    return x.ravel()[pooling.addresses(x, indices, rank)], indices


@differentiates("scatter.src")
def scatter(site: Site, x: Array, dim: int, index: Array, src: Array) -> Array:
    """Of several writes to one place, each gets the gradient."""
    return indexing.scatter_add(site, indexing.scatter(site, x, dim, index, 0), dim, index, src)


@differentiates("index_put")
def index_put(site: Site, x: Array, indices: Any, values: Array, accumulate: bool) -> Array:
    rest = x if accumulate else indexing.index_put(site, x, indices, jnp.zeros_like(values), False)
    return indexing.index_put(site, rest, indices, values, True)


@differentiates("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    site: Site, weight: Array, indices: Array, offsets: Array, by_frequency: bool, mode: int, *rest: Any
) -> tuple[Array, None, None, None]:
    """The gradient of a maximum goes to the first of equal rows, and to a NaN only if it opens its bag."""
    if by_frequency:
        raise Inexpressible("gradients that are scaled by frequency")
    result = indexing.embedding_bag(site, weight, indices, offsets, by_frequency, mode, *rest)
    if mode != 2 or indices.size == 0:
        return result
    bags = jnp.where(indices == rest[-1], site.shape[0], indexing.bags_of(offsets, indices.size))
    rows, places = weight[indices], jnp.arange(indices.size)[:, None]

    def first(among: Array) -> Array:
        return jnp.full(site.shape, indices.size).at[bags].min(jnp.where(among, places, indices.size), mode="drop")

    opens = places == first(jnp.ones(rows.shape, bool))[bags]
    keys = jnp.where(rows == rows, fixed(rows), jnp.where(opens, math.inf, -math.inf))
    largest = jnp.full(site.shape, -math.inf, keys.dtype).at[bags].max(keys, mode="drop")
    return jnp.take_along_axis(rows, first(keys == largest[bags]), 0, mode="fill", fill_value=0), None, None, None


@differentiates("embedding")
def embedding(site: Site, weight: Array, indices: Array, padding: int, by_frequency: bool, sparse: bool) -> Array:
    rows = _where((indices != padding)[..., None], indexing.embedding(site, weight, indices))
    counts = jnp.zeros(len(weight), rows.dtype).at[indices].add(1)[indices]
    return rows / counts[..., None] if by_frequency else rows
