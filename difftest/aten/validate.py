"""Checking a call against its operator's schema, before anything runs."""

from typing import Any

import torch

from difftest.aten.schema import InvalidCall, bind, parameters, resolve
from difftest.program import DTYPES, Call, Ref, Symbol, format_value

_NUMBERS = (bool, int, float, complex)


def validate_call(call: Call) -> None:
    """Raise `InvalidCall` unless torch has the operator, and each argument has a type that it takes."""
    op = resolve(call.op)
    given = bind(op, call.args, dict(call.kwargs))
    for name, parameter in parameters(op).items():
        value = given[name]
        is_default = parameter.has_default_value() and value == parameter.default_value
        if not is_default and not _fits(value, parameter.real_type, getattr(parameter, "N", None)):
            shown = "a tensor" if isinstance(value, Ref) else format_value(value, lambda _: "T(...)")[:60]
            raise InvalidCall(f"{op}: the argument {name!r} must be {parameter.real_type}, not {shown}")
    if isinstance(call.target, tuple) and call.target:
        returns = op._schema.returns
        is_list = len(returns) == 1 and isinstance(returns[0].type, torch.ListType)
        if not is_list and (len(returns) < 2 or len(returns) != len(call.target)):
            raise InvalidCall(f"{op} gives {len(returns)} result(s), which cannot be unpacked into {len(call.target)}")


def _fits(value: Any, kind: Any, length: int | None = None) -> bool:
    if isinstance(kind, torch.OptionalType):
        return value is None or _fits(value, kind.getElementType(), length)
    if isinstance(value, Ref):  # an earlier result may be a tensor, a list of them or a number
        return True
    if isinstance(kind, torch.ListType):
        items = value if isinstance(value, tuple) or not length else (value,)
        return isinstance(items, tuple) and all(_fits(item, kind.getElementType()) for item in items)
    match str(kind):
        case "Tensor":  # torch wraps a number, and reads None as an undefined tensor
            return value is None or type(value) in _NUMBERS
        case "int" | "SymInt":
            return type(value) in (int, bool)
        case "float" | "bool":
            return type(value) in (bool, int, float)
        case "number" | "complex":
            return type(value) in _NUMBERS
        case "str" | "Device":
            return isinstance(value, str)
        case "ScalarType":
            return isinstance(value, Symbol) and value.name in DTYPES
        case "Layout" | "MemoryFormat":
            return isinstance(value, Symbol) and value.name not in DTYPES
    return False
