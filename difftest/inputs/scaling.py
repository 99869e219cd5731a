"""Scaling a big case down to what a CPU checks quickly."""

import bisect
from dataclasses import replace

from difftest.aten import traits
from difftest.aten.shapes import Shapes
from difftest.inputs.resizing import Axis, AxisKey, Resizer
from difftest.inputs.tensors import with_narrow_gaps
from difftest.program import Program

# Below this, compilers stop choosing the parallel and long-reduction code that real sizes get.
BUDGET = 2**18
_VECTOR = 16
# The rounds, as (may reduced axes shrink, the smallest new size). No axis gets short while another is still long.
_ROUNDS = ((False, 1024), (False, _VECTOR), (False, 2), (True, 1024), (True, _VECTOR), (True, 2))


def _sides(program: Program, shapes: Shapes) -> tuple[int, int]:
    return sum(spec.numel for _, spec in program.inputs), sum(result.numel() for result in shapes.results())


def elements(program: Program, shapes: Shapes | None = None) -> int:
    """A case's size: the elements of its inputs or of its calls' results, whichever are more."""
    return max(_sides(program, shapes or Shapes(program)))


def _smaller_sizes(axis: Axis, current: int, floor: int) -> list[int] | range:
    """Sizes that leave the same tail after whole vectors; below one vector, sizes of the same parity."""
    least = max(floor, axis.least)
    if least >= _VECTOR:
        return range(least + (axis.size - least) % _VECTOR, current, _VECTOR)
    return list(range(least + (axis.size - least) % 2, min(current, 2 * _VECTOR), 2))


def scale(program: Program, budget: int = BUDGET) -> Program:
    """A program of at least `budget` elements, and under twice that where its shapes allow; else the one given.

    Outer axes shrink before inner ones, and reduced axes last. Written-out values belong to their shapes, so a
    program that has any keeps its size.
    """
    if any(not spec.is_drawn for _, spec in program.inputs):
        return program
    if elements(program) < 2 * budget:
        return program
    resizer = Resizer(program)
    sides = _sides(program, resizer.shapes)
    sizes: dict[AxisKey, int] = {}
    for shrink_reduced, floor in _ROUNDS:
        for key, axis in resizer.axes.items():
            if max(sides) < 2 * budget:
                return program
            if axis.reduced and not shrink_reduced:
                continue
            options = _smaller_sizes(axis, sizes.get(key, axis.size), floor)
            found = _smallest(resizer, sizes, key, options, budget)
            # An axis that hardly counts is not worth flattening.
            if found is not None and sum(found[2]) < sum(sides) * (1 if shrink_reduced else 0.95):
                sizes[key], program, sides = found
    return program


def narrow_gaps(program: Program, budget: int, notes: list[str]) -> Program:
    """A thin slice of a huge tensor has few elements, but costs as much to copy as the whole."""
    wide = [name for name, spec in program.inputs if spec.span - spec.offset > 8 * max(spec.numel, budget)]
    if not wide or any(call.op in traits.ADDRESSES_BY_STRIDES for call in program.calls):
        return program
    notes.append(f"narrower gaps in {', '.join(wide)}")
    inputs = tuple((name, with_narrow_gaps(s, s.shape) if name in wide else s) for name, s in program.inputs)
    return replace(program, inputs=inputs)


def _smallest(
    resizer: Resizer, sizes: dict[AxisKey, int], key: AxisKey, options: list[int] | range, budget: int
) -> tuple[int, Program, tuple[int, int]] | None:
    """The smallest option that leaves a valid program of at least the budget, with that program and its size."""
    enough: dict[int, tuple[int, Program, tuple[int, int]]] = {}

    def is_enough(option: int) -> bool:
        resized = resizer.resize(sizes | {key: option})
        if resized is not None and max(sides := _sides(*resized)) >= budget:
            enough[option] = (option, resized[0], sides)
        return option in enough

    if options and not is_enough(options[0]):
        bisect.bisect_left(options, True, lo=1, key=is_enough)
    return enough[min(enough)] if enough else None
