"""From whatever a backend returned to tensors that can be judged. What cannot be is the backend's failure."""

from typing import Any

import torch
from torch import Tensor

from difftest.aten import flatten
from difftest.backend.protocol import Failed
from difftest.oracle.arithmetic import widened

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def comparable(returned: Any, device: str) -> list[Any]:
    """Plain, dense tensors. What is neither a tensor nor a number stays, and the oracle then names it."""
    try:
        return [_comparable(output, device) for output in flatten(returned)]
    except RecursionError:
        raise Failed("the result is a list that holds itself") from None


def _comparable(output: Any, device: str) -> Any:
    if isinstance(output, int) and not -(2**63) <= output < 2**63:
        raise Failed("an output is an integer that does not fit in 64 bits")
    if isinstance(output, bool | int | float | complex):
        return torch.tensor(
            output, dtype={float: torch.float64, complex: torch.complex128}.get(type(output)), device=device
        )
    if not isinstance(output, Tensor):
        return output
    if type(output).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise Failed(f"an output is a {type(output).__name__}, and not a tensor with values of its own")
    if type(output) is not Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            output = output.as_subclass(Tensor)
    if output.device.type != device:
        raise Failed(f"an output is on {output.device}, not on {device}")
    output = output.detach() if output.requires_grad else output
    if output.layout in _SPARSE:
        # Summing duplicate entries in the narrow dtype would add errors that the sparse tensor does not have.
        return output.to(widened(output.dtype)).to_dense().to(output.dtype)
    if output.is_nested or output.is_quantized or output.layout != torch.strided:
        kind = "nested" if output.is_nested else "quantized" if output.is_quantized else output.layout
        raise Failed(f"an output is a {kind} tensor")
    if output._is_zerotensor():
        return torch.zeros_like(output)
    last = output.storage_offset() + sum(
        (size - 1) * step for size, step in zip(output.shape, output.stride(), strict=True)
    )
    if output.numel() and (
        not torch._C._has_storage(output) or last * output.element_size() >= output.untyped_storage().nbytes()
    ):
        raise Failed("an output's elements lie outside its storage")
    return output
