"""Feeding cases to the workers, and their results to the store and the terminal."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

from difftest.cache.reuse import Code, Reuse
from difftest.ci.known import KnownIssue, label
from difftest.cli.progress import Display
from difftest.cli.selection import Chosen
from difftest.cli.terminal import say
from difftest.errors import UsageError
from difftest.program import Program
from difftest.program.models import Compilable
from difftest.report.wording import counted
from difftest.results import CaseRecord, Result
from difftest.results.fired import matching, united
from difftest.results.verdicts import NOT_FIRED
from difftest.runner.identity import about, identity, other_variables, record
from difftest.runner.lane import Sink
from difftest.runner.pool import Pool
from difftest.settings import EAGER, BackendSpec
from difftest.sources import Problem
from difftest.sources.selection import near_names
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
    listener: Callable[[Mapping[str, CaseRecord], Sequence[Result]], None] = lambda *_: None
    """It is told of results once they are stored."""
    records: dict[str, CaseRecord] = field(default_factory=dict)
    done: set[tuple[str, str, str]] = field(default_factory=set)
    passed_over: set[str] = field(default_factory=set)
    """The cases that --fired has left out."""

    @property
    def slots(self) -> list[tuple[str, str]]:
        """The backend and profile of each of a case's results."""
        return list(itertools.product(self.pool.hellos, self.pool.settings.values))

    def begin(self, what: str, chosen: Selection, cases: Iterable[CaseRecord], more: Mapping[str, Any]) -> StoredRun:
        """Start or resume the run, and return what its folder held. `more` joins its identity."""
        pool, hello = self.pool, self.pool.hellos[EAGER]
        records = {case.id: case for case in cases}
        pool.complete_hellos()
        who = {**identity(pool.settings, self.specs, pool.hellos, chosen.ids), **more}
        who |= {SHARD: str(chosen.shard)} if chosen.shard else {}
        stored = self.store.begin(
            who,
            about(self.command, chosen.problems) | {"passes": passes_of(pool)},
            records.values(),
            other_variables(self.specs, pool.hellos, chosen.has_users_code),
        )
        self.records, self.done = stored.cases | records, {result.key for result in stored.results}
        self.passed_over = {case.id for case in stored.passed_over}
        if self.reuse is not None:
            self.reuse.begin(pool.hellos)
            pool.witness = self.reuse.case_ended
        say(f"{what} on {', '.join(pool.hellos)}; {hello.device} ({hello.hardware}); into {self.store.folder}")
        if self.done:
            say(f"Resuming: {len(self.done):,} results are there already.")
        return stored

    def add_case(self, case: CaseRecord) -> None:
        self.records[case.id] = case
        self.store.add_case(case)

    def cover(
        self, what: str, chosen: Selection, cases: Sequence[tuple[CaseRecord, Compilable]], limit: int | None
    ) -> None:
        """Run what the store lacks of these cases, or of the first `limit` that --fired keeps."""
        self.begin(what, chosen, () if limit else (case for case, _ in cases), {"limit": limit} if limit else {})
        if limit and chosen.shard:
            limit = len(range(chosen.shard.number - 1, limit, chosen.shard.count))

        def pending() -> list[tuple[str, Compilable]]:
            first = list(itertools.islice((each for each in cases if each[0].id not in self.passed_over), limit))
            for case, _ in first:
                if case.id not in self.records:
                    self.add_case(case)
            return [(case.id, compilable) for case, compilable in first if self._lacking(case.id)]

        self.run(pending, len(pending()), limit or (None if self.pool.settings.fired else len(cases)))

    def run(
        self,
        pending: Callable[[], Iterable[tuple[str, Compilable]]],
        count: int,
        total: int | None,
        also: Sink = lambda *_: None,
        spared: Callable[[str], Sequence[Result]] = lambda _: (),
    ) -> None:
        """`count` is about how many cases are pending, and `total` how many the run has, if that is known.

        `pending` is asked again whenever --fired has left out some of what it gave.
        `spared` gives the results of the backends that a case is not to run on.
        """
        pool, reuse = self.pool, self.reuse
        versions = {name: hello.versions for name, hello in pool.hellos.items()}
        with Display(self.records, total and total * len(self.slots), len(self.done), pool.settings.timing) as display:

            def sink(results: Sequence[Result], code: Mapping[tuple[str, str], str]) -> None:
                kept = [result for result in results if result.kind != NOT_FIRED]
                for case in {result.case for result in results if result.kind == NOT_FIRED}:
                    self._pass_over(case, [result for result in results if result.case == case])
                    display.pass_over()
                label(self.issues, self.records, kept, versions)
                self.store.add(kept, code)
                self.done |= {result.key for result in kept}
                display.add(kept)
                self.listener(self.records, kept)
                also(results, code)

            def fresh(results: Sequence[Result], code: Mapping[tuple[str, str], str]) -> None:
                sink(results, code)
                if reuse is not None and all(result.kind != NOT_FIRED for result in results):
                    reuse.collect(results, code)

            def begun(cases: Iterable[tuple[str, Compilable]]) -> Iterator[tuple[str, Compilable]]:
                for case, compilable in cases:
                    if results := [result for result in spared(case) if result.key not in self.done]:
                        sink(results, {})
                    yield case, compilable

            before = None
            while before != len(self.passed_over) and not pool.nursery.closed:
                before, cases = len(self.passed_over), pending()
                if reuse is not None and pool.remembered:
                    cases = self._recall(reuse, [(c, p) for c, p in cases if isinstance(p, Program)], sink)
                    count = len(cases)
                    pool.revive({name for case, _ in cases for name in (EAGER, *self._lacking(case))})
                jobs = min(self.jobs or pool.default_jobs(count), count)
                pool.run(begun(cases), fresh, jobs, self.done, self.deadline)

    def _pass_over(self, case: str, results: Sequence[Result]) -> None:
        self.store.pass_over(replace(self.records[case], passed_over=united(r.fired for r in results) or []))
        self.passed_over.add(case)

    def _lacking(self, case: str) -> list[str]:
        slots = () if case in self.passed_over else self.slots
        return [name for name, profile in slots if (case, name, profile) not in self.done]

    def _screened(self, recalled: list[Result]) -> list[Result]:
        """What --fired makes of one case's results from the cache. None are left if they do not settle it."""
        globs = self.pool.settings.fired
        if not globs or any(matching(globs, r.fired) or r.key in self.done for r in recalled):
            return recalled
        is_settled = {result.backend for result in recalled} >= set(self.pool.screens())
        return [replace(result, kind=NOT_FIRED) for result in recalled if is_settled]

    def _recall(self, reuse: Reuse, pending: list[tuple[str, Program]], sink: Sink) -> list[tuple[str, Program]]:
        """Give the sink what the cache has, and return the cases that still lack results."""
        for start in range(0, len(pending), _CASES_PER_COMMIT):
            results: list[Result] = []
            code: Code = {}
            for case, program in pending[start : start + _CASES_PER_COMMIT]:
                found, texts = reuse.recall(case, program)
                found = self._screened(found)
                results += [result for result in found if result.key not in self.done]
                code |= texts if found and found[0].kind != NOT_FIRED else {}
            sink(results, code)
        return [(case, program) for case, program in pending if self._lacking(case)]


def passes_of(pool: Pool) -> dict[str, dict[str, bool]]:
    return {name: hello.passes for name, hello in pool.hellos.items() if hello.passes is not None}


def require_passes(pool: Pool) -> None:
    """Raise `UsageError` if a glob of --fired could keep no case."""
    pool.complete_hellos()
    if not (passes := passes_of(pool)):
        raise UsageError(f"--fired needs a backend that can tell which passes fire, unlike {' and '.join(pool.hellos)}")
    names = [name for each in passes.values() for name in each]
    for glob in pool.settings.fired if all(passes.values()) else ():
        if not matching([glob], names):
            own = [name for each in passes.values() for name, is_own in each.items() if is_own]
            hint = near_names(glob, {name: [name.lower()] for name in (*own, *names)})
            raise UsageError(f"--fired {glob!r} matches no pass or pattern of {' or '.join(passes)}{hint}")


def replay(sweep: Sweep, chosen: Chosen, limit: int | None) -> None:
    """`limit` is for --fired."""
    cases = chosen.own_cases()
    part = f" (shard {chosen.shard} of {len(chosen.cases):,})" if chosen.shard else ""
    sweep.cover(f"{counted(len(cases), 'case')}{part}", chosen, [(record(c), c.program) for c in cases], limit)
    if sweep.reuse is not None:
        for name, doubt in sweep.reuse.doubts.items():
            say(f"Not caching {'any backend' if name == EAGER else name}: {doubt}.")
        if sweep.reuse.problem:
            say(f"The cache cannot be written: {sweep.reuse.problem}.")
