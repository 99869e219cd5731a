"""Stand-ins for NVIDIA's libdevice and for the PTX that Inductor writes. They compute in f64 and round once."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from difftest.backend import Declined

Function = Callable[..., np.ndarray]


def _with_limit(function: Function, limit: Callable[[np.ndarray], Any]) -> Function:
    """At the infinities, where SciPy has no answer and CUDA documents one."""
    return lambda x: np.where(np.isinf(x), limit(x), function(x))


def fma(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    wide = np.longdouble if z.dtype == np.float64 else np.float64
    fused: np.ndarray = (x.astype(wide) * y + z).astype(z.dtype)
    return fused


def _ilogb(x: np.ndarray) -> np.ndarray:
    limits = np.iinfo(np.int32)
    return np.select([np.isinf(x), np.isnan(x) | (x == 0)], [limits.max, limits.min], np.frexp(x)[1] - 1)


def _flushed(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(0, x), x)


_SAME_NAME = "ceil copysign floor fmod isinf isnan ldexp nextafter signbit sqrt trunc"
# They are exact or correctly rounded on a card too, and work in the arguments' own dtype.
EXACT: dict[str, Function] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "nearbyint": np.rint,
    "rint": np.rint,
    "llrint": np.rint,
    "ilogb": _ilogb,
    "fma": fma,
    "fma.rn.f32": fma,
    "mul_rn": np.multiply,
}
_NUMPY = "acos acosh asin asinh atan atan2 atanh cos cosh exp exp2 expm1 hypot log log10 log1p log2 sin sinh tan tanh"
APPROXIMATE: dict[str, Function] = {
    **{name: getattr(np, re.sub("^a", "arc", name)) for name in _NUMPY.split()},
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfcx")},
    "erfinv": lambda x: np.copysign(special.erfinv(x), x),
    **{name: _with_limit(getattr(special, name), np.zeros_like) for name in ("j0", "j1")},
    **{name: _with_limit(getattr(special, name), lambda x: np.where(x > 0, 0, np.nan)) for name in ("y0", "y1")},
    "cyl_bessel_i0": _with_limit(special.i0, np.abs),
    "cyl_bessel_i1": _with_limit(special.i1, np.positive),
    "lgamma": _with_limit(special.gammaln, np.abs),
    "pow": np.power,
    "powi": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp.approx.ftz.f32": lambda x: _flushed(1 / _flushed(x)),
}


def name_of(symbol: str) -> str:
    """Libdevice ends a name with `f` for f32, and some with `d` for f64."""
    name = symbol.removeprefix("__nv_").replace("fmul", "mul").replace("dmul", "mul")
    for candidate in (name, name[:-1] if name[-1] in "fd" else name):
        if candidate in EXACT or candidate in APPROXIMATE:
            return candidate
    raise Declined(f"the simulation has no stand-in for {symbol}")
