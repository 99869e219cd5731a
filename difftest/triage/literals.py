"""Input tensors as Python source that gives back their exact bits, as briefly as their values allow."""

import base64
import textwrap
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from difftest.aten.dtypes import FP8
from difftest.aten.source import literal
from difftest.inputs.domains import is_inexact
from difftest.inputs.nans import bits_of, odd_nans
from difftest.inputs.tensors import storage_of
from difftest.program import TensorSpec
from difftest.triage.features import layout_traits
from difftest.triage.specimen import numbers, period

_LONGEST_LIST = 256
_MOST_EXCEPTIONS = 16
_WIDTH = 110


def wrapped(text: str) -> str:
    """A statement whose spaces are all inside brackets, once it is long."""
    return "\n".join(
        textwrap.wrap(text, _WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    )


class Writer:
    """Writes tensors for torch, or dense arrays for NumPy."""

    def __init__(self, arrays: str, device: str) -> None:
        self._is_torch, self._device = arrays == "torch", device
        self.imports: list[str] = []

    def _dtype(self, dtype: torch.dtype) -> str:
        name = str(dtype).removeprefix("torch.")
        if self._is_torch:
            return f"dtype=torch.{name}" + (f", device={self._device!r}" if self._device != "cpu" else "")
        if dtype in (torch.bfloat16, *FP8):
            self.imports.append("import ml_dtypes")
            return f"dtype=ml_dtypes.{name}"
        return f"dtype=np.{ {'bool': 'bool_', 'complex32': 'complex64'}.get(name, name) }"

    def tensors(self, specs: Mapping[str, TensorSpec], tensors: Sequence[Tensor]) -> list[str]:
        """For torch, those that share memory are views of one tensor."""
        owners = {spec.shares for spec in specs.values() if spec.shares and self._is_torch}
        lines = []
        for (name, spec), tensor in zip(specs.items(), tensors, strict=True):
            if (spec.shares or name) not in owners:
                lines += self.tensor(name, spec, tensor)
                continue
            memory = f"_{spec.shares or name}_memory"
            lines += [] if spec.shares else self._dense(memory, storage_of(tensor))
            lines.append(f"{name} = {memory}.as_strided({list(spec.shape)}, {spec.strides}, {spec.offset})")
        return lines

    def tensor(self, name: str, spec: TensorSpec, tensor: Tensor) -> list[str]:
        if not self._is_torch or (spec.stride is None and not spec.offset):
            return self._dense(name, tensor)
        if set(layout_traits(spec)) <= {"transposed"}:
            empty = f"torch.empty_strided({list(spec.shape)}, {spec.strides}, {self._dtype(tensor.dtype)})"
            return [*self._dense(name, tensor), f"{name} = {empty}.copy_({name})"]
        view = f"{name} = {name}.as_strided({list(spec.shape)}, {spec.strides}, {spec.offset})"
        return [*self._dense(name, storage_of(tensor)), view]

    def _dense(self, name: str, tensor: Tensor) -> list[str]:
        """`-nan` keeps its sign in f32 and f64. Any other NaN but the plain one is written as its bits."""
        if not is_inexact(tensor.dtype):
            return self._listed(name, tensor)
        parts = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        size = parts.element_size()
        # Libraries differ in the 8-bit NaN that they make of `nan`.
        odd = parts.float().isnan() if size == 1 else odd_nans(parts.abs() if size >= 4 else parts)
        places = odd.nonzero().tolist()
        if len(places) > _MOST_EXCEPTIONS or (places and tensor.is_complex()):
            return self._packed(name, tensor)
        unsigned = f"{'torch' if self._is_torch else 'np'}.uint{8 * size}"
        # Torch cannot store the upper half of u64.
        kind, wrap = ("torch.int64", " - 2**64") if unsigned == "torch.uint64" else (unsigned, "")
        return self._listed(name, tensor) + [
            f"{name}.view({kind}){place or '[()]'} = {bits % 256**size:#x}{wrap * (bits < 0)}  # a NaN's bits"
            for place, bits in zip(places, bits_of(parts)[odd].tolist(), strict=True)
        ]

    def _listed(self, name: str, tensor: Tensor) -> list[str]:
        module, make = ("torch", "torch.tensor") if self._is_torch else ("np", "np.array")
        shape, dtype, count = list(tensor.shape), self._dtype(tensor.dtype), tensor.numel()
        if not count:
            return [f"{name} = {module}.zeros({shape}, {dtype})"]
        values = numbers(tensor)
        reshape = "" if len(shape) == 1 else f".reshape({shape})"
        if count <= 16:
            return [wrapped(f"{name} = {make}({literal(_nested(values, shape))}, {dtype})")]
        if len(cycle := period(values)) < count:
            whole = f"{literal(cycle)} * {-(-count // len(cycle))}"
            whole = f"({whole})[:{count}]" if count % len(cycle) else whole
            return [wrapped(f"{name} = {make}({whole}, {dtype}){reshape}")]
        texts = list(map(literal, values))
        usual, times = Counter(texts).most_common(1)[0]
        if count - times <= _MOST_EXCEPTIONS and count > 4 * (count - times):
            lines = [f"{name} = {module}.full([{count}], {usual}, {dtype})"]
            lines += [f"{name}[{at}] = {text}" for at, text in enumerate(texts) if text != usual]
            return lines + [f"{name} = {name}{reshape}"] * bool(reshape)
        if count <= _LONGEST_LIST:
            return [wrapped(f"{name} = {make}({literal(values)}, {dtype}){reshape}")]
        return self._packed(name, tensor)

    def _packed(self, name: str, tensor: Tensor) -> list[str]:
        self.imports += ["import base64", "import zlib"]
        tensor = tensor.to(torch.complex64) if tensor.dtype == torch.complex32 and not self._is_torch else tensor
        data = base64.b64encode(zlib.compress(tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()))
        text = "\n".join(textwrap.wrap(data.decode(), _WIDTH))
        dtype = self._dtype(tensor.dtype).split(",")[0]
        read = f"{'torch' if self._is_torch else 'np'}.frombuffer({name}, {dtype}).reshape({list(tensor.shape)})"
        move = f".to({self._device!r}, copy=True)" if self._is_torch else ""
        return [f'{name} = bytearray(zlib.decompress(base64.b64decode("""\n{text}\n""")))', f"{name} = {read}{move}"]


def _nested(values: list[Any], shape: list[int]) -> Any:
    if not shape:
        return values[0]
    step = len(values) // shape[0]
    return [_nested(values[start : start + step], shape[1:]) for start in range(0, len(values), step)]
