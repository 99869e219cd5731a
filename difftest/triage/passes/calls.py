"""Fewer outputs and fewer calls."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from difftest.aten import SHORT_NAMES, written
from difftest.aten.shapes import Shapes
from difftest.inputs.domains import is_inexact
from difftest.program import Program, Ref, TensorSpec
from difftest.program.model import dense_strides
from difftest.triage.reducer import Answer, Reducer
from difftest.triage.specimen import Specimen


def pruned(program: Program) -> Program:
    """Without the inputs and numbers that nothing uses."""
    used = {name for call in program.calls for name in call.uses} | set(program.outputs)
    used |= {spec.shares for name, spec in program.inputs if spec.shares and name in used}
    inputs = tuple((name, spec) for name, spec in program.inputs if name in used)
    return replace(program, inputs=inputs, numbers=tuple(each for each in program.numbers if each[0] in used))


def _returning(specimen: Specimen, outputs: tuple[str, ...]) -> Program:
    """With only the calls that lead to these outputs, or that write."""
    needed = set(outputs)
    calls = []
    for step in reversed(specimen.shapes.steps):
        if needed & set(step.call.names) or written(step.op, vars(step.arguments)):
            calls.append(step.call)
            needed |= set(step.call.uses)
    return pruned(replace(specimen.program, calls=tuple(reversed(calls)), outputs=outputs))


def drop_outputs(reducer: Reducer) -> None:
    outputs = reducer.best.program.outputs
    subject = reducer.outcome.subject
    alone = (
        [outputs[subject["position"] :][:1]] if subject and subject["role"] == "output" else [outputs[-1:], outputs[:1]]
    )
    if any(reducer.attempt(_returning(reducer.best, kept)) is Answer.SAME for kept in alone):
        return
    for name in outputs:
        kept = tuple(other for other in reducer.best.program.outputs if other != name)
        if kept:
            reducer.attempt(_returning(reducer.best, kept), f"drop_outputs {name}", f"only if {name} is returned")


def drop_calls(reducer: Reducer) -> None:
    """Remove runs of calls, from half the program down to one at a time."""
    length = len(reducer.best.program.calls) // 2
    known: tuple[Specimen, dict[str, Any]] | None = None
    while length:
        start = 0
        while start < len((best := reducer.best).program.calls):
            if known is None or known[0] is not best:
                known = (best, reducer.prober.intermediates(best))
            removed = range(start, start + length)
            call = best.program.calls[start]
            # That a program needs its last call goes without saying.
            is_telling = length == 1 and (start + 1 < len(best.program.calls) or not call.names)
            topic = f"drop_calls {call.op} {call.names}" if is_telling else ""
            tensors = {name: value for name, value in known[1].items() if isinstance(value, Tensor)}
            for bypass in (True, False):
                smaller = without(best.program, best.shapes, removed, known[1], bypass)
                answer = reducer.attempt(smaller, topic, f"only with {call.op} in the same graph", tensors)
                if answer is Answer.OTHER and removed.stop >= len(best.program.calls):
                    answer = reducer.attempt_start(smaller)
                if answer is Answer.SAME:
                    break
            else:
                start += length
        length = min(length - 1, (length + 1) // 2, len(reducer.best.program.calls) - 1)


def without(
    program: Program, shapes: Shapes, removed: Collection[int], values: Mapping[str, Any], bypass: bool
) -> Program | None:
    """Each result of a removed call becomes an input, or with `bypass`, an operand of the same shape and dtype."""
    stand_ins: dict[str, Any] = {}
    inputs, calls = list(program.inputs), []
    for position, call in enumerate(program.calls):
        call = call.map_leaves(lambda leaf: stand_ins.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf)
        if position not in removed:
            calls.append(call)
            continue
        for name in call.names:
            value = values.get(name, shapes.names[name])
            alike = [used for used in call.uses if _form(shapes.names[used]) == _form(value)] if bypass else []
            if isinstance(value, bool | int | float):
                stand_ins[name] = value
            elif alike:
                stand_ins[name] = Ref(alike[0])
            elif isinstance(value, Tensor) and value.layout == torch.strided and value.dtype in SHORT_NAMES:
                has_gradient = program.mode == "train" and is_inexact(value.dtype)
                inputs.append((name, replace(_spec(value), grad=has_gradient)))
    made = [name for call in calls for name in call.names]
    used = {name for call in calls for name in call.uses}
    if not used <= {*made, *(name for name, _ in (*inputs, *program.numbers))}:
        return None
    was_used = {name for call in program.calls for name in call.uses}
    renamed = (getattr(stand_ins.get(name), "name", name) for name in program.outputs)
    loose_ends = (name for name in made if name in was_used - used)
    outputs = dict.fromkeys(name for name in (*renamed, *loose_ends) if name in made)
    return pruned(replace(program, inputs=tuple(inputs), calls=tuple(calls), outputs=tuple(outputs or made[-1:])))


def _form(value: Any) -> tuple[Any, Any]:
    return getattr(value, "shape", id(value)), getattr(value, "dtype", None)


def _spec(tensor: Tensor) -> TensorSpec:
    shape, stride = tuple(tensor.shape), tuple(tensor.stride())
    stride_or_none = None if stride == dense_strides(shape) else stride
    return TensorSpec(shape, SHORT_NAMES[tensor.dtype], stride_or_none, int(tensor.storage_offset()))
