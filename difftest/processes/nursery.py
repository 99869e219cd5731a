"""Starting processes so that none outlives the run."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from difftest.processes import janitor
from difftest.processes.forks import Forked, Template, can_fork

# For starting a backend, and for difftest's own work on a case.
PATIENCE = 1800.0
_BOOT = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from difftest.processes import forks; forks.{}()"


def _command(entry: str, descriptor: int) -> list[str]:
    return [sys.executable, "-c", _BOOT.format(entry), json.dumps(sys.path), str(descriptor)]


def _surroundings(environment: dict[str, str]) -> tuple[dict[str, str], list[str], str]:
    """Libraries read these as they load."""
    return environment, list(sys.path), os.getcwd()


class Stopped(Exception):
    """The run is ending, and its workers with it."""


@dataclass
class Lineage:
    """What the workers of one backend, in the same surroundings, share."""

    template: Template | None = None
    """One of them that has only started the backend."""
    is_tried: bool = False
    """Whether one has been asked to be that."""
    mutex: threading.Lock = field(default_factory=threading.Lock)


class Nursery:
    """Starts workers, each in a process group of its own, and sees that none outlives the run."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="difftest-"))
        self.closed = False
        self._mutex = threading.RLock()
        self._template: Template | None = None
        self._lineages: dict[str, Lineage] = {}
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
        surroundings = _surroundings(environment)
        with self._mutex:
            if self._template is None:
                ours, theirs = socket.socketpair()
                with theirs:
                    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                    command = _command("main", theirs.fileno())
                    process = self.spawn(command, pass_fds=[theirs.fileno()], env=environment, **quiet)
                self._template, self._surroundings = Template(process, ours), surroundings
        return self._template.fork(connection, log, PATIENCE) if surroundings == self._surroundings else None

    def lineage(self, kind: object, environment: dict[str, str]) -> Lineage:
        """The `repr` of `kind` has all else that decides how a worker starts."""
        return self._lineages.setdefault(repr((kind, _surroundings(environment))), Lineage())

    def worker(
        self, connection: int, log: int, environment: dict[str, str], fork: bool, template: Template | None = None
    ) -> "subprocess.Popen[bytes] | Forked":
        """A process that serves the connection and writes to the log."""
        forked = template.fork(connection, log, PATIENCE) if template else None
        if forked is None and fork and can_fork():
            forked = self._fork(connection, log, environment)
        if forked is None:
            command = _command("afresh", connection)
            return self.spawn(command, pass_fds=[connection], stdout=log, stderr=log, env=environment)
        with self._mutex:
            if self.closed:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(forked.pid, signal.SIGKILL)
                raise Stopped
            self._tell(f"+{forked.pid}")
        return forked

    def marker(self, process: "subprocess.Popen[bytes] | Forked") -> dict[str, str]:
        return janitor.marker(process.pid, str(self.scratch))

    def end(self, process: "subprocess.Popen[bytes] | Forked") -> None:
        """Kill the process and whatever it started, such as a C++ compiler."""
        with self._mutex:
            if not self.closed:
                janitor.end(process.pid, str(self.scratch))
                self._tell(f"-{process.pid}")
        process.wait()

    def close(self) -> None:
        with self._mutex:
            if not self.closed:
                self.closed = True
                self._janitor.communicate()
                for template in (*(each.template for each in list(self._lineages.values())), self._template):
                    if template is not None:
                        template.close()
