"""Where the caches live, and how large they may grow."""

import os
import re
import tempfile
from pathlib import Path

from difftest.errors import UsageError

_DEFAULT_SIZE = "4G"
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def cache_folder() -> Path:
    if given := os.environ.get("DIFFTEST_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(given)))
    bases = (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache"))
    if base := next(filter(os.path.isabs, bases), None):
        return Path(base) / "difftest"
    return Path(tempfile.gettempdir()) / f"difftest-cache-{os.getuid()}"


def _bound() -> int:
    text = os.environ.get("DIFFTEST_CACHE_SIZE") or _DEFAULT_SIZE
    match = re.fullmatch(r"(\d+\.?\d*)\s*([KMGT]?)(?:I?B)?", text.strip().upper())
    if match is None:
        raise UsageError(f"DIFFTEST_CACHE_SIZE takes a size such as 500M or 4G, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def results_bound() -> int:
    """In bytes. A result is far smaller than a compiled kernel, so the kernels get most of the room."""
    return _bound() // 8


def kernels_bound() -> int:
    return _bound() - results_bound()
