"""The shapes of dataflow in which compilers are known to go wrong. Each adds a few calls to an empty builder."""

import functools
from collections.abc import Callable, Collection, Mapping

import torch

from difftest.fuzz.builder import Builder, DeadEnd, Value
from difftest.fuzz.choices import FP8
from difftest.fuzz.ops import CATALOGUE, Entry
from difftest.program import Symbol

_TRIES = 12
ELEMENTWISE = ("pointwise", "cast")
PRODUCERS = (*ELEMENTWISE, "view", "rearrange")
REDUCERS = ("reduction", "arg-reduction")
WRITERS = (*ELEMENTWISE, "fill", "scatter")
ANY = (*PRODUCERS, *REDUCERS, "scan", "gather", "scatter", "matmul", "network")
# How often a family is chosen, among those that a step allows.
_FAMILIES = {"pointwise": 6, "cast": 1.5, "view": 2, "rearrange": 3, "reduction": 3, "arg-reduction": 1.5, "network": 3}


@functools.cache
def _can_write(entry: Entry) -> bool:
    name, _, overload = entry.op.partition(".")
    packet = getattr(torch.ops.aten, f"{name}_", None)
    return packet is not None and (overload or "default") in packet.overloads()


class Steps:
    """Adds calls to a builder, favouring the operators that have been tried least."""

    def __init__(self, builder: Builder, appeal: Mapping[str, float], wanted: Collection[str]) -> None:
        """`appeal` is by operator, and 1 for one that it lacks. `wanted` are those that the user asked for, if any."""
        self.b, self.random, self._appeal, self._wanted = builder, builder.random, appeal, wanted
        self.last: Entry | None = None

    def _weight(self, entry: Entry) -> float:
        return entry.weight * self._appeal.get(entry.full_name, 1.0) * (200 if entry.full_name in self._wanted else 1)

    def __call__(self, focus: Value | None, *families: str, write: bool = False, entry: Entry | None = None) -> Value:
        """A result of one more call, of one of these families, on the focus or else on a new input."""
        b, random = self.b, self.random
        favoured = {each.family for each in CATALOGUE.values() if each.full_name in self._wanted}
        for _ in range(_TRIES):
            (family,) = random.choices(families, [_FAMILIES.get(f, 1) * (10 if f in favoured else 1) for f in families])
            entries = [each for each in CATALOGUE.values() if each.family == family and (not write or _can_write(each))]
            self.last = entry or random.choices(entries, list(map(self._weight, entries)))[0]
            b.focus, b.in_place = focus, write
            with b.or_nothing():
                before = len(b.calls)
                results = self.last.make(b, self.last.op)
                results = results or b.pool[:1] * (family == "alone")
                is_linked = focus is None or family == "constant" or any(focus.name in c.uses for c in b.calls[before:])
                if not results or not is_linked:
                    raise DeadEnd
                return random.choice(results)
        raise DeadEnd

    def start(self, ranks: tuple[int, ...] | None = None, plain: float = 0.55) -> Value:
        shape = self.random.shape(self.random.choice(ranks) if ranks else None, 2 if ranks else 0)
        return self.b.new(shape, self.random.dtype(), plain=plain)

    def several(self, value: Value, least: int, most: int, *families: str) -> Value:
        for _ in range(self.random.randint(least, most)):
            value = self(value, *families)
        return value

    def combine(self, first: Value, second: Value) -> Value:
        ops = (
            "add.Tensor",
            "sub.Tensor",
            "mul.Tensor",
            "maximum",
            "minimum",
            "eq.Tensor",
            "lt.Tensor",
            "bitwise_xor.Tensor",
        )
        for op in self.random.sample(ops * 2, 6):
            self.b.in_place = False
            with self.b.or_nothing():
                return self.b.call(op, *self.random.sample([first, second], 2))[0]
        raise DeadEnd


Motif = Callable[[Steps], list[Value]]
"""Returns the values to return besides those that nothing uses."""
MOTIFS: dict[Motif, float] = {}


def motif(weight: float) -> Callable[[Motif], Motif]:
    def register(function: Motif) -> Motif:
        MOTIFS[function] = weight
        return function

    return register


@motif(3)
def one_call(step: Steps) -> list[Value]:
    # Chains seldom reach the operators that want an image, and never those whose results nothing can use.
    step(None, *(ANY if step.random.flag() else ("network", "alone", "matmul")))
    return []


@motif(2)
def side_by_side(step: Steps) -> list[Value]:
    """Several calls on one input, which are fused into one loop."""
    x = step.start()
    for _ in range(step.random.randint(2, 4)):
        step(x, *ELEMENTWISE, *REDUCERS, "rearrange")
    return []


@motif(3)
def into_a_reduction(step: Steps) -> list[Value]:
    value = step.several(step.start(plain=0.4), 1, 3, *PRODUCERS)
    step.several(step(value, *REDUCERS, "scan"), 0, 1, *ELEMENTWISE)
    return [value] * step.random.chance(0.2)


@motif(2)
def write_through_a_view(step: Steps) -> list[Value]:
    base = step.several(step.start((1, 2, 2, 3)), 0, 1, *ELEMENTWISE, "rearrange")
    view = step.several(base, 1, 2, "view")
    step(view, *WRITERS, write=True)
    step.several(step.random.pick(base, view), 0, 2, *ANY)
    return [base]


@motif(1)
def overlapping_slices(step: Steps) -> list[Value]:
    b, random = step.b, step.random
    base = step.several(step.start((1, 2)), 0, 1, "cast")
    dim, shift = random.dim(base.rank), random.pick(1, 1, 2, 8)
    b.in_place = False
    slices = [b.call("slice.Tensor", base, dim, *ends)[0] for ends in ((0, -shift), (shift, None))]
    source, target = random.sample(slices, 2)
    if random.flag():
        b.call(random.pick("copy_", "add_.Tensor"), target, step(source, *ELEMENTWISE))
    else:
        step(target, *WRITERS, write=True)
        step.combine(source, target)
    return [base]


@motif(2.5)
def from_a_constant(step: Steps) -> list[Value]:
    x = step.start() if step.random.flag() else None
    value = step.several(step(x, "constant"), 0 if x else 1, 2, *PRODUCERS, *ELEMENTWISE, "scan")
    step.several(step.combine(x, value) if x else value, 0, 1, *ANY)
    return []


@motif(1.5)
def used_twice(step: Steps) -> list[Value]:
    value = step.several(step.start(), 0, 1, *PRODUCERS)
    first, second = step.several(value, 0, 1, *PRODUCERS), step.several(value, 1, 2, *PRODUCERS, *REDUCERS)
    step.several(step.combine(first, second), 0, 1, *ANY)
    return []


@motif(2)
def changed_after_it_was_read(step: Steps) -> list[Value]:
    x = step.several(step.start(plain=0.75), 0, step.random.flag(), *ELEMENTWISE)
    read = step.several(x, 1, 2, *ANY)
    written = step.random.choice([x, x, *(value for value in step.b.pool if value.name in dict(step.b.inputs))])
    step(step.several(written, 0, step.random.flag(), "view"), *WRITERS, write=True)
    step.several(read, 0, 1, *ELEMENTWISE)
    return [read] * step.random.flag()


@motif(1)
def the_same_call_twice(step: Steps) -> list[Value]:
    """Simplifiers look for these: two casts, two transposes, two pads."""
    value = step(None, *PRODUCERS, "cast", "scan")
    assert step.last is not None
    step.several(step(value, step.last.family, entry=step.last), 0, 1, *ANY)
    return []


@motif(0.7)
def quantised(step: Steps) -> list[Value]:
    """A scaled cast to 8 bits, as fp8 training has before each matmul, and then that matmul or the cast back."""
    b, random = step.b, step.random
    shape = (random.size(1), random.pick(16, 32, 48))
    x = step.several(b.new(shape, random.pick("f32", "bf16", "f16")), 0, 1, "pointwise")
    b.in_place = False
    if random.flag():
        (x,) = b.call("mul.Tensor", x, random.pick(0.5, 3.0, 100.0, 448.0))
    if random.flag():
        (x,) = b.call("clamp", x, -448.0, 448.0)
    (narrow,) = b.call("_to_copy", x, dtype=Symbol(random.choice(FP8)))
    if random.flag():
        wide = step(narrow, "matmul", entry=CATALOGUE["_scaled_mm"])
    else:
        (wide,) = b.call("_to_copy", narrow, dtype=Symbol(x.dtype))
    step.several(wide, 0, 1, *ELEMENTWISE, *REDUCERS)
    return [narrow] * random.chance(0.3)


@motif(2.5)
def anything(step: Steps) -> list[Value]:
    values = [step(None, *ANY)]
    for _ in range(step.random.randint(1, 4)):
        values.append(step(values[-1], *ANY))
    return step.random.sample(values, step.random.flag())
