"""Objects that hold tensors, passed between a run's processes as files and mapped, not read.

Unlike `torch.save`, this keeps tensors of different dtypes that share a storage.
"""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64
_LENGTH_BYTES = 8


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _bytes_of(storage: torch.UntypedStorage) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().numpy()


def save(value: Any, path: Path) -> None:
    try:
        _save(value, path)
    except OSError as error:
        error.filename = str(path)  # a failed write does not name its file
        raise


def _save(value: Any, path: Path) -> None:
    """The storages come first, then the pickle, then its length."""
    path.unlink(missing_ok=True)  # another process may still have the last one mapped
    starts: dict[int, int] = {}
    with path.open("wb") as file:

        class Pickler(pickle.Pickler):
            def persistent_id(self, item: Any) -> Any:
                if not isinstance(item, Tensor):
                    return None
                storage = item.untyped_storage()
                if storage._cdata not in starts:
                    starts[storage._cdata] = file.seek(_padded(file.tell()))
                    file.write(_bytes_of(storage))
                layout = (item.storage_offset(), tuple(item.shape), item.stride())
                return (
                    storage._cdata,
                    starts[storage._cdata],
                    storage.nbytes(),
                    item.dtype,
                    layout,
                    item.is_conj(),
                    item.is_neg(),
                )

        text = io.BytesIO()
        Pickler(text, pickle.HIGHEST_PROTOCOL).dump(value)
        file.write(text.getvalue() + text.tell().to_bytes(_LENGTH_BYTES))


def load(path: Path) -> Any:
    """With its tensors on the CPU. The file is this run's own, in a folder that only its user can open."""
    whole: Any = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=path.stat().st_size)
    data = _bytes_of(whole)
    length = int.from_bytes(data[-_LENGTH_BYTES:].tobytes())
    storages: dict[int, torch.UntypedStorage] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Tensor:
            # Empty storages can start at the same place, so each has an identity of its own.
            identity, start, size, dtype, layout, is_conj, is_neg = key
            if identity not in storages:
                storages[identity] = whole[start : start + size]
            tensor = torch.empty(0, dtype=dtype).set_(storages[identity], *layout)
            tensor = tensor.conj() if is_conj else tensor
            return tensor._neg_view() if is_neg else tensor

    return Unpickler(io.BytesIO(data[-_LENGTH_BYTES - length : -_LENGTH_BYTES].tobytes())).load()
