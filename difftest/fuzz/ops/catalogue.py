"""The table of operators that the fuzzer can call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from difftest.aten import resolve
from difftest.aten.schema import parameters
from difftest.fuzz.builder import Builder, Value

Maker = Callable[..., list[Value]]


@dataclass(frozen=True)
class Entry:
    op: str
    """`NAME.OVERLOAD`, or a name alone for its default overload."""
    family: str
    make: Callable[[Builder, str], list[Value]]
    weight: float

    @property
    def full_name(self) -> str:
        return _full_name(self.op)


CATALOGUE: dict[str, Entry] = {}


def _full_name(op: str) -> str:
    return f"aten.{op}" + ("" if "." in op else ".default")


def takes(op: str, argument: str) -> bool:
    return argument in parameters(resolve(_full_name(op)))


def takes_tensor(op: str, argument: str) -> bool:
    return takes(op, argument) and "Tensor" in str(parameters(resolve(_full_name(op)))[argument].type)


def makes(family: str, ops: str, weight: float = 1.0, **options: Any) -> Callable[[Maker], Maker]:
    """Register a function that adds a call of any of these operators to a builder. It gets `options` as keywords.

    The order of registration decides which program a seed gives.
    """

    def register(make: Maker) -> Maker:
        for op in ops.split():
            if op in CATALOGUE:
                raise ValueError(f"a second maker for {op}")
            resolve(_full_name(op))
            CATALOGUE[op] = Entry(op, family, partial(make, **options), weight)
        return make

    return register
