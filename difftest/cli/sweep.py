"""Feeding cases to the workers, and their results to the store and the terminal."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from difftest.cache.reuse import Code, Reuse
from difftest.ci.known import KnownIssue, label
from difftest.cli.progress import Display
from difftest.cli.selection import Chosen
from difftest.cli.terminal import say
from difftest.program import Program
from difftest.program.models import Compilable
from difftest.report.wording import counted
from difftest.results import CaseRecord, Result
from difftest.runner.identity import about, identity, other_variables, record
from difftest.runner.lane import Sink
from difftest.runner.pool import Pool
from difftest.settings import EAGER, BackendSpec
from difftest.sources import Case, Problem
from difftest.store import RunStore, StoredRun
from difftest.store.shards import SHARD, Shard

_CASES_PER_COMMIT = 200


class Selection(Protocol):
    shard: Shard | None
    has_users_code: ClassVar[bool]

    @property
    def ids(self) -> list[str]:
        """Of all its cases, in every shard."""

    @property
    def problems(self) -> Sequence[Problem]: ...


@dataclass
class Sweep:
    pool: Pool
    store: RunStore
    specs: Sequence[BackendSpec]
    issues: Sequence[KnownIssue]
    command: str
    jobs: int | None
    deadline: float | None
    reuse: Reuse | None = None
    records: dict[str, CaseRecord] = field(default_factory=dict)
    done: set[tuple[str, str, str]] = field(default_factory=set)

    @property
    def slots(self) -> list[tuple[str, str]]:
        """The backend and profile of each of a case's results."""
        return list(itertools.product(self.pool.hellos, self.pool.settings.values))

    def begin(self, what: str, chosen: Selection, cases: Iterable[CaseRecord], more: Mapping[str, Any]) -> StoredRun:
        """Start or resume the run, and return what its folder held. `more` joins its identity."""
        pool, hello = self.pool, self.pool.hellos[EAGER]
        records = {case.id: case for case in cases}
        pool.hash_libraries()
        who = {**identity(pool.settings, self.specs, pool.hellos, chosen.ids), **more}
        who |= {SHARD: str(chosen.shard)} if chosen.shard else {}
        stored = self.store.begin(
            who,
            about(self.command, chosen.problems),
            records.values(),
            other_variables(self.specs, pool.hellos, chosen.has_users_code),
        )
        self.records, self.done = stored.cases | records, {result.key for result in stored.results}
        if self.reuse is not None:
            self.reuse.begin(pool.hellos)
            pool.witness = self.reuse.case_ended
        say(f"{what} on {', '.join(pool.hellos)}; {hello.device} ({hello.hardware}); into {self.store.folder}")
        if self.done:
            say(f"Resuming: {len(self.done):,} results are there already.")
        return stored

    def add_case(self, case: Case) -> None:
        self.records[case.id] = record(case)
        self.store.add_case(self.records[case.id])

    def run(
        self,
        pending: Iterable[tuple[str, Compilable]],
        count: int,
        total: int | None,
        also: Callable[[Sequence[Result]], None] = lambda _: None,
    ) -> None:
        """`count` is about how many cases are pending, and `total` how many the run has, if that is known."""
        pool, reuse = self.pool, self.reuse
        versions = {name: hello.versions for name, hello in pool.hellos.items()}
        with Display(self.records, total and total * len(self.slots), len(self.done), pool.settings.timing) as display:

            def sink(results: Sequence[Result], code: Mapping[tuple[str, str], str]) -> None:
                label(self.issues, self.records, results, versions)
                self.store.add(results, code)
                display.add(results)
                also(results)

            def fresh(results: Sequence[Result], code: Mapping[tuple[str, str], str]) -> None:
                sink(results, code)
                if reuse is not None:
                    reuse.collect(results, code)

            if reuse is not None and pool.remembered:
                pending = self._recall(reuse, [(c, p) for c, p in pending if isinstance(p, Program)], sink)
                count = len(pending)
                pool.revive({name for case, _ in pending for name in (EAGER, *self._lacking(case))})
            pool.run(pending, fresh, min(self.jobs or pool.default_jobs(count), count), self.done, self.deadline)

    def _lacking(self, case: str) -> list[str]:
        return [name for name, profile in self.slots if (case, name, profile) not in self.done]

    def _recall(self, reuse: Reuse, pending: list[tuple[str, Program]], sink: Sink) -> list[tuple[str, Program]]:
        """Give the sink what the cache has, and return the cases that still lack results."""
        for start in range(0, len(pending), _CASES_PER_COMMIT):
            results: list[Result] = []
            code: Code = {}
            for case, program in pending[start : start + _CASES_PER_COMMIT]:
                found, texts = reuse.recall(case, program)
                results += [result for result in found if result.key not in self.done]
                code |= texts
            sink(results, code)
            self.done |= {result.key for result in results}
        return [(case, program) for case, program in pending if self._lacking(case)]


def replay(sweep: Sweep, chosen: Chosen) -> None:
    """Run what the store lacks."""
    cases = chosen.own_cases()
    part = f" (shard {chosen.shard} of {len(chosen.cases):,})" if chosen.shard else ""
    sweep.begin(f"{counted(len(cases), 'case')}{part}", chosen, map(record, cases), {})
    pending = [(c.id, c.program) for c in cases if any((c.id, *slot) not in sweep.done for slot in sweep.slots)]
    sweep.run(pending, len(pending), len(cases))
    if sweep.reuse is not None:
        for name, doubt in sweep.reuse.doubts.items():
            say(f"Not caching {'any backend' if name == EAGER else name}: {doubt}.")
        if sweep.reuse.problem:
            say(f"The cache cannot be written: {sweep.reuse.problem}.")
