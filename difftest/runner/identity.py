"""What is stored about a run and its cases before they are run."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import datetime

from difftest.cache.environment import steering, variables
from difftest.cache.installation import build
from difftest.digests import content_digest
from difftest.program import format_program
from difftest.registry import is_bundled
from difftest.results import CaseRecord
from difftest.results.hello import Hello
from difftest.runner.user_files import backend_files, setup_files
from difftest.settings import EAGER, BackendSpec, Settings
from difftest.sources import Case, Problem
from difftest.sources.model_files import ModelCase
from difftest.store.identity import Identity


def setup_digests(specs: Sequence[BackendSpec]) -> dict[str, str]:
    """For each setup file, one hash of it and of what it imports from its folder."""
    found = {path: setup_files(path) for spec in specs for path in spec.setup}
    return {path: content_digest(*(files[name] for name in sorted(files))) for path, files in found.items()}


def _code(spec: BackendSpec, hello: Hello) -> dict[str, str]:
    """A hash of each library and of each of the user's files. A version number misses an edit."""
    files = {name: content_digest(content) for name, content in backend_files(spec).items()}
    return hello.code | hello.other_code | files


def other_variables(specs: Sequence[BackendSpec], hellos: Mapping[str, Hello], has_models: bool) -> dict[str, str]:
    """What else must not change before a run is resumed. A user's code may read any variable."""
    has_other_code = not all(map(is_bundled, specs)) or any(hello.other_code for hello in hellos.values())
    return variables() if has_other_code or has_models else {}


def identity(
    settings: Settings, specs: Sequence[BackendSpec], hellos: Mapping[str, Hello], ids: Sequence[str]
) -> Identity:
    selection = hashlib.sha256(" ".join(sorted(ids)).encode()).hexdigest()[:10]
    found: Identity = {
        "difftest build": build(),
        "backends": list(hellos),
        "versions": {label: hello.versions for label, hello in hellos.items()},
        "code": {spec.label: _code(spec, hellos[spec.label]) for spec in specs if spec.label in hellos},
        "environment": steering(),
        "options": {spec.label: dict(spec.options) for spec in specs if spec.options},
        "setup": setup_digests(specs),
        "device": hellos[EAGER].device,
        "hardware": hellos[EAGER].hardware,
        "numerics": hellos[EAGER].settings,
        "seed": settings.seed,
        "dtype": settings.dtype,
        "values": list(settings.values),
        "full-size": settings.full_size,
        "timing": settings.timing,
        "threads": settings.threads,
        "cases": f"{len(ids)} cases, {selection}",
    }
    if settings.fired:
        found["fired"] = list(settings.fired)
    return found


def record(case: Case) -> CaseRecord:
    ops = list(dict.fromkeys(call.op for call in case.program.calls))
    text = format_program(case.program)
    return CaseRecord(
        case.id,
        text,
        ops,
        case.program.name,
        case.op,
        case.args,
        case.models,
        case.aliases,
        case.synthetic,
        case.program.mode,
    )


def model_record(case: ModelCase) -> CaseRecord:
    return CaseRecord(case.id, case.text, [], case.name, mode=case.file.mode, file=case.file.path)


def about(command: str, problems: Sequence[Problem] = ()) -> dict[str, object]:
    """What describes a run, and decides nothing."""
    started = datetime.now().astimezone().isoformat(timespec="seconds")
    return {"command": command, "started": started, "invalid": list(map(str, problems))}
