"""`difftest fuzz`, which takes the options of `difftest run`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from difftest.cli.selection import Chosen
from difftest.cli.sweep import Sweep
from difftest.cli.terminal import complain
from difftest.errors import UsageError
from difftest.fuzz.campaign import LAG, Campaign, Wishes
from difftest.fuzz.requests import Catalogued
from difftest.program import Mode, Program, parse_program
from difftest.program.printing import format_line
from difftest.results import CaseRecord
from difftest.runner.identity import record
from difftest.settings import EAGER, BackendSpec
from difftest.sources import select
from difftest.store.export import replace_file

HELP = """Generate new programs and run them, for --budget (default: 10m) or up to --limit programs.

The selection gives the calls to mutate, and --op the operators that every program must use one of.
With --fired, --limit counts the programs in which the pass fires, and the budget holds too.
With --shard, each shard has its own sequence of programs, and its own --budget and --limit.
"""
BUDGET = "10m"
PROGRAMS_FILE = "programs.prog"


def fuzz(
    sweep: Sweep, chosen: Chosen, ops: Sequence[str], limit: int | None, own_seeds: bool, modes: Sequence[Mode]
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
    in_modes = {} if tuple(modes) == ("eval",) else {"modes": list(modes)}
    stored = sweep.begin(f"Fuzzing from {len(seeds):,} seeds", chosen, (), {"fuzz": {"ops": list(ops)} | in_modes})
    sequence = f"{pool.settings.seed} {chosen.shard}" if chosen.shard else pool.settings.seed
    programs_of_seeds = [replace(case.program.at(0).inlined(), mode="eval") for case in seeds]
    wishes = Wishes(sequence, programs_of_seeds, ops, own_seeds, modes)
    campaign = Campaign(wishes, generator, pool.nursery.scratch / "generating.prog", len(sweep.slots), complain)
    unfinished = campaign.resume(stored.considered or stored.cases, stored.results)

    def programs() -> Iterator[tuple[str, Program]]:
        while unfinished:
            yield unfinished.pop(0)
        while limit is None or len(campaign) - len(sweep.passed_over) < limit:
            yield campaign.next(lambda case: sweep.add_case(record(case)))

    try:
        sweep.run(programs, limit or LAG * LAG, limit, campaign.add)
    finally:
        write_programs(
            [case for case in sweep.records.values() if case.id not in sweep.passed_over], sweep.store.folder
        )


def write_programs(cases: Collection[CaseRecord], folder: Path) -> None:
    texts = (f"\nProgram: {case.id}\n{case.program}" for case in cases)
    replace_file(folder / PROGRAMS_FILE, [format_line(parse_program(case.program) for case in cases), *texts])
