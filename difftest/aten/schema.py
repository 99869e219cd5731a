"""Operators by name, and a call's arguments by the names in its schema."""

import difflib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from difftest.program import DTYPES, Call, Value

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, dtype.torch_name) for name, dtype in DTYPES.items()}
SHORT_NAMES: dict[torch.dtype, str] = {dtype: name for name, dtype in TORCH_DTYPES.items()}

# In training mode these update their running statistics, although their schemas do not say so.
_UNDECLARED_WRITES = ("aten::native_batch_norm", "aten::batch_norm", "aten::cudnn_batch_norm")


class InvalidCall(ValueError):
    """The installed torch has no such operator, or the arguments do not fit its schema."""


@functools.cache
def resolve(op: str) -> OpOverload:
    """Trace text can name only `aten`. A model's recording may hold a user's own operators too."""
    namespace, name, overload = op.split(".")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if not isinstance(packet, OpOverloadPacket):
        known = {entry[6:].split(".")[0] for entry in torch._C._dispatch_get_all_op_names() if entry[:6] == "aten::"}
        hint = "".join(f"; did you mean aten.{close}?" for close in difflib.get_close_matches(name, known, 1))
        raise InvalidCall(f"unknown operator {op} in torch {torch.__version__}{hint}")
    if overload not in packet.overloads():
        raise InvalidCall(f"unknown operator {op}: the overloads of aten.{name} are {', '.join(packet.overloads())}")
    found: OpOverload = getattr(packet, overload)
    # TorchScript's built-ins share the namespace, but the dispatcher does not know them.
    if not torch._C._dispatch_has_kernel(found.name()):
        raise InvalidCall(f"{op} is a TorchScript built-in: a trace can call only tensor operators")
    return found


@functools.cache
def parameters(op: OpOverload) -> dict[str, torch.Argument]:
    return {argument.name: argument for argument in op._schema.arguments}


@functools.cache
def functional(op: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments, less any out=, and returns what this one writes to them."""

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(p.name, str(p.type)) for p in overload._schema.arguments if not p.is_out]

    name = op.overloadpacket.__name__
    stem = f"__{name[3:]}" if name.startswith("__i") else name if name.endswith("__") else name.removesuffix("_")
    for packet in (getattr(torch.ops.aten, candidate, None) for candidate in (stem, f"{stem}_functional")):
        for overload in packet.overloads() if packet else ():
            twin: OpOverload = getattr(packet, overload)
            if not twin._schema.is_mutable and signature(twin) == signature(op):
                return twin
    return None


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, in the schema's order, with defaults filled in."""
    known = parameters(op)
    positional = [name for name, parameter in known.items() if not parameter.kwarg_only]
    if len(args) > len(positional):
        raise InvalidCall(f"{op} takes at most {len(positional)} positional arguments, not {len(args)}")
    given = dict(zip(positional, args, strict=False))
    for name, value in kwargs.items():
        if name not in known or name in given:
            raise InvalidCall(f"{op} got {'two values for' if name in given else 'the unknown argument'} {name!r}")
        given[name] = value
    for name, parameter in known.items():
        if name not in given and not parameter.has_default_value():
            raise InvalidCall(f"{op} lacks its argument {name!r}")
    return {name: given.get(name, parameter.default_value) for name, parameter in known.items()}


def with_arguments(call: Call, changes: Mapping[str, Value]) -> Call:
    """The call with some arguments replaced by name. Each stays positional or a keyword, as it was."""
    names = list(parameters(resolve(call.op)))[: len(call.args)]
    args = tuple(changes.get(name, value) for name, value in zip(names, call.args, strict=True))
    kwargs = dict(call.kwargs) | {name: value for name, value in changes.items() if name not in names}
    return replace(call, args=args, kwargs=tuple(kwargs.items()))


def written(op: OpOverload, arguments: Mapping[str, Any]) -> list[str]:
    """The names of the arguments that the call writes to, given all of them as `bind` returns them."""
    if op._schema.name in _UNDECLARED_WRITES and arguments["training"]:
        return [name for name in ("running_mean", "running_var") if arguments[name] is not None]
    return [name for name, p in parameters(op).items() if p.alias_info is not None and p.alias_info.is_write]
