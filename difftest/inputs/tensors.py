"""Tensors with exact strides: building them, copying them, and carrying a layout over to a new shape."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from difftest.aten import TORCH_DTYPES
from difftest.aten.dtypes import workable
from difftest.program import TensorSpec

# A gap keeps its kind, but is at most this many times the data between two gaps.
_WIDEST_GAP = 3
CHUNK = 2**19
Index = tuple[slice, ...]


def chunks(shape: Sequence[int], limit: int = CHUNK) -> Iterator[Index]:
    """Blocks of at most `limit` elements that cover the shape in row-major order."""
    if math.prod(shape) <= limit:
        yield from [tuple(slice(0, size) for size in shape)] if math.prod(shape) else []
        return
    inner = math.prod(shape[1:])
    step = max(1, limit // inner)
    for start in range(0, shape[0], step):
        for rest in chunks(shape[1:], limit):
            yield (slice(start, min(start + step, shape[0])), *rest)


def restride(spec: TensorSpec, shape: Sequence[int]) -> TensorSpec:
    """The same layout at another shape: the order of dimensions in memory, strides of 0, gaps and overlaps."""
    if spec.stride is None or tuple(shape) == spec.shape:
        return replace(spec, shape=tuple(shape))
    return with_narrow_gaps(spec, shape)


def with_narrow_gaps(spec: TensorSpec, shape: Sequence[int]) -> TensorSpec:
    strides = list(spec.strides)
    old_extent = new_extent = 1
    for dim in sorted(range(len(shape)), key=lambda dim: (spec.strides[dim], spec.shape[dim] > 1)):
        old = spec.strides[dim]
        if old < old_extent:
            strides[dim] = min(old, new_extent)
        else:
            whole, rest = divmod(old, old_extent)
            strides[dim] = new_extent * min(whole, 1 + _WIDEST_GAP) + min(rest, new_extent)
        if old and spec.shape[dim] > 1:
            old_extent = max(old_extent, old * spec.shape[dim])
            new_extent = max(new_extent, strides[dim] * shape[dim])
    return replace(spec, shape=tuple(shape), stride=tuple(strides))


def storage_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's whole storage, gaps included, as one flat tensor."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def copy_of(
    tensor: torch.Tensor, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A copy with the same strides and offset, and the same bits in its gaps."""
    storage = storage_of(tensor).to(device=device, dtype=dtype, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def copies(
    tensors: Sequence[torch.Tensor],
    device: torch.device | str | None = None,
    convert: Callable[[torch.dtype], torch.dtype] = lambda dtype: dtype,
) -> list[torch.Tensor]:
    """As `copy_of` each, but tensors that share memory have copies that do."""
    storages: dict[int, torch.Tensor] = {}
    found = []
    for tensor in tensors:
        if (key := tensor.untyped_storage()._cdata) not in storages:
            storages[key] = storage_of(tensor).to(device=device, dtype=convert(tensor.dtype), copy=True)
        found.append(storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))
    return found


def share_memory(tensors: Sequence[torch.Tensor]) -> bool:
    return len({tensor.untyped_storage()._cdata for tensor in tensors}) < len(tensors)


def distinct(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with each dimension of stride 0 cut to one element."""
    return tensor[tuple(slice(0, 1) if step == 0 else slice(None) for step in tensor.stride())]


def allocate(specs: Mapping[str, TensorSpec], device: str = "cpu") -> dict[str, torch.Tensor]:
    """Tensors with the specs' layouts. Their gaps hold a pattern, so that reading or writing them shows."""
    storages = {}
    for name, spec in specs.items():
        if spec.shares is None:
            span = max([spec.span, *(other.span for other in specs.values() if other.shares == name)])
            storage = storages[name] = torch.empty(span, dtype=TORCH_DTYPES[spec.dtype], device=device)
            if spec.stride is not None or span > spec.numel:
                # An index that is read from a gap by mistake must be wrong, but not out of range.
                storage.fill_(77 if storage.is_floating_point() or storage.is_complex() else 0)
    return {name: storages[s.shares or name].as_strided(s.shape, s.strides, s.offset) for name, s in specs.items()}


def fill(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Copy in values of the tensor's shape. Where elements share memory, one of their values wins."""
    target = distinct(tensor)
    values = values[tuple(slice(0, size) for size in target.shape)]
    if not overlaps(target):
        target.copy_(values)
        return
    # A parallel copy into overlapping memory would not be repeatable.
    storage = storage_of(tensor)
    every = torch.arange(len(storage), device=storage.device)
    places = every.as_strided(target.shape, target.stride(), target.storage_offset()).flatten()
    last = torch.full_like(every, -1).scatter_reduce_(0, places, torch.arange(len(places), device=every.device), "amax")
    wide = storage.to(workable(storage.dtype))
    wide[last >= 0] = values.to(storage.device).flatten()[last[last >= 0]].to(wide.dtype)
    storage.copy_(wide)


def overlaps(tensor: torch.Tensor) -> bool:
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return tensor.numel() > 0
        reach += step * (size - 1)
    return False
