"""The threads that feed lanes, and how a budget ends them."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, Self, TypeVar

from difftest.processes.nursery import Stopped

Item = TypeVar("Item")
# Most cases that are running at the deadline end within this many seconds.
_GRACE = 5.0
# For a thread to notice that its workers are gone. One that waits for another's verdicts never will.
_UNWINDING = 2.0


def in_threads(tasks: Sequence[Callable[[], None]], deadline: float | None, stop: Callable[[], None]) -> None:
    """Give each task a thread, and wait for them all, or for the first exception.

    Shortly after `deadline`, a time on the monotonic clock, `stop` is called. It should make the tasks raise `Stopped`.
    """
    ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    running = len(tasks)

    def guarded(task: Callable[[], None]) -> None:
        try:
            task()
        except BaseException as error:
            ended.put(None if isinstance(error, Stopped) else error)
        else:
            ended.put(None)

    def wait(until: float | None) -> None:
        nonlocal running
        while running:
            left = None if until is None else min(max(0, until - time.monotonic()), threading.TIMEOUT_MAX)
            try:
                error = ended.get(timeout=left)
            except queue.Empty:
                return
            running -= 1
            if error is not None:
                raise error

    for task in tasks:
        threading.Thread(target=guarded, args=(task,), daemon=True).start()
    wait(None if deadline is None else max(deadline, time.monotonic()) + _GRACE)
    if running:
        stop()
        wait(time.monotonic() + _UNWINDING)


class Feed(Generic[Item]):
    """Hands each case to one of several threads, and none after `deadline`, a time on the monotonic clock."""

    def __init__(self, cases: Iterable[Item], deadline: float | None) -> None:
        self._pending, self._deadline, self._mutex = iter(cases), deadline, threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise StopIteration
        with self._mutex:
            return next(self._pending)
