"""Activation functions and their gradients. Each uses eager's formula, so that it overflows where eager does."""

import math

import jax.numpy as jnp
from jax import Array, lax

from .registry import Scalar, Site, axis, lowers, wide

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@lowers("relu")
def relu(site: Site, x: Array) -> Array:
    return jnp.maximum(x, jnp.zeros((), x.dtype))


@lowers("threshold_backward")
def threshold_backward(site: Site, grad: Array, x: Array, threshold: Scalar) -> Array:
    limit = site.unrounded(threshold) if site.on_cpu else site.operand(threshold)
    return jnp.where(site.operand(x) <= limit, 0, site.operand(grad))


@lowers("leaky_relu")
def leaky_relu(site: Site, x: Array, slope: Scalar) -> Array:
    return jnp.where(x > 0, wide(x), wide(x) * site.unrounded(slope))


@lowers("elu")
def elu(site: Site, x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    x = wide(x)
    return jnp.where(x > 0, x * scale, jnp.expm1(x * input_scale) * (alpha * scale))


@lowers("silu")
def silu(site: Site, x: Array) -> Array:
    return wide(x) / (1 + jnp.exp(-wide(x)))


@lowers("gelu")
def gelu(site: Site, x: Array, approximate: str) -> Array:
    x = wide(x)
    if approximate == "tanh":
        return 0.5 * x * (1 + jnp.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x)))
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@lowers("sigmoid_backward")
def sigmoid_backward(site: Site, grad: Array, y: Array) -> Array:
    grad, y = site.operand(grad), jnp.conj(site.operand(y))
    return grad * (1 - y) * y


def _shifted(x: Array, dim: int) -> tuple[Array, int]:
    x, dim = jnp.atleast_1d(wide(x)), axis(x, dim)
    return x - jnp.max(x, dim, keepdims=True, initial=-math.inf), dim


@lowers("_softmax")
def softmax(site: Site, x: Array, dim: int, half_to_float: bool) -> Array:
    x, dim = _shifted(x, dim)
    powers = jnp.exp(x)
    return (powers / jnp.sum(powers, dim, keepdims=True)).reshape(site.shape)


@lowers("_log_softmax")
def log_softmax(site: Site, x: Array, dim: int, half_to_float: bool) -> Array:
    x, dim = _shifted(x, dim)
    return (x - jnp.log(jnp.sum(jnp.exp(x), dim, keepdims=True))).reshape(site.shape)


@lowers("_softmax_backward_data")
def softmax_backward(site: Site, grad: Array, y: Array, dim: int, *_: object) -> Array:
    grad, y = jnp.atleast_1d(wide(grad), wide(y))
    return (y * (grad - jnp.sum(grad * y, dim, keepdims=True))).reshape(site.shape)


# torch's decompositions of the rest differ from eager where the input is NaN or infinite. For the first three eager
# differs from itself: on the CPU we follow its vectorised code, while its scalar tail and CUDA pass the gradient on.


@lowers("hardtanh_backward")
def hardtanh_backward(site: Site, grad: Array, x: Array, low: Scalar, high: Scalar) -> Array:
    x, start, end = site.operand(x), site.unrounded(low), site.unrounded(high)
    inside = (x > start) & (x < end) if site.on_cpu else ~((x <= start) | (x >= end))
    return jnp.where(inside, site.operand(grad), 0)


@lowers("hardswish_backward")
def hardswish_backward(site: Site, grad: Array, x: Array) -> Array:
    grad, x = site.operand(grad), site.operand(x)
    saturated = x >= 3 if site.on_cpu else ~(x < 3)
    return jnp.where(x <= -3, 0, jnp.where(saturated, grad, grad * (x / 3 + 0.5)))


@lowers("elu_backward")
def elu_backward(
    site: Site, grad: Array, alpha: float, scale: float, input_scale: float, is_result: bool, x: Array
) -> Array:
    grad, x = site.operand(grad), site.operand(x)
    slope = x + alpha * scale if is_result else alpha * scale * jnp.exp(x * input_scale)
    linear = x > 0 if site.on_cpu and not is_result else ~(x <= 0)
    return jnp.where(linear, grad * scale, grad * input_scale * slope)


@lowers("smooth_l1_loss_backward")
def smooth_l1_loss_backward(site: Site, grad: Array, x: Array, target: Array, reduction: int, beta: float) -> Array:
    error = site.operand(x) - site.operand(target)
    slope = jnp.where(error <= -beta, -1, jnp.where(error >= beta, 1, error / beta))
    return slope * site.operand(grad) / (x.size if reduction == 1 else 1)


@lowers("soft_margin_loss_backward")
def soft_margin_loss_backward(site: Site, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    odds = jnp.exp(-site.operand(target) * site.operand(x))
    return -site.operand(target) * odds / (1 + odds) * site.operand(grad) / (x.size if reduction == 1 else 1)
