"""Triage of a whole run: lanes take the failures that no finding explains yet."""

import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from difftest.processes.nursery import Stopped
from difftest.results.combining import may_have_corrupted
from difftest.results.outcomes import Outcome
from difftest.results.symptoms import Severity
from difftest.runner.lane import Lane
from difftest.runner.pool import Pool
from difftest.settings import EAGER
from difftest.triage.causes import is_generators_own
from difftest.triage.excerpts import by_excerpts
from difftest.triage.findings import Finding
from difftest.triage.grouping import Failure, may_share_cause
from difftest.triage.investigate import finding_of, study, write_up
from difftest.triage.ledger import Ledger
from difftest.triage.probe import Probe

# Of the budget for one reduction. An error's cause is known from its words, and strides matter least.
_SHARES = {Severity.ERROR: 1 / 2, Severity.SIGN_OF_ZERO: 1 / 3, Severity.STRIDES: 1 / 3}


class Triage:
    def __init__(self, folder: Path, findings: Sequence[Finding], failures: Iterable[Failure] = ()) -> None:
        """`findings` are those that the folder has already."""
        self.folder, self.ledger = folder, Ledger(folder, findings)
        self.pending: list[Failure] = []
        """The worst and then the smallest first."""
        self.expects_more = False
        """Whether idle lanes wait for further failures."""
        self._changed = threading.Condition()
        self._busy: list[Failure] = []
        self._seen: set[object] = set()
        self._is_stopped = False
        self.add(failures)

    def add(self, failures: Iterable[Failure]) -> None:
        with self._changed:
            for failure in failures:
                # Special values show again what ordinary ones do.
                if failure.key not in self._seen and not self.ledger.has(failure):
                    self.pending.append(failure)
                self._seen.add(failure.key)
            self.pending.sort(key=lambda failure: failure.order)
            self._absorb()

    def stop(self) -> None:
        """Take up no further failure."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def left(self) -> list[Failure]:
        with self._changed:
            return [*self._busy, *self.pending]

    def _absorb(self) -> None:
        before = None
        while before != len(self.pending):  # one that is explained may have twins
            before = len(self.pending)
            self.pending = [failure for failure in self.pending if not self.ledger.absorb(failure)]
        self.ledger.save()
        self._changed.notify_all()

    def _take(self) -> Failure | None:
        """The next failure that none of those in other lanes is likely to explain."""

        def free() -> Failure | None:
            return next((f for f in self.pending if not any(may_share_cause(b, f) for b in self._busy)), None)

        with self._changed:
            self._changed.wait_for(lambda: self._is_stopped or free() or not (self.pending or self.expects_more))
            if (failure := None if self._is_stopped else free()) is not None:
                self.pending.remove(failure)
                self._busy.append(failure)
            return failure

    def _explain(self, failure: Failure, lane: Lane, pool: Pool, budget: float) -> Finding | None:
        """Returns the finding, if it is a new one."""
        label = failure.result.backend
        probe = Probe(lane, label, pool.hellos[label].features)
        with self._changed:
            suspects = self.ledger.suspects(failure)
        home, rest = by_excerpts(failure, probe, suspects)
        if home is not None:
            with self._changed:
                self.ledger.join(home, failure)
            # A new process costs more than both experiments.
            may_stray = is_generators_own(home.blame) or failure.symptom.verdict == "crash"
            _tidy(lane, failure, may_stray and may_have_corrupted(Outcome(**vars(failure.result))))
            return None
        found = study(failure, probe, budget * _SHARES.get(failure.symptom.severity, 1), rest)
        finding = finding_of(found, pool.hellos[EAGER].versions | pool.hellos[label].versions)
        with self._changed:
            is_new = not self.ledger.merge(finding, failure)
        if is_new:
            write_up(self.folder, found, finding, probe, pool.nursery, pool.hellos[EAGER])
            if pool.nursery.closed:  # its reproducer may have been killed
                raise Stopped
            with self._changed:
                self.ledger.enter(finding, failure)
        _tidy(lane, failure, may_have_corrupted(found.outcome))
        return finding if is_new else None

    def run(
        self, pool: Pool, jobs: int, budget: float, report: Callable[[Finding], None], deadline: float | None = None
    ) -> None:
        """`budget` is the seconds for one reduction. Each finding is stored as soon as it is done.

        Work that outlasts `deadline`, a time on the monotonic clock, is dropped.
        """

        def work(lane: Lane) -> None:
            while (failure := self._take()) is not None:
                try:
                    finding = self._explain(failure, lane, pool, budget)
                except BaseException:
                    self.stop()
                    if pool.nursery.closed:  # its scratch files are gone too
                        raise Stopped from None
                    raise
                with self._changed:
                    self._busy.remove(failure)
                    self._absorb()
                    if finding is not None:
                        report(finding)

        pool.each_lane(jobs, work, deadline)


def _tidy(lane: Lane, failure: Failure, may_be_damaged: bool) -> None:
    """A faulty kernel may have damaged its process."""
    if may_be_damaged:
        lane.workers[failure.result.backend].stop()
    for worker in lane.workers.values():
        worker.recycle()
        if failure.case.file:  # its code may have changed anything
            worker.stop()
