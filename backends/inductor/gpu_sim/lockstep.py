"""Many programs of a grid at once: every value has a first axis for the programs, of length 1 if they all agree."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterOptions, TensorHandle, _get_np_dtype

from difftest.backend import Failed, SimulatedRun

from .arithmetic import Arithmetic, numbers, rounded
from .memory import Memory

_ATOMICS: dict[Any, Callable[..., Any]] = {
    ir.ATOMIC_OP.ADD: np.add,
    ir.ATOMIC_OP.FADD: np.add,
    ir.ATOMIC_OP.MIN: np.minimum,
    ir.ATOMIC_OP.UMIN: np.minimum,
    ir.ATOMIC_OP.MAX: np.maximum,
    ir.ATOMIC_OP.UMAX: np.maximum,
    ir.ATOMIC_OP.AND: np.bitwise_and,
    ir.ATOMIC_OP.OR: np.bitwise_or,
    ir.ATOMIC_OP.XOR: np.bitwise_xor,
    ir.ATOMIC_OP.XCHG: lambda old, new: new,
}


class Diverged(Exception):
    """The programs cannot go on in step. Neighbours that have the same of these values can."""

    def __init__(self, values: np.ndarray) -> None:
        self.starts = 1 + np.flatnonzero(values[1:] != values[:-1])


def _like(handle: TensorHandle, data: np.ndarray) -> TensorHandle:
    return TensorHandle(data, handle.dtype.scalar)


class Lockstep(Arithmetic):
    def __init__(self, run: SimulatedRun, memory: Memory, grid: Sequence[int]) -> None:
        super().__init__(run)
        # As Inductor compiles: with its assertions, and without Triton's checks of overflow.
        self.options = InterpreterOptions(debug=True, sanitize_overflow=False)
        self.grid_dim, self._memory = tuple(grid), memory
        self.programs = np.arange(0)
        """The numbers of those that are running. The grid's first axis changes fastest."""

    def create_get_program_id(self, axis: int) -> TensorHandle:
        ids = np.unravel_index(self.programs, self.grid_dim, order="F")[axis].astype(np.int32)
        return TensorHandle(ids if self.grid_dim[axis] > 1 else ids[:1], tl.int32)

    def create_make_range(self, dtype: tl.dtype, start: int, stop: int) -> TensorHandle:
        return TensorHandle(np.arange(start, stop, dtype=np.int32)[None], tl.int32)

    def create_splat(self, dtype: tl.block_type, scalar: TensorHandle) -> TensorHandle:
        return self.create_broadcast(self.create_reshape(scalar, [1] * len(dtype.shape)), dtype.shape)

    def create_unsplat(self, block: TensorHandle) -> TensorHandle:
        return self.create_reshape(block, [])

    def create_broadcast(self, block: TensorHandle, shape: Sequence[int]) -> TensorHandle:
        return _like(block, np.broadcast_to(block.data, (len(block.data), *map(int, shape))))

    def create_reshape(self, block: TensorHandle, shape: Sequence[int], *_: Any) -> TensorHandle:
        return _like(block, block.data.reshape(len(block.data), *map(int, shape)))

    def create_expand_dims(self, block: TensorHandle, axis: int) -> TensorHandle:
        return _like(block, np.expand_dims(block.data, axis + 1))

    def create_trans(self, block: TensorHandle, order: Sequence[int]) -> TensorHandle:
        return _like(block, block.data.transpose(0, *(axis + 1 for axis in order)))

    def create_join(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return _like(left, np.stack(np.broadcast_arrays(left.data, right.data), -1))

    def create_cat(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return _like(left, np.concatenate(np.broadcast_arrays(left.data, right.data), 1))

    def create_gather(self, block: TensorHandle, indices: TensorHandle, axis: int) -> TensorHandle:
        return _like(block, np.take_along_axis(block.data, indices.data, axis + 1))

    def create_dot(self, a: TensorHandle, b: TensorHandle, start: TensorHandle, *_: Any) -> TensorHandle:
        return rounded(np.matmul(numbers(a), numbers(b), dtype=start.data.dtype) + start.data, start.dtype)

    def create_assert(self, condition: TensorHandle, message: str) -> None:
        if not condition.data.all():
            raise Failed(f"an assertion in a kernel failed: {message}")

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, other: TensorHandle | None, *_: Any
    ) -> TensorHandle:
        dtype = pointers.get_element_ty()
        stored = _get_np_dtype(dtype)
        addresses, active, rest = np.broadcast_arrays(pointers.data, mask.data, 0 if other is None else other.data)
        if active.all():
            elements, indices = self._memory.locate(addresses, stored, writes=False)
            return TensorHandle(elements[indices], dtype)
        loaded = rest.astype(stored)
        if active.any():
            elements, indices = self._memory.locate(addresses[active], stored, writes=False)
            loaded[active] = elements[indices]
        return TensorHandle(loaded, dtype)

    def create_masked_store(self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *_: Any) -> None:
        addresses, values, active = np.broadcast_arrays(pointers.data, value.data, mask.data)
        if active.any():
            elements, indices = self._memory.locate(addresses[active], values.dtype, writes=True)
            elements[indices] = values[active]

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *_: Any
    ) -> TensorHandle:
        """Of those at one address, each sees the ones before it."""
        each = self.programs.reshape(-1, *[1] * (value.data.ndim - 1))
        addresses, values, active = np.broadcast_arrays(pointers.data, value.data, mask.data, each)[:3]
        if values.ndim == 1 and len(self.programs) > 1:  # programs talk to one another through scalars
            raise Diverged(self.programs)
        found, values = np.zeros_like(values), values[active]
        if values.size:
            elements, indices = self._memory.locate(addresses[active], values.dtype, writes=True)
            order, old = np.argsort(indices, kind="stable"), np.empty_like(values)
            turns = np.arange(len(order)) - np.searchsorted(indices[order], indices[order])
            for now in np.split(order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1]):
                old[now] = elements[indices[now]]
                new = _ATOMICS[op](numbers(_like(value, old[now])), numbers(_like(value, values[now])))
                elements[indices[now]] = rounded(new, value.dtype).data
            found[active] = old
        return _like(value, found)

    def create_atomic_cas(self, *_: Any) -> TensorHandle:
        raise NotImplementedError("compare-and-swap")
