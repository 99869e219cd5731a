"""Elementwise arithmetic, comparison and logic."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from .registry import Inexpressible, Operand, Scalar, Site, cast, is_complex, is_float, lowers, wide


def _exact(x: Array) -> bool:
    return not jnp.issubdtype(x.dtype, jnp.inexact)


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: x if _exact(x) else function(x)


def sign(x: Array) -> Array:
    if is_complex(x.dtype):
        size = jnp.abs(x)
        return jnp.where(x == 0, 0, lax.complex(x.real / size, x.imag / size))
    # NaN has sign 0 in ATen.
    return x if x.dtype == jnp.bool_ else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _remainder(x: Array, y: Array) -> Array:
    rest = _fmod(x, y)
    return jnp.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _fmod(x: Array, y: Array) -> Array:
    return lax.rem(*jnp.broadcast_arrays(x, y))


def _power(x: Array, y: Array) -> Array:
    if not _exact(x):
        return jnp.where(y == 0, 1, jnp.power(x, y)) if is_complex(x.dtype) else jnp.power(x, y)
    # jnp.power looks at only the low six bits of an integer exponent.
    x, y = jnp.broadcast_arrays(x, y)

    def square(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        result, base = state
        return jnp.where((y >> bit.astype(y.dtype)) & 1 == 1, result * base, result), base * base

    result, _ = lax.fori_loop(0, 8 * y.dtype.itemsize, square, (jnp.ones_like(x), x))
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, result)


def _shift(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda x, y: function(*jnp.broadcast_arrays(x, y))


# Every argument is promoted to the result's dtype.
_PROMOTING: dict[str, Callable[..., Any]] = {
    "acos": jnp.arccos,
    "acosh": jnp.arccosh,
    "asin": jnp.arcsin,
    "asinh": jnp.arcsinh,
    "atan": jnp.arctan,
    "atan2": jnp.arctan2,
    "atanh": jnp.arctanh,
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": jnp.bitwise_and,
    "__lshift__.Tensor __lshift__.Scalar": _shift(jnp.left_shift),
    "__rshift__.Tensor __rshift__.Scalar": _shift(jnp.right_shift),
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": _shift(jnp.left_shift),
    "bitwise_not": jnp.invert,
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": jnp.bitwise_or,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": _shift(jnp.right_shift),
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": jnp.bitwise_xor,
    "ceil": _rounding(jnp.ceil),
    "_conj_physical": jnp.conj,
    "copysign.Tensor copysign.Scalar": jnp.copysign,
    "cos": jnp.cos,
    "cosh": jnp.cosh,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "exp": jnp.exp,
    "exp2": lambda x: jnp.power(jnp.asarray(2, x.dtype), x),  # jnp.exp2 is exp(x ln 2), inexact at whole numbers
    "expm1": jnp.expm1,
    "floor": _rounding(jnp.floor),
    "fmax": jnp.fmax,
    "fmin": jnp.fmin,
    "fmod.Tensor fmod.Scalar": _fmod,
    "hypot": jnp.hypot,
    "lgamma": special.gammaln,
    "log": jnp.log,
    "log10": lambda x: jnp.log(x) / math.log(10) if is_complex(x.dtype) else jnp.log10(x),
    "log1p": jnp.log1p,
    "log2": jnp.log2,
    "maximum clamp_min clamp_min.Tensor": jnp.maximum,
    "minimum clamp_max clamp_max.Tensor": jnp.minimum,
    "neg": jnp.negative,
    "pow.Tensor_Tensor pow.Scalar": _power,
    "reciprocal": lambda x: 1 / x,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": _remainder,
    "round": _rounding(jnp.rint),
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "sign sgn": sign,
    "sin": jnp.sin,
    "sinh": jnp.sinh,
    "sqrt": jnp.sqrt,
    "tan": jnp.tan,
    "tanh": jnp.tanh,
    "trunc": _rounding(jnp.trunc),
}
# The arguments keep their own dtypes, which differ from the result's.
_INSPECTING: dict[str, Callable[..., Any]] = {
    "abs": lambda x: x if x.dtype == jnp.bool_ else jnp.abs(x),
    "complex": lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)),
    "isinf": jnp.isinf,
    "isnan": jnp.isnan,
    "logical_not": lambda x: x == 0,
    "signbit": jnp.signbit,
}
# The arguments are first converted to their common dtype, in which a wider 0-d one may wrap to 0.
_COMPARING: dict[str, Callable[..., Any]] = {
    "eq.Tensor eq.Scalar": jnp.equal,
    "ne.Tensor ne.Scalar": jnp.not_equal,
    "lt.Tensor lt.Scalar": jnp.less,
    "le.Tensor le.Scalar": jnp.less_equal,
    "gt.Tensor gt.Scalar": jnp.greater,
    "ge.Tensor ge.Scalar": jnp.greater_equal,
    "logical_and": lambda x, y: (x != 0) & (y != 0),
    "logical_or": lambda x, y: (x != 0) | (y != 0),
    "logical_xor": lambda x, y: (x != 0) ^ (y != 0),
}

for _names, _function in _PROMOTING.items():
    lowers(_names)(lambda site, *args, function=_function: function(*map(site.operand, args)))
for _names, _function in _INSPECTING.items():
    lowers(_names)(lambda site, *args, function=_function: function(*map(wide, args)))
for _names, _function in _COMPARING.items():
    lowers(_names)(lambda site, *args, function=_function: function(*(cast(arg, site.common_dtype()) for arg in args)))


def _factor(site: Site, value: Operand) -> Array:
    """The second operand of a product or quotient. Kernels read a lone number before it is rounded to f16."""
    lone = not isinstance(value, Array) or (site.on_cpu and value.size == 1)
    return site.unrounded(value) if lone else site.operand(value)


def _term(site: Site, value: Operand) -> Array:
    """An operand of a sum. Only CUDA's kernel reads a Python number before it is rounded to f16."""
    return site.operand(value) if site.on_cpu or isinstance(value, Array) else site.unrounded(value)


def _scaled(site: Site, value: Operand, alpha: Scalar) -> Array:
    return _term(site, value) if alpha == 1 else _term(site, alpha) * _term(site, value)


@lowers("add.Tensor add.Scalar")
def add(site: Site, x: Operand, y: Operand, alpha: Scalar) -> Array:
    return _term(site, x) + _scaled(site, y, alpha)


@lowers("sub.Tensor sub.Scalar")
def sub(site: Site, x: Operand, y: Operand, alpha: Scalar) -> Array:
    return _term(site, x) - _scaled(site, y, alpha)


@lowers("rsub.Tensor rsub.Scalar")
def rsub(site: Site, x: Operand, y: Operand, alpha: Scalar) -> Array:
    return sub(site, y, x, alpha)


@lowers("mul.Tensor mul.Scalar")
def mul(site: Site, x: Operand, y: Operand) -> Array:
    return _term(site, x) * _factor(site, y)


@lowers("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(site: Site, x: Operand, y: Operand, mode: str | None = None) -> Array:
    x, y = jnp.broadcast_arrays(_term(site, x), _factor(site, y))
    if mode is None:
        return x / y
    if mode == "trunc":
        return lax.div(x, y) if _exact(x) else jnp.trunc(x / y)
    rest = lax.rem(x, y)
    borrow = ((rest != 0) & ((rest < 0) != (y < 0))).astype(x.dtype)
    if _exact(x):
        return lax.div(x, y) - borrow
    # Python's algorithm: floor(x / y) would be one too high when the quotient rounds up to a whole number.
    quotient = (x - rest) / y - borrow
    floor = jnp.floor(quotient)
    floor = jnp.where(quotient - floor > 0.5, floor + 1, floor)
    return jnp.where(y == 0, x / y, jnp.where(quotient == 0, jnp.copysign(jnp.zeros_like(x), x / y), floor))


@lowers("floor_divide floor_divide.Scalar")
def floor_divide(site: Site, x: Operand, y: Operand) -> Array:
    return div(site, x, y, "floor")


@lowers("pow.Tensor_Scalar")
def power(site: Site, x: Array, exponent: Scalar) -> Array:
    x = site.operand(x)
    if x.dtype == jnp.bool_:
        return x if exponent else jnp.ones_like(x)
    if exponent in (0, 1, 2, 3, -1, -2):
        return lax.integer_pow(x, int(exponent.real))
    # ATen takes a root here, which differs from pow at -inf and -0. Its f16 kernel for the CPU does not.
    if exponent in (0.5, -0.5) and not (site.on_cpu and site.dtype == jnp.float16):
        return jnp.sqrt(x) if exponent == 0.5 else lax.rsqrt(x)
    return _power(x, site.operand(exponent))


@lowers("ldexp.Tensor")
def ldexp(site: Site, x: Array, exponent: Array) -> Array:
    if is_float(x.dtype) and _exact(exponent):
        return jnp.ldexp(site.operand(x), exponent.astype(jnp.int64))
    return site.operand(x) * jnp.power(site.operand(2), site.operand(exponent))


@lowers("round.decimals")
def round_decimals(site: Site, x: Array, decimals: int) -> Array:
    if _exact(x):
        raise Inexpressible("integers")
    x, scale = site.operand(x), site.unrounded(10.0 ** abs(decimals))
    return jnp.rint(x * scale) / scale if decimals >= 0 else jnp.rint(x / scale) * scale


@lowers("clamp clamp.Tensor hardtanh")
def clamp(site: Site, x: Array, low: Operand | None, high: Operand | None) -> Array:
    x = site.operand(x)
    x = x if low is None else jnp.maximum(x, site.operand(low))
    return x if high is None else jnp.minimum(x, site.operand(high))


@lowers("where.self")
def where(site: Site, condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, cast(x, site.dtype), cast(y, site.dtype))


@lowers("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(site: Site, x: Array, mask: Array, value: Operand) -> Array:
    return jnp.where(mask, cast(value, site.dtype), x)


@lowers("addcmul")
def addcmul(site: Site, x: Array, y: Array, z: Array, value: Scalar) -> Array:
    return site.operand(x) + site.unrounded(value) * site.operand(y) * site.operand(z)
