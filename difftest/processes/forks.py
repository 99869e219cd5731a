"""Starting workers as copies of one process that has imported torch, which saves each of them seconds.

That process, the template, runs no operator and starts no thread, so a copy is as a new process would be. A copy
that has started its backend, and has no thread either, may become the template of that backend's workers.
docs/architecture.md says why `multiprocessing`'s forkserver cannot take its place.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

import psutil

# A copy sends its id, and the template its exit status. One that dies at once must not have the second taken for the
# first: to end the group of "process 1" is to kill every process.
_NUMBER = struct.Struct("ci")
_ID, _STATUS = b"i", b"s"
_MODULES = ("torch", "torch._dynamo", "difftest.worker.main", "difftest.worker.startup")
# Importing Dynamo may wake a GPU's driver, which does not survive a fork.
_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
_UNKNOWN_STATUS = 255


def can_fork() -> bool:
    return sys.platform == "linux" and not any(map(os.path.exists, _DRIVERS))


def _number(channel: socket.socket, wanted: bytes) -> int | None:
    with contextlib.suppress(OSError, struct.error):
        kind, number = _NUMBER.unpack(channel.recv(_NUMBER.size))
        return int(number) if kind == wanted else None
    return None


class Forked:
    """What the coordinator needs of `Popen`, for a process that is the template's child."""

    def __init__(self, pid: int, channel: socket.socket) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._channel = channel

    def poll(self) -> int | None:
        if self.returncode is None and self._has_news():
            status = _number(self._channel, _STATUS)
            # If the template has died, the process may well live on.
            if status is not None or not self._is_alive():
                self.returncode = _UNKNOWN_STATUS if status is None else status
                self._channel.close()
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        start = time.monotonic()
        while (status := self.poll()) is None:
            if timeout is not None and time.monotonic() - start > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.002)
        return status

    def kill(self) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _has_news(self) -> bool:
        poller = select.poll()
        poller.register(self._channel, select.POLLIN)
        return bool(poller.poll(0))

    def _is_alive(self) -> bool:
        try:
            return bool(psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE)
        except psutil.Error:
            return False


class Template:
    """The coordinator's handle on a process that makes copies of itself."""

    def __init__(self, process: "subprocess.Popen[bytes] | Forked", control: socket.socket) -> None:
        self._process = process
        self._control = control
        self._mutex = threading.Lock()

    def fork(self, connection: int, log: int, patience: float) -> Forked | None:
        """A worker that leads a process group of its own, or None if the template cannot give one."""
        ours, theirs = socket.socketpair()
        with theirs, self._mutex, contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"+"], [connection, log, theirs.fileno()])
        ours.settimeout(patience)
        if (pid := _number(ours, _ID)) is None:
            ours.close()
            return None
        return Forked(pid, ours)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._control.close()


def _prepare() -> None:
    from difftest.cache.kernels import use_kernel_cache

    use_kernel_cache()
    gc.disable()
    for name in _MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _quieten_tqdm() -> None:
    """Torch's unseen progress bars would start a thread, and make a lock that a killed copy could leave taken."""
    with contextlib.suppress(ImportError):
        tqdm = importlib.import_module("tqdm").tqdm
        tqdm.monitor_interval = 0
        tqdm.set_lock(threading.RLock())


def _become_worker(log: int, channel: socket.socket) -> None:
    import torch

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    with channel:
        channel.send(_NUMBER.pack(_ID, os.getpid()))
    for stream in (1, 2):
        os.dup2(log, stream)
    os.close(log)
    torch.default_generator.seed()


def _make_copies(control: socket.socket) -> int:
    """It returns only in a copy, with the connection that the copy is to serve."""
    channels: dict[int, socket.socket] = {}

    def reap(*_: object) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with contextlib.suppress(KeyError, OSError), channels.pop(ended[0]) as channel:
                    channel.send(_NUMBER.pack(_STATUS, os.waitstatus_to_exitcode(ended[1])))

    signal.signal(signal.SIGCHLD, reap)
    while descriptors := socket.recv_fds(control, 1, 3)[1]:
        connection, log, channel = descriptors[0], descriptors[1], socket.socket(fileno=descriptors[2])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if (pid := os.fork()) == 0:
            for other in (control, *channels.values()):
                other.close()
            _become_worker(log, channel)
            return connection
        channels[pid] = channel
        os.close(connection)
        os.close(log)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    os._exit(0)


def _serve(descriptor: int) -> None:
    """As a worker, and if asked to, as the template of further ones."""
    from difftest.worker.main import Server

    server = Server()
    while True:
        server.serve(descriptor)
        descriptor = _make_copies(socket.socket(fileno=descriptor))


def main() -> None:
    """The first template. It ends at once if it is not safe to copy, and the workers are then started afresh."""
    _quieten_tqdm()
    _prepare()
    importlib.import_module("difftest.worker.main")
    if len(os.listdir("/proc/self/task")) > 1:
        os._exit(1)
    _serve(_make_copies(socket.socket(fileno=int(sys.argv[2]))))


def afresh() -> None:
    """A worker that is a new interpreter."""
    _quieten_tqdm()
    _serve(int(sys.argv[2]))
