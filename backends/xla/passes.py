"""Which HLO passes ran or changed a module, from what XLA dumps. XLA has no other list, and ignores wrong names."""

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from .compile import Options, compile_lowered

_FILE = re.compile(
    r"(?P<module>.*)\.(?P<step>\d{4,})\.(?P<pipeline>[^.]+)\.after_(?P<after>[^.]+)\.before_(?P<before>[^.]+)\.txt"
)


class Dump(NamedTuple):
    started: bool
    """Whether XLA was given a module at all."""
    passes: list[str]
    """Those after which the module was dumped, in order."""
    stopped_in: str | None
    """The pass that came next, if the passes did not finish. Exact only where every pass was dumped."""
    changing: list[str]
    """Those of `passes` after which the module's text was another. Some report a change when they have made none."""


def dumping(folder: str, every_pass: bool) -> Options:
    # XLA takes `.*` to mean only the passes that report a change.
    return {"xla_dump_to": folder, "xla_dump_hlo_as_text": True, "xla_dump_hlo_pass_re": ".+" if every_pass else ".*"}


def take_dump(folder: str) -> Dump:
    """Read the folder, and remove it."""
    names = [path.name for path in Path(folder).iterdir()]
    entries = sorted(filter(None, map(_FILE.fullmatch, names)), key=lambda found: (found["module"], int(found["step"])))
    pipelines = {"pipeline-start", "pipeline-end", *(found["pipeline"] for found in entries)}
    passes: dict[str, bool] = {}
    before = b""
    for found in entries:
        text = Path(folder, found[0]).read_bytes()
        if found["after"] not in pipelines:
            passes[found["after"]] = passes.get(found["after"]) or text != before
        before = text
    shutil.rmtree(folder)
    finished = not entries or any("after_optimizations" in name for name in names)
    changing = [name for name, has_changed in passes.items() if has_changed]
    return Dump(bool(names), list(passes), None if finished else entries[-1]["before"], changing)


def compile_noting(lowered: jax.stages.Lowered, options: Options, fired: set[str]) -> jax.stages.Compiled:
    """Add the passes that change the module to `fired`. A user's own dump takes a second compilation."""
    folder = tempfile.mkdtemp(prefix="difftest-xla-")
    try:
        compiled = compile_lowered(lowered, {**options, **dumping(folder, every_pass=False)})
    finally:
        fired.update(take_dump(folder).changing)
    is_dumped = "xla_dump" in " ".join([*options, os.environ.get("XLA_FLAGS", "")])
    return compile_lowered(lowered, options) if is_dumped else compiled


def all_passes(options: Options, device: jax.Device) -> list[str]:
    folder = tempfile.mkdtemp(prefix="difftest-xla-")
    with jax.default_device(device):
        lowered = jax.jit(lambda x: -x).lower(np.float32(0))
        compile_lowered(lowered, {**options, **dumping(folder, every_pass=True)})
    return take_dump(folder).passes


def without(options: Options, name: str) -> Options:
    return {"xla_disable_hlo_passes": ",".join(filter(None, [options.get("xla_disable_hlo_passes"), name]))}
