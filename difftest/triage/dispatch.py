"""Triage of a whole run: lanes take the failures that no finding explains yet."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

from difftest.results.combining import may_have_corrupted
from difftest.runner.lane import Lane
from difftest.runner.pool import Pool
from difftest.settings import EAGER
from difftest.triage.findings import Finding, write_finding
from difftest.triage.grouping import Cause, Failure
from difftest.triage.investigate import Study, finding_of, study, write_up
from difftest.triage.probe import Probe


class Triage:
    def __init__(self, folder: Path, findings: Sequence[Finding], failures: Sequence[Failure]) -> None:
        """`findings` are those that the folder has already."""
        self.folder, self.findings = folder, list(findings)
        self._causes = {finding.id: Cause(**finding.cause) for finding in findings}
        self._written = set(self._causes)
        self._changed = threading.Condition()
        self._busy: list[Failure] = []
        # A label may have come or gone since, and the finding's files must not be written again for that.
        done = {(case, f.backend, f.verdict, self._causes[f.id].sort) for f in findings for case in f.cases}
        self.pending = [each for each in failures if (each.case.id, *each.kind[:3]) not in done]
        for finding in findings:
            self._absorb(finding)

    def _peers(self, failure: Failure) -> list[Finding]:
        return [f for f in self.findings if (f.backend, f.verdict, self._causes[f.id].sort, f.known) == failure.kind]

    def _join(self, finding: Finding, failure: Failure) -> None:
        finding.cases.append(failure.case.id)
        finding.models = sorted({*finding.models, *failure.case.models})

    def _absorb(self, finding: Finding) -> None:
        cause = self._causes[finding.id]
        kind = (finding.backend, finding.verdict, cause.sort, finding.known)
        left = []
        for failure in self.pending:
            # A failure that did not happen again says nothing about any that differ from it.
            if failure.kind == kind and (
                cause.explains(failure) if finding.reproduced else failure.look in cause.looks
            ):
                self._join(finding, failure)
            else:
                left.append(failure)
        self.pending = left
        finding.cause = asdict(cause)
        if finding.id in self._written:
            write_finding(self.folder, finding)

    def _take(self) -> Failure | None:
        """The next failure that none of those in other lanes is likely to explain."""

        def free() -> Failure | None:
            busy = self._busy
            return next(
                (f for f in self.pending if not any(b.kind == f.kind and set(b.ops) <= set(f.ops) for b in busy)), None
            )

        with self._changed:
            self._changed.wait_for(lambda: free() or not self.pending)
            if (failure := free()) is not None:
                self.pending.remove(failure)
                self._busy.append(failure)
            return failure

    def _file(self, found: Study, finding: Finding) -> Finding:
        """The finding that the study belongs to: an earlier one, or else this."""
        with self._changed:
            self._busy.remove(found.failure)
            same = (
                peer
                for peer in self._peers(found.failure)
                if peer.reproduced
                and finding.reproduced
                and self._causes[peer.id].is_same(peer.blame, found.cause, found.blame, peer.verdict)
            )
            home = next(same, finding)
            if home is finding:
                self.findings.append(finding)
                self._causes[finding.id] = found.cause
            self._causes[home.id].learn(found.failure)
            self._join(home, found.failure)
            self._absorb(home)
            self._changed.notify_all()
            return home

    def run(self, pool: Pool, jobs: int, budget: float, report: Callable[[Finding], None]) -> None:
        """`budget` is the seconds for one reduction. Each finding is stored as soon as it is done."""

        def work(lane: Lane) -> None:
            while (failure := self._take()) is not None:
                label = failure.result.backend
                probe = Probe(lane, label, pool.hellos[label].features)
                found = study(failure, probe, budget)
                finding = finding_of(found, pool.hellos[EAGER].versions | pool.hellos[label].versions)
                if self._file(found, finding) is finding:
                    write_up(self.folder, found, finding, probe, pool.nursery, pool.hellos[EAGER])
                    with self._changed:
                        self._written.add(finding.id)
                        write_finding(self.folder, finding)
                        report(finding)
                # A faulty kernel may have damaged its process.
                if found.outcome.verdict == "crash" or may_have_corrupted(found.outcome):
                    lane.workers[label].stop()
                for worker in lane.workers.values():
                    worker.recycle()
                    if failure.case.file:  # its code may have changed anything
                        worker.stop()

        pool.each_lane(jobs, work)
