"""`difftest fuzz`, which takes the options of `difftest run`."""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from difftest.cli.selection import Chosen
from difftest.cli.sweep import Sweep
from difftest.cli.terminal import complain
from difftest.digests import content_digest
from difftest.errors import UsageError
from difftest.fuzz.campaign import LAG, Campaign
from difftest.fuzz.corpus import CORPUS_FILE, corpus_file, read_corpus, write_corpus
from difftest.fuzz.patterns import PatternExamples
from difftest.fuzz.planning import Wishes
from difftest.fuzz.requests import Catalogued
from difftest.fuzz.steering import Steering
from difftest.program import Mode, Program, case_id, parse_program
from difftest.program.printing import format_line
from difftest.results import CaseRecord, Result
from difftest.runner.identity import record
from difftest.runner.pool import Pool
from difftest.settings import EAGER, BackendSpec
from difftest.sources import select
from difftest.store.export import replace_file

HELP = """Generate new programs and run them, for --budget (default: 10m) or up to --limit programs.

The selection gives the calls to mutate, and --op the operators that every program must use one of.
With --fired, programs are aimed at that pass, --limit counts those in which it fires, and the budget holds too.
With --shard, each shard has its own sequence of programs, and its own --budget and --limit.
"""
BUDGET = "10m"
_DYNAMIC_EVERY = 3
PROGRAMS_FILE = "programs.prog"


@dataclass(frozen=True)
class Inherited:
    steering: Steering = field(default_factory=Steering)
    digest: str | None = None


def inherit(corpus: Path | None, out: Path | None) -> Inherited:
    if corpus is None:
        return Inherited()
    if out is not None and corpus_file(corpus).resolve() == (out / CORPUS_FILE).resolve():
        raise UsageError(f"--corpus is an earlier campaign's. To go on with the one in {out}, leave it out")
    return Inherited(read_corpus(corpus), content_digest(corpus_file(corpus).read_bytes()))


def _examples(pool: Pool) -> dict[str, list[Program]]:
    found: dict[str, dict[str, Program]] = {}
    for name, program in itertools.chain.from_iterable(pool.ask_each(PatternExamples())):
        found.setdefault(name, {})[case_id(program)] = program
    return {name: list(programs.values()) for name, programs in found.items()}


def _spared(sweep: Sweep, case: str) -> list[Result]:
    """Dynamic shapes double a program's cost, and mostly show what the same compiler shows without them."""
    hellos, settings = sweep.pool.hellos, sweep.pool.settings
    if settings.fired or int(case, 16) % _DYNAMIC_EVERY == 0:
        return []
    reason = f"beside its static form, a dynamic backend is given one generated program in {_DYNAMIC_EVERY}"
    about = Result(case, "", "", "skipped", reason, device=hellos[EAGER].device, mode=sweep.records[case].mode)
    return [
        replace(about, backend=label, values=profile, dtype=settings.dtype, seed=settings.seed)
        for label, profile in sweep.slots
        if "dynamic" in hellos[label].features and label.replace("+dynamic", "") in hellos.keys() - {label}
    ]


def fuzz(
    sweep: Sweep,
    chosen: Chosen,
    ops: Sequence[str],
    limit: int | None,
    own_seeds: bool,
    modes: Sequence[Mode],
    inherited: Inherited,
) -> None:
    seeds = chosen.cases
    pool = sweep.pool
    generator = pool.worker(BackendSpec(EAGER))
    generator.start()
    try:
        seeds = select(seeds, ops=ops)
    except UsageError:
        # The fuzzer knows operators that the traces do not have.
        if not generator.call(Catalogued(ops)):
            raise
    asked = {"ops": list(ops), "modes": list(modes), "corpus": inherited.digest}
    stored = sweep.begin(f"Fuzzing from {len(seeds):,} seeds", chosen, (), {"fuzz": asked})
    tested = [hello for label, hello in pool.hellos.items() if label != EAGER or len(pool.hellos) == 1]
    wishes = Wishes(
        f"{pool.settings.seed} {chosen.shard}" if chosen.shard else pool.settings.seed,
        [replace(case.program.at(0).inlined(), mode="eval", autocast=None) for case in seeds],
        ops,
        own_seeds,
        modes,
        {feature for hello in tested for feature in hello.features},
        _examples(pool),
        pool.settings.fired,
    )
    scratch = pool.nursery.scratch / "generating.prog"
    campaign = Campaign(wishes, inherited.steering, generator, scratch, len(sweep.slots), complain)
    unfinished = campaign.resume(stored)

    def programs() -> Iterator[tuple[str, Program]]:
        while unfinished:
            yield unfinished.pop(0)
        while limit is None or len(campaign) - len(sweep.passed_over) < limit:
            yield campaign.next(lambda case: sweep.add_case(record(case)))

    try:
        sweep.run(programs, limit or LAG * LAG, limit, campaign.add, functools.partial(_spared, sweep))
    finally:
        folder = sweep.store.folder
        write_programs([case for case in sweep.records.values() if case.id not in sweep.passed_over], folder)
        write_corpus(campaign.learnt(), folder)


def write_programs(cases: Collection[CaseRecord], folder: Path) -> None:
    texts = (f"\nProgram: {case.id}\n{case.program}" for case in cases)
    replace_file(folder / PROGRAMS_FILE, [format_line(parse_program(case.program) for case in cases), *texts])
