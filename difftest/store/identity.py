"""All that decides a run's results. A run is resumed only if none of it has changed."""

import functools
import hashlib
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from difftest import __version__
from difftest.program import format_program
from difftest.results import CaseRecord
from difftest.results.outcomes import Hello
from difftest.settings import EAGER, BackendSpec, Settings
from difftest.sources import Case


@functools.cache
def own_packages() -> list[Path]:
    specs = map(importlib.util.find_spec, ("difftest", "difftest_backends"))
    return [Path(spec.origin).parent for spec in specs if spec and spec.origin]


def build() -> str:
    """difftest's version, with a hash of its code and of its adapters', which tells edited checkouts apart."""
    digest = hashlib.sha256()
    for package in own_packages():
        for path in sorted(package.rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{__version__}+{digest.hexdigest()[:10]}"


def identity(
    settings: Settings, specs: Sequence[BackendSpec], hellos: Mapping[str, Hello], cases: Sequence[Case]
) -> dict[str, Any]:
    selection = hashlib.sha256(" ".join(sorted(case.id for case in cases)).encode()).hexdigest()[:10]
    return {
        "difftest build": build(),
        "backends": list(hellos),
        "versions": {label: hello.versions for label, hello in hellos.items()},
        "options": {spec.label: dict(spec.options) for spec in specs if spec.options},
        "device": hellos[EAGER].device,
        "hardware": hellos[EAGER].hardware,
        "numerics": hellos[EAGER].settings,
        "seed": settings.seed,
        "dtype": settings.dtype,
        "values": list(settings.values),
        "full-size": settings.full_size,
        "timing": settings.timing,
        "threads": settings.threads,
        "cases": f"{len(cases)} cases, {selection}",
    }


def record(case: Case) -> CaseRecord:
    ops = list(dict.fromkeys(call.op for call in case.program.calls))
    text = format_program(case.program)
    return CaseRecord(
        case.id, text, ops, case.program.name, case.op, case.args, case.models, case.aliases, case.synthetic
    )
