"""Filtering cases by operator, model and id."""

import difflib
import fnmatch
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from difftest.errors import UsageError
from difftest.program import Mode, case_id
from difftest.sources.cases import Case
from difftest.sources.loading import collection_paused
from difftest.sources.variety import most_varied_first

_LISTED = 5


def select(
    cases: Iterable[Case],
    *,
    ops: Sequence[str] = (),
    models: Sequence[str] = (),
    ids: Sequence[str] = (),
    limit: int | None = None,
    seed: int = 0,
    modes: Sequence[Mode] = ("eval",),
) -> list[Case]:
    """The cases that pass every filter, most varied first. A smaller limit gives a prefix of a larger one's result."""
    if limit is not None and limit < 1:
        raise UsageError(f"--limit must be at least 1, not {limit}")
    everything = chosen = list(cases)
    if ops:
        names = _matching("--op", ops, {call.op for case in everything for call in case.program.calls}, op_spellings)
        chosen = [case for case in chosen if any(call.op in names for call in case.program.calls)]
    if models:
        names = _matching("--model", models, {name for case in everything for name in case.models}, _model_spellings)
        chosen = [case for case in chosen if not names.isdisjoint(case.models)]
    if ids:
        # An id may be that of the program as recorded, or of the case in one of its modes.
        known = {case.id: case for case in (*everything, *in_modes(everything, modes))}
        wanted = {found for text in ids for found in _identified(text, list(known.values()))}
        chosen = [case for case in (*chosen, *in_modes(chosen, modes)) if case.id in wanted]
    if everything and not chosen:
        given = {"--op": ops, "--model": models, "--case": ids}
        filters = " ".join(f"{flag} {text}" for flag, texts in given.items() for text in texts)
        raise UsageError(f"each filter matches some case, but no case passes them all: {filters}")
    with collection_paused():
        return in_modes(most_varied_first(list({case.id: case for case in chosen}.values()), seed)[:limit], modes)


def op_spellings(op: str) -> list[str]:
    _, name, overload = op.split(".")
    return [
        prefix + rest for prefix in ("", "aten.", "aten::", "torch.ops.aten.") for rest in (name, f"{name}.{overload}")
    ]


def _model_spellings(model: str) -> list[str]:
    return [model.rpartition("/")[2], model, model.partition("/")[0]]


def _matching(flag: str, patterns: Sequence[str], names: set[str], spellings: Callable[[str], list[str]]) -> set[str]:
    """The names that some pattern matches, in any spelling and any letter case."""
    spelled = {name: [text.lower() for text in spellings(name)] for name in sorted(names)}
    matched: set[str] = set()
    for pattern in patterns:
        glob = pattern.strip().lower()
        found = {name for name, texts in spelled.items() if glob in texts or fnmatch.filter(texts, glob)}
        if not found:
            raise UsageError(f"{flag} {pattern!r} matches nothing in these traces{near_names(glob, spelled)}")
        matched |= found
    return matched


def near_names(text: str, spelled: dict[str, list[str]]) -> str:
    if not spelled:
        return ": they name none"
    stem = text.strip("*")
    owners = {spelling: name for name, texts in spelled.items() for spelling in texts}
    near = [spelling for spelling in owners if stem in spelling] or difflib.get_close_matches(
        stem, owners, _LISTED, 0.75
    )
    if near:
        return f"; did you mean {_some(list(dict.fromkeys(owners[spelling] for spelling in near)))}?"
    return f"; they have {_some(list(spelled))}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")


def _identified(text: str, cases: Sequence[Case]) -> list[str]:
    """The ids that `text` stands for: a program's name, the start of one id, or a glob over names."""
    text = text.strip()
    named = [(name, case.id) for case in cases for name in (case.program.name, *case.aliases) if name is not None]
    if found := [id_ for name, id_ in named if name == text]:
        return found
    found = sorted({case.id for case in cases if text and case.id.startswith(text.lower())})
    if len(found) > 1:
        raise UsageError(f"--case {text!r} is the start of several ids: {_some(found)}")
    if found := found or [id_ for name, id_ in named if fnmatch.fnmatchcase(name, text)]:
        return found
    hint = near_names(text.lower(), {name: [name.lower()] for name, _ in named}) if named else ""
    raise UsageError(f"--case {text!r} is neither a case's id nor a program's name in these traces{hint}")


def in_modes(cases: Iterable[Case], modes: Sequence[Mode]) -> list[Case]:
    """A case for each mode. A program that says `Mode: train` has only that one."""
    found: dict[str, Case] = {}
    for case in cases:
        for mode in modes if case.program.mode == "eval" else [case.program.mode]:
            program = case.program if mode == case.program.mode else replace(case.program, mode=mode)
            each = case if program is case.program else replace(case, id=case_id(program), program=program)
            found.setdefault(each.id, each)
    return list(found.values())
