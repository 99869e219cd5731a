"""The state of files and folders: by their metadata for the caches, and by their code for comparing runs."""

import functools
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from typing import Any

_CODE = re.compile(r"\.(py|so(\.[\d.]+)?|c|cc|cpp|cu|cuh|h|hpp|jinja)$")
_FINDABLE = re.compile(r"\.(py|pyc|pth|so(\.[\d.]+)?|dist-info|egg-info|egg-link)$")
_DERIVED = ("__pycache__", ".git")
# Hashing all of torch's libraries takes seconds. Their ends have the build's id and the sections' sizes.
_ENDS = 2**20


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _files(path: str, visited: set[tuple[int, int]]) -> Iterator[tuple[str, os.stat_result]]:
    try:
        status = os.stat(path)
        names = sorted(os.listdir(path)) if stat.S_ISDIR(status.st_mode) else None
    except OSError:
        return
    if names is None:
        yield path, status
    elif (status.st_dev, status.st_ino) not in visited:
        visited.add((status.st_dev, status.st_ino))
        for name in names:
            if name not in _DERIVED:
                yield from _files(f"{path}/{name}", visited)


def stamp(path: str) -> str:
    """Of a file, or a folder with all that is in it.

    It changes with any write or replacement, even one that keeps the size and puts the modification time back.
    """
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in _files(path, set())])


def findable(folder: str) -> list[tuple[str, str]]:
    """The names that an import or the dynamic loader could find there, and where their links lead."""
    try:
        with os.scandir(folder) as entries:
            return sorted(
                (entry.name, os.readlink(entry) if entry.is_symlink() else "")
                for entry in entries
                if _FINDABLE.search(entry.name) or os.path.exists(f"{entry.path}/__init__.py")
            )
    except OSError:
        return []


@functools.cache
def code_digest(path: str) -> str:
    """Of the code in a file or a folder. It is the same on any machine that has the same files."""
    total = hashlib.sha256()
    for name, status in _files(path, set()):
        if name == path or _CODE.search(name):
            with open(name, "rb") as file:
                total.update(os.fsencode(f"{name.removeprefix(path)} {status.st_size}") + file.read(_ENDS))
                file.seek(max(_ENDS, status.st_size - _ENDS))
                total.update(file.read())
    return total.hexdigest()[:12]
