"""Comparing two backends of different names, by giving the old one the new one's name."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from difftest.errors import UsageError
from difftest.registry import canonical
from difftest.settings import EAGER
from difftest.store import StoredRun

# The parts of a run's identity that have an entry for each backend.
_BY_BACKEND = ("versions", "code", "options")


def parse_pairs(texts: Sequence[str]) -> dict[str, str]:
    """From each `OLD=NEW`, the old backend by the new one."""
    pairs: dict[str, str] = {}
    for text in texts:
        old, _, new = map(canonical, map(str.strip, text.partition("=")))
        if not (old and new):
            raise UsageError(f"--pair {text!r} must be OLD=NEW, as in inductor=inductor+dynamic")
        if pairs.setdefault(new, old) != old:
            raise UsageError(f"--pair {text!r}: {new} is paired with {pairs[new]} already")
    return pairs


def require(backends: Sequence[str], wanted: Sequence[str], name: str) -> None:
    for backend in wanted:
        if backend not in backends:
            raise UsageError(f"--pair: {name} has no backend {backend}. It has {', '.join(backends)}.")


def obvious_pairs(old: StoredRun, new: StoredRun) -> dict[str, str]:
    """If each run has one compiler, those are meant."""
    ours, theirs = ([backend for backend in run.backends if backend != EAGER] for run in (old, new))
    return {theirs[0]: ours[0]} if len(ours) == len(theirs) == 1 and ours != theirs else {}


def renamed(run: StoredRun, names: Mapping[str, str]) -> StoredRun:
    """With only these backends: each has its key for a name, and the results of its value."""
    identity: dict[str, Any] = {**run.identity, "backends": list(names)}
    for part in (part for part in _BY_BACKEND if isinstance(identity.get(part), dict)):
        identity[part] = {new: identity[part][old] for new, old in names.items() if old in identity[part]}
    results = [replace(r, backend=new) for new, old in names.items() for r in run.results if r.backend == old]
    code = {(key[0], new): run.code[key] for new, old in names.items() for key in run.code if key[1] == old}
    return replace(run, meta={**run.meta, "identity": identity}, results=results, code=code)
