"""The memory of one launch. A pointer tells which argument it came from, so it cannot stray into a neighbour unseen."""

import ctypes
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from difftest.backend import OutOfBounds

# Each argument has an address space of this size, and its storage starts in the middle.
_SPACE = 2**48


def bytes_of(tensor: Tensor) -> np.ndarray:
    """Those of its whole storage. `Tensor.numpy` would forbid the storage to be resized from then on."""
    storage = tensor.untyped_storage()
    return np.asarray((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()))


@dataclass
class _Allocation:
    name: str
    data: np.ndarray


class Memory:
    def __init__(self, kernel: str) -> None:
        self._kernel = kernel
        self._allocations: list[_Allocation] = []
        self._overwritten: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def pointer(self, name: str, tensor: Tensor) -> int:
        self._allocations.append(_Allocation(name, bytes_of(tensor)))
        return len(self._allocations) * _SPACE - _SPACE // 2 + int(tensor.storage_offset()) * tensor.itemsize

    def locate(self, pointers: np.ndarray, dtype: np.dtype, writes: bool) -> tuple[np.ndarray, np.ndarray]:
        """The elements of the allocation, and the index of each pointer among them."""
        addresses = pointers.astype(np.int64)
        number = min(max(int(addresses.flat[0]) // _SPACE, 0), len(self._allocations) - 1)
        allocation, size = self._allocations[number], dtype.itemsize
        indices = (addresses - (number * _SPACE + _SPACE // 2)) >> (size.bit_length() - 1)
        elements = allocation.data[: len(allocation.data) // size * size].view(dtype)
        low, high = int(indices.min()), int(indices.max())
        if low < 0 or high >= len(elements):
            raise OutOfBounds(
                f"the kernel {self._kernel} {'stores to' if writes else 'loads'} element {low if low < 0 else high:,} "
                f"of {allocation.name}, whose memory has {len(elements):,}"
            )
        if writes:
            self._overwritten.append((elements, indices, elements[indices]))
        return elements, indices

    def commit(self) -> None:
        self._overwritten.clear()

    def undo(self) -> None:
        """Take back the stores since the last commit."""
        while self._overwritten:
            elements, indices, old = self._overwritten.pop()
            elements[indices] = old
