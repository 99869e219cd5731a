"""Live tensors and ATen calls, in the notation of programs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from difftest.aten import SHORT_NAMES, attention, bind, traits
from difftest.program import Call, Program, Ref, Symbol, TensorSpec
from difftest.program.literals import CONSTANTS
from difftest.program.model import dense_strides


class Inexpressible(Exception):
    """The program notation has no way to write a call. The message says why."""


def obstacle(tensor: Tensor) -> str | None:
    """What keeps `T(...)` from describing a tensor's memory."""
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout != torch.strided:
        return f"a tensor of layout {tensor.layout}"
    if tensor.dtype not in SHORT_NAMES:
        return f"a tensor of {tensor.dtype}"
    return "a tensor of zeros without memory" if tensor._is_zerotensor() else None


def is_generator_state(op: OpOverload, value: Any) -> bool:
    """Flash attention hands it to its backward in u64, and a row has it in i64. Without dropout nothing reads it."""
    return op in attention.ON_CUDA and isinstance(value, Tensor) and value.dtype == torch.uint64


def spec_of(tensor: Tensor) -> TensorSpec:
    if (cause := obstacle(tensor)) is not None:
        raise Inexpressible(f"it takes {cause}")
    if tensor.is_conj() or tensor.is_neg():
        raise Inexpressible("it takes a lazily conjugated or negated tensor")
    shape, stride = tuple(tensor.shape), tuple(tensor.stride())
    offset = int(tensor.storage_offset()) if tensor.numel() else 0
    return TensorSpec(shape, SHORT_NAMES[tensor.dtype], None if stride == dense_strides(shape) else stride, offset)


def row_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Program, list[Tensor]]:
    """The call as a trace row, and the tensor behind each of its inputs."""
    inputs: list[tuple[str, TensorSpec]] = []
    tensors: list[Tensor] = []
    call = call_of(op, args, kwargs, functools.partial(_hoisted, inputs, tensors))
    if op in traits.ADDRESSES_BY_STRIDES:
        given = bind(op, args, kwargs)
        offset = inputs[0][1].offset if given["storage_offset"] is None else given["storage_offset"]
        if TensorSpec(tuple(given["size"]), "f32", tuple(given["stride"]), offset).span > inputs[0][1].span:
            raise Inexpressible("it reaches memory outside its input")
    return Program(tuple(inputs), (call,), ("r",)), tensors


def _hoisted(inputs: list[tuple[str, TensorSpec]], tensors: list[Tensor], tensor: Tensor) -> Ref:
    inputs.append((f"x{len(inputs)}", spec_of(tensor)))
    tensors.append(tensor)
    return Ref(inputs[-1][0])


def call_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], name: Callable[[Any], Ref]) -> Call:
    """`name` stands for each tensor among the arguments, or for each node of a graph."""
    return Call(str(op), _value(args, name), tuple((key, _value(value, name)) for key, value in kwargs.items()), "r")


def _value(value: Any, name: Callable[[Any], Ref]) -> Any:
    """Not a closure: one that called itself would keep the tensors alive until the next collection."""
    if value is None or type(value) in (bool, int, float, complex, str):
        return value
    if isinstance(value, list | tuple):
        return tuple([_value(item, name) for item in value])
    if isinstance(value, Tensor | fx.Node):
        return name(value)
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        if isinstance(symbol := CONSTANTS.get(str(value)), Symbol):
            return symbol
        raise Inexpressible(f"it takes {value}")
    raise Inexpressible(f"it takes an argument of type {type(value).__name__}")
