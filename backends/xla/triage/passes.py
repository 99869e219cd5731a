"""Which HLO passes ran, from the names of the files that XLA dumps. XLA has no other list, and ignores wrong names."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from ..compile import Options

_FILE = re.compile(r"\.(\d{4,})\.([^.]+)\.after_([^.]+)\.before_([^.]+)\.txt$")


class Dump(NamedTuple):
    started: bool
    """Whether XLA was given a module at all."""
    passes: list[str]
    """Those after which the module was dumped, in order."""
    stopped_in: str | None
    """The pass that came next, if the passes did not finish. Exact only where every pass was dumped."""


def dumping(folder: str, every_pass: bool) -> Options:
    # XLA takes `.*` to mean only the passes that change the module.
    return {"xla_dump_to": folder, "xla_dump_hlo_as_text": True, "xla_dump_hlo_pass_re": ".+" if every_pass else ".*"}


def take_dump(folder: str) -> Dump:
    """Read the folder, and remove it."""
    names = [path.name for path in Path(folder).iterdir()]
    shutil.rmtree(folder)
    entries = sorted((int(found[1]), found[2], found[3], found[4]) for name in names if (found := _FILE.search(name)))
    pipelines = {"pipeline-start", "pipeline-end", *(pipeline for _, pipeline, _, _ in entries)}
    passes = list(dict.fromkeys(after for _, _, after, _ in entries if after not in pipelines))
    finished = not entries or any("after_optimizations" in name for name in names)
    return Dump(bool(names), passes, None if finished else entries[-1][3])


def without(options: Options, name: str) -> Options:
    return {"xla_disable_hlo_passes": ",".join(filter(None, [options.get("xla_disable_hlo_passes"), name]))}
