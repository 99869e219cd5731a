"""Plain layouts, dtypes and arguments."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from difftest.aten import resolve, with_arguments
from difftest.aten.schema import parameters
from difftest.inputs.drawing import constrained
from difftest.inputs.editing import recorded
from difftest.inputs.gradients import refit_gradients
from difftest.program import DTYPES, Call, Program, Ref, Symbol, TensorSpec, format_value
from difftest.triage.features import default_of, is_default, layout_traits
from difftest.triage.passes.calls import pruned
from difftest.triage.reducer import Answer, Reducer
from difftest.triage.validity import if_valid

# The plainest value of the arguments that have no default.
_NEUTRAL = {"stride": 1, "dilation": 1, "kernel_size": 1, "padding": 0, "output_padding": 0, "pad": 0}


def plain_layouts(reducer: Reducer) -> None:
    for name, _ in reducer.best.program.inputs:
        spec = dict(reducer.best.program.inputs)[name]
        need = f"only with {name} {' and '.join(layout_traits(spec)) or f'at the strides {spec.stride}'}"
        for step, plainer in enumerate(_layouts(spec)):
            program = reducer.best.program
            inputs = tuple((key, plainer if key == name else old) for key, old in program.inputs)
            topic = f"plain_layouts {name}" if step == 0 else ""
            if reducer.attempt(replace(program, inputs=inputs), topic, need, change=(name, need, step)) is Answer.SAME:
                break


def _layouts(spec: TensorSpec) -> Iterator[TensorSpec]:
    yield replace(spec, stride=None, offset=0)
    yield replace(spec, offset=0)
    yield replace(spec, stride=None)
    strides, step = [0] * len(spec.shape), 1
    for dim in sorted(range(len(spec.shape)), key=lambda dim: spec.strides[dim]):
        strides[dim], step = step, step * max(spec.shape[dim], 1)
    if set(layout_traits(spec)) > {"transposed"}:
        yield replace(spec, stride=tuple(strides), offset=0)


def plain_dtypes(reducer: Reducer) -> None:
    """f32 for any dtype, or else i64 for an integer."""
    program = reducer.best.program
    indices = {name for name, spec in program.inputs if DTYPES[spec.dtype].kind != "float"} & constrained(program)
    found = [spec.dtype for name, spec in program.inputs if name not in indices]
    for call in program.calls:
        call.map_leaves(lambda leaf: found.append(leaf.name) if isinstance(leaf, Symbol) else None)
    for old in dict.fromkeys(dtype for dtype in found if dtype in DTYPES and dtype != "f32"):
        for new in ("f32", "i64") if DTYPES[old].kind == "int" and old != "i64" else ("f32",):
            changed = _retyped(reducer.best.program, old, new, indices)
            answer = reducer.attempt(changed, f"plain_dtypes {old} {new}", f"only in {old} ({new} is right)")
            if answer is Answer.SAME:
                break
        if reducer.needs.get(f"plain_dtypes {old} i64") or answer is Answer.SAME:
            reducer.note(f"plain_dtypes {old} f32", "")


def _retyped(program: Program, old: str, new: str, kept: set[str]) -> Program:
    inputs = tuple(
        (name, replace(spec, dtype=new) if spec.dtype == old and name not in kept else spec)
        for name, spec in program.inputs
    )
    calls = tuple(call.map_leaves(lambda leaf: Symbol(new) if leaf == Symbol(old) else leaf) for call in program.calls)
    return replace(program, inputs=inputs, calls=calls)


def plain_arguments(reducer: Reducer) -> None:
    program = reducer.best.program
    reducer.attempt(replace(program, calls=tuple(map(_trimmed, program.calls))), change="no defaults")
    for position in range(len(reducer.best.program.calls)):
        call = reducer.best.program.calls[position]
        for name, parameter in parameters(resolve(call.op)).items():
            call = reducer.best.program.calls[position]
            value = getattr(recorded(call), name)
            if is_default(parameter, value):
                continue
            need = f"only with {name}={format_value(value)} in {call.op}"
            for step, simpler in enumerate(_simpler(parameter, value)):
                topic = f"plain_arguments {call.op} {name}" if step == 0 else ""
                changed = if_valid(_with_argument, reducer.best.program, position, name, simpler)
                if reducer.attempt(changed, topic, need, change=(call.names, need, step)) is Answer.SAME:
                    break


def _with_argument(program: Program, position: int, name: str, value: Any) -> Program:
    calls = list(program.calls)
    calls[position] = _trimmed(with_arguments(calls[position], {name: value}))
    return refit_gradients(pruned(replace(program, calls=tuple(calls))))


def _trimmed(call: Call) -> Call:
    """Without the keywords and last positional arguments that only repeat their defaults."""
    known = parameters(resolve(call.op))
    args = list(zip(known.values(), call.args, strict=False))
    while args and is_default(*args[-1]):
        args.pop()
    kwargs = tuple((name, value) for name, value in call.kwargs if not is_default(known[name], value))
    return replace(call, args=tuple(value for _, value in args), kwargs=kwargs)


def _simpler(parameter: torch.Argument, value: Any) -> Iterator[Any]:
    """Each is simpler than the value, in an order that has an end."""
    if parameter.has_default_value():
        yield default_of(parameter)
    elif isinstance(parameter.type, torch.OptionalType) and value is not None:
        yield None
    elif value is True:
        yield False
    elif parameter.name in _NEUTRAL and isinstance(value, tuple) and set(value) - {_NEUTRAL[parameter.name]}:
        yield (_NEUTRAL[parameter.name],) * len(value)
    if parameter.name == "kernel_size" and isinstance(value, tuple) and max(value, default=0) > 2:
        yield tuple(min(size, 2) for size in value)
    is_operand = str(parameter.type) in ("number", "Tensor", "Optional[number]", "Optional[Tensor]")
    if is_operand and type(value) in (int, float) and value not in (0, 1, 2) and parameter.name != "end":
        yield type(value)(2)
    if isinstance(value, tuple) and len(value) > 1 and all(isinstance(item, Ref) for item in value):
        yield from (value[1:], value[:-1])
