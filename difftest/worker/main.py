"""A worker process: it starts one backend, then answers the coordinator's requests."""

import faulthandler
import gc
import os
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from difftest.cache.kernels import use_kernel_cache
from difftest.results.outcomes import Poisoned
from difftest.worker.replies import Answer, DeviceLost, Fault, Progress
from difftest.worker.requests import Request


def main() -> None:
    serve(int(sys.argv[2]))


def serve(descriptor: int) -> NoReturn:
    faulthandler.enable()
    connection = Connection(descriptor)
    os.set_inheritable(connection.fileno(), False)
    try:
        spec, settings = connection.recv()
        # The libraries' millions of objects would otherwise be scanned again and again.
        gc.disable()
        use_kernel_cache()
        from difftest.worker.startup import open_service

        service, hello = open_service(spec, settings, lambda phase: connection.send(Progress(phase)))
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()
        connection.send(Answer(hello))
        while True:
            request: Request[Any] = connection.recv()
            assert service is not None
            reply: Answer | DeviceLost | Fault
            try:
                reply = Answer(request.answer(service))
            except Poisoned as error:
                reply = DeviceLost(str(error))
            except Exception:
                reply = Fault(traceback.format_exc())
            connection.send(reply)
    except (EOFError, BrokenPipeError):
        os._exit(0)
