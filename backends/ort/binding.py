"""Moving torch tensors into and out of a session by I/O binding, alike on every device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnxruntime
import torch
from onnx import TensorProto
from torch import Tensor

from .errors import ExportError, SessionError, blamed_on
from .export import input_name

CHANGES_AN_INPUT = "the exported model turns an input"
_ONNX_TYPES: dict[torch.dtype, int] = {
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float8_e4m3fn: TensorProto.FLOAT8E4M3FN,
    torch.float8_e5m2: TensorProto.FLOAT8E5M2,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.uint8: TensorProto.UINT8,
    torch.uint16: TensorProto.UINT16,
    torch.uint32: TensorProto.UINT32,
    torch.uint64: TensorProto.UINT64,
    torch.bool: TensorProto.BOOL,
}
_TORCH_TYPES = {number: dtype for dtype, number in _ONNX_TYPES.items()}


class Bound(NamedTuple):
    binding: onnxruntime.IOBinding
    buffers: list[Tensor]
    """The binding holds bare pointers to these."""


@dataclass(frozen=True)
class Binder:
    session: onnxruntime.InferenceSession
    device: torch.device
    complex_outputs: Sequence[bool]
    written: Sequence[int]
    """The inputs whose final contents are the model's last outputs."""

    def load(self, inputs: Sequence[Tensor]) -> Bound:
        bound = Bound(self.session.io_binding(), [])
        place = self.device.type, self.device.index or 0
        wanted = {argument.name for argument in self.session.get_inputs()}
        for position, tensor in enumerate(inputs):
            if (name := input_name(position)) not in wanted:
                continue
            real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            # An empty tensor has a null pointer, which cannot be bound.
            buffer = torch.empty(max(real.numel(), 1), dtype=real.dtype, device=self.device)
            buffer[: real.numel()].view(real.shape).copy_(real)
            bound.buffers.append(buffer)
            bound.binding.bind_input(name, *place, _ONNX_TYPES[real.dtype], list(real.shape), buffer.data_ptr())
        # ONNX Runtime allocates the outputs, so a shape that is wrong, or depends on the data, comes back as it is.
        for output in self.session.get_outputs():
            bound.binding.bind_output(output.name, *place)
        self._wait_for_torch()
        return bound

    def run(self, bound: Bound) -> Bound:
        try:
            self.session.run_with_iobinding(bound.binding)
            bound.binding.synchronize_outputs()
        except Exception:
            # Entered only now, because this method is timed.
            with blamed_on("ONNX Runtime", SessionError):
                raise
        return bound

    def fetch(self, bound: Bound, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = with_complex([self._to_torch(value) for value in bound.binding.get_outputs()], self.complex_outputs)
        outputs = deliver(results, self.written, inputs)
        self._wait_for_torch()
        return outputs

    def _to_torch(self, value: onnxruntime.OrtValue) -> Tensor:
        if not value.is_tensor():
            raise ExportError(f"the exported model returns a {value.data_type()} in place of a tensor")
        tensor = torch.empty(value.shape(), dtype=_TORCH_TYPES[value.element_type()], device=self.device)
        if tensor.numel() and tensor.is_floating_point() and tensor.itemsize == 1:
            # Older releases of ONNX Runtime cannot pass 8-bit floats by DLPack.
            memory = torch._C._construct_storage_from_data_pointer(value.data_ptr(), tensor.device, tensor.nbytes)
            tensor.copy_(tensor.new_empty(0).set_(memory).view(tensor.shape))
        elif tensor.numel():
            # A copy, since the next run reuses the memory. It also undoes DLPack's passing of bool as uint8.
            tensor.copy_(torch.from_dlpack(value._ortvalue.to_dlpack()))
        return tensor

    def _wait_for_torch(self) -> None:
        """ONNX Runtime's stream does not wait for torch's."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def with_complex(results: Sequence[Tensor], complex_outputs: Sequence[bool]) -> list[Tensor]:
    """A model's results, with the pairs of reals that stand for complex numbers joined."""
    if len(results) != len(complex_outputs):
        raise ExportError(f"the exported model has {len(results)} outputs, not {len(complex_outputs)}")
    return [
        torch.view_as_complex(tensor)
        if is_complex and tensor.is_floating_point() and tensor.shape[-1:] == (2,)
        else tensor
        for tensor, is_complex in zip(results, complex_outputs, strict=True)
    ]


def deliver(results: Sequence[Tensor], written: Sequence[int], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Copy the last results into the written inputs, and return the others."""
    count = len(results) - len(written)
    for position, contents in zip(written, results[count:], strict=True):
        _write_back(inputs[position], contents)
    return list(results[:count])


def _write_back(tensor: Tensor, contents: Tensor) -> None:
    if (contents.shape, contents.dtype) != (tensor.shape, tensor.dtype):
        raise ExportError(
            f"{CHANGES_AN_INPUT} of {tensor.dtype} {list(tensor.shape)} into {contents.dtype} {list(contents.shape)}"
        )
    # `copy_` refuses a destination with stride 0, although `fill_` writes to one.
    once = tuple(slice(None) if step else slice(1) for step in tensor.stride())
    tensor[once].copy_(contents[once])
