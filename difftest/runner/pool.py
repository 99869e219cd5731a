"""The lanes of a run, and the threads that feed them cases."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self

from difftest.cache.folder import kernels_bound
from difftest.cache.installation import code_of_libraries
from difftest.cache.kernels import trim_kernels
from difftest.errors import UsageError
from difftest.processes.nursery import Nursery
from difftest.processes.workers import LocalWorker, ProcessWorker, Worker
from difftest.program import Program
from difftest.program.models import Compilable, ModelFile
from difftest.results.fired import matching
from difftest.results.hello import Hello
from difftest.results.outcomes import InternalFault, WorkerLost
from difftest.results.records import WAYS
from difftest.runner.gpus import VISIBLE, GpuMemory, visible_gpus
from difftest.runner.lane import Lane, Sink, Witness
from difftest.runner.limits import Memory, Quiet, available_memory
from difftest.runner.threads import Feed, in_threads
from difftest.settings import EAGER, BackendSpec, Settings
from difftest.worker.requests import DeviceMemory, ListPasses, Reply, Request, Validate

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


def _by_file(cases: Iterable[tuple[str, Compilable]]) -> Iterator[list[tuple[str, Compilable]]]:
    """A model's modes stay together, so that one set of workers serves both. No program waits for the next."""
    models: dict[str, list[tuple[str, Compilable]]] = {}
    for case in cases:
        if isinstance(case[1], ModelFile):
            models.setdefault(case[1].path, []).append(case)
        else:
            yield [case]
    yield from models.values()


@dataclass
class _Site:
    """One GPU, or the CPU: what the lanes on it share."""

    workers: dict[str, Worker]
    """Those of its first lane."""
    gpu: str | None
    memory: Memory
    quiet: Quiet = field(default_factory=Quiet)


class Pool:
    """Warm workers. Leaving the `with` block ends them all."""

    def __init__(self, specs: Sequence[BackendSpec], settings: Settings) -> None:
        self.settings = settings
        self._kernels_bound = kernels_bound()
        self.hellos: dict[str, Hello] = {}
        self.left_out: dict[str, str] = {}
        """Backends that nobody asked for by name and that are not installed, with the reason."""
        self.remembered: dict[str, Hello] = {}
        """Greetings from the cache. Those backends are started only when they have work."""
        self.witness: Witness | None = None
        self.nursery = Nursery()
        self._worker_settings = settings
        gpus = [] if settings.device == "cpu" or settings.in_process else visible_gpus()
        self._gpu, self._other_gpus = next(iter(gpus), None), gpus[1:]
        self._first = self._workers(specs, self._gpu)
        self._starting: dict[str, Future[Hello]] = {}
        self._sites: list[_Site] = []
        self._lanes: list[Lane] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()
        groups = [self._first, *(site.workers for site in self._sites), *(lane.workers for lane in self._lanes)]
        for workers in groups if error is None else []:
            for worker in workers.values():
                worker.stop()
        trim_kernels(self._kernels_bound)

    def close(self) -> None:
        """Kill every worker now."""
        self.nursery.close()

    def worker(self, spec: BackendSpec, gpu: str | None = None) -> Worker:
        if self.settings.in_process:
            return LocalWorker(spec, self._worker_settings)
        return ProcessWorker(spec, self._worker_settings, self.nursery, {} if gpu is None else {VISIBLE: gpu})

    def _workers(self, specs: Iterable[BackendSpec], gpu: str | None) -> dict[str, Worker]:
        return {spec.label: self.worker(spec, gpu) for spec in specs}

    def _more_workers(self, gpu: str | None) -> dict[str, Worker]:
        return self._workers((worker.spec for worker in self._first.values()), gpu)

    def greet_all(self) -> dict[str, Hello]:
        """Start each backend, and return what it says, be that a problem."""
        greeted = self.remembered | self.wake([label for label in self._first if label not in self.remembered])
        return {label: greeted[label] for label in self._first}

    def start_early(self) -> None:
        """Begin to start the backends that are not remembered, while the caller reads its cases."""
        if not self.settings.in_process:
            self._begin(self._first.keys() - self.remembered.keys())
            for greeting in self._starting.values():  # `complete_hellos` will find the hashes ready
                greeting.add_done_callback(lambda done: done.exception() or code_of_libraries(done.result().versions))

    def _begin(self, labels: Collection[str]) -> None:
        threads = ThreadPoolExecutor(max(1, len(labels)))
        self._starting |= {name: threads.submit(greet, self._first[name]) for name in {*labels} - {*self._starting}}
        threads.shutdown(wait=False)

    def wake(self, labels: Collection[str]) -> dict[str, Hello]:
        """Start these backends side by side, unless they are running."""
        if self.settings.in_process:
            return {label: greet(self._first[label]) for label in labels}
        self._begin(labels)
        return {label: self._starting.pop(label).result() for label in labels}

    def revive(self, labels: Collection[str]) -> None:
        """Start backends whose greetings were only remembered. Raise `UsageError` if one no longer runs as it did."""
        for label, hello in self.wake(labels).items():
            self._require(label, hello)
            if hello.device != (before := self.hellos[label].device):
                raise UsageError(f"{label} is now on {hello.device}, and was on {before}: give --device")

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
        self._sites = [self._site(self._first, self._gpu)]

    def _site(self, workers: dict[str, Worker], gpu: str | None) -> _Site:
        if self.hellos[EAGER].device != "cuda":
            return _Site(workers, gpu, self._memory)
        (_, total), quiet = workers[EAGER].call(DeviceMemory()), Quiet()
        return _Site(workers, gpu, GpuMemory(total, self._memory, quiet), quiet)

    def complete_hellos(self) -> None:
        """After `start`, add what only a run needs, and from only one worker of each backend."""
        for label, hello in self.hellos.items():
            if hello.passes == {} and label in self._first:
                with suppress(WorkerLost):  # a user's patch may kill every compilation, which the cases will show
                    hello.passes = self._first[label].call(ListPasses())
            hello.code = hello.code or code_of_libraries(hello.versions)

    def ask_each(self, request: Request[Reply]) -> list[Reply]:
        """One worker of each backend that runs on this machine, before any case. One that dies gives no reply."""
        threads = ThreadPoolExecutor(1 if self.settings.in_process else len(self._first))
        asked = [threads.submit(worker.call, request) for worker in self._first.values()]
        threads.shutdown(wait=False)
        return [each.result() for each in asked if not isinstance(each.exception(), WorkerLost)]

    def screens(self) -> list[str]:
        """The backends that know a pass of `settings.fired`, or that could not list theirs."""
        listed = {label: hello.passes for label, hello in self.hellos.items() if hello.passes is not None}
        return [label for label, passes in listed.items() if not passes or matching(self.settings.fired, passes)]

    def spread(self) -> list[str]:
        """After `start`, take on the other visible GPUs too. Returns a line for each that is left out."""
        first = self.hellos[EAGER]
        gpus, self._other_gpus = self._other_gpus if first.device == "cuda" else [], []
        notes: list[str] = []

        def open_site(gpu: str) -> _Site | str:
            workers = self._more_workers(gpu)
            hello = greet(workers[EAGER])
            problem = hello.problem or (None if hello.device == "cuda" else "torch cannot use it")
            # A run's times, and the keys of its cached results, are those of one model of GPU.
            if problem is None and hello.hardware != first.hardware:
                problem = f"it is {hello.hardware}, and the first is {first.hardware}"
            try:
                if problem is None:
                    return self._site(workers, gpu)
            except (WorkerLost, InternalFault) as error:
                problem = str(error).strip().splitlines()[-1]
            workers[EAGER].stop()
            return f"left out GPU {gpu}: {problem}"

        threads = ThreadPoolExecutor(max(1, len(gpus)))
        try:
            for opened in threads.map(open_site, gpus):
                if isinstance(opened, str):
                    notes.append(opened)
                else:
                    self._sites.append(opened)
        finally:
            threads.shutdown(wait=False)
        return notes

    def problems(self, programs: Sequence[Program]) -> list[str | None]:
        """For each program, why the installed torch cannot call it. Starts eager alone."""
        self._require(EAGER, self.wake([EAGER])[EAGER])
        found: list[str | None] = []
        for start in range(0, len(programs), 2000):
            found += self._first[EAGER].call(Validate(programs[start : start + 2000]))
        return found

    def most_jobs(self, cores: int) -> int:
        """How many lanes this machine suits, if the run may use that many of its cores."""
        # Lanes would compete for one GPU's memory, and big cases already use several cores.
        if self.hellos[EAGER].device == "cuda" or self.settings.full_size:
            return len(self._sites)
        affordable = self._memory.capacity // (2 * _WORKER_BYTES * len(self._first))
        return max(1, min(cores, affordable))

    def default_jobs(self, cases: int) -> int:
        return max(len(self._sites), min(self.most_jobs(cores()), cases // _CASES_PER_LANE))

    def lane(self, number: int) -> Lane:
        """Lanes go to the GPUs in turn. A lane's workers start when they are first needed."""
        while len(self._lanes) <= number:
            count = len(self._lanes)
            site = self._sites[count % len(self._sites)]
            workers = site.workers if count < len(self._sites) else self._more_workers(site.gpu)
            draw_file = self.nursery.scratch / f"lane-{count}.pt"
            dynamic = [
                name for name, hello in self.hellos.items() if "dynamic" in hello.features and self.settings.resize
            ]
            device = self.hellos[EAGER].device
            # On the CPU a file is mapped, and never copied. A process cannot open its own memory by CUDA IPC.
            ways = {} if device == "cpu" or self.settings.in_process else dict.fromkeys(WAYS[:-1], 0)
            crew = (workers, site.quiet, draw_file, dynamic, ways)
            if isinstance(site.memory, GpuMemory) and not self.settings.in_process:
                site.memory.workers += workers.values()
            lane = Lane(*crew, settings=self.settings, device=device, memory=site.memory, witness=self.witness)
            lane.simulated = [name for name, hello in self.hellos.items() if "simulated" in hello.features]
            lane.screens = self.screens()
            self._lanes.append(lane)
        return self._lanes[number]

    def run(
        self,
        cases: Iterable[tuple[str, Compilable]],
        sink: Sink,
        jobs: int = 1,
        done: Collection[tuple[str, str, str]] = (),
        deadline: float | None = None,
    ) -> None:
        """Run the cases in order. None is started after `deadline`, a time on the monotonic clock.

        If any is still running a little later, the pool is closed, and the sink hears no more of that case.
        """
        pending = Feed(_by_file(cases), deadline)

        def feed(lane: Lane) -> None:
            for group in pending:
                for case in group:
                    lane.run(*case, done, sink)

        self.each_lane(jobs, feed, deadline)

    def each_lane(self, jobs: int, feed: Callable[[Lane], None], deadline: float | None = None) -> None:
        """Give that many lanes a thread each, and wait for them all, or for the first exception."""
        if self.settings.in_process:
            feed(self.lane(0))
        else:
            in_threads([functools.partial(feed, self.lane(number)) for number in range(jobs)], deadline, self.close)
