"""Handing a draw on a device to the other workers, without the disk.

Eager's worker copies the draw's tensors into one block, on the GPU or else in the host's memory, and a small file says
where it is. Another worker copies them out and closes the block before its backend runs. So a stray write
cannot reach another worker's reference, and eager's death cannot take memory from under a running backend.
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from difftest.results.records import WAYS, Way
from difftest.worker.tensor_files import bytes_of, load, put_together, save, side_by_side, taken_apart

# The block, a worker's copy of it, and about as much for that worker's backend and verdict.
_COPIES = 3
_NO_COUNTER = b"/difftest-counts-no-readers"


class NotShared(Exception):
    """The block cannot be read: its owner has died, or the machine does not allow it."""


@dataclass(frozen=True)
class _Shared:
    way: Way
    address: Any
    size: int
    checksum: int
    text: bytes
    places: list[tuple[slice, torch.device]]


def _checksum(block: Tensor) -> int:
    """It also waits for the device to finish with the block."""
    return int(block.view(torch.int64).sum())


def _on_gpu(size: int, scratch: Path) -> tuple[Tensor, Any]:
    """By CUDA IPC, with the calls that `torch.multiprocessing` makes."""
    block = torch.empty(size, dtype=torch.uint8, device="cuda")
    *memory, counter, slot, event, _ = block.untyped_storage()._share_cuda_()
    # torch frees shared memory only if exactly one reader has closed it. Here the coordinator knows when all have, so
    # the count is settled now, and readers get the name of no counter, which torch takes for an owner that has exited.
    UntypedStorage._release_ipc_counter_cuda(counter, slot)
    name = counter.decode().lstrip("/")
    # A worker ends by being killed, so torch never removes its file of counters. The janitor follows this link.
    with contextlib.suppress(FileExistsError):
        (scratch / name).symlink_to(Path("/dev/shm", name))
    return block, (*memory, _NO_COUNTER, 0, event, False)


def _on_host(size: int, held: contextlib.ExitStack) -> tuple[Tensor, Any]:
    """Unlike /dev/shm, this memory has no small limit in a container, and goes with its process."""
    descriptor = os.memfd_create("difftest-draw")
    held.callback(os.close, descriptor)
    os.ftruncate(descriptor, size)
    address = f"/proc/{os.getpid()}/fd/{descriptor}"
    return torch.from_file(address, shared=True, size=size, dtype=torch.uint8), address


def _opened(shared: _Shared) -> Tensor:
    if shared.way == "host":
        return torch.from_file(shared.address, shared=False, size=shared.size, dtype=torch.uint8)
    torch.cuda.init()
    return bytes_of(UntypedStorage._new_shared_cuda(*shared.address))


class Sharer:
    """Holds one draw at a time."""

    def __init__(self) -> None:
        self._block: Tensor | None = None
        self._held = contextlib.ExitStack()

    def release(self) -> None:
        self._block = None
        self._held.close()

    def share(self, value: Any, path: Path, best: Way, room: int | None = None) -> None:
        """In the first way, from `best` on, that works here. `room` is the device's free memory."""
        self.release()
        if best == "file":
            return save(value, path)
        text, storages = taken_apart(value)
        places, size = side_by_side(storages)
        size = max(size, 8)
        for way in WAYS[WAYS.index(best) : -1] if room is None or _COPIES * size <= room else ():
            try:
                block, address = _on_gpu(size, path.parent) if way == "gpu" else _on_host(size, self._held)
            # A torch without CUDA asserts, and some builds of Python lack `memfd_create`.
            except (RuntimeError, OSError, AssertionError, AttributeError):
                continue
            for place, storage in zip(places, storages, strict=True):
                block[place].copy_(bytes_of(storage))
            self._block, where = block, [(at, storage.device) for at, storage in zip(places, storages, strict=True)]
            return save(_Shared(way, address, size, _checksum(block), text, where), path)
        return save(value, path)


def receive(path: Path) -> tuple[Any, Way]:
    """This process's own copy of what was shared, and how it came. From a file, its tensors are on the CPU."""
    shared = load(path)
    if not isinstance(shared, _Shared):
        return shared, "file"
    try:
        block = _opened(shared)
        storages = [block[place].to(device, copy=True).untyped_storage() for place, device in shared.places]
        is_whole = _checksum(block) == shared.checksum
    except RuntimeError as error:
        raise NotShared(str(error)) from None
    if not is_whole:
        raise NotShared("the memory has changed")
    return put_together(shared.text, storages), shared.way
