"""Finding backends by name. An adapter is imported only in the worker that runs it."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from difftest.errors import UsageError
from difftest.settings import EAGER, BackendSpec

GROUP = "difftest.backends"
_ALIASES = {"ort": "onnxruntime"}
_ARGUMENTS = {"compile": "compile:NAME or compile:MODULE:FUNCTION", "kernels": "kernels:FILE.py"}
# They take many seconds for each case, so they run only when they are named.
_SLOW = ("aoti",)


def registered() -> dict[str, EntryPoint]:
    found: dict[str, EntryPoint] = {}
    for entry in entry_points(group=GROUP):
        if found.setdefault(entry.name, entry).value != entry.value:
            raise UsageError(
                f"two packages register the backend {entry.name}: {found[entry.name].value}, {entry.value}"
            )
    if EAGER not in found:
        raise UsageError("no backends are registered: install difftest with `pip install .` in its checkout")
    return found


def is_bundled(spec: BackendSpec) -> bool:
    """Whether it runs only difftest's adapters. Other code may set variables before Dynamo or Triton is imported."""
    entry = registered().get(spec.name)
    is_ours = entry is not None and entry.module.startswith("difftest_backends.")
    return is_ours and spec.argument is None and not spec.setup


def canonical(label: str) -> str:
    """With the backend's own name in place of an alias."""
    return re.sub(r"^[^+:]+", lambda name: _ALIASES.get(name[0], name[0]), label)


def _parse(text: str, known: Sequence[str]) -> BackendSpec:
    head, colon, argument = canonical(text).partition(":")
    name, *variants = head.split("+")
    if name not in known:
        hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name.lower(), known, 1))
        raise UsageError(
            f"unknown backend {name!r}.{hint} The backends are {', '.join(_ARGUMENTS.get(n, n) for n in known)}."
        )
    if name in _ARGUMENTS and not argument:
        raise UsageError(f"the backend {name} is written {_ARGUMENTS[name]}")
    return BackendSpec(name, tuple(variants), argument if colon else None)


def choose_backends(
    names: str | None, options: Sequence[str] = (), setup: Sequence[str | Path] = ()
) -> list[BackendSpec]:
    """Eager, then those named, separated by commas, or else every usual one. Options are `BACKEND.KEY=VALUE`."""
    known = sorted(registered(), key=lambda name: (name in _ARGUMENTS, name))
    if names is None:
        chosen = [BackendSpec(name, optional=True) for name in known if name not in (EAGER, *_ARGUMENTS, *_SLOW)]
    else:
        chosen = [_parse(text.strip(), known) for text in names.split(",") if text.strip()]
        if not chosen:
            raise UsageError("--backends names no backend")
    specs = {spec.label: spec for spec in (BackendSpec(EAGER), *chosen)}
    for option in options:
        path, equals, value = option.partition("=")
        for alias, name in _ALIASES.items():
            path = name + path.removeprefix(alias) if path.startswith((f"{alias}.", f"{alias}+")) else path
        applies = False
        for label, spec in specs.items():
            prefix = next((p for p in (f"{label}.", f"{spec.name}.") if path.startswith(p) and path != p), None)
            if prefix and equals:
                specs[label] = replace(spec, options={**spec.options, path.removeprefix(prefix): value}, optional=False)
                applies = True
        if not applies:
            raise UsageError(f"--option {option!r} must be BACKEND.KEY=VALUE, for one of {', '.join(specs)}")
    files = tuple(dict.fromkeys(map(_setup_file, setup)))
    return [spec if spec.label == EAGER else replace(spec, setup=files) for spec in specs.values()]


def _setup_file(given: str | Path) -> str:
    path = os.path.abspath(os.path.expanduser(given))
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise UsageError(f"--setup {given}: it is not a readable file")
    return path
