"""The coordinator's handles on worker processes."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import psutil

from difftest.processes import janitor
from difftest.processes.forks import Forked, Template, can_fork
from difftest.registry import is_bundled
from difftest.results.outcomes import BACKEND_PHASES, OUT_OF_MEMORY, Hello, InternalFault, Poisoned, WorkerLost
from difftest.settings import BackendSpec, Settings

# For starting a backend, and for difftest's own work on a case.
_PATIENCE = 1800.0
# Compilers keep something of every case, so a worker is replaced once it has grown by this much.
_MOST_GROWTH = 2**28
# CUDA's libraries load their kernels as they are first used, and take long to start again.
_MOST_GROWTH_ON_CUDA = 2**30
# Python's own last words, which follow the cause, list every kernel that the process has loaded.
_LOG_TAIL = 2**20
_SIGNALS = {number.value: number.name for number in signal.Signals}
_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from difftest.{} import main; main()"


def _command(module: str, descriptor: int) -> list[str]:
    return [sys.executable, "-c", _BOOT.format(module), json.dumps(sys.path), str(descriptor)]


class Stopped(Exception):
    """The run is ending, and its workers with it."""


class Nursery:
    """Starts workers, each in a process group of its own, and sees that none outlives the run."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="difftest-"))
        self.closed = False
        self._mutex = threading.RLock()
        self._template: Template | None = None
        command = [sys.executable, "-I", "-S", janitor.__file__, str(self.scratch)]
        self._janitor = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)

    def _tell(self, line: str) -> None:
        assert self._janitor.stdin is not None
        print(line, file=self._janitor.stdin, flush=True)

    def spawn(self, command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        with self._mutex:
            if self.closed:
                raise Stopped
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
            self._tell(f"+{process.pid}")
            return process

    def _fork(self, connection: int, log: int, environment: dict[str, str]) -> Forked | None:
        surroundings = (environment, list(sys.path), os.getcwd())
        with self._mutex:
            if self._template is None:
                ours, theirs = socket.socketpair()
                with theirs:
                    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                    command = _command("processes.forks", theirs.fileno())
                    process = self.spawn(command, pass_fds=[theirs.fileno()], env=environment, **quiet)
                self._template, self._surroundings = Template(process, ours), surroundings
        # Libraries read their surroundings as they load.
        return self._template.fork(connection, log, _PATIENCE) if surroundings == self._surroundings else None

    def worker(
        self, connection: int, log: int, environment: dict[str, str], fork: bool
    ) -> "subprocess.Popen[bytes] | Forked":
        """A process that serves the connection and writes to the log."""
        forked = self._fork(connection, log, environment) if fork and can_fork() else None
        if forked is None:
            command = _command("worker.main", connection)
            return self.spawn(command, pass_fds=[connection], stdout=log, stderr=log, env=environment)
        with self._mutex:
            if self.closed:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(forked.pid, signal.SIGKILL)
                raise Stopped
            self._tell(f"+{forked.pid}")
        return forked

    def end(self, process: "subprocess.Popen[bytes] | Forked") -> None:
        """Kill the process and whatever it started, such as a C++ compiler."""
        with self._mutex:
            if not self.closed:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                self._tell(f"-{process.pid}")
        process.wait()

    def close(self) -> None:
        with self._mutex:
            if not self.closed:
                self.closed = True
                self._janitor.communicate()
                if self._template is not None:
                    self._template.close()


class Worker(Protocol):
    spec: BackendSpec

    def start(self) -> Hello:
        """Start the backend, unless it is running."""

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of the service. Raises `WorkerLost` or `InternalFault`."""

    def recycle(self) -> None:
        """Between cases, give back memory."""

    def stop(self) -> None: ...


def _environment(settings: Settings) -> dict[str, str]:
    threads = str(settings.threads)
    defaults = {
        # Spinning threads would take cores from the other workers, and from the other side of a timing.
        "OMP_WAIT_POLICY": "PASSIVE",
        # Mapping every megabyte-sized temporary afresh costs more than the arithmetic on it.
        "MALLOC_MMAP_THRESHOLD_": str(2**25),
        "MALLOC_TRIM_THRESHOLD_": str(2**28),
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
        self.spec = spec
        self._settings = settings
        self._nursery = nursery
        self._process: subprocess.Popen[bytes] | Forked | None = None
        self._hello = Hello()
        self._settled_size: int | None = None

    def start(self) -> Hello:
        if self._process is None:
            ours, theirs = socket.socketpair()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in stop
            environment = _environment(self._settings) | self._environment
            with theirs:
                self._process = self._nursery.worker(
                    theirs.fileno(), self._log.fileno(), environment, fork=is_bundled(self.spec)
                )
            self._connection = Connection(ours.detach())
            self._settled_size = None
            self._hello = self._request((self.spec, self._settings), "starting")
        return self._hello

    def call(self, method: str, *args: Any) -> Any:
        if self._process is not None and self._process.poll() is not None:
            self.stop()  # it died while idle, which is no fault of the next case
        if problem := self.start().problem:
            self.stop()
            raise WorkerLost("crash", f"the backend could not be started again: {problem}")
        return self._request((method, args), "being prepared")

    def _request(self, message: Any, phase: str) -> Any:
        assert self._process is not None
        logged = os.fstat(self._log.fileno()).st_size
        try:
            self._connection.send(message)
            while True:
                limit = self._settings.timeout if phase in BACKEND_PHASES else max(self._settings.timeout, _PATIENCE)
                if not self._wait(limit):
                    self.stop()
                    raise WorkerLost("timeout", f"no answer within {limit:g} s while {phase}")
                kind, payload = self._connection.recv()
                if kind != "phase":
                    break
                phase = payload
        except (EOFError, OSError):
            raise self._death(phase, logged) from None
        if kind == "poisoned":
            self.stop()
            raise WorkerLost("crash", f"the CUDA context was lost while {phase}: {payload}")
        if kind == "fault":
            raise InternalFault(payload)
        return payload

    def _wait(self, limit: float) -> bool:
        assert self._process is not None
        deadline = time.monotonic() + limit
        while not self._connection.poll(max(0, min(0.5, deadline - time.monotonic()))):
            if self._process.poll() is not None:  # a child of the dead worker may hold the socket open
                raise EOFError
            if time.monotonic() >= deadline:
                return False
        return True

    def _death(self, phase: str, logged: int) -> Exception:
        assert self._process is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode
        size = os.fstat(self._log.fileno()).st_size
        said = os.pread(self._log.fileno(), _LOG_TAIL, max(logged, size - _LOG_TAIL)).decode(errors="replace")
        self.stop()
        if self._nursery.closed:
            return Stopped()
        how = f"exited with status {status}"
        if status is not None and status < 0:
            how = f"was killed by {_SIGNALS.get(-status, f'signal {-status}')}"
            how += OUT_OF_MEMORY if status == -signal.SIGKILL else ""
        lines = [line.strip() for line in re.split("Fatal Python error", said)[0].splitlines() if line.strip()]
        return WorkerLost(
            "crash", f"the process {how} while {phase}" + "".join(f": {line[:300]}" for line in lines[-1:])
        )

    def recycle(self) -> None:
        if self._process is not None:
            with contextlib.suppress(psutil.Error):
                memory = psutil.Process(self._process.pid).memory_info()
                size = memory.rss - getattr(memory, "shared", 0)  # without the libraries' code
                self._settled_size = self._settled_size or size
                if size > self._settled_size + (_MOST_GROWTH_ON_CUDA if self._hello.device == "cuda" else _MOST_GROWTH):
                    self.stop()

    def stop(self) -> None:
        if self._process is not None:
            process, self._process = self._process, None
            self._nursery.end(process)
            self._connection.close()
            self._log.close()


class LocalWorker:
    """A backend in this process, for a debugger. Nothing guards against its crashes and hangs."""

    def __init__(self, spec: BackendSpec, settings: Settings) -> None:
        self.spec = spec
        self._settings = settings
        self._started: tuple[Any, Hello] | None = None

    def start(self) -> Hello:
        from difftest.worker.main import open_service

        self._started = self._started or open_service(self.spec, self._settings, lambda _: None)
        return self._started[1]

    def call(self, method: str, *args: Any) -> Any:
        assert self._started is not None
        try:
            return getattr(self._started[0], method)(*args)
        except Poisoned as error:
            raise WorkerLost("crash", f"the CUDA context was lost: {error}") from None

    def recycle(self) -> None:
        """There is no process to replace."""

    def stop(self) -> None:
        self._started = None
