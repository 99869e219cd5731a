"""Triage beside a run, of the failures as they arrive. What it leaves is for `difftest triage` afterwards."""

import queue
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from difftest.cli import triage
from difftest.cli.terminal import complain
from difftest.processes.nursery import Stopped
from difftest.results import CaseRecord, Result
from difftest.runner.pool import Pool, cores
from difftest.store import read_run

if TYPE_CHECKING:
    from difftest.triage.dispatch import Triage

_CORES_PER_LANE = 4
# For the reductions that are under way when the run ends.
_PATIENCE = 120.0
_UNWINDING = 10.0


class Beside:
    """It starts, and imports torch, at the first failure."""

    def __init__(self, folder: Path, is_campaign: bool) -> None:
        self._folder, self._is_campaign = folder, is_campaign
        self._arrived: queue.SimpleQueue[tuple[dict[str, CaseRecord], list[Result]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._guarded, daemon=True)
        self._mutex = threading.Lock()
        self._pool: Pool | None = None
        self._is_over = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Drop the work that is under way."""
        with self._mutex:
            self._is_over = True
            if self._pool is not None:
                self._pool.close()
        self.finish(_UNWINDING)

    def finish(self, patience: float = _PATIENCE) -> None:
        """Take up no further failure, and wait for those that have been."""
        self._is_over = True
        self._arrived.put(None)
        if self._thread.ident is not None:
            self._thread.join(patience)

    def hear(self, cases: Mapping[str, CaseRecord], results: Sequence[Result]) -> None:
        """Results that have just been stored."""
        if failing := self._wanted(results):
            self._arrived.put(({result.case: cases[result.case] for result in failing}, failing))
            with self._mutex:
                if self._thread.ident is None and not self._is_over:
                    self._thread.start()

    def _wanted(self, results: Sequence[Result]) -> list[Result]:
        """A hang would hold a lane for many times the limit, so hangs wait until the end."""
        return [result for result in triage.wanted(results, self._is_campaign) if result.verdict != "timeout"]

    def _guarded(self) -> None:
        try:
            self._work()
        except Stopped:
            pass
        except Exception as error:  # the run matters more, and the triage after it meets the same problem
            if not self._is_over:
                complain(f"triage waits until the run has ended: {error!r}")

    def _work(self) -> None:
        run = read_run(self._folder)
        work = triage.begun(self._folder, run.cases, self._wanted(run.results))
        work.expects_more = True
        threading.Thread(target=self._feed, args=(work,), daemon=True).start()
        with triage.pool_for(run.identity, run.backends, triage.TIMEOUT) as pool:
            del run
            with self._mutex:
                if self._is_over:
                    return
                self._pool = pool
            pool.start()
            work.run(pool, max(1, cores() // _CORES_PER_LANE), triage.BUDGET, triage.announce)

    def _feed(self, work: "Triage") -> None:
        from difftest.triage.grouping import failures

        try:
            while (arrived := self._arrived.get()) is not None:
                work.add(failures(*arrived))
        finally:
            work.stop()
