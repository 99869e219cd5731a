"""Adding one more call to a program, favouring the operators and dtypes that have been tried least."""

import functools
from collections.abc import Collection, Mapping

import torch

from difftest.fuzz.builder import Builder, DeadEnd, Value
from difftest.fuzz.ops import CATALOGUE, Entry
from difftest.program import DTYPES

_TRIES = 12
ELEMENTWISE = ("pointwise", "cast")
MOVERS = ("view", "rearrange", "embed")
PRODUCERS = (*ELEMENTWISE, *MOVERS)
REDUCERS = ("reduction", "arg-reduction")
WRITERS = (*ELEMENTWISE, "fill", "scatter")
ANY = (*PRODUCERS, *REDUCERS, "scan", "gather", "scatter", "matmul", "network", "loss")
# How often a family is chosen, among those that a step allows.
_FAMILIES = {"pointwise": 6, "cast": 1.5, "view": 2, "rearrange": 3, "reduction": 3, "arg-reduction": 1.5, "network": 3}
_FAMILIES |= {"embed": 0.6, "loss": 0.7}
_COMBINERS = ("add.Tensor", "sub.Tensor", "mul.Tensor", "mul.Tensor", "maximum", "minimum")
_COMPARERS = ("eq.Tensor", "lt.Tensor", "bitwise_xor.Tensor")


@functools.cache
def _can_write(entry: Entry) -> bool:
    name, _, overload = entry.op.partition(".")
    packet = getattr(torch.ops.aten, f"{name}_", None)
    return packet is not None and (overload or "default") in packet.overloads()


class Steps:
    def __init__(self, builder: Builder, appeal: Mapping[str, float], wanted: Collection[str]) -> None:
        """`appeal` is by operator and by `OPERATOR DTYPE`, and 1 for what it lacks. The user asked for `wanted`."""
        self.b, self.random, self._appeal, self._wanted = builder, builder.random, appeal, wanted
        self.last: Entry | None = None
        self._made: set[str] = set()

    def _appeal_of(self, entry: Entry, dtype: str) -> float:
        key = f"{entry.full_name} {dtype}"
        return self._appeal.get(key, 1.0) * (0.1 if key in self._made else 1)

    def _weight(self, entry: Entry, focus: Value | None) -> float:
        appeal = self._appeal.get(entry.full_name, 1.0) * (self._appeal_of(entry, focus.dtype) if focus else 1)
        return entry.weight * appeal * (200 if entry.full_name in self._wanted else 1)

    def neglected(self) -> Entry:
        """An operator of any family, mostly one of those that have been called least."""
        entries = [each for each in CATALOGUE.values() if not self._wanted or each.full_name in self._wanted]
        return self.random.choices(entries, [self._appeal.get(each.full_name, 1.0) ** 5 for each in entries])[0]

    def __call__(self, focus: Value | None, *families: str, write: bool = False, entry: Entry | None = None) -> Value:
        """A result of one more call, of one of these families, on the focus or else on a new input."""
        b, random = self.b, self.random
        favoured = {each.family for each in CATALOGUE.values() if each.full_name in self._wanted}
        for _ in range(_TRIES):
            (family,) = random.choices(families, [_FAMILIES.get(f, 1) * (10 if f in favoured else 1) for f in families])
            entries = [each for each in CATALOGUE.values() if each.family == family and (not write or _can_write(each))]
            self.last = entry or random.choices(entries, [self._weight(each, focus) for each in entries])[0]
            b.focus, b.in_place = focus, write
            with b.or_nothing(), random.leaning({dtype: self._appeal_of(self.last, dtype) for dtype in DTYPES}):
                calls, inputs = len(b.calls), len(b.inputs)
                results = self.last.make(b, self.last.op)
                results = results or b.pool[:1] * (family == "alone")
                is_linked = focus is None or family == "constant" or any(focus.name in c.uses for c in b.calls[calls:])
                if not results or not is_linked:
                    raise DeadEnd
                dtypes = [focus.dtype] if focus else [spec.dtype for _, spec in b.inputs[inputs:]]
                self._made |= {f"{self.last.full_name} {dtype}" for dtype in dtypes}
                return random.choice(results)
        raise DeadEnd

    def op(self, name: str, focus: Value | None) -> Value:
        """That operator, with whatever arguments its maker draws."""
        return self(focus, CATALOGUE[name].family, entry=CATALOGUE[name])

    def call(self, op: str, *args: object, **kwargs: object) -> Value:
        """Just this call. Returns its first result."""
        self.b.in_place = False
        return self.b.call(op, *args, **kwargs)[0]

    def start(self, ranks: tuple[int, ...] | None = None, plain: float = 0.55) -> Value:
        shape = self.random.shape(self.random.choice(ranks) if ranks else None, 2 if ranks else 0)
        return self.b.new(shape, self.random.dtype(), plain=plain)

    def several(self, value: Value, least: int, most: int, *families: str) -> Value:
        for _ in range(self.random.randint(least, most)):
            value = self(value, *families)
        return value

    def combine(self, first: Value, second: Value) -> Value:
        for op in self.random.sample(_COMBINERS * 2 + _COMPARERS, 6):
            with self.b.or_nothing():
                return self.call(op, *self.random.sample([first, second], 2))
        raise DeadEnd
