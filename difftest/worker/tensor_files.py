"""Objects that hold tensors, passed between a run's processes as files and mapped, not read.

Unlike `torch.save`, this keeps tensors of different dtypes that share a storage.
"""

import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_ALIGNMENT = 64
_LENGTH_BYTES = 8


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def side_by_side(storages: Sequence[UntypedStorage]) -> tuple[list[slice], int]:
    """An aligned place for each in one block of memory, and the block's size."""
    places, end = [], 0
    for storage in storages:
        places.append(slice(end, end + storage.nbytes()))
        end += -(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT
    return places, end


def taken_apart(value: Any) -> tuple[bytes, list[UntypedStorage]]:
    """A pickle of all but the tensors' memory, and that memory."""
    storages: dict[int, tuple[int, UntypedStorage]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if not isinstance(item, Tensor):
                return None
            storage = item.untyped_storage()
            number, _ = storages.setdefault(storage._cdata, (len(storages), storage))
            layout = (item.storage_offset(), tuple(item.shape), item.stride())
            return number, item.dtype, layout, item.is_conj(), item.is_neg()

    Pickler(text := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    found = [storage for _, storage in storages.values()]
    storages.clear()  # a class lives until the collector runs, and would keep them
    return text.getvalue(), found


class _Unpickler(pickle.Unpickler):
    storages: Sequence[UntypedStorage]

    def persistent_load(self, key: Any) -> Tensor:
        number, dtype, layout, is_conj, is_neg = key
        storage = self.storages[number]
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
        tensor = tensor.conj() if is_conj else tensor
        return tensor._neg_view() if is_neg else tensor


def put_together(text: bytes, storages: Sequence[UntypedStorage]) -> Any:
    unpickler = _Unpickler(io.BytesIO(text))
    unpickler.storages = storages
    return unpickler.load()


def save(value: Any, path: Path) -> None:
    """The storages come first, then the pickle, then its length."""
    text, storages = taken_apart(value)
    places, end = side_by_side(storages)
    index = pickle.dumps((text, places))
    try:
        path.unlink(missing_ok=True)  # another process may still have the last one mapped
        with path.open("wb") as file:
            for place, storage in zip(places, storages, strict=True):
                file.seek(place.start)
                file.write(bytes_of(storage).cpu().numpy().data)
            file.seek(end)
            file.write(index + len(index).to_bytes(_LENGTH_BYTES))
    except OSError as error:
        error.filename = str(path)  # a failed write does not name its file
        raise


def load(path: Path) -> Any:
    """With its tensors on the CPU. The file is this run's own, in a folder that only its user can open."""
    whole: Any = UntypedStorage.from_file(str(path), shared=False, nbytes=path.stat().st_size)
    data = bytes_of(whole).numpy()
    length = int.from_bytes(data[-_LENGTH_BYTES:].tobytes())
    text, places = pickle.loads(data[-_LENGTH_BYTES - length : -_LENGTH_BYTES].tobytes())
    return put_together(text, [whole[place] for place in places])
