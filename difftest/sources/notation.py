"""From a live ATen call to the program of that one call."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from difftest.aten import SHORT_NAMES, bind
from difftest.program import Call, Program, Ref, Symbol, TensorSpec
from difftest.program.literals import CONSTANTS
from difftest.program.model import dense_strides

# Integer arguments are indices, sizes, divisors or exponents unless the operator is known to take any value.
ANY_INTEGER = re.compile(
    r"(add|sub|rsub|mul|neg|abs|sign|sgn|eq|ne|lt|le|gt|ge|maximum|minimum|clamp.*|bitwise_(and|or|xor|not)|logical_.*"
    r"|sum|prod|cumsum|a?max|a?min|argmax|argmin|any|all|sort|topk|cat|stack|clone|flip|roll|tri[lu]|b?mm|where)_?"
)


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
    convert = functools.partial(_convert, inputs, tensors)
    call = Call(str(op), convert(args), tuple((key, convert(value)) for key, value in kwargs.items()), "r")
    if "as_strided" in op.name():
        given = bind(op, args, kwargs)
        offset = inputs[0][1].offset if given["storage_offset"] is None else given["storage_offset"]
        if TensorSpec(tuple(given["size"]), "f32", tuple(given["stride"]), offset).span > inputs[0][1].span:
            raise Inexpressible("it reaches memory outside its input")
    return Program(tuple(inputs), (call,), ("r",)), tensors


def _convert(inputs: list[tuple[str, TensorSpec]], tensors: list[Tensor], value: Any) -> Any:
    """Not a closure: one that called itself would keep the tensors alive until the next collection."""
    if value is None or type(value) in (bool, int, float, complex, str):
        return value
    if isinstance(value, list | tuple):
        return tuple([_convert(inputs, tensors, item) for item in value])
    if isinstance(value, Tensor):
        inputs.append((f"x{len(inputs)}", spec_of(value)))
        tensors.append(value)
        return Ref(inputs[-1][0])
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        if isinstance(symbol := CONSTANTS.get(str(value)), Symbol):
            return symbol
        raise Inexpressible(f"it takes {value}")
    raise Inexpressible(f"it takes an argument of type {type(value).__name__}")
