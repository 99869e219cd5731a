"""`difftest fuzz`, which takes the options of `difftest run`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from difftest.cli.selection import Chosen
from difftest.cli.sweep import Sweep
from difftest.cli.terminal import complain
from difftest.errors import UsageError
from difftest.fuzz.campaign import LAG, Campaign, Wishes
from difftest.program import Program
from difftest.results import CaseRecord
from difftest.settings import EAGER, BackendSpec
from difftest.sources import select
from difftest.store.export import replace_file

HELP = """Generate new programs and run them, for --budget (default: 10m) or up to --limit programs.

The selection gives the calls to mutate, and --op the operators that every program must use one of.
With --shard, each shard has its own sequence of programs, and its own --budget and --limit.
"""
BUDGET = "10m"
PROGRAMS_FILE = "programs.prog"


def fuzz(sweep: Sweep, chosen: Chosen, ops: Sequence[str], limit: int | None, own_seeds: bool) -> None:
    seeds = chosen.cases
    pool = sweep.pool
    generator = pool.worker(BackendSpec(EAGER))
    generator.start()
    try:
        seeds = select(seeds, ops=ops)
    except UsageError:
        # The fuzzer knows operators that the traces do not have.
        if not generator.call("invoke", "difftest.fuzz.generate", "catalogued", ops):
            raise
    stored = sweep.begin(f"Fuzzing from {len(seeds):,} seeds", chosen, (), {"fuzz": {"ops": list(ops)}})
    sequence = f"{pool.settings.seed} {chosen.shard}" if chosen.shard else pool.settings.seed
    wishes = Wishes(sequence, [case.program for case in seeds], ops, own_seeds)
    campaign = Campaign(wishes, generator, pool.nursery.scratch / "generating.prog", len(sweep.slots), complain)
    unfinished = campaign.resume(stored.cases, stored.results)

    def programs() -> Iterator[tuple[str, Program]]:
        yield from unfinished
        while limit is None or len(campaign) < limit:
            yield campaign.next(sweep.add_case)

    try:
        sweep.run(programs(), limit or LAG * LAG, limit, campaign.add)
    finally:
        write_programs(list(sweep.records.values()), sweep.store.folder)


def write_programs(cases: Iterable[CaseRecord], folder: Path) -> None:
    texts = (f"\nProgram: {case.id}\n{case.program}" for case in cases)
    replace_file(folder / PROGRAMS_FILE, ["Format: 1\n", *texts])
