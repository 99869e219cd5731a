"""What runs on a node: one actor, which holds an ordinary pool of workers. Nothing here needs Ray."""

import sys
import tempfile
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from difftest.cache.folder import kernels_bound
from difftest.cache.installation import build
from difftest.cache.kernels import trim_kernels
from difftest.errors import UsageError
from difftest.processes.nursery import Nursery
from difftest.program import Program
from difftest.results import Result
from difftest.results.hello import Hello
from difftest.runner.cluster.uploads import Upload
from difftest.runner.pool import Pool
from difftest.settings import Settings

Batch = tuple[Sequence[Result], Mapping[tuple[str, str], str]]
"""What a lane gives its sink."""


@dataclass
class Offer:
    """What a node can do."""

    hellos: dict[str, Hello] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    lanes: int = 0
    notes: list[str] = field(default_factory=list)
    problem: str | None = None


class Agent:
    def __init__(self) -> None:
        self._files = Nursery()
        self._pool: Pool | None = None
        self._mutex = threading.Lock()

    def build(self) -> str:
        """It takes no arguments, so that any release can answer."""
        return build()

    def start(self, backends: Sequence[Upload], settings: Settings, cores: int) -> Offer:
        specs = []
        for upload in backends:
            folder = tempfile.mkdtemp(dir=self._files.scratch)
            specs.append(upload.unpack(Path(folder)))
            if upload.files and upload.spec.name == "compile":
                sys.path.insert(0, folder)  # workers inherit it
        pool = self._pool = Pool(specs, settings)
        try:
            pool.start()
        except UsageError as error:
            return Offer(problem=str(error))
        pool.complete_hellos()
        notes = pool.spread()
        return Offer(pool.hellos, pool.left_out, pool.most_jobs(cores), notes)

    def ping(self) -> None:
        """An answer shows that the node is alive."""

    def run(
        self, number: int, case: str, program: Program, values: bytes | None, done: Collection[tuple[str, str, str]]
    ) -> list[Batch]:
        """All of a case's results at once, so that a lost node leaves no case half done."""
        assert self._pool is not None
        with self._mutex:
            lane = self._pool.lane(number)
        copy = self._files.scratch / f"values-{number}.safetensors"
        if values is not None:
            copy.write_bytes(values)
        batches: list[Batch] = []
        lane.run(case, program.with_data_in(str(copy)), done, lambda results, code: batches.append((results, code)))
        if original := next((spec.data.file for _, spec in program.inputs if spec.data), None):
            for result in (result for results, _ in batches for result in results):
                result.ran_as = result.ran_as and result.ran_as.replace(repr(str(copy)), repr(original))
        return batches

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._files.close()
        if self._pool is not None:  # last, since the coordinator does not wait long
            trim_kernels(kernels_bound())
