"""The coordinator's handles on worker processes."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Protocol

import psutil

from difftest.cache.kernels import use_kernel_cache
from difftest.errors import UsageError
from difftest.processes.forks import Forked, Template, can_fork
from difftest.processes.log import Log
from difftest.processes.nursery import PATIENCE, Nursery, Stopped
from difftest.registry import is_bundled
from difftest.results.hello import Hello
from difftest.results.outcomes import InternalFault, Outcome, Poisoned, WorkerLost, skipped
from difftest.results.verdicts import BACKEND_PHASES, Phase
from difftest.settings import EAGER, BackendSpec, Settings
from difftest.worker.replies import DeviceFull, DeviceLost, Fault, Progress, Refusal
from difftest.worker.requests import BecomeTemplate, Reply, Request

if TYPE_CHECKING:
    from difftest.worker.service import Service

# Compilers keep something of every case, so a worker is replaced once it has grown by this much.
_MOST_GROWTH = 2**28
# CUDA's libraries load their kernels as they are first used, and take long to start again.
_MOST_GROWTH_ON_CUDA = 2**30
_SIGNALS = {number.value: number.name for number in signal.Signals}


class Worker(Protocol):
    spec: BackendSpec
    held: int
    """About how many bytes of its GPU it has taken since it started. What other lanes do meanwhile blurs it."""

    def start(self) -> Hello:
        """Start the backend, unless it is running."""

    def call(self, request: Request[Reply]) -> Reply:
        """Raises `WorkerLost` or `InternalFault`."""

    def recycle(self) -> None:
        """Between cases, replace a process that has grown or whose numeric settings were changed."""

    def stop(self) -> None: ...

    def on_one_thread(self) -> "Worker | None":
        """The same backend in a process that has a single thread, if there can be one."""


def _crash(reason: str, phase: Phase, signal: str | None = None) -> WorkerLost:
    return WorkerLost(Outcome("crash", reason, phase=phase, signal=signal, fatal=True))


def _environment(settings: Settings) -> dict[str, str]:
    threads = str(settings.threads)
    defaults = {
        # Spinning threads would take cores from the other workers, and from the other side of a timing.
        "OMP_WAIT_POLICY": "PASSIVE",
        # Mapping every megabyte-sized temporary afresh costs more than the arithmetic on it.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**28),
        # The compilers reason about sizes with sympy, which by default forgets all but its last thousand answers.
        "SYMPY_CACHE_SIZE": str(2**15),
    }
    return (
        defaults
        | dict(os.environ)
        | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
    )


class ProcessWorker:
    """A backend in its own process, which is started again after it dies."""

    def __init__(
        self, spec: BackendSpec, settings: Settings, nursery: Nursery, environment: dict[str, str] | None = None
    ) -> None:
        """`environment` is added to the process's own, and must be in place before it first uses a GPU."""
        self._environment = environment or {}
        self.spec, self.held = spec, 0
        self._settings = settings
        self._nursery = nursery
        self._process: subprocess.Popen[bytes] | Forked | None = None
        self._hello = Hello()
        self._asked = 0
        self._is_spent = False
        self._settled_size: int | None = None
        self._twin: ProcessWorker | None = None

    def on_one_thread(self) -> "ProcessWorker":
        settings = replace(self._settings, threads=1)
        self._twin = self._twin or ProcessWorker(self.spec, settings, self._nursery, self._environment)
        return self._twin

    def start(self) -> Hello:
        if self._process is None:
            environment = _environment(self._settings) | self._environment
            lineage = self._nursery.lineage((self.spec, self._settings), environment)
            # Eager starts at once in any case. Another backend's workers wait for its first.
            if self.spec.name != EAGER and is_bundled(replace(self.spec, setup=())) and can_fork():
                with lineage.mutex:
                    if not lineage.is_tried:
                        lineage.is_tried = True
                        self._launch(environment, None)
                        lineage.template = self._as_template()
            if self._process is None:
                self._launch(environment, lineage.template)
        return self._hello

    def _launch(self, environment: dict[str, str], template: Template | None) -> None:
        ours, theirs = socket.socketpair()
        self._log = Log()
        try:
            with theirs:
                self._process = self._nursery.worker(
                    theirs.fileno(), self._log.inlet, environment, is_bundled(self.spec), template
                )
        finally:
            os.close(self._log.inlet)
        self._connection = Connection(ours.detach())
        self._settled_size = None
        self._hello = self._request((self.spec, self._settings, self._nursery.marker(self._process)), "starting")

    def _as_template(self) -> Template | None:
        """Give up the process, which has only started, if it can be copied."""
        process = self._process
        if process is None or self._hello.problem or not self._request(BecomeTemplate(), "starting"):
            return None
        control = socket.socket(fileno=os.dup(self._connection.fileno()))
        self._connection.close()
        self._process = None
        return Template(process, control)

    def call(self, request: Request[Reply]) -> Reply:
        if self._process is not None and self._process.poll() is not None:
            self.stop()  # it died while idle, which is no fault of the next case
        if problem := self.start().problem:
            self.stop()
            raise _crash(f"the backend could not be started again: {problem}", "starting")
        reply: Reply = self._request(request, "being prepared")
        return reply

    def _request(self, message: Any, phase: Phase) -> Any:
        assert self._process is not None
        self._log.clear()
        self._asked += 1
        try:
            self._connection.send((self._asked, message))
            while True:
                limit = self._settings.timeout if phase in BACKEND_PHASES else max(self._settings.timeout, PATIENCE)
                if not self._wait(limit):
                    self.stop()
                    reason = f"no answer within {limit:g} s while {phase}"
                    raise WorkerLost(Outcome("timeout", reason, phase=phase, timeout_s=limit, fatal=True))
                number, reply = self._connection.recv()
                if number != self._asked:  # the answer to a request that was given up
                    continue
                if not isinstance(reply, Progress):
                    break
                phase = reply.phase
        except (EOFError, OSError):
            raise self._death(phase) from None
        if isinstance(reply, DeviceLost):
            self.stop()
            raise _crash(f"the CUDA context was lost while {phase}: {reply.cause}", phase)
        if isinstance(reply, DeviceFull):
            self.stop()
            raise WorkerLost(skipped(f"too large: {reply.cause}", transient=True))
        if isinstance(reply, Refusal):
            raise UsageError(reply.message)
        if isinstance(reply, Fault):
            raise InternalFault(reply.traceback)
        self._is_spent, self.held = reply.is_spent, reply.held
        return reply.value

    def _wait(self, limit: float) -> bool:
        assert self._process is not None
        deadline = time.monotonic() + limit
        while not self._connection.poll(max(0, min(0.5, deadline - time.monotonic()))):
            if self._process.poll() is not None:  # a child of the dead worker may hold the socket open
                raise EOFError
            if time.monotonic() >= deadline:
                return False
        return True

    def _death(self, phase: Phase) -> Exception:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode
        self.stop()
        if self._nursery.closed:
            return Stopped()
        said = self._log.last_words()
        name = _SIGNALS.get(-status, f"signal {-status}") if status is not None and status < 0 else None
        how = f"was killed by {name}" if name else f"exited with status {status}"
        how += " (out of memory, most likely)" if status == -signal.SIGKILL else ""
        lines = [line.strip() for line in re.split("Fatal Python error", said)[0].splitlines() if line.strip()]
        return _crash(
            f"the process {how} while {phase}" + "".join(f": {line[:300]}" for line in lines[-1:]), phase, name
        )

    def recycle(self) -> None:
        if self._is_spent:
            self.stop()
        if self._process is not None:
            with contextlib.suppress(psutil.Error):
                memory = psutil.Process(self._process.pid).memory_info()
                size = memory.rss - getattr(memory, "shared", 0)  # without the libraries' code
                self._settled_size = self._settled_size or size
                if size > self._settled_size + (_MOST_GROWTH_ON_CUDA if self._hello.device == "cuda" else _MOST_GROWTH):
                    self.stop()

    def stop(self) -> None:
        process, self._process, self.held = self._process, None, 0
        if process is not None:
            self._nursery.end(process)
            self._connection.close()


class LocalWorker:
    """A backend in this process, for a debugger. Nothing guards against its crashes and hangs."""

    def __init__(self, spec: BackendSpec, settings: Settings) -> None:
        self.spec, self.held = spec, 0
        self._settings = settings
        self._started: tuple[Service | None, Hello] | None = None

    def start(self) -> Hello:
        use_kernel_cache()
        from difftest.worker.startup import open_service

        self._started = self._started or open_service(self.spec, self._settings, lambda _: None)
        return self._started[1]

    def call(self, request: Request[Reply]) -> Reply:
        assert self._started is not None and self._started[0] is not None
        try:
            return request.answer(self._started[0])
        except Poisoned as error:
            raise _crash(f"the CUDA context was lost: {error}", "running") from None

    def recycle(self) -> None:
        """There is no process to replace."""

    def on_one_thread(self) -> None:
        """There is no other process."""

    def stop(self) -> None:
        self._started = None
