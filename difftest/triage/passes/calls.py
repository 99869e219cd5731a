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


def returning(specimen: Specimen, outputs: tuple[str, ...]) -> Program:
    """With only the calls that lead to these outputs, or that write."""
    needed = set(outputs)
    calls = []
    for step in reversed(specimen.shapes.steps):
        if needed & set(step.call.names) or written(step.op, vars(step.arguments)):
            calls.append(step.call)
            needed |= set(step.call.uses)
    return pruned(replace(specimen.program, calls=tuple(reversed(calls)), outputs=outputs))


def wrong_output(reducer: Reducer) -> str | None:
    subject, outputs = reducer.outcome.subject, reducer.best.program.outputs
    return next(iter(outputs[subject["position"] :]), None) if subject and subject["role"] == "output" else None


def drop_outputs(reducer: Reducer) -> None:
    outputs, wrong = reducer.best.program.outputs, wrong_output(reducer)
    for kept in [(wrong,)] if wrong else [outputs[-1:], outputs[:1]]:
        if reducer.attempt(returning(reducer.best, kept), change=("return", kept)) is Answer.SAME:
            return
    for name in outputs:
        kept = tuple(other for other in reducer.best.program.outputs if other != name)
        if kept and name != wrong:
            reducer.attempt(returning(reducer.best, kept), f"drop_outputs {name}", f"only if {name} is returned")


def drop_calls(reducer: Reducer) -> None:
    """Remove runs of calls, from half the program down to one at a time."""
    length = len(reducer.best.program.calls) // 2
    while length:
        start = 0
        while start < len(reducer.best.program.calls):
            start += 0 if _drop(reducer, range(start, start + length)) else length
        length = min(length - 1, (length + 1) // 2, len(reducer.best.program.calls) - 1)


def _drop(reducer: Reducer, removed: range) -> bool:
    calls = reducer.best.program.calls
    call, gone = calls[removed.start], calls[removed.start : removed.stop]
    is_end, names = removed.stop >= len(calls), tuple((each.op, each.names) for each in gone)
    # That a program needs its last call goes without saying.
    topic = f"drop_calls {call.op} {call.names}" if len(removed) == 1 and not (is_end and call.names) else ""
    # Going round the calls keeps the graph in one piece, which matters only if there is a piece on either side.
    made = {name for each in calls[: removed.start] for name in each.names}
    is_inside = not is_end and any(name in made for each in gone for name in each.uses)
    for bypass in (True, False) if is_inside else (False,):
        smaller, change = cut(reducer, removed, bypass), ("drop", names, bypass)
        answer = reducer.attempt(smaller, topic, f"only with {call.op} in the same graph", change=change)
        if answer is Answer.OTHER and is_end:
            answer = reducer.attempt_start(smaller, change)
        if answer is Answer.SAME:
            return True
    return False


def cut(reducer: Reducer, removed: Collection[int], bypass: bool = False) -> Program | None:
    """The best program without these calls."""
    best, values = reducer.best, reducer.intermediates()
    program = without(best.program, best.shapes, removed, values, bypass)
    if best.program.autocast and reducer.runnable(program) is None:
        # Meta kernels have no autocast, and refuse its mixed dtypes. It will narrow such an input again.
        program = without(best.program, best.shapes, removed, {}, bypass)
    return program


def without(
    program: Program, shapes: Shapes, removed: Collection[int], values: Mapping[str, Any], bypass: bool
) -> Program | None:
    """Each result of a removed call becomes an input, or with `bypass`, an operand of the same shape and dtype."""
    stand_ins: dict[str, Any] = {}
    inputs, calls = list(program.inputs), []
    differentiated = _reached(program, {name for name, spec in program.inputs if spec.grad})
    fixed = _reached(program, {name for name, spec in program.inputs if spec.constant})
    fixed -= _reached(program, {name for name, _ in (*program.inputs, *program.numbers)} - fixed)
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
                has_gradient = program.mode == "train" and is_inexact(value.dtype) and name in differentiated
                inputs.append((name, replace(_spec(value), grad=has_gradient, constant=name in fixed)))
    made = [name for call in calls for name in call.names]
    used = {name for call in calls for name in call.uses}
    if not used <= {*made, *(name for name, _ in (*inputs, *program.numbers))}:
        return None
    was_used = {name for call in program.calls for name in call.uses}
    renamed = (getattr(stand_ins.get(name), "name", name) for name in program.outputs)
    loose_ends = (name for name in made if name in was_used - used)
    outputs = dict.fromkeys(name for name in (*renamed, *loose_ends) if name in made)
    return pruned(replace(program, inputs=tuple(inputs), calls=tuple(calls), outputs=tuple(outputs or made[-1:])))


def _reached(program: Program, names: set[str]) -> set[str]:
    """These, and all that is computed from any of them."""
    for call in program.calls:
        names = names | set(call.names if names.intersection(call.uses) else ())
    return names


def _form(value: Any) -> tuple[Any, Any]:
    return getattr(value, "shape", id(value)), getattr(value, "dtype", None)


def _spec(tensor: Tensor) -> TensorSpec:
    shape, stride = tuple(tensor.shape), tuple(tensor.stride())
    stride_or_none = None if stride == dense_strides(shape) else stride
    return TensorSpec(shape, SHORT_NAMES[tensor.dtype], stride_or_none, int(tensor.storage_offset()))
