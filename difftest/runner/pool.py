"""The lanes of a run, and the threads that feed them cases."""

import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Self

from difftest.errors import UsageError
from difftest.program import Program
from difftest.runner.gates import Memory, Quiet, available_memory
from difftest.runner.lane import Lane, Sink
from difftest.runner.messages import Hello, WorkerLost
from difftest.runner.processes import LocalWorker, Nursery, ProcessWorker, Stopped, Worker
from difftest.runner.settings import EAGER, BackendSpec, Settings

_WORKER_BYTES = 2**29
# Starting a lane costs about as much as this many cases.
_CASES_PER_LANE = 12


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def greet(worker: Worker) -> Hello:
    try:
        return worker.start()
    except WorkerLost as lost:
        return Hello(problem=str(lost))


class Pool:
    """Warm workers. Leaving the `with` block ends them all."""

    def __init__(self, specs: Sequence[BackendSpec], settings: Settings) -> None:
        self.settings = settings
        self.hellos: dict[str, Hello] = {}
        self.left_out: dict[str, str] = {}
        """Backends that nobody asked for by name and that are not installed, with the reason."""
        self.nursery = Nursery()
        self._first = {spec.label: self.worker(spec) for spec in specs}
        self._lanes: list[Lane] = []
        self._quiet = Quiet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()
        for workers in [self._first, *(lane.workers for lane in self._lanes)] if error is None else []:
            for worker in workers.values():
                worker.stop()

    def close(self) -> None:
        """Kill every worker now."""
        self.nursery.close()

    def worker(self, spec: BackendSpec) -> Worker:
        if self.settings.in_process:
            return LocalWorker(spec, self.settings)
        return ProcessWorker(spec, self.settings, self.nursery)

    def greet_all(self) -> dict[str, Hello]:
        """Start each backend, and return what it says, be that a problem."""
        if self.settings.in_process:
            return {label: greet(worker) for label, worker in self._first.items()}
        threads = ThreadPoolExecutor(len(self._first))
        try:
            return dict(zip(self._first, threads.map(greet, self._first.values()), strict=True))
        finally:
            threads.shutdown(wait=False)

    def _require(self, label: str, hello: Hello) -> None:
        if hello.problem is not None:
            raise UsageError(f"the backend {label} cannot run: {hello.problem}")

    def start(self) -> None:
        """Raise `UsageError` unless every backend that was asked for can run."""
        for label, hello in self.greet_all().items():
            if hello.not_installed and self._first[label].spec.optional:
                self.left_out[label] = str(hello.problem)
                self._first.pop(label).stop()
            else:
                self._require(label, hello)
                self.hellos[label] = hello
        self._memory = Memory(int(0.8 * available_memory()))

    def problems(self, programs: Sequence[Program]) -> list[str | None]:
        """For each program, why the installed torch cannot call it. Starts eager alone."""
        self._require(EAGER, greet(self._first[EAGER]))
        found: list[str | None] = []
        for start in range(0, len(programs), 2000):
            found += self._first[EAGER].call("problems", programs[start : start + 2000])
        return found

    def default_jobs(self, cases: int) -> int:
        # Lanes would compete for one GPU's memory, and big cases already use several cores.
        if self.hellos[EAGER].device == "cuda" or self.settings.full_size:
            return 1
        affordable = self._memory.capacity // (2 * _WORKER_BYTES * len(self._first))
        return max(1, min(cores(), affordable, cases // _CASES_PER_LANE))

    def lane(self, number: int) -> Lane:
        """Its workers start when they are first needed."""
        while len(self._lanes) <= number:
            count = len(self._lanes)
            workers = {label: self.worker(w.spec) for label, w in self._first.items()} if count else self._first
            exhibit = self.nursery.scratch / f"lane-{count}.pt"
            self._lanes.append(
                Lane(workers, self.settings, self.hellos[EAGER].device, exhibit, self._quiet, self._memory)
            )
        return self._lanes[number]

    def run(
        self,
        cases: Iterable[tuple[str, Program]],
        sink: Sink,
        jobs: int = 1,
        done: Collection[tuple[str, str, str]] = (),
        deadline: float | None = None,
    ) -> None:
        """Run the cases in order. None is started after `deadline`, a time on the monotonic clock."""
        pending, mutex = iter(cases), threading.Lock()

        def feed(lane: Lane) -> None:
            while deadline is None or time.monotonic() < deadline:
                with mutex:
                    case = next(pending, None)
                if case is None:
                    return
                lane.run(*case, done, sink)

        self.each_lane(jobs, feed)

    def each_lane(self, jobs: int, feed: Callable[[Lane], None]) -> None:
        """Give that many lanes a thread each, and wait for them all, or for the first exception."""
        if self.settings.in_process:
            feed(self.lane(0))
            return
        ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def guarded(lane: Lane) -> None:
            try:
                feed(lane)
            except BaseException as error:
                ended.put(None if isinstance(error, Stopped) else error)
            else:
                ended.put(None)

        for number in range(jobs):
            threading.Thread(target=guarded, args=(self.lane(number),), daemon=True).start()
        for _ in range(jobs):
            if (error := ended.get()) is not None:
                raise error
