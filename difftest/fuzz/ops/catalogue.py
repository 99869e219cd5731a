"""The table of operators that the fuzzer can call."""

from collections.abc import Callable
from dataclasses import dataclass

from difftest.fuzz.builder import Builder, Value

Maker = Callable[[Builder, str], list[Value]]


@dataclass(frozen=True)
class Entry:
    op: str
    """`NAME.OVERLOAD`, or a name alone for its default overload."""
    family: str
    make: Maker
    weight: float

    @property
    def full_name(self) -> str:
        return f"aten.{self.op}" + ("" if "." in self.op else ".default")


CATALOGUE: dict[str, Entry] = {}


def makes(family: str, ops: str, weight: float = 1.0) -> Callable[[Maker], Maker]:
    """Register a function that adds a call of any of these operators to a builder."""

    def register(make: Maker) -> Maker:
        for op in ops.split():
            if op in CATALOGUE:
                raise ValueError(f"a second maker for {op}")
            CATALOGUE[op] = Entry(op, family, make, weight)
        return make

    return register
