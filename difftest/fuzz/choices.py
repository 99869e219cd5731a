"""The sizes, dtypes, layouts and numbers at which compilers change their code."""

import contextlib
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from difftest.program import DTYPES, TensorSpec
from difftest.program.model import INT_RANGES, dense_strides

Item = TypeVar("Item")
Number = bool | int | float

_DTYPES = {"f32": 8, "f16": 2.5, "bf16": 2.5, "f64": 1.5, "i64": 3, "i32": 2, "i16": 1, "i8": 2, "u8": 2.5, "b8": 2}
# Eager has few kernels for these, so most calls that choose one are dead ends.
RARE_DTYPES = {"f8e4m3fn": 0.6, "f8e5m2": 0.6, "u16": 0.4, "u32": 0.5, "u64": 0.7}
FP8 = ("f8e4m3fn", "f8e5m2")
_SMALL = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7)
_AROUND_VECTORS = (7, 8, 9, 15, 16, 17, 20, 31, 32, 33, 63, 64, 65, 100, 129)
# Past 2^15, eager goes parallel, Inductor splits its reductions, and a 16-bit counter wraps.
_LONG = (4097, 32769, 33000, 40003, 65537)
_MOST_ELEMENTS, _MOST_WHEN_LONG = 2**13, 2**18
_FLOATS = (0.0, 0.0, -0.0, 1.0, 1.0, -1.0, 2.0, 0.5, -0.5, 0.1, 2.5, 3.0, -3.0, 7.3, 1e-3, 1000.0)
_RARE_FLOATS = (math.inf, -math.inf, math.nan, 1e-9, 1e10, 65520.0, 16777217.0)
_INTEGERS = (0, 0, 1, 1, -1, 2, 2, 3, -3, 5, 7, 100)
_RARE_INTEGERS = (127, -128, 255, 256, 32767, 2**31 - 1, 2**31, 1_000_000_007, -(2**33), 2**53 + 1)


def kind(dtype: str) -> str:
    """`f`, `i`, `b` or `c`."""
    return DTYPES[dtype].kind[0]


def fits(value: int, dtype: str) -> bool:
    low, high = INT_RANGES[dtype]
    return low <= value <= high


class Choices(random.Random):
    _dtypes: Mapping[str, float] = _DTYPES | RARE_DTYPES

    @contextlib.contextmanager
    def leaning(self, factors: Mapping[str, float]) -> Iterator[None]:
        """Within the block, these dtypes are so many times as likely."""
        before = self._dtypes
        self._dtypes = {name: weight * factors.get(name, 1) for name, weight in before.items()}
        try:
            yield
        finally:
            self._dtypes = before

    def chance(self, share: float) -> bool:
        return self.random() < share

    def pick(self, *items: Item) -> Item:
        return self.choice(items)

    def flag(self) -> bool:
        return self.chance(0.5)

    def dtype(self, kinds: str = "fib") -> str:
        names = [name for name in self._dtypes if kind(name) in kinds]
        return self.choices(names, [self._dtypes[name] for name in names])[0]

    def size(self, least: int = 0) -> int:
        size = 0 if self.chance(0.01) else self.choice(_SMALL if self.chance(0.55) else _AROUND_VECTORS)
        return max(size, least)

    def long_size(self) -> int:
        return self.choice(_LONG)

    def shape(self, rank: int | None = None, least: int = 0) -> tuple[int, ...]:
        rank = self.choices(range(5), (1, 8, 10, 5, 2))[0] if rank is None else rank
        while math.prod(shape := [self.size(least) for _ in range(rank)]) > _MOST_ELEMENTS:
            pass
        if 0 < rank < 3 and self.chance(0.06):
            longer = [min(size, max(3, least)) for size in shape]
            longer[self.randrange(rank)] = self.long_size()
            shape = longer if math.prod(longer) <= _MOST_WHEN_LONG else shape
        return tuple(shape)

    def laid_out(self, shape: Sequence[int], dtype: str, plain: float = 0.55) -> TensorSpec:
        """Row-major, or with its dimensions in another order, gaps, a stride of 0 or an offset."""
        shape = tuple(shape)
        if self.chance(plain) or not math.prod(shape):
            return TensorSpec(shape, dtype)
        order = list(range(len(shape)))
        if self.chance(0.7):
            self.shuffle(order)
            order = sorted(order, reverse=True) if order == sorted(order) else order
        has_gaps, is_broadcast = self.chance(0.3), self.chance(0.12)
        strides, step = [0] * len(shape), self.pick(1, 2) if has_gaps else 1
        for dim in reversed(order):
            if not (is_broadcast and self.flag()):
                strides[dim], step = step, step * shape[dim] + (self.pick(0, 1, 3) if has_gaps else 0)
        stride = None if tuple(strides) == dense_strides(shape) else tuple(strides)
        return TensorSpec(shape, dtype, stride, self.pick(1, 3, 8) if self.chance(0.25) else 0)

    def number(self, dtype: str, *, exact: bool = False) -> Number:
        """To go with a tensor of the dtype. With `exact`, it must convert to it, as a fill value must."""
        if kind(dtype) == "b" and (exact or self.flag()):
            return self.flag()
        if kind(dtype) in "ib" and (exact or self.chance(0.8)):
            options = _RARE_INTEGERS if self.chance(0.2) else _INTEGERS
            return self.choice([value for value in options if fits(value, "i64" if dtype == "b8" else dtype)])
        if self.chance(0.3):
            return self.choice(_INTEGERS)
        rare = [value for value in _RARE_FLOATS if not (exact and dtype == "f16" and 65504 < abs(value) < math.inf)]
        value = self.choice(rare if self.chance(0.12) else _FLOATS)
        return 448.0 if dtype in FP8 and abs(value) > 448 else value

    def whole_number(self, dtype: str) -> int:
        """Of any magnitude that the dtype holds, and most often just short of what a narrower one does."""
        bits = self.choice([bits for bits in (7, 8, 15, 16, 24, 31, 31, 32, 53, 63) if fits(2**bits - 1, dtype)])
        return self.pick(2**bits - 1, self.randrange(2 ** (bits - 1), 2**bits))

    def divisor(self, dtype: str) -> Number:
        """Dividing an integer by 0, or the least one by -1, traps."""
        while (value := self.number(dtype)) in (0, -1) and kind(dtype) != "f":
            pass
        return value

    def dim(self, rank: int) -> int:
        return self.randrange(-max(rank, 1), max(rank, 1))

    def dims(self, rank: int) -> list[int]:
        chosen = self.sample(range(rank), self.randint(1, rank) if self.chance(0.4) else 1) if rank else []
        return [dim - rank * self.chance(0.3) for dim in chosen]

    def part(self, size: int) -> tuple[int | None, int | None, int]:
        """The start, end and step of a slice, which is seldom empty."""
        start = self.randrange(max(size, 1)) if self.chance(0.7) else 0
        end = self.randint(min(start + 1, size), size) if self.chance(0.6) else self.pick(size, size + 5, 2**63 - 1)
        if self.chance(0.03):
            start, end = min(end, size), start
        return (
            start - size if start and self.chance(0.25) else start or self.pick(0, None),
            end - size if 0 < end < size and self.chance(0.25) else end,
            self.pick(1, 1, 1, 2, 3),
        )
