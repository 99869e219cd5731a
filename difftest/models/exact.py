"""Running a recording again, as it was or in f64, with only the values that are still needed in memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten import bind, resolve, traits
from difftest.aten.any_dtype import in_any_dtype
from difftest.aten.interpret import Step, arguments, assign, tensors_in
from difftest.aten.tables import Trait
from difftest.inputs.asserts import checked_operands
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import copy_of
from difftest.models.recording import Recording
from difftest.oracle.arithmetic import widened
from difftest.oracle.bounds import fp8
from difftest.oracle.bounds.analysis import only_relabels
from difftest.oracle.bounds.experts import grouped_product
from difftest.oracle.reference.f64_arguments import as_recorded, widen
from difftest.oracle.reference.f64_run import f64_by_default
from difftest.oracle.reference.noisy_runs import operands_of, with_operands
from difftest.program import Program

# Their result is a number of the program's, which a compiler may store in the result's dtype.
FILLS = Trait("full full_like new_full scalar_tensor")
_GROUPED = Trait("_grouped_mm")
Watcher = Callable[[int, Any], None]


def device_of(recording: Recording) -> torch.device:
    devices = [tensor.device for tensor in (*recording.outputs, *recording.inputs)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def stream(program: Program, inputs: Sequence[Tensor], device: torch.device, step: Step) -> list[Tensor]:
    """As `execute`, but a value is dropped after its last use. It returns the outputs."""
    last = {name: index for index, call in enumerate(program.calls) for name in (*call.names, *call.uses)}
    last |= dict.fromkeys(program.outputs, -1)
    names: dict[str, Any] = dict(zip((name for name, _ in program.inputs), inputs, strict=True))
    for index, call in enumerate(program.calls):
        assign(call, step(index, resolve(call.op), *arguments(call, names, device)), names)
        for name in {name for name in (*call.names, *call.uses) if last[name] == index}:
            del names[name]
    return [names[name] for name in program.outputs]


def replay(recording: Recording, watch: Watcher = lambda *_: None) -> list[Tensor]:
    """In the recorded dtypes. `watch` sees each call's result."""

    def step(index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
        watch(index, result := op(*args, **kwargs))
        return result

    return stream(recording.program, recording.inputs, device_of(recording), step)


def _wide(tensor: Tensor, op: OpOverload) -> Tensor:
    if tensor.dtype == (dtype := widened(tensor.dtype)):
        return tensor
    return copy_of(tensor, dtype=dtype) if op in traits.ADDRESSES_BY_STRIDES else tensor.to(dtype)


def exact(
    recording: Recording,
    watch: Watcher = lambda *_: None,
    given: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
) -> list[Tensor]:
    """In f64. An input is widened only while it is read. `given` changes inputs and filled tensors, by name."""
    program, changes = recording.program, given or {}

    def step(index: int, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
        call = program.calls[index]
        recorded = [recording.dtypes[name] for name in call.uses]
        if op is torch.ops.aten.view.dtype:
            return args[0].to(recorded[0]).view(args[1])
        if only_relabels(op):
            return op(*args, **kwargs)
        args, kwargs = with_operands(lambda tensor: _wide(tensor, op), args, kwargs)
        dtypes = dict(zip(map(id, operands_of(args, kwargs)), recorded, strict=True))
        declared = recording.dtypes[call.names[0]] if call.names else None

        def dtype_of(tensor: Tensor) -> torch.dtype:
            return dtypes.get(id(tensor), tensor.dtype)

        wide, _ = widen(op, (args, kwargs), dtype_of, declared, others=False)
        chosen = as_recorded(op, wide, dtype_of)
        result = grouped_product(bind(op, *wide)) if op in _GROUPED else in_any_dtype(op)(*wide[0], **wide[1])
        if chosen is not None:
            result.copy_(chosen)
        if declared and fp8.is_rounding_cast(op, declared):
            result.copy_(fp8.nearest(result, declared))
        if op in traits.UNINITIALISED:
            result.zero_()
        if op in FILLS and declared and is_inexact(declared):
            result.copy_(changes.get(call.names[0], lambda tensor: tensor)(result.to(declared)))
        watch(index, result)
        return result

    inputs = [
        changes[name](tensor) if name in changes else tensor
        for (name, _), tensor in zip(program.inputs, recording.inputs, strict=True)
    ]
    with f64_by_default(device := device_of(recording)), checked_operands(program, device):
        return tensors_in(stream(program, inputs, device, step))
