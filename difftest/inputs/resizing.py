"""Changing a program's sizes while every operator's shape relations hold.

An axis is a size that can change freely. By default, all dimensions of one size are one axis, which keeps broadcasts
and matching shapes intact. An operator's rule can tell axes of equal size apart, pin a size, or derive one from others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from difftest.aten import flatten, with_arguments
from difftest.aten.schema import InvalidCall
from difftest.aten.shapes import Shapes, Step, meta_tensor
from difftest.inputs.editing import recorded
from difftest.inputs.shape_rules import SIZE_ARGUMENTS, shape_rules
from difftest.inputs.tensors import restride
from difftest.program import Program, Ref, Scalar, TensorSpec
from difftest.program.literals import MAX_TENSOR_BYTES

AxisKey = tuple[str, int]
_UNCHECKED = ("_backward", "_attention", "as_strided", "_reshape_alias", "_scaled_mm")


@dataclass(frozen=True)
class Axis:
    size: int
    least: int
    """The smallest size that still exercises the operator."""
    reduced: bool
    """Whether something is summed or searched along it."""


class _Sizer:
    """Answers the rules with new sizes, and records the axes that they ask about."""

    def __init__(self, sizes: Mapping[AxisKey, int], tagged: bool) -> None:
        self.axes: dict[AxisKey, Axis] = {}
        self.derived: dict[int, int] = {}
        self._sizes = sizes
        self._tagged = tagged

    def __call__(self, size: int, tag: str = "", *, least: int = 1, reduced: bool = False) -> int:
        if size <= 1:
            return size
        key = (tag if self._tagged else "", size)
        if key not in self.axes and size in self.derived:
            return self.derived[size]
        seen = self.axes.get(key, Axis(size, least, reduced))
        self.axes[key] = Axis(size, max(least, seen.least), reduced or seen.reduced)
        return self._sizes.get(key, size)


class Resizer:
    def __init__(self, program: Program) -> None:
        self._given = program
        program = self.program = program.inlined()
        self.shapes = Shapes(program)
        # Tags are local to a call, so in a chain only the sizes can link one call's axes to the next one's.
        self._tagged = len(program.calls) == 1 and len(set(program.calls[0].uses)) == len(program.calls[0].uses)
        sizer = _Sizer({}, self._tagged)
        self.axes = sizer.axes if self.shapes.complete and self._build(sizer, self.shapes) else {}

    def resize(self, sizes: Mapping[AxisKey, int]) -> tuple[Program, Shapes] | None:
        """The program with these axes changed, or None if that makes it invalid or empties a result."""
        found = self._build(_Sizer(sizes, self._tagged), None)
        program = found and renumbered(self._given, found[0])
        return (program, found[1]) if found and program else None

    def _build(self, sizer: _Sizer, known: Shapes | None) -> tuple[Program, Shapes] | None:
        old_specs = dict(self.program.inputs)
        specs: dict[str, TensorSpec] = {}
        shapes, calls = Shapes(), []
        for step in self.shapes.steps:
            new_shapes, call_changes = _plan(step, sizer)
            for name, shape in new_shapes.items():
                if name in old_specs and name not in specs:
                    specs[name] = restride(old_specs[name], shape)
                    if not known and specs[name].nbytes > MAX_TENSOR_BYTES:
                        return None
                    shapes.names[name] = meta_tensor(specs[name])
            if not known and any(tuple(shapes.names[n].shape) != tuple(new_shapes[n]) for n in _unchecked(step)):
                return None
            calls.append(with_arguments(step.call, call_changes))
            try:
                result = step.result if known else shapes.add(calls[-1]).result
            except InvalidCall:  # a split now has another number of parts
                return None
            if not shapes.complete or not _learn(step.result, result, sizer):
                return None
        inputs = tuple((name, specs.get(name, spec)) for name, spec in self.program.inputs)
        return replace(self.program, inputs=inputs, calls=tuple(calls)), known or shapes


def renumbered(given: Program, changed: Program) -> Program | None:
    """`changed` comes from `given.inlined()`. It gets the numbers back, if each still has only one value."""
    if not given.numbers:
        return changed
    declared, calls = dict(given.numbers), []
    numbers: dict[str, Scalar] = {}
    for old, new in zip(given.calls, changed.calls, strict=True):
        if len(old.leaves) != len(new.leaves):
            return None
        leaves = []
        for was, now in zip(old.leaves, new.leaves, strict=True):
            is_number = isinstance(was, Ref) and was.name in declared
            if is_number and repr(numbers.setdefault(was.name, now)) != repr(now):
                return None
            leaves.append(was if is_number else now)
        calls.append(new.with_leaves(leaves))
    return replace(changed, calls=tuple(calls), numbers=tuple((declared | numbers).items()))


def _unchecked(step: Step) -> list[str]:
    """The operands that must get just the shapes that the rule planned, since a meta kernel would take any."""
    if not shape_rules.get(step.op) or not any(word in step.call.op for word in _UNCHECKED):
        return []
    given = vars(recorded(step.call))
    return [given[key].name for key, value in vars(step.arguments).items() if isinstance(value, torch.Tensor)]


def _plan(step: Step, sizer: _Sizer) -> tuple[dict[str, Sequence[int]], dict[str, Any]]:
    """New shapes for the call's tensors, by their names in the program, and new values for its other arguments."""
    rule = shape_rules.get(step.op)
    planned = rule(step.arguments, sizer) if rule else {}
    shapes: dict[str, Sequence[int]] = {}
    changes: dict[str, Any] = {}
    for name, value in vars(recorded(step.call)).items():
        meta = getattr(step.arguments, name)
        if isinstance(value, Ref) and name in planned:
            shapes[value.name] = planned[name]
        elif any(isinstance(leaf, Ref) for leaf in flatten(value)):
            for leaf, tensor in zip(flatten(value), flatten(meta), strict=False):
                if isinstance(leaf, Ref) and isinstance(tensor, torch.Tensor):
                    shapes[leaf.name] = [sizer(size) for size in tensor.shape]
        elif value is not None and name in planned:
            changes[name] = tuple(planned[name]) if isinstance(planned[name], list) else planned[name]
        elif name in SIZE_ARGUMENTS and isinstance(value, tuple):
            changes[name] = tuple(sizer(size) for size in value)
    return shapes, {name: value for name, value in changes.items() if value != getattr(step.arguments, name)}


def _learn(old: Any, new: Any, sizer: _Sizer) -> bool:
    """Note how the sizes that a call makes have changed. False if its results lost their form."""
    if len(flatten(old)) != len(flatten(new)):
        return False
    for before, after in zip(flatten(old), flatten(new), strict=True):
        if isinstance(before, torch.Tensor):
            if before.dim() != after.dim() or (before.numel() and not after.numel()):
                return False
            sizer.derived |= dict(zip(before.shape, after.shape, strict=True))
    return True
