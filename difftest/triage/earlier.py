"""How the calls before a failing one follow a program that is being reduced."""

from dataclasses import replace

import torch

from difftest.aten.shapes import Shapes
from difftest.inputs.tensors import restride
from difftest.program import Program, TensorSpec
from difftest.sources.notation import spec_of


def follow(before: Program, failing: Program, changed: Program) -> Program | None:
    """What the earlier call `before` becomes when the failing one is `changed`. None if that leaves it invalid.

    What differed between the two calls still differs, and what was equal stays so.
    """
    then, now = Shapes(before), Shapes(failing)
    declared, last = dict(before.inputs), dict(failing.inputs)
    inputs: dict[str, TensorSpec] = {}
    for name, spec in changed.inputs:
        if spec.constant:
            inputs[name] = spec
            continue
        if not all(isinstance(shapes.names.get(name), torch.Tensor) for shapes in (then, now)):
            return None
        old, seen = declared.get(name) or spec_of(then.names[name]), last.get(name) or spec_of(now.names[name])
        if (shape := _shape(old.shape, seen.shape, spec.shape)) is None:
            return None
        has_own_layout = len(shape) == len(old.shape) and (
            len(shape) != len(seen.shape) or _layout(restride(old, seen.shape)) != _layout(seen)
        )
        plain = spec if len(shape) == len(spec.shape) else TensorSpec(shape, spec.dtype)
        found = restride(old if has_own_layout else plain, shape)
        owner = inputs.get(found.shares or "")
        shares = found.shares if owner and owner.dtype == spec.dtype else None
        inputs[name] = replace(found, dtype=spec.dtype, grad=spec.grad, shares=shares)
    was, is_now = dict(before.numbers), dict(failing.numbers)
    numbers = tuple(
        (name, _size(was[name], is_now[name], new) if type(new) is type(was[name]) is int else was[name])  # type: ignore[arg-type]
        for name, new in changed.numbers
    )
    result = replace(changed, inputs=tuple(inputs.items()), numbers=numbers)
    return result if Shapes(result).complete or not then.complete else None


def _layout(spec: TensorSpec) -> tuple[object, ...]:
    return spec.strides, spec.offset, spec.shares


def _size(earlier: int, failing: int, changed: int) -> int:
    if earlier == failing or changed == failing:
        return changed if earlier == failing else earlier
    # A compiler may treat a size of 1 apart.
    return changed - 1 if earlier < failing and changed > 2 else changed + 1


def _shape(earlier: tuple[int, ...], failing: tuple[int, ...], changed: tuple[int, ...]) -> tuple[int, ...] | None:
    if len(earlier) != len(failing):
        return earlier
    pairs = list(zip(earlier, failing, strict=True))
    while len(pairs) > len(changed) and (ones := [pair for pair in pairs if pair[1] == 1]):
        pairs.remove(ones[0])
    if len(pairs) != len(changed):
        return None
    return tuple(_size(*pair, size) for pair, size in zip(pairs, changed, strict=True))
