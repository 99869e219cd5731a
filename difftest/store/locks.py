"""One writer at a time for a run's folder."""

import fcntl
from pathlib import Path
from typing import TextIO

from difftest.errors import UsageError


def locked(folder: Path) -> TextIO:
    """Closing the file, or the end of the process, gives the folder up."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise UsageError(f"cannot write a run to {folder}: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise UsageError(f"another difftest is writing to {folder}") from None
    return lock
