"""Which GPUs this process may use, found without torch, and the memory of each."""

import itertools
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from difftest.processes.workers import Worker
from difftest.results.outcomes import InternalFault, WorkerLost
from difftest.runner.limits import Memory, Quiet, Short
from difftest.settings import EAGER
from difftest.worker.requests import DeviceMemory

VISIBLE = "CUDA_VISIBLE_DEVICES"


def _listing() -> str:
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def visible_gpus() -> list[str]:
    """For each GPU, the value of CUDA_VISIBLE_DEVICES that shows it alone."""
    if VISIBLE in os.environ:
        # CUDA reads the list as far as its first invalid entry, such as -1.
        entries = (entry.strip() for entry in os.environ[VISIBLE].split(","))
        return list(dict.fromkeys(itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-.+").fullmatch, entries)))
    cards = re.split(r"^(?=GPU \d)", _listing(), flags=re.MULTILINE)
    listed = [re.findall(r"UUID: ([^)\s]+)", card) for card in cards]
    # A GPU that is split into MIG instances is used only through them, and they have no numbers.
    if any(len(uuids) > 1 for uuids in listed):
        return [uuid for uuids in listed for uuid in uuids[1:] or uuids]
    # CUDA's numbers put the fastest GPU first, while the listing goes by the bus.
    return [str(number) for number in range(sum(map(len, listed)))]


class GpuMemory(Memory):
    """Admits a case by what is really free on its GPU, where JAX keeps all that it has ever used.

    A draw may also have to pass through the host's memory, which all the GPUs share.
    """

    def __init__(self, total: int, host: Memory, quiet: Quiet) -> None:
        super().__init__(min(total, host.capacity))
        self._host, self._quiet = host, quiet
        self.workers: list[Worker] = []
        """Those of all its lanes."""

    @contextmanager
    def admit(self, amount: int, workers: Mapping[str, Worker]) -> Iterator[None]:
        with super().admit(amount, workers):
            with self._quiet.working():
                # The other cases that are running may not have taken their shares yet.
                fits = not amount or self.capacity - self._free <= _free_bytes(workers[EAGER])
            if fits:
                with self._host.reserve(amount):
                    yield
                return
        with self.reserve(self.capacity), self._host.reserve(amount):
            with self._quiet.timing():
                self._make_room(amount, workers[EAGER])
            yield

    def _make_room(self, amount: int, eager: Worker) -> None:
        """No other case is running. A worker that is stopped starts again when it is needed."""
        holders = sorted((worker for worker in self.workers if worker.held), key=lambda worker: worker.held)
        while (free := _free_bytes(eager)) < amount:
            if not holders:
                raise Short(free)
            holders.pop().stop()


def _free_bytes(eager: Worker) -> int:
    try:
        return eager.call(DeviceMemory())[0]
    except (WorkerLost, InternalFault):  # on a full GPU it cannot even start
        return 0
