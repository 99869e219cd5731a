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
_NAN, _INFINITY, _HUGE, _SUBNORMAL = "a NaN", "an infinity", "a huge value", "a subnormal"
THEME_TRAITS = {"NaN": [_NAN], "infinities": [_INFINITY], "huge values": [_HUGE], "edge values": [_SUBNORMAL]}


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
        _NAN: size.isnan(),
        _INFINITY: size.isinf(),
        _HUGE: size.isfinite() & (size > min(limits.max**0.5, 1 / limits.eps)),
        _SUBNORMAL: (size > 0) & (size < limits.tiny),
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
    """The operators, with those that only feed the last one named by their class: any of them would have done."""

    def kind(op: str) -> str:
        found = resolve(op)
        if found.is_view:
            return "a view"
        return "pointwise" if torch.Tag.pointwise in found.tags and not found._schema.is_mutable else base_name(op)

    return [*(kind(call.op) for call in program.calls[:-1]), base_name(program.calls[-1].op)]
