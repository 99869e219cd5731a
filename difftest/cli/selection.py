"""The options that choose cases, shared by the commands that read traces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import typer

from difftest.errors import UsageError
from difftest.program import Mode, Program
from difftest.runner.pool import Pool
from difftest.settings import EAGER, BackendSpec, Settings
from difftest.sources import Case, Problem, load, select, unknown_operators
from difftest.store.shards import Shard

_PANEL = "Selection"
TracesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--traces",
        metavar="PATH",
        help="A file or folder, - for standard input, hf://datasets/OWNER/NAME/FILE, published or opinfo. "
        "Repeatable. Default: the bundled traces.",
        rich_help_panel=_PANEL,
    ),
]
OpOption = Annotated[
    list[str] | None, typer.Option("--op", metavar="GLOB", help="Only these operators.", rich_help_panel=_PANEL)
]
ModelOption = Annotated[
    list[str] | None, typer.Option("--model", metavar="GLOB", help="Only these models' calls.", rich_help_panel=_PANEL)
]
CaseOption = Annotated[
    list[str] | None,
    typer.Option("--case", metavar="ID", help="Only this case, by id or by name.", rich_help_panel=_PANEL),
]
LimitOption = Annotated[
    int | None,
    typer.Option("--limit", metavar="N", min=1, help="A seeded sample, as varied as can be.", rich_help_panel=_PANEL),
]
FiredOption = Annotated[
    list[str] | None,
    typer.Option(
        "--fired",
        metavar="GLOB",
        help="Only the cases that such a pass or pattern changes. --limit then counts those.",
        rich_help_panel=_PANEL,
    ),
]
SkipInvalidOption = Annotated[
    bool, typer.Option("--skip-invalid", help="Go on without the rows that are bad.", rich_help_panel=_PANEL)
]
ShardOption = Annotated[
    str | None,
    typer.Option(
        "--shard",
        metavar="I/N",
        help="Only part I of N, from 1/N to N/N. difftest report merges the parts.",
        rich_help_panel=_PANEL,
    ),
]
SeedOption = Annotated[int, typer.Option("--seed", metavar="N", help="Decides the sample and every input value.")]

Validator = Callable[[Sequence[Program]], list[str | None]]


@dataclass
class Chosen:
    cases: list[Case]
    problems: list[Problem]
    """The bad rows that --skip-invalid left out."""
    shard: Shard | None = None
    has_users_code: ClassVar[bool] = False

    @property
    def ids(self) -> list[str]:
        return [case.id for case in self.cases]

    def own_cases(self) -> list[Case]:
        """Those of the shard, in the selection's order.

        A case's cost follows its operators and its size. So the cases are sorted by those, and dealt out like cards.
        """
        if self.shard is None:
            return self.cases
        if self.shard.count > len(self.cases):
            raise UsageError(
                f"--shard {self.shard} needs a case for each shard, and only {len(self.cases):,} are chosen"
            )

        def cost(case: Case) -> tuple[list[str], int, str]:
            program = case.program
            return [call.op for call in program.calls], sum(spec.numel for _, spec in program.inputs), case.id

        dealt = {case.id for case in sorted(self.cases, key=cost)[self.shard.number - 1 :: self.shard.count]}
        return [case for case in self.cases if case.id in dealt]


def _by_name(programs: Sequence[Program]) -> list[str | None]:
    """Quick: torch is started only to look at an operator whose name is in doubt."""
    doubtful = unknown_operators({call.op for program in programs for call in program.calls})
    suspects = [n for n, program in enumerate(programs) if any(call.op in doubtful for call in program.calls)]
    if not suspects:
        return [None] * len(programs)
    with Pool([BackendSpec(EAGER)], Settings(device="cpu")) as pool:
        found = dict(zip(suspects, pool.problems([programs[n] for n in suspects]), strict=True))
    return [found.get(n) for n in range(len(programs))]


def choose(
    traces: Sequence[str] | None,
    ops: Sequence[str] | None,
    models: Sequence[str] | None,
    ids: Sequence[str] | None,
    limit: int | None,
    seed: int = 0,
    skip_invalid: bool = False,
    validator: Validator = _by_name,
    modes: Sequence[Mode] = ("eval",),
) -> Chosen:
    """Read and select cases. Unless they are to be skipped, bad rows raise one `UsageError` that lists them all."""
    loaded = load(traces or (), seed=seed, ops=ops or ())
    causes = validator([case.program for case in loaded.cases])
    checked = list(zip(loaded.cases, causes, strict=True))
    problems = loaded.problems + [Problem(case.origin, cause) for case, cause in checked if cause]
    valid = [case for case, cause in checked if not cause]
    if problems and (not skip_invalid or not valid):
        count = f"the traces have {len(problems):,} problem{'s' * (len(problems) > 1)}"
        advice = ["Mend them, or give --skip-invalid to go on without them."] if valid else []
        raise UsageError("\n".join([f"{count}:", *(f"  {problem}" for problem in problems), *advice]))
    cases = select(valid, ops=ops or (), models=models or (), ids=ids or (), limit=limit, seed=seed, modes=modes)
    return Chosen(cases, problems)
