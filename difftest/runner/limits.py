"""What lanes share: quiet for timing, and the machine's memory."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import psutil

from difftest.processes.workers import Worker


class Quiet:
    """Any number of lanes may work at once, but one that times has the machine to itself."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._working = self._waiting = 0
        self._timing = False

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._timing and not self._waiting)
            self._working += 1
        try:
            yield
        finally:
            with self._changed:
                self._working -= 1
                self._changed.notify_all()

    @contextmanager
    def timing(self) -> Iterator[None]:
        with self._changed:
            self._waiting += 1
            self._changed.wait_for(lambda: not self._timing and not self._working)
            self._waiting -= 1
            self._timing = True
        try:
            yield
        finally:
            with self._changed:
                self._timing = False
                self._changed.notify_all()


def available_memory() -> int:
    """In bytes, within a container's limit if there is one."""
    available: int = psutil.virtual_memory().available
    for name in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        path = Path(name)
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            available = min(available, int(limit))
    return available


class Short(Exception):
    """A case needs more memory than can be had."""

    def __init__(self, free: int) -> None:
        self.free = free


class Memory:
    """Admits cases while their estimated needs fit."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self._free = capacity
        self._changed = threading.Condition()

    @contextmanager
    def admit(self, amount: int, workers: Mapping[str, Worker]) -> Iterator[None]:
        """For a case on those workers. Raises `Short` if it cannot have that much."""
        if amount > self.capacity:
            raise Short(self.capacity)
        with self.reserve(amount):
            yield

    @contextmanager
    def reserve(self, amount: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: amount <= self._free)
            self._free -= amount
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()
