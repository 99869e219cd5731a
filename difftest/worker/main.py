"""A worker process: it starts one backend, then answers the coordinator's requests."""

import faulthandler
import gc
import os
import sys
import traceback
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from difftest.cache.kernels import use_kernel_cache
from difftest.errors import UsageError, full_disk
from difftest.results.hello import Hello
from difftest.results.outcomes import InternalFault, NoRoom, Poisoned
from difftest.settings import BackendSpec, Settings
from difftest.worker.replies import Answer, DeviceFull, DeviceLost, Fault, Progress, Refusal
from difftest.worker.requests import BecomeTemplate, Request

if TYPE_CHECKING:
    from difftest.worker.service import Service


class _Channel:
    """The worker's end of the connection."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection, self._pid, self._number = Connection(os.dup(descriptor)), os.getpid(), 0

    def receive(self) -> Any:
        self._number, message = self._connection.recv()
        return message

    def send(self, reply: Progress | Answer | DeviceLost | DeviceFull | Fault | Refusal) -> None:
        if os.getpid() != self._pid:  # a backend has forked, and its child has come back here
            os._exit(0)
        self._connection.send((self._number, reply))

    def close(self) -> None:
        self._connection.close()


def _reply(request: Request[Any], service: "Service") -> Answer | DeviceLost | DeviceFull | Fault | Refusal:
    try:
        with service.harness.request():
            value = request.answer(service)
        return Answer(value, service.harness.is_disturbed, service.harness.held)
    except NoRoom as error:
        return DeviceFull(str(error))
    except Poisoned as error:
        return DeviceLost(str(error))
    except InternalFault as fault:
        return Fault(str(fault))
    except Exception as error:
        refusal = error if isinstance(error, UsageError) else full_disk(error)
        return Fault(traceback.format_exc()) if refusal is None else Refusal(str(refusal))


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task")) if sys.platform == "linux" else set()


class Server:
    """It starts its backend once, so a copy of the process that serves another connection is ready at once."""

    def __init__(self) -> None:
        self._started: tuple[Service | None, Hello] | None = None
        self._renewed: set[str] = set()

    def _start(self, spec: BackendSpec, settings: Settings) -> "tuple[Service | None, Hello]":
        if self._started is not None:
            return self._started
        # The libraries' millions of objects would otherwise be scanned again and again.
        gc.disable()
        use_kernel_cache()
        import torch

        from difftest.worker.startup import open_service

        # This starts the one pool of threads that torch makes again after a fork. A copy would lack any other thread.
        torch.set_num_threads(settings.threads)
        self._renewed = _threads()
        self._started = open_service(spec, settings, lambda phase: self._channel.send(Progress(phase)))
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()
        return self._started

    def serve(self, descriptor: int) -> None:
        """It returns only once the process has agreed to `BecomeTemplate`, and leaves the descriptor open."""
        faulthandler.enable()
        channel = self._channel = _Channel(descriptor)
        try:
            spec, settings, marker = channel.receive()
            os.environ.update(marker)
            service, hello = self._start(spec, settings)
            channel.send(Answer(hello))
            while True:
                request = channel.receive()
                assert service is not None
                if not isinstance(request, BecomeTemplate):
                    channel.send(_reply(request, service))
                    continue
                channel.send(Answer(agrees := _threads() <= self._renewed))
                if agrees:
                    return channel.close()
        except (EOFError, BrokenPipeError):
            os._exit(0)
