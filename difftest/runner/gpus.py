"""Which GPUs this process may use, found without torch, and the memory of each."""

import itertools
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from difftest.runner.limits import Memory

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
    """A case's tensors are on its GPU and pass through the host, which all the GPUs share."""

    def __init__(self, capacity: int, host: Memory) -> None:
        super().__init__(min(capacity, host.capacity))
        self._host = host

    @contextmanager
    def reserve(self, amount: int) -> Iterator[None]:
        with super().reserve(amount), self._host.reserve(amount):
            yield
