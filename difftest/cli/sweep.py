"""Feeding cases to the workers, and their results to the store and the terminal."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from difftest.cli.progress import Display
from difftest.cli.selection import Chosen
from difftest.cli.terminal import say
from difftest.program import Program
from difftest.runner.identity import identity, record
from difftest.runner.pool import Pool
from difftest.runner.settings import EAGER, BackendSpec
from difftest.sources import Case
from difftest.store import CaseRecord, Result, RunStore, StoredRun
from difftest.triage.known import KnownIssue, label


@dataclass
class Sweep:
    pool: Pool
    store: RunStore
    specs: Sequence[BackendSpec]
    issues: Sequence[KnownIssue]
    command: str
    jobs: int | None
    deadline: float | None
    records: dict[str, CaseRecord] = field(default_factory=dict)
    done: set[tuple[str, str, str]] = field(default_factory=set)

    @property
    def slots(self) -> list[tuple[str, str]]:
        """The backend and profile of each of a case's results."""
        return list(itertools.product(self.pool.hellos, self.pool.settings.values))

    def begin(self, what: str, chosen: Chosen, cases: Sequence[Case], more: Mapping[str, Any]) -> StoredRun:
        """Start or resume the run, and return what its folder held. `more` joins its identity."""
        pool, hello = self.pool, self.pool.hellos[EAGER]
        about = {
            "command": self.command,
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "invalid": [str(problem) for problem in chosen.problems],
        }
        records = {case.id: record(case) for case in cases}
        who = identity(pool.settings, self.specs, pool.hellos, chosen.cases) | dict(more)
        stored = self.store.begin(who, about, records.values())
        self.records, self.done = stored.cases | records, {result.key for result in stored.results}
        say(f"{what} on {', '.join(pool.hellos)}; {hello.device} ({hello.hardware}); into {self.store.folder}")
        if self.done:
            say(f"Resuming: {len(self.done):,} results are there already.")
        return stored

    def add_case(self, case: Case) -> None:
        self.records[case.id] = record(case)
        self.store.add_case(self.records[case.id])

    def run(
        self,
        pending: Iterable[tuple[str, Program]],
        count: int,
        total: int | None,
        also: Callable[[Sequence[Result]], None] = lambda _: None,
    ) -> None:
        """`count` is about how many cases are pending, and `total` how many the run has, if that is known."""
        pool = self.pool
        versions = {name: hello.versions for name, hello in pool.hellos.items()}
        with Display(self.records, total and total * len(self.slots), len(self.done)) as display:

            def sink(results: Sequence[Result], code: Mapping[tuple[str, str], str]) -> None:
                label(self.issues, self.records, results, versions)
                self.store.add(results, code)
                display.add(results)
                also(results)

            pool.run(pending, sink, min(self.jobs or pool.default_jobs(count), count), self.done, self.deadline)


def replay(sweep: Sweep, chosen: Chosen) -> None:
    """Run what the store lacks."""
    cases = chosen.cases
    sweep.begin(f"{len(cases):,} cases", chosen, cases, {})
    pending = [(c.id, c.program) for c in cases if any((c.id, *slot) not in sweep.done for slot in sweep.slots)]
    sweep.run(pending, len(pending), len(cases))
