"""Reading and checking TOML files of known issues."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from difftest.ci.bugs import bundled_bugs
from difftest.ci.known import KnownIssue
from difftest.ci.toml_files import Invalid, as_names, as_text, check_keys, is_link, line_of, parse_toml
from difftest.errors import UsageError
from difftest.program import DTYPES, MODES
from difftest.results import FINDINGS
from difftest.results.blame import Stage
from difftest.settings import PROFILES
from difftest.sources.content import decode, read_bytes
from difftest.sources.entries import Unreadable

_KEYS = [field.name for field in fields(KnownIssue)]
_REQUIRED = ("id", "reason", "backend", "verdict")
_NARROWING = ("ops", "cases", "program", "message")
_CHOICES = {
    "verdict": (*FINDINGS, "imprecise", "inconclusive"),
    "device": ("cpu", "cuda"),
    "mode": MODES,
    "stage": get_args(Stage),
    "values": PROFILES,
    "dtypes": tuple(DTYPES),
}
_FORMAT_VERSION = 1
_HEADER = re.compile(r"\s*\[\[\s*issue\s*\]\]")


def load_known(paths: Iterable[str | Path] = (), bundled: bool = True) -> list[KnownIssue]:
    """The issues of the user's files, then the bundled ones. A user's issue replaces a bundled one of the same id."""
    found: dict[str, tuple[str, KnownIssue]] = {}
    for path in {Path(path).expanduser().resolve(): Path(path).expanduser() for path in paths}.values():
        for place, issue in _read(path):
            if issue.id in found:
                raise UsageError(f"{place}: the id {issue.id!r} is already used at {found[issue.id][0]}")
            found[issue.id] = place, issue
    for bug in bundled_bugs() if bundled else ():
        link = {"link": bug.link} if bug.link else {}
        for place, issue in _issues(bug.path, bug.header, [link | entry for entry in bug.issues]):
            found.setdefault(issue.id, (place, issue))
    return [issue for _, issue in found.values()]


def _read(path: Path) -> list[tuple[str, KnownIssue]]:
    """Each issue with its `FILE:LINE`."""
    try:
        with path.open("rb") as stream:
            text = decode(read_bytes(stream))
    except (OSError, Unreadable) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    lines = text.split("\n")
    document = parse_toml(path, lines)
    if (version := document.pop("format", _FORMAT_VERSION)) != _FORMAT_VERSION:
        cause = f"unknown format {version!r}: this difftest reads format {_FORMAT_VERSION}"
        raise UsageError(f"{path}:{line_of(lines, 0, 'format')}: {cause}")
    for key, value in document.items():
        if key != "issue" or not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
            raise UsageError(f"{path}:{line_of(lines, 0, key)}: unexpected {key!r}: each entry starts with [[issue]]")
    return _issues(path, lines, document.get("issue", []))


def _issues(path: Path, lines: Sequence[str], entries: Sequence[dict[str, Any]]) -> list[tuple[str, KnownIssue]]:
    starts = [number for number, line in enumerate(lines) if _HEADER.match(line)]
    issues = []
    for start, entry in zip(starts if len(starts) == len(entries) else [0] * len(entries), entries, strict=True):
        try:
            issues.append((f"{path}:{start + 1}", _issue(entry)))
        except Invalid as invalid:
            raise UsageError(f"{path}:{line_of(lines, start, invalid.key)}: {invalid}") from None
    return issues


def _issue(entry: dict[str, Any]) -> KnownIssue:
    check_keys("issue", entry, _KEYS, _REQUIRED)
    if not any(key in entry for key in _NARROWING):
        raise Invalid(None, f"the issue would hide every such finding: give it one of {', '.join(_NARROWING)}")
    given = {key: _value(key, value) for key, value in entry.items()}
    return KnownIssue(**{"examples": given.get("cases", ()), **given})


def _value(key: str, value: Any) -> Any:
    match key:
        case "id" | "reason":
            return " ".join(as_text(key, value).split())
        case "link":
            if not is_link(as_text(key, value)):
                raise Invalid(key, f"link must be an http or https address, not {value!r}")
            return value
        case "program" | "message":
            try:
                return re.compile(as_text(key, value))
            except re.error as error:
                raise Invalid(key, f"{key} is not a regular expression: {error}") from None
        case "versions":
            return _ranges(value)
        case _:
            return _names(key, value)


def _ranges(value: Any) -> dict[str, SpecifierSet]:
    advice = 'versions takes ranges such as { torch = ">=2.13,<2.15" }'
    if not isinstance(value, dict):
        raise Invalid("versions", f"{advice}, not {value!r}")
    try:
        return {library: SpecifierSet(as_text("versions", text)) for library, text in value.items()}
    except InvalidSpecifier as error:
        raise Invalid("versions", f"{advice}: {error}") from None


def _names(key: str, value: Any) -> tuple[str, ...]:
    names = as_names(key, value, _CHOICES.get(key))
    if not names and key != "examples":
        raise Invalid(key, f"{key} is an empty list")
    if key == "ops":
        return tuple("aten." + re.sub(r"^(torch\.ops\.)?aten(\.|::)", "", name) for name in names)
    if key == "backend":
        return tuple(re.sub(r"^ort\b", "onnxruntime", name) for name in names)
    return names
