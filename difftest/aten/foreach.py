"""A `_foreach_` call as one ordinary call for each position in its lists."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload

from difftest.aten.schema import bind, parameters, resolve
from difftest.program import Call, Program, Ref

_PREFIX = "_foreach_"
# `maximum` and `minimum` take no number and have no in-place form.
_RENAMED = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def _takes_tensor(parameter: torch.Argument) -> bool:
    return "Tensor" in str(parameter.type)


@functools.cache
def single_form(op: OpOverload) -> tuple[OpOverload, dict[str, str]] | None:
    """The operator for one position, and its name for each argument. None if there is no such operator."""
    name = op.overloadpacket.__name__
    if not name.startswith(_PREFIX) or "out" in parameters(op):
        return None
    stem = name.removeprefix(_PREFIX).removesuffix("_")
    packet = getattr(torch.ops.aten, _RENAMED.get(stem, stem) + "_" * name.endswith("_"), None)
    for overload in packet.overloads() if packet is not None else ():
        single: OpOverload = getattr(packet, overload)
        theirs = parameters(single)
        if not torch._C._dispatch_has_kernel(single.name()) or any(p.is_out for p in theirs.values()):
            continue
        in_order = zip(parameters(op), theirs, strict=False)
        names = {ours: ours if ours in ("alpha", "dtype") else other for ours, other in in_order}
        if (
            len(names) == len(parameters(op))
            and all(
                n in theirs and _takes_tensor(theirs[n]) == _takes_tensor(parameters(op)[o]) for o, n in names.items()
            )
            and all(n in names.values() or p.has_default_value() for n, p in theirs.items())
        ):
            return single, names
    return None


@functools.cache
def foreach_operators() -> dict[OpOverload, tuple[OpOverload, dict[str, str]]]:
    """Each operator that has a `single_form`, with that form."""
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()]
    ops = [resolve(f"aten.{n}" if "." in n else f"aten.{n}.default") for n in names if n.startswith(_PREFIX)]
    return {op: form for op in ops if (form := single_form(op))}


def single_calls(op: OpOverload, arguments: Mapping[str, Any]) -> list[tuple[OpOverload, list[Any], dict[str, Any]]]:
    """For an operator that has a `single_form`, given all its arguments as `bind` returns them."""
    form = single_form(op)
    assert form is not None
    single, names = form
    lists = {name: value for name, value in arguments.items() if isinstance(value, tuple | list)}
    calls = []
    for values in zip(*lists.values(), strict=True):
        given = {names[name]: value for name, value in {**arguments, **dict(zip(lists, values, strict=True))}.items()}
        args = [given.pop(name) for name, p in parameters(single).items() if name in given and not p.kwarg_only]
        calls.append((single, args, given))
    return calls


def unrolled(program: Program) -> Program:
    """The same values under the same names. A call whose list of results is not unpacked stays as it is."""
    calls: list[Call] = []
    for call in program.calls:
        op = resolve(call.op)
        given = bind(op, call.args, dict(call.kwargs)) if single_form(op) else {}
        is_spelt_out = any(isinstance(value, tuple) and value and isinstance(value[0], Ref) for value in given.values())
        if isinstance(call.target, str) or not is_spelt_out:
            calls.append(call)
            continue
        for position, (single, args, kwargs) in enumerate(single_calls(op, given)):
            target = call.names[position] if call.names else None
            calls.append(Call(str(single), tuple(args), tuple(kwargs.items()), target))
    return replace(program, calls=tuple(calls))
