"""Operators that make a tensor from nothing, or from random numbers."""

import math

import jax.numpy as jnp
from jax import Array, random

from .registry import Inexpressible, Operand, Scalar, Site, cast, is_complex, is_float, lowers, opmath


@lowers("empty.memory_format empty_strided empty_permuted empty_like new_empty new_empty_strided")
@lowers("zeros zeros_like new_zeros zero")
def zeros(site: Site, *_: object) -> Array:
    return jnp.zeros(site.shape, site.dtype)


@lowers("ones ones_like new_ones")
def ones(site: Site, *_: object) -> Array:
    return jnp.ones(site.shape, site.dtype)


@lowers("full full_like fill.Scalar fill.Tensor copy")
def full(site: Site, like: object, value: Operand, *_: object) -> Array:
    return jnp.broadcast_to(cast(value, site.dtype), site.shape)


@lowers("new_full")
def new_full(site: Site, like: Array, size: object, value: Scalar, *_: object) -> Array:
    return full(site, like, value)


@lowers("scalar_tensor")
def scalar_tensor(site: Site, value: Scalar, *_: object) -> Array:
    return cast(value, site.dtype)


@lowers("arange.start_step")
def arange(site: Site, start: Scalar, end: Scalar, step: Scalar, *_: object) -> Array:
    dtype = jnp.float64 if is_float(site.dtype) else jnp.int64
    return cast(start, dtype) + cast(step, dtype) * jnp.arange(site.shape[0], dtype=dtype)


def _real(site: Site) -> None:
    if is_complex(site.dtype):
        raise Inexpressible("complex dtypes")


@lowers("rand rand_like")
def rand(site: Site, *_: object) -> Array:
    _real(site)
    # Drawn in the result's own dtype: rounding a wider number could give 1.
    return random.uniform(site.key(), site.shape, site.dtype)


@lowers("uniform")
def uniform(site: Site, like: Array, low: float, high: float, *_: object) -> Array:
    _real(site)
    value = cast(random.uniform(site.key(), site.shape, opmath(site.dtype), low, high), site.dtype)
    return jnp.where(value == cast(high, site.dtype), cast(low, site.dtype), value)


@lowers("randn randn_like")
def randn(site: Site, *_: object) -> Array:
    return random.normal(site.key(), site.shape, opmath(site.dtype))


@lowers("normal_functional")
def normal(site: Site, like: Array, mean: float, std: float, *_: object) -> Array:
    _real(site)
    return randn(site) * std + mean


@lowers("randint.low")
def randint_between(site: Site, low: int, high: int, *_: object) -> Array:
    return random.randint(site.key(), site.shape, low, high, jnp.int64)


@lowers("randint")
def randint(site: Site, high: int, *_: object) -> Array:
    return randint_between(site, 0, high)


@lowers("randperm")
def randperm(site: Site, count: int, *_: object) -> Array:
    return random.permutation(site.key(), count)


@lowers("multinomial")
def multinomial(site: Site, weights: Array, count: int, replacement: bool, *_: object) -> Array:
    logits = jnp.log(weights.astype(opmath(weights.dtype)))
    if replacement:
        return random.categorical(site.key(), logits[..., None, :], shape=site.shape)
    return jnp.argsort(-logits - random.gumbel(site.key(), logits.shape, logits.dtype))[..., :count]


def _chance(site: Site, p: Operand) -> Array:
    dtype = jnp.float64 if site.dtype == jnp.float64 else jnp.float32
    return random.uniform(site.key(), site.shape, dtype) < cast(p, dtype)


@lowers("bernoulli")
def bernoulli(site: Site, p: Array, *_: object) -> Array:
    return _chance(site, p)


@lowers("bernoulli.p bernoulli.Tensor")
def bernoulli_like(site: Site, like: Array, p: Operand, *_: object) -> Array:
    return _chance(site, p)


@lowers("native_dropout")
def dropout(site: Site, x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    if math.prod(x.shape) == 0:
        raise Inexpressible("empty tensors, whose mask eager does not make boolean")
    keep = _chance(site, 1 - p)
    return site.operand(x) * keep * (0 if p == 1 else 1 / (1 - p)), keep
