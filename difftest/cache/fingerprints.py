"""The state of files, packages and search paths, read from their metadata: hashing torch's libraries takes seconds."""

import functools
import hashlib
import importlib.util
import json
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from difftest import __version__

_CODE = re.compile(r"\.(py|so(\.[\d.]+)?|c|cc|cpp|cu|cuh|h|hpp|jinja)$")
_FINDABLE = re.compile(r"\.(py|pyc|pth|so(\.[\d.]+)?|dist-info|egg-info|egg-link)$")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Stamp:
    exact: str
    """Changes with any write or replacement, even one that keeps the size and puts the modification time back."""
    code: str | None
    """Covers only code, and survives a move to another machine with the same files. None if there is no code."""
    changed_ns: int
    """When it last changed."""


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
            if name != "__pycache__" and not name.startswith("."):
                yield from _files(f"{path}/{name}", visited)


def _findable(folder: str) -> list[tuple[str, str]]:
    """What an import or the dynamic loader could find there, and where its links lead."""
    try:
        with os.scandir(folder) as entries:
            return sorted(
                (entry.name, os.readlink(entry) if entry.is_symlink() else "")
                for entry in entries
                if _FINDABLE.search(entry.name) or os.path.exists(f"{entry.path}/__init__.py")
            )
    except OSError:
        return []


def stamp(name: str) -> Stamp:
    """Of a file, or a folder with all that is in it. With a final slash, only of the names that a folder offers."""
    if name.endswith("/"):
        return Stamp(digest(_findable(name)), None, 0)
    files = list(_files(name, set()))
    code = [(path, status.st_size, status.st_mtime_ns) for path, status in files if _CODE.search(path)]
    exact = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for path, s in files]
    return Stamp(digest(exact), digest(code) if code else None, max((s.st_ctime_ns for _, s in files), default=0))


@functools.cache
def _package(folder: str) -> str | None:
    if folder == os.path.dirname(folder) or not os.path.exists(f"{folder}/__init__.py"):
        return None
    return _package(os.path.dirname(folder)) or folder


def package_of(path: str) -> str:
    """The outermost package that holds the file, or else the file. A package has headers, templates and data too."""
    folder = os.path.dirname(path)
    return _package(folder) or _package(os.path.dirname(folder)) or path


@functools.cache
def own_packages() -> list[Path]:
    specs = map(importlib.util.find_spec, ("difftest", "difftest_backends"))
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def build() -> str:
    """difftest's version, with a hash of its code and of its adapters', which tells edited checkouts apart."""
    digest = hashlib.sha256()
    for package in own_packages():
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:10]}"
