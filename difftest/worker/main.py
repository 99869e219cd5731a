"""A worker process: it starts one backend, then answers the coordinator's requests."""

import faulthandler
import gc
import os
import sys
import traceback
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

from difftest.cache.kernels import use_kernel_cache
from difftest.errors import UsageError, full_disk
from difftest.results.outcomes import InternalFault, NoRoom, Poisoned
from difftest.worker.replies import Answer, DeviceFull, DeviceLost, Fault, Progress, Refusal
from difftest.worker.requests import Request

if TYPE_CHECKING:
    from difftest.worker.service import Service


def main() -> None:
    serve(int(sys.argv[2]))


class _Channel:
    """The worker's end of the connection."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection, self._pid, self._number = Connection(descriptor), os.getpid(), 0

    def receive(self) -> Any:
        self._number, message = self._connection.recv()
        return message

    def send(self, reply: Progress | Answer | DeviceLost | DeviceFull | Fault | Refusal) -> None:
        if os.getpid() != self._pid:  # a backend has forked, and its child has come back here
            os._exit(0)
        self._connection.send((self._number, reply))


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


def serve(descriptor: int) -> NoReturn:
    faulthandler.enable()
    channel = _Channel(descriptor)
    try:
        spec, settings, marker = channel.receive()
        os.environ.update(marker)
        # The libraries' millions of objects would otherwise be scanned again and again.
        gc.disable()
        use_kernel_cache()
        from difftest.worker.startup import open_service

        service, hello = open_service(spec, settings, lambda phase: channel.send(Progress(phase)))
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()
        channel.send(Answer(hello))
        while True:
            request = channel.receive()
            assert service is not None
            channel.send(_reply(request, service))
    except (EOFError, BrokenPipeError):
        os._exit(0)
