"""`difftest check`, which takes the options of `difftest run`."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from difftest.cli.sweep import Sweep
from difftest.digests import content_digest
from difftest.errors import UsageError
from difftest.program.models import SOURCE
from difftest.report.wording import counted
from difftest.runner.identity import model_record
from difftest.runner.user_files import setup_files
from difftest.sources import Problem
from difftest.sources.model_files import ModelCase
from difftest.store.shards import Shard

HELP = """Check whole models as users compile them, and say which module, line, kernel and stage is wrong.

MODEL is a .py file with Model, get_init_inputs and get_inputs, a .pt2 archive, a reproducer that torch wrote, or a
folder of those. Its Python is run. Both modes are checked unless --mode names one.
--model and --case go by a file's name.
"""


@dataclass
class ChosenModels:
    cases: list[ModelCase]
    shard: Shard | None = None
    problems: Sequence[Problem] = ()
    has_users_code: ClassVar[bool] = True

    @property
    def ids(self) -> list[str]:
        """With a hash of what each file imports from its folder."""
        paths = {case.file.path for case in self.cases if case.file.path.endswith(SOURCE)}
        digests = {path: content_digest(*dict(sorted(setup_files(path).items())).values()) for path in paths}
        return [f"{case.id} {digests.get(case.file.path)}" for case in self.cases]

    def own_cases(self) -> list[ModelCase]:
        files = list(dict.fromkeys(case.file.path for case in self.cases))
        if self.shard is None:
            return self.cases
        if self.shard.count > len(files):
            raise UsageError(f"--shard {self.shard} needs a model for each shard, and only {len(files):,} are chosen")
        return [case for case in self.cases if case.file.path in files[self.shard.number - 1 :: self.shard.count]]


def check(sweep: Sweep, chosen: ChosenModels, limit: int | None) -> None:
    """`limit` is for --fired."""
    cases = chosen.own_cases()
    files, modes = {case.file.path for case in cases}, dict.fromkeys(case.file.mode for case in cases)
    part = f" (shard {chosen.shard})" if chosen.shard else ""
    if limit is not None:
        order = sorted(files)
        random.Random(sweep.pool.settings.seed).shuffle(order)
        cases = sorted(cases, key=lambda case: order.index(case.file.path))
    what = f"{counted(len(files), 'model')}{part}, in {' and '.join(modes)},"
    sweep.cover(what, chosen, [(model_record(case), case.file) for case in cases], limit)
