"""The compilers' disk caches, in a folder of difftest's own so that they can be bounded and kept from going stale."""

import fcntl
import functools
import getpass
import importlib.util
import os
import re
import shutil
import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from difftest.cache.environment import toolchain
from difftest.cache.fingerprints import digest, stamp
from difftest.cache.folder import cache_folder

# Their keys know torch's Python code or JAX's version, but not a rebuilt library, nor a module that patches them.
_GRAPH_CACHES_OFF = {
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}
_NAME = "difftest-kernels-1"
_ELF_HEADER = struct.Struct("<5s35xQ10xHH2x")


def kernels_folder() -> Path:
    given = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not given:
        return cache_folder() / _NAME
    path = Path(os.path.abspath(given))
    return path.parent if path.parent.name == _NAME else path / _NAME


def _inductor_default() -> Path:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir()) / ("torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user))


def _lock(folder: Path) -> TextIO:
    return (folder / "lock").open("a")


def _alone(lock: TextIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _is_whole(library: Path) -> bool:
    """The table of sections comes last, so a linker that was killed leaves it out."""
    with library.open("rb") as file:
        head = file.read(_ELF_HEADER.size)
    if len(head) < _ELF_HEADER.size:
        return False
    magic, table, size, count = _ELF_HEADER.unpack(head)
    return bool(magic == b"\x7fELF\x02" and table + size * count <= library.stat().st_size)


def _claimed(folder: Path) -> TextIO:
    """A lock that keeps the folder from being trimmed. Raises `OSError` if it cannot be written to."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    lock = _lock(folder.parent)
    if _alone(lock) and sys.platform == "linux":
        for library in folder.glob("??/*.so"):
            with suppress(OSError):
                if not _is_whole(library):
                    library.unlink()
    with suppress(OSError):  # some network file systems have no locks
        fcntl.flock(lock, fcntl.LOCK_SH)
    return lock


@functools.cache
def use_kernel_cache() -> TextIO:
    """Point this process's compilers at the folder, before they are imported. The lock lasts as long as the process.

    Inductor knows a kernel by its source and flags, so each state of the headers and the compiler has a subfolder.
    """
    spec = importlib.util.find_spec("torch")
    torch = Path(spec.origin).parent if spec and spec.origin else None
    name = digest(toolchain(), [stamp(str(torch / part)) for part in ("include", "lib") if torch])[:16]
    try:
        lock = _claimed(folder := kernels_folder() / name)
    except OSError:
        lock = _claimed(folder := _inductor_default() / _NAME / name)
    os.environ.update(_GRAPH_CACHES_OFF, TORCHINDUCTOR_CACHE_DIR=str(folder), TRITON_CACHE_DIR=str(folder / "triton"))
    return lock


def _parts(folder: Path) -> list[tuple[float, int, Path]]:
    """What can be removed on its own, with its age and size, the oldest first."""
    parts = []
    for part in (*folder.glob("*/*"), *_inductor_default().glob("precompiled_headers/difftest-*")):
        found = []
        for path in [os.path.join(top, name) for top, _, names in os.walk(part) for name in names] or [str(part)]:
            with suppress(OSError):
                found.append(os.lstat(path))
        parts.append((max((s.st_mtime for s in found), default=0), sum(s.st_size for s in found), part))
    return sorted(parts)


def kernels_size() -> int:
    return sum(size for _, size, _ in _parts(kernels_folder()))


def trim_kernels(bound: int) -> bool:
    """Remove the oldest until the rest fit in `bound` bytes. False if a run is using them, or they are read-only."""
    folder = kernels_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _lock(folder) as lock:
            if not _alone(lock):
                return False
            parts = _parts(folder)
            total = sum(size for _, size, _ in parts)
            for _, size, part in parts:
                if bound and total <= bound:
                    break
                (shutil.rmtree if part.is_dir() and not part.is_symlink() else os.unlink)(part)
                total -= size
                with suppress(OSError):
                    part.parent.rmdir()
    except OSError:
        return False
    return True
