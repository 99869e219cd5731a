"""The table of rules, and the conversions that give them ATen's arithmetic.

A rule takes a `Site` and then every argument of its operator by position, in the schema's order. It may return a
wider dtype than the operator's: the result is rounded once, by the caller.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import fx
from torch._ops import OpOverload

from difftest.backend import resolve

from ..graph import Meta

F = TypeVar("F", bound=Callable[..., Any])
Scalar: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Array | Scalar
Ints: TypeAlias = Sequence[int]

RULES: dict[OpOverload, Callable[..., Any]] = {}
DERIVATIVES: dict[OpOverload, Callable[..., Any]] = {}
"""What JAX differentiates in an operator's place. Each takes a rule's arguments, and its value is never used."""

_SHARED = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_FP8 = ("float8_e4m3fn", "float8_e5m2")
JAX_DTYPES: dict[torch.dtype, np.dtype] = {getattr(torch, name): jnp.dtype(name) for name in (*_SHARED.split(), *_FP8)}
JAX_DTYPES[torch.complex32] = jnp.dtype("complex64")
BEYOND_NUMPY = tuple(map(jnp.dtype, ("bfloat16", *_FP8)))
"""The dtypes that NumPy itself lacks."""
_NARROW = (jnp.float16, *BEYOND_NUMPY)


class Inexpressible(Exception):
    """Arguments that a rule cannot translate. The message completes "the rule does not take ..."."""


def overloads(names: str) -> list[OpOverload]:
    """For names such as `relu add.Tensor`. A bare name is the default overload."""
    return [resolve(f"aten.{name}" if "." in name else f"aten.{name}.default") for name in names.split()]


def _registers(table: dict[OpOverload, Callable[..., Any]], names: str, parameters: Any) -> Callable[[F], F]:
    def register(rule: F) -> F:
        for op in overloads(names):
            if op in table:
                raise ValueError(f"{op} has two XLA rules")
            table[op] = functools.partial(rule, **parameters) if parameters else rule
        return rule

    return register


def lowers(names: str, **parameters: Any) -> Callable[[F], F]:
    """Register a rule for these overloads. It gets the `parameters` by keyword."""
    return _registers(RULES, names, parameters)


def differentiates(names: str, **parameters: Any) -> Callable[[F], F]:
    """The same for `DERIVATIVES`."""
    return _registers(DERIVATIVES, names, parameters)


@dataclass(frozen=True)
class Site:
    """What a rule knows of its call besides the arguments."""

    node: fx.Node
    device: str
    seed: Array
    position: int
    is_wide: bool = False
    """Whether a 16-bit result is taken to be f32."""

    @property
    def op(self) -> OpOverload:
        assert isinstance(self.node.target, OpOverload)
        return self.node.target

    @property
    def results(self) -> list[Meta]:
        meta = self.node.meta["type"]
        return [meta] if isinstance(meta, Meta) else meta

    @property
    def shape(self) -> tuple[int, ...]:
        """The first result's shape."""
        return self.results[0].shape

    @property
    def dtype(self) -> np.dtype:
        """The first result's dtype."""
        dtype = JAX_DTYPES[self.results[0].dtype]
        return opmath(dtype) if self.is_wide else dtype

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    def common_dtype(self) -> np.dtype:
        """What ATen promotes the first two arguments to."""
        first, second = (
            torch.empty([1] * len(arg.meta["type"].shape), dtype=arg.meta["type"].dtype, device="meta")
            if isinstance(arg, fx.Node)
            else arg
            for arg in self.node.args[:2]
        )
        return JAX_DTYPES[torch.result_type(first, second)]  # type: ignore[arg-type]

    def operand(self, value: Operand) -> Array:
        """A value rounded to the result's dtype, as ATen promotes it, and then widened for arithmetic."""
        return wide(cast(value, self.dtype))

    def unrounded(self, value: Operand) -> Array:
        """A value taken straight to the dtype of the arithmetic, as kernels take their parameters."""
        return cast(value, opmath(self.dtype))

    def key(self) -> Array:
        """A random key of this call's own."""
        return jax.random.fold_in(jax.random.key(self.seed), self.position)


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_complex(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def is_inexact(dtype: Any) -> bool:
    return is_float(dtype) or is_complex(dtype)


def opmath(dtype: Any) -> np.dtype:
    return jnp.dtype("float32") if dtype in _NARROW else jnp.dtype(dtype)


def wide(x: Array) -> Array:
    return x.astype(opmath(x.dtype))


def cast(value: Operand | np.ndarray, dtype: Any) -> Array:
    """ATen's conversion. A Python number is converted here, so that XLA sees only a constant of the right dtype."""
    x: Any = value if isinstance(value, Array) else np.asarray(value)
    if x.dtype != dtype:
        with np.errstate(all="ignore"):
            if dtype == jnp.bool_:
                x = x != 0
            elif is_complex(x.dtype) and not is_complex(dtype):
                x = x.real
            # ATen goes through these two types, so that negative floats wrap and doubles round twice.
            if dtype == jnp.uint8 and is_float(x.dtype):
                x = x.astype(jnp.int64)
            elif dtype in _NARROW:
                x = x.astype(jnp.float32)
            x = x.astype(dtype)
    return x if isinstance(x, Array) else jnp.asarray(x)


def rounded(x: Array, dtype: torch.dtype) -> Array:
    x = cast(x, JAX_DTYPES[dtype])
    if dtype == torch.complex32:
        return jax.lax.complex(wide(x.real.astype(jnp.float16)), wide(x.imag.astype(jnp.float16)))
    return x


def axis(x: Array, dim: int) -> int:
    """A dimension counted from the front. ATen lets a 0-dim tensor stand for a vector of one element."""
    return dim % max(x.ndim, 1)


def along(values: Any, dim: int, rank: int) -> Any:
    """A vector shaped to broadcast along one dimension."""
    return values.reshape([len(values) if d == dim % rank else 1 for d in range(rank)])


def per_dim(values: Ints | int, count: int) -> list[int]:
    """An `int[N]` argument, which may give one value for all its dimensions."""
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def pullback(linear: Callable[[Array], Array], shape: Ints, grad: Array) -> Array:
    """The gradient of a linear function of one array with this shape, accumulated in the wide dtype."""
    result: Array = jax.vjp(linear, jnp.zeros(tuple(shape), opmath(grad.dtype)))[1](wide(grad))[0]
    return result
