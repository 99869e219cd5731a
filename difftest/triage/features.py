"""What is unusual about a program. What a reduction leaves of it is what the failure needs."""

from typing import Any

import torch
from torch import Tensor

from difftest.aten import TORCH_DTYPES, resolve
from difftest.aten.schema import parameters
from difftest.aten.tables import base_name
from difftest.inputs.drawing import constrained
from difftest.inputs.editing import recorded
from difftest.program import DTYPES, Program, Symbol, TensorSpec, format_value
from difftest.results.records import Subject
from difftest.triage.causes import HUGE, INFINITY, NAN, SUBNORMAL

_DTYPES = {
    "f16": ["16-bit floats"],
    "bf16": ["16-bit floats"],
    "f32": [],
    "i8": ["integers", "8-bit integers"],
    "u8": ["integers", "8-bit integers"],
    "i16": ["integers", "i16"],
    "i32": ["integers", "i32"],
    "i64": ["integers"],
    "u16": ["integers", "u16"],
    "u32": ["integers", "u32"],
    "u64": ["integers", "u64"],
    "f8e4m3fn": ["8-bit floats"],
    "f8e5m2": ["8-bit floats"],
}
_VIEW, _POINTWISE = "a view", "pointwise"
THEME_TRAITS = {"NaN": [NAN], "infinities": [INFINITY], "huge values": [HUGE], "edge values": [SUBNORMAL]}


def default_of(parameter: torch.Argument) -> Any:
    """In a program's notation. Schemas give dtypes and memory formats as numbers."""
    value = parameter.default_value
    if type(value) is int and "MemoryFormat" in str(parameter.real_type):
        return Symbol("torch.contiguous_format")
    if type(value) is int and "ScalarType" in str(parameter.real_type):
        return Symbol("i64")
    return tuple(value) if isinstance(value, list) else value


def is_default(parameter: torch.Argument, value: Any) -> bool:
    """0 and 0.0 differ."""
    return parameter.has_default_value() and format_value(value) in (
        format_value(default_of(parameter)),
        format_value(parameter.default_value),
    )


def layout_traits(spec: TensorSpec) -> list[str]:
    dims = [(step, size) for step, size in zip(spec.strides, spec.shape, strict=True) if size > 1]
    steps = [step for step, _ in dims if step]
    distinct = torch.Size(size for step, size in dims if step).numel()
    found = {
        "transposed": steps != sorted(steps, reverse=True),
        "broadcast": len(steps) < len(dims),
        "strided with gaps": spec.numel and spec.span - spec.offset > distinct,
        "overlapping itself": spec.numel and spec.span - spec.offset < distinct,
        "at a storage offset": spec.offset,
    }
    return [trait for trait, present in found.items() if present]


def value_traits(values: Tensor, dtype: torch.dtype | None = None) -> list[str]:
    dtype = dtype or values.dtype
    if not dtype.is_floating_point:
        return []
    size, limits = values.double().abs(), torch.finfo(dtype)
    found = {
        NAN: size.isnan(),
        INFINITY: size.isinf(),
        HUGE: size.isfinite() & (size > min(limits.max**0.5, 1 / limits.eps)),
        SUBNORMAL: (size > 0) & (size < limits.tiny),
    }
    return [trait for trait, places in found.items() if places.any()]


def traits(program: Program) -> set[str]:
    """Of its dtypes, layouts and arguments, and of any values that are written out."""
    indices = constrained(program)
    dtypes = {spec.dtype for name, spec in program.inputs if name not in indices}
    found = {trait for _, spec in program.inputs for trait in layout_traits(spec)}
    for _, spec in program.inputs:
        if spec.values and DTYPES[spec.dtype].kind == "float":
            found.update(value_traits(torch.tensor(spec.values, dtype=torch.float64), TORCH_DTYPES[spec.dtype]))
        if not spec.numel:
            found.add("an empty input")
    roles = {
        "training": program.mode == "train",
        "autocast": program.autocast,
        "later calls": program.later,
        "numbers as arguments": program.numbers,
        "a constant": any(spec.constant for _, spec in program.inputs),
        "shared memory": any(spec.shares for _, spec in program.inputs),
    }
    found |= {role for role, present in roles.items() if present}
    for call in program.calls:
        for name, parameter in parameters(resolve(call.op)).items():
            value = getattr(recorded(call), name)
            if isinstance(value, Symbol) and value.name in DTYPES:
                dtypes.add(value.name)
            elif (parameter.has_default_value() or value is True) and not is_default(parameter, value):
                found.add(f"{base_name(call.op)}.{name}")
    return found | {trait for dtype in dtypes for trait in _DTYPES.get(dtype, [dtype])}


def outline(program: Program) -> list[str]:
    """The operators, with views and pointwise ones named by their class: any of them would have done.

    If that would name none, the last one that computes keeps its name.
    """

    def kind(op: str) -> str:
        found = resolve(op)
        if found.is_view:
            return _VIEW
        if torch.Tag.pointwise not in found.tags:
            return base_name(op)
        return "a write" if found._schema.is_mutable else _POINTWISE

    ops = [call.op for call in program.calls]
    kinds = [kind(op) for op in ops]
    if len(ops) == 1 or set(kinds) <= {_VIEW, _POINTWISE}:
        last = max(range(len(ops)), key=lambda n: (kinds[n] != _VIEW, n))
        kinds[last] = base_name(ops[last])
    return sorted(set(kinds))


def upstream(program: Program, subject: Subject | None) -> set[str]:
    """The operators that can have had a part in the tensor that is wrong."""
    if subject is None or subject["role"] != "output" or any(resolve(c.op)._schema.is_mutable for c in program.calls):
        return {base_name(call.op) for call in program.calls}
    needed, found = set(program.outputs[subject["position"] :][:1] or program.outputs), set()
    for call in reversed(program.calls):
        if needed & set(call.names):
            needed |= set(call.uses)
            found.add(base_name(call.op))
    return found
