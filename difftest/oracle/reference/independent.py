"""Values that do not come from eager, for calls in f64 and in integers, where eager would be its own reference.

mpmath and Python's integers work out a sample of a result's elements, from operands that are finite.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy
import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten.dtypes import BITS, WIDE_UNSIGNED, take
from difftest.aten.interpret import tensors_in
from difftest.aten.tables import Table

_MOST_ELEMENTS = 128
_MOST_TERMS = 2048
# Reading a sample must not copy a big operand.
_LARGEST_OPERAND = 2**20
_mp = mpmath.MPContext()
_mp.prec = 128

# A call's arguments, the shape of its result, and the row-major positions to work out.
Gather = Callable[[dict[str, Any], torch.Size, Tensor], list[Any]]


@dataclass(frozen=True)
class _Rule:
    gather: Gather
    """For each of the function's operands, its value at each position."""
    function: Callable[..., Any]
    is_real: bool = False
    """Whether it is only for f64."""
    terms: Callable[[dict[str, Any], torch.Size], int] = lambda a, shape: 1


_RULES: Table[_Rule] = Table()


def _elements(*names: str) -> Gather:
    def gather(a: dict[str, Any], shape: torch.Size, at: Tensor) -> list[Any]:
        return [take(a[n].expand(shape), at).tolist() if isinstance(a[n], Tensor) else [a[n]] * len(at) for n in names]

    return gather


def _maps(functions: dict[str, Callable[..., Any]], *names: str, is_real: bool = False) -> None:
    for keys, function in functions.items():
        _RULES(keys)(_Rule(_elements(*names), function, is_real))


_SAME_NAME = "exp expm1 log log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
_maps({name: getattr(_mp, name) for name in _SAME_NAME.split()}, "self", is_real=True)
_maps(
    {
        "exp2": lambda x: 2**x,
        "log2": lambda x: _mp.log(x, 2),
        "rsqrt": lambda x: 1 / _mp.sqrt(x),
        "reciprocal": lambda x: 1 / x,
        "sigmoid": _mp.sigmoid,
        "silu": lambda x: x * _mp.sigmoid(x),
        "floor": _mp.floor,
        "ceil": _mp.ceil,
        "round.default round_.default": _mp.nint,
    },
    "self",
    is_real=True,
)
_maps({"neg": operator.neg, "abs": abs, "relu": lambda x: max(x, 0), "bitwise_not": operator.invert}, "self")
_maps(
    {"div.Tensor div.Scalar div_.Tensor div_.Scalar": operator.truediv, "hypot": _mp.hypot},
    "self",
    "other",
    is_real=True,
)
_maps({"mul": operator.mul, "maximum": max, "minimum": min}, "self", "other")
_maps({name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}, "self", "other")
_maps({"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}, "self", "other")
_maps({"add": lambda x, y, alpha: x + alpha * y, "sub": lambda x, y, alpha: x - alpha * y}, "self", "other", "alpha")


def _whole(function: Callable[[int, int], int]) -> Callable[[Any, Any], int | None]:
    return lambda x, y: function(x, y) if isinstance(x, int) else None


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int):
        return pow(base, exponent, 2**64) if exponent >= 0 else None
    # mpmath squares its way to a whole exponent, however long that takes.
    return base**exponent if abs(exponent) < 2**20 else None


_maps(
    {
        "floor_divide": _whole(operator.floordiv),
        "remainder": _whole(operator.mod),
        "fmod": _whole(lambda x, y: abs(x) % abs(y) * (-1 if x < 0 else 1)),
    },
    "self",
    "other",
)
_maps({"pow": _power}, "self", "exponent")


def _lanes(a: dict[str, Any], shape: torch.Size, at: Tensor) -> list[Any]:
    values, dims = torch.atleast_1d(a["self"]), a.get("dim")
    dims = [dims] if isinstance(dims, int) else list(dims or range(values.dim()))
    return [values.movedim(dims, list(range(-len(dims), 0))).reshape(shape.numel(), -1)[at].tolist()]


def _total(terms: Sequence[Any]) -> Any:
    return sum(terms) if isinstance(terms[0], int) else _mp.fsum(terms)


def _reduces(keys: str, function: Callable[[Sequence[Any]], Any], is_real: bool = False) -> None:
    _RULES(keys)(_Rule(_lanes, function, is_real, lambda a, s: a["self"].numel() // s.numel()))


_reduces("sum", _total)
_reduces("mean", lambda lane: _total(lane) / len(lane), is_real=True)
_reduces("prod", math.prod)
_reduces("amax max.default", max)
_reduces("amin min.default", min)


def _multiplies(keys: str, left: str, right: str, bias: bool = False) -> None:
    def gather(a: dict[str, Any], shape: torch.Size, at: Tensor) -> list[Any]:
        rows = torch.atleast_2d(a[left])
        columns = torch.atleast_2d(a[right]) if a[right].dim() == 1 else a[right].mT
        *batch, row, column = torch.unravel_index(at, (*rows.shape[:-1], columns.shape[-2]))
        factors = [rows[(*batch, row)].tolist(), columns[(*batch, column)].tolist()]
        return factors + (_elements("self", "beta", "alpha")(a, shape, at) if bias else [])

    def product(row: list[Any], column: list[Any], start: Any = 0, beta: Any = 0, alpha: Any = 1) -> Any:
        return beta * start + alpha * _total(list(map(operator.mul, row, column)))

    _RULES(keys)(_Rule(gather, product, terms=lambda a, shape: a[left].shape[-1]))


_multiplies("mm bmm", "self", "mat2")
_multiplies("mv", "self", "vec")
_multiplies("dot", "self", "tensor")
_multiplies("addmm", "mat1", "mat2", bias=True)
_multiplies("baddbmm", "batch1", "batch2", bias=True)
_multiplies("addmv", "mat", "vec", bias=True)


@dataclass(frozen=True)
class Sample:
    at: Tensor
    """Row-major positions in the result."""
    values: list[Any]

    def correct(self, result: Tensor) -> Tensor:
        """Put the values in place of eager's, and return which elements that changed. A zero keeps its sign."""
        is_real = result.is_floating_point()
        ours = numpy.array(
            self.values if is_real else [value % 2**64 for value in self.values], "f8" if is_real else "u8"
        )
        values = torch.from_numpy(ours if is_real else ours.view("i8")).to(result.device, result.dtype)
        if result.dtype in WIDE_UNSIGNED:
            result, values = (each.view(BITS[each.element_size()]) for each in (result, values))
        theirs = result.take(self.at)
        result.put_(self.at, torch.where(values == theirs, theirs, values))
        return torch.zeros_like(result, dtype=torch.bool).put_(self.at, values != theirs)


def independent(op: OpOverload, a: dict[str, Any], dtypes: set[torch.dtype], result: Any) -> Sample | None:
    """For a call that is about to be made. `dtypes` are those of its operands, and `result` is on the meta device."""
    rule = _RULES.get(op)
    if rule is None or len(dtypes) != 1 or not isinstance(result, Tensor) or not result.numel() or "out" in a:
        return None
    (dtype,), operands = dtypes, tensors_in(list(a.values()))
    if not _is_plain(a, dtype, result.dtype) or (rule.is_real and dtype != torch.float64):
        return None
    if not all(0 < operand.numel() <= _LARGEST_OPERAND for operand in operands):
        return None
    count = min(result.numel(), _MOST_ELEMENTS, _MOST_TERMS // rule.terms(a, result.shape))
    # Evenly spread, with both ends.
    at = torch.arange(count, device=operands[0].device) * (result.numel() - 1) // max(count - 1, 1)
    found = [_evaluated(rule, each, dtype) for each in zip(*rule.gather(a, result.shape, at), strict=True)]
    known = [n for n, value in enumerate(found) if value is not None]
    return Sample(at[known], [found[n] for n in known]) if known else None


def _is_plain(a: dict[str, Any], dtype: torch.dtype, result: torch.dtype) -> bool:
    """Whether the call converts no operand in a way that changes it."""
    numbers = [value for value in a.values() if isinstance(value, int | float | complex)]
    if dtype == torch.float64:
        return result in (dtype, torch.bool) and a.get("dtype") is None and complex not in map(type, numbers)
    if dtype not in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *WIDE_UNSIGNED):
        return False
    limits = torch.iinfo(dtype)
    fit = all(isinstance(number, int) and limits.min <= number <= limits.max for number in numbers)
    return fit and result in (dtype, torch.int64, torch.bool) and a.get("dtype") in (None, dtype, torch.int64)


def _evaluated(rule: _Rule, operands: Sequence[Any], dtype: torch.dtype) -> float | int | None:
    def exact(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(exact, value))
        if not math.isfinite(value):
            raise ValueError(value)
        return _mp.mpf(float(value))

    try:
        if dtype != torch.float64:
            value = rule.function(*operands)
            return None if value is None else int(value)
        value = rule.function(*map(exact, operands))
        if isinstance(value, int):
            return value
        return float(value) if isinstance(value, _mp.mpf) and math.isfinite(value) else None
    except (ArithmeticError, ValueError):  # a pole, or an operand that is not finite
        return None
