"""Smaller sizes and fewer dimensions."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from difftest.aten import with_arguments
from difftest.aten.shapes import Shapes
from difftest.aten.tables import Table
from difftest.inputs.editing import recorded
from difftest.inputs.gradients import refit_gradients
from difftest.inputs.resizing import AxisKey, Resizer
from difftest.inputs.scaling import elements
from difftest.inputs.shape_rules import SIZE_ARGUMENTS
from difftest.inputs.tensors import restride
from difftest.program import Call, Program, TensorSpec
from difftest.triage.patterns import UNTOLD
from difftest.triage.reducer import Answer, Reducer
from difftest.triage.validity import if_valid

_SIZE_LISTS = (*SIZE_ARGUMENTS, "input_size", "output_size", "repeats")
# The argument that sets the length of the result.
_COUNTS = Table({"arange": "end", "linspace logspace": "steps", "eye randperm": "n", "topk": "k"})
_DIMS = ("dim", "dims", "dim0", "dim1", "dim2", "dimension", "start_dim", "end_dim")
_VECTOR = 16
_CAPS = (1, 2, 4, 9, 17, 33, 129, 1025)
SMALL = 64


@dataclass(frozen=True)
class _Knob:
    """One size of a program, and the program at any other."""

    size: int
    turn: Callable[[int], Program | None]


def _knobs(program: Program) -> Iterator[_Knob]:
    """By the operators' own rules; then all sizes that are equal; then each dimension of each input."""
    if resizer := if_valid(Resizer, program):
        yield from (_Knob(axis.size, functools.partial(_resized, resizer, key)) for key, axis in resizer.axes.items())
    sizes = [size for _, spec in program.inputs for size in spec.shape]
    sizes += [number for _, number in program.numbers if type(number) is int and number > 1]
    sizes += [size for call in program.calls for value in _size_arguments(call).values() for size in _listed(value)]
    for size in sorted(set(sizes), reverse=True):
        yield _Knob(size, functools.partial(_remapped, program, size))
    for name, spec in program.inputs:
        for dim, size in enumerate(spec.shape):
            yield _Knob(size, functools.partial(_one_dimension, program, name, dim))


def _resized(resizer: Resizer, key: AxisKey, size: int) -> Program | None:
    found = resizer.resize({key: size})
    return refit_gradients(found[0]) if found else None


def _listed(value: Any) -> tuple[int, ...]:
    return tuple(item for item in (value if isinstance(value, tuple) else (value,)) if type(item) is int)


def _size_arguments(call: Call) -> dict[str, Any]:
    names = (*_SIZE_LISTS, _COUNTS.get(call.op))
    return {name: value for name, value in vars(recorded(call)).items() if name in names and _listed(value)}


def _remapped(program: Program, old: int, new: int) -> Program:
    def change(value: Any) -> Any:
        return tuple(map(change, value)) if isinstance(value, tuple) else new if value == old else value

    inputs = tuple((name, restride(spec, change(spec.shape))) for name, spec in program.inputs)
    calls = tuple(
        with_arguments(call, {name: change(v) for name, v in _size_arguments(call).items() if change(v) != v})
        for call in program.calls
    )
    numbers = tuple((name, change(number) if type(number) is int else number) for name, number in program.numbers)
    return refit_gradients(replace(program, inputs=inputs, calls=calls, numbers=numbers))


def _one_dimension(program: Program, name: str, dim: int, size: int) -> Program:
    """Inputs that line up with it there, as in a broadcast, follow if the program then has valid shapes."""
    shape = dict(program.inputs)[name].shape
    back = len(shape) - dim

    def changing(names: Collection[str]) -> Program:
        specs = dict(program.inputs)
        for each in names:
            sizes = list(specs[each].shape)
            sizes[-back] = size
            specs[each] = restride(specs[each], sizes)
        return refit_gradients(replace(program, inputs=tuple(specs.items())))

    alike = [each for each, spec in program.inputs if len(spec.shape) >= back and spec.shape[-back] == shape[dim]]
    together = if_valid(changing, alike) if len(alike) > 1 else None
    return together if together and Shapes(together).complete else changing([name])


def _weight(program: Program) -> tuple[int, int, int]:
    """What a smaller program has less of. The last counts where tensors are empty."""
    specs = [spec for _, spec in program.inputs]
    return sum(spec.numel for spec in specs), elements(program), sum(sum(spec.shape) for spec in specs)


def _turned(reducer: Reducer, knob: _Knob, size: int, than: Program) -> Program | None:
    """The program at that size, if it is valid and smaller, and empties no input."""
    program = reducer.runnable(if_valid(knob.turn, size)) if 0 < size < knob.size else None
    if program is None or _weight(program) >= _weight(than):
        return None
    before = dict(than.inputs)
    return None if any(before[name].numel and not spec.numel for name, spec in program.inputs) else program


def shrink_all(reducer: Reducer) -> None:
    """Bring every size down to a cap at once, for the smallest cap that keeps the failure."""
    start = reducer.best.program
    # A pattern of wrong values needs some elements to show in, and strides need more than one.
    least = 4 if reducer.strict and reducer.pattern != UNTOLD else 1 + (reducer.symptom.sort == "strides")
    least = max([least, *(cap for cap in _CAPS if reducer.was_right(("cap", cap)))])
    for cap in (cap for cap in (_CAPS if reducer.strict else _CAPS[:4]) if cap >= least):
        program = start
        while smaller := _capped(reducer, program, cap):
            program = smaller
        if program is start or reducer.attempt(program, change=("cap", cap)) is Answer.SAME:
            return


def _capped(reducer: Reducer, program: Program, cap: int) -> Program | None:
    sized = ((knob, size) for knob in _knobs(program) for size in (cap, cap + 1, 2 * cap) if knob.size > size)
    return next(filter(None, (_turned(reducer, knob, size, program) for knob, size in sized)), None)


def shrink_to_one(reducer: Reducer) -> None:
    """Most sizes do not matter at all."""
    _each_knob(reducer, lambda knob: _attempt(reducer, knob, 1))


def shrink_each(reducer: Reducer) -> None:
    """Search each size for the least that fails."""
    _each_knob(reducer, functools.partial(_search, reducer))


def _each_knob(reducer: Reducer, turn: Callable[[_Knob], object]) -> None:
    position, program, knobs = 0, reducer.best.program, list(_knobs(reducer.best.program))
    while position < len(knobs):
        turn(knobs[position])
        position += 1
        if reducer.best.program is not program:
            program, count, knobs = reducer.best.program, len(knobs), list(_knobs(reducer.best.program))
            position = max(0, position - max(0, count - len(knobs)))


def _attempt(reducer: Reducer, knob: _Knob, size: int) -> Answer:
    program = _turned(reducer, knob, size, reducer.best.program)
    return reducer.attempt(program, change=program and _change(reducer.best.program, program))


def _change(old: Program, new: Program) -> Hashable:
    """The sizes that differ, each by its place among those above 1, which outlasts the dropping of dimensions."""
    found = []
    for (name, spec), (_, smaller) in zip(old.inputs, new.inputs, strict=False):
        sizes = [pair for pair in zip(spec.shape, smaller.shape, strict=False) if pair[0] != 1]
        found += [(name, len(sizes), place, now) for place, (was, now) in enumerate(sizes) if was != now]
    return tuple(found)


def _search(reducer: Reducer, knob: _Knob) -> None:
    """Every size up to `low` is taken not to fail, and `high` fails."""
    low, high = 0, knob.size

    def fails(size: int) -> bool:
        nonlocal high
        if _attempt(reducer, knob, size) is Answer.SAME:
            high = size
        return high == size

    # After the least, sizes that leave the same tail behind whole vectors.
    for size in (1, 2, high % _VECTOR, high % _VECTOR + _VECTOR, high % (4 * _VECTOR) + 4 * _VECTOR):
        if 0 < size < high and fails(size):
            break
    if reducer.is_static and 2 < high <= SMALL:  # the exact size says little about such a failure
        return
    # A cap is one above a whole vector. A small size that cannot be one less, nor half, is not worth a search.
    if high % _VECTOR in (1, _VECTOR // 2 + 1) and 1 < high <= 2 * _VECTOR + 1:
        fails(high - 1)
    if 1 < high <= 2 * _VECTOR and not fails(high // 2) and not fails(high - 1):
        low = high - 1
    while high - low > 1:
        size = math.isqrt(max(low, 1) * high) if high > 4 * max(low, 1) else (low + high) // 2
        size += (high - size) % _VECTOR if high - size > 2 * _VECTOR else 0
        if not fails(size):
            low = size
    if high > 1:
        program = _turned(reducer, knob, high - 1, reducer.best.program)
        if program is not None and _attempt(reducer, knob, high - 1) is Answer.RIGHT:
            reducer.note(*_need(reducer.best.program, program, high))


def _need(failing: Program, right: Program, size: int) -> tuple[str, str]:
    """The topic and the words for the first size in which the two differ."""
    for (name, spec), (_, smaller) in zip(failing.inputs, right.inputs, strict=True):
        for dim, (old, new) in enumerate(zip(spec.shape, smaller.shape, strict=True)):
            if old != new:
                where = f"elements in {name}" if len(spec.shape) == 1 else f"along dimension {dim} of {name}"
                return f"shrink_each {name} {dim}", f"only at {old:,} or more {where} ({new:,} is right)"
    return f"shrink_each {size}", f"only at a size of {size:,} or more ({size - 1:,} is right)"


def drop_dimensions(reducer: Reducer) -> None:
    """Remove each dimension of size 1 from every input that has it there, counted from the end: at once, if it can."""

    def places(program: Program) -> range:
        return range(max((len(spec.shape) for _, spec in program.inputs), default=0), 0, -1)

    def without(program: Program, back: int) -> Program | None:
        ways = (reducer.runnable(if_valid(_squeezed, program, back, renumber)) for renumber in (True, False))
        return next(filter(None, ways), None)

    program = reducer.best.program
    for back in places(program):
        program = without(program, back) or program
    if reducer.attempt(program, change=("squeeze", len(places(program)))) is not Answer.SAME:
        for back in places(reducer.best.program):
            reducer.attempt(without(reducer.best.program, back), change=("squeeze", back, "alone"))


def _squeezed(program: Program, back: int, renumber: bool) -> Program | None:
    def has_it(shape: tuple[Any, ...]) -> bool:
        return len(shape) >= max(back, 2) and shape[-back] == 1

    def without(values: tuple[int, ...]) -> tuple[int, ...]:
        return values[: len(values) - back] + values[len(values) - back + 1 :]

    def squeeze(spec: TensorSpec) -> TensorSpec:
        return replace(spec, shape=without(spec.shape), stride=spec.stride and without(spec.stride))

    ranks = [len(spec.shape) for _, spec in program.inputs if has_it(spec.shape)]
    if not ranks:
        return None
    rank = max(ranks)

    def moved(dim: int) -> int:
        return dim - (dim > rank - back) if dim >= 0 else dim + (dim < -back)

    calls = []
    for call in program.calls:
        changes: dict[str, Any] = {}
        for name, value in vars(recorded(call)).items() if renumber else ():
            if name in _DIMS and type(value) is int:
                changes[name] = moved(value)
            elif name in _DIMS and _listed(value):
                changes[name] = tuple(moved(dim) for dim in value if dim % rank != rank - back or len(value) == 1)
            elif name in _SIZE_LISTS and isinstance(value, tuple) and has_it(value):
                changes[name] = without(value)
        calls.append(with_arguments(call, {k: v for k, v in changes.items() if v != getattr(recorded(call), k)}))
    inputs = tuple((name, squeeze(spec) if has_it(spec.shape) else spec) for name, spec in program.inputs)
    return replace(program, inputs=inputs, calls=tuple(calls))
