"""Running a program call by call."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._ops import OpOverload

from difftest.aten.schema import TORCH_DTYPES, InvalidCall, parameters, resolve, written
from difftest.program import Call, Program, Ref, Symbol, Value

Step = Callable[[int, OpOverload, list[Any], dict[str, Any]], Any]


def to_torch(value: Value, names: Mapping[str, Any]) -> Any:
    if isinstance(value, tuple):
        return [to_torch(item, names) for item in value]
    if isinstance(value, Ref):
        return names[value.name]
    if isinstance(value, Symbol):
        return TORCH_DTYPES.get(value.name) or getattr(torch, value.name.removeprefix("torch."))
    return value


def arguments(call: Call, names: Mapping[str, Any], device: torch.device) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments for torch. A program runs on one device, whichever it names."""
    known = parameters(resolve(call.op))
    args = [to_torch(value, names) for value in call.args]
    kwargs = {key: to_torch(value, names) for key, value in call.kwargs}
    if "device" in known:
        position = list(known).index("device")
        if position < len(args):
            args[position] = device
        elif kwargs.get("device") is not None or not call.uses:
            kwargs["device"] = device
    return args, kwargs


def assign(call: Call, result: Any, names: dict[str, Any]) -> None:
    if isinstance(call.target, str):
        names[call.target] = result
    elif call.target:
        count = len(result) if isinstance(result, tuple | list) else 1
        if count != len(call.target) or not isinstance(result, tuple | list):
            raise InvalidCall(f"{call.op} gives {count} result(s), which cannot be unpacked into {len(call.target)}")
        names.update(zip(call.target, result, strict=True))


def autocasting(program: Program, device: torch.device | str) -> AbstractContextManager[Any]:
    """What the program's forward pass runs under. Meta tensors have no autocast, and keep the dtypes as written."""
    kind = torch.device(device).type
    if program.autocast is None or kind == "meta":
        return nullcontext()
    return torch.autocast(kind, TORCH_DTYPES[program.autocast])


def with_autocast(program: Program, device: torch.device | str, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Around a compiled function, as a training loop has it. The backward pass stays outside."""

    def call(*given: Any) -> Any:
        with autocasting(program, device):
            return forward(*given)

    return call if program.autocast else forward


def _plain(index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def execute(program: Program, inputs: Sequence[Any], device: torch.device | str, step: Step = _plain) -> dict[str, Any]:
    """Run the program and return the value of every name. `step` stands in for calling each operator.

    The program's numbers may follow its inputs. If they do not, they have their declared values.
    """
    numbers = [number for _, number in program.numbers] if len(inputs) == len(program.inputs) else []
    names = dict(zip((name for name, _ in (*program.inputs, *program.numbers)), (*inputs, *numbers), strict=True))
    with autocasting(program, device):
        for index, call in enumerate(program.calls):
            assign(call, step(index, resolve(call.op), *arguments(call, names, torch.device(device))), names)
    return names


def flatten(value: Any) -> list[Any]:
    """The leaves of nested lists and tuples."""
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in flatten(item)]
    return [value]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(value) if isinstance(leaf, torch.Tensor)]


def written_tensors(op: OpOverload, bound: Mapping[str, Any]) -> list[torch.Tensor]:
    return tensors_in([bound[name] for name in written(op, bound)])
