"""The shapes of dataflow in which compilers are known to go wrong. Each adds a few calls to an empty builder."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from difftest.fuzz.blocks import activations, stacked
from difftest.fuzz.builder import Value
from difftest.fuzz.choices import FP8
from difftest.fuzz.orders import Style
from difftest.fuzz.steps import ANY, ELEMENTWISE, MOVERS, PRODUCERS, REDUCERS, WRITERS, Steps
from difftest.program import Symbol

Grower = Callable[[Steps], list[Value]]
"""Returns the values to return besides those that nothing uses."""


@dataclass(frozen=True)
class Motif:
    grow: Grower
    weight: float
    train: float
    """This and the next three multiply the weight where the program has that style."""
    constants: float
    later: float
    autocast: float

    def weight_in(self, style: Style) -> float:
        factors = (self.train, self.constants, self.later, self.autocast)
        flags = (style.mode == "train", style.constants, style.later, style.autocast)
        return self.weight * math.prod(factor for factor, flag in zip(factors, flags, strict=True) if flag)


MOTIFS: list[Motif] = []


def motif(
    weight: float, train: float = 1, constants: float = 1, later: float = 1, autocast: float = 0.2
) -> Callable[[Grower], Grower]:
    def register(grow: Grower) -> Grower:
        MOTIFS.append(Motif(grow, weight, train, constants, later, autocast))
        return grow

    return register


@motif(9, constants=0.3, later=0.3)
def one_operator(step: Steps) -> list[Value]:
    """Called several times, with other dtypes and arguments. Chains seldom reach the operators that want an image."""
    entry = step.neglected()
    step(None, entry.family, entry=entry)
    for _ in range(0 if entry.family == "alone" else step.random.randint(2, 4)):
        with step.b.or_nothing():
            step(None, entry.family, entry=entry)
    return []


@motif(4, constants=0.2, later=0.5)
def side_by_side(step: Steps) -> list[Value]:
    """Several calls on one input, which are fused into one loop."""
    x = step.start()
    for _ in range(step.random.randint(3, 7)):
        step(x, *ELEMENTWISE, *REDUCERS, "rearrange")
    return []


@motif(1)
def reduced_in_two_ways(step: Steps) -> list[Value]:
    """Reductions of one value that cannot share their loops, unless the scheduler finds a way."""
    value = step.several(step.start((2, 2, 2, 3), plain=0.8), 0, 2, "pointwise")
    for dim in (-1, 0, step.random.dim(value.rank))[: step.random.pick(2, 2, 3)]:
        step.call(step.random.pick("sum.dim_IntList", "sum.dim_IntList", "mean.dim", "amax", "amin"), value, [dim])
    return []


@motif(1.5, later=2)
def moved_again_and_again(step: Steps) -> list[Value]:
    """The indices of all these calls become one expression, which is then simplified."""
    step.several(step.several(step.start((2, 2, 3), plain=0.3), 3, 5, *MOVERS), 0, 1, *ELEMENTWISE, *REDUCERS)
    return []


@motif(4, train=1.5)
def into_a_reduction(step: Steps) -> list[Value]:
    value = step.several(step.start(plain=0.4), 1, step.random.pick(1, 3), *PRODUCERS)
    step.several(step(value, *REDUCERS, "scan"), 0, 1, *ELEMENTWISE)
    return [value] * step.random.chance(0.2)


@motif(1.5)
def write_through_a_view(step: Steps) -> list[Value]:
    base = step.several(step.start((1, 2, 2, 3)), 0, 1, *ELEMENTWISE, "rearrange")
    view = step.several(base, 1, 2, "view")
    step(view, *WRITERS, write=True)
    step.several(step.random.pick(base, view), 0, 2, *ANY)
    return [base]


@motif(0.7, train=0.5)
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


@motif(0.8, train=0.1)
def arithmetic_on_positions(step: Steps) -> list[Value]:
    """A compiler computes these from its loop's index, in that index's type and by the algebra of whole numbers."""
    random = step.random
    value = step.call("arange.start_step", 0, random.size(2), 1, dtype=Symbol(random.pick("i64", "i64", "i32")))
    for _ in range(random.randint(1, 3)):
        op = random.pick("mul.Tensor", "mul.Tensor", "add.Tensor", "sub.Tensor", "floor_divide", "remainder.Scalar")
        value = step.call(op, value, random.whole_number(value.dtype) if random.flag() else random.pick(2, 3, -3, 7))
    step.several(value, 0, 1, *ELEMENTWISE, *REDUCERS)
    return []


@motif(1.5)
def doing_nothing(step: Steps) -> list[Value]:
    """Such a call is removed, yet whether its result is its operand or a copy must stay as it was."""
    x = step.several(step.start(plain=0.8), 0, step.random.chance(0.3), *ELEMENTWISE)
    same = step(x, "identity")
    if step.random.flag():
        step(step.random.pick(same, x), *WRITERS, write=True)
        step.combine(same, x)
    return [same] * step.random.flag()


@motif(1.2, train=0.5)
def written_back(step: Steps) -> list[Value]:
    """An update is computed apart and then stored, as for a cache. A compiler would rather do it in place."""
    state = step.start((1, 2, 2, 3), plain=0.8)
    update = step(state, step.random.pick("embed", "embed", "scatter", "pointwise"))
    if step.random.chance(0.7):
        step.call("copy_", state, update)
    else:
        step(state, "fill", "pointwise", write=True)
    step.several(update, 0, step.random.chance(0.3), *ELEMENTWISE)
    return [update] * step.random.chance(0.7)


@motif(0.6, train=4, later=8)
def state_beside_data(step: Steps) -> list[Value]:
    """One input is updated in place, before or after it meets the other, as running statistics are."""
    state = step.b.new(step.random.shape(step.random.pick(1, 2), 2), step.random.dtype("f"), plain=0.9)
    data = step.b.new(state.shape, state.dtype, plain=0.9)
    is_first = step.random.flag()
    for writes in (is_first, not is_first):
        if writes:
            step(state, "pointwise", write=True)
        else:
            step.combine(data, step.several(state, 0 if is_first else 1, 1, "pointwise"))
    return []


@motif(2, constants=2)
def from_a_constant(step: Steps) -> list[Value]:
    x = step.start() if step.random.flag() else None
    value = step.several(step(x, "constant"), 0 if x else 1, 2, *PRODUCERS, *ELEMENTWISE, "scan")
    step.several(step.combine(x, value) if x else value, 0, 1, *ANY)
    return []


@motif(1)
def used_twice(step: Steps) -> list[Value]:
    value = step.several(step.start(), 0, 1, *PRODUCERS)
    first, second = step.several(value, 0, 1, *PRODUCERS), step.several(value, 1, 2, *PRODUCERS, *REDUCERS)
    step.several(step.combine(first, second), 0, 1, *ANY)
    return []


@motif(1.5)
def changed_after_it_was_read(step: Steps) -> list[Value]:
    x = step.several(step.start(plain=0.75), 0, step.random.flag(), *ELEMENTWISE)
    read = step.several(x, 1, 2, *ANY)
    written = step.random.choice([x, x, *(value for value in step.b.pool if value.name in dict(step.b.inputs))])
    step(step.several(written, 0, step.random.flag(), "view"), *WRITERS, write=True)
    step.several(read, 0, 1, *ELEMENTWISE)
    return [read] * step.random.flag()


@motif(0.8)
def the_same_call_twice(step: Steps) -> list[Value]:
    """Simplifiers look for these: two casts, two transposes, two pads."""
    value = step(None, *PRODUCERS, "cast", "scan")
    assert step.last is not None
    step.several(step(value, step.last.family, entry=step.last), 0, 1, *ANY)
    return []


@motif(0.4, train=0.1)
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
        wide = step.op("_scaled_mm", narrow)
    else:
        (wide,) = b.call("_to_copy", narrow, dtype=Symbol(x.dtype))
    step.several(wide, 0, 1, *ELEMENTWISE, *REDUCERS)
    return [narrow] * random.chance(0.3)


@motif(2, constants=2)
def anything(step: Steps) -> list[Value]:
    values = [step(None, *ANY)]
    for _ in range(step.random.randint(1, 4)):
        values.append(step(values[-1], *ANY))
    return step.random.sample(values, step.random.flag())


@motif(1.2, constants=8, autocast=20)
def a_model(step: Steps) -> list[Value]:
    return stacked(step, activations(step))
