"""Reading and checking TOML files of known issues."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from difftest.ci.known import KnownIssue
from difftest.errors import UsageError
from difftest.program import DTYPES, MODES
from difftest.results import FINDINGS
from difftest.results.blame import Stage
from difftest.settings import PROFILES
from difftest.sources.content import decode, read_bytes
from difftest.sources.entries import Unreadable

BUNDLED = Path(__file__).with_name("known.toml")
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


class _Invalid(Exception):
    def __init__(self, key: str | None, cause: str) -> None:
        super().__init__(cause)
        self.key = key


def load_known(paths: Iterable[str | Path] = (), bundled: bool = True) -> list[KnownIssue]:
    """The issues of the user's files, then the bundled ones. A user's issue replaces a bundled one of the same id."""
    found: dict[str, tuple[str, KnownIssue]] = {}
    for path in {Path(path).expanduser().resolve(): Path(path).expanduser() for path in paths}.values():
        for place, issue in _read(path):
            if issue.id in found:
                raise UsageError(f"{place}: the id {issue.id!r} is already used at {found[issue.id][0]}")
            found[issue.id] = place, issue
    for place, issue in _read(BUNDLED) if bundled else ():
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
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        position = re.search(r"at line (\d+)", str(error))
        raise UsageError(f"{path}:{position[1] if position else len(lines)}: this is not TOML: {error}") from None
    if (version := document.pop("format", _FORMAT_VERSION)) != _FORMAT_VERSION:
        cause = f"unknown format {version!r}: this difftest reads format {_FORMAT_VERSION}"
        raise UsageError(f"{path}:{_line(lines, 0, 'format')}: {cause}")
    for key, value in document.items():
        if key != "issue" or not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
            raise UsageError(f"{path}:{_line(lines, 0, key)}: unexpected {key!r}: each entry starts with [[issue]]")
    entries = document.get("issue", [])
    starts = [number for number, line in enumerate(lines) if _HEADER.match(line)]
    issues = []
    for start, entry in zip(starts if len(starts) == len(entries) else [0] * len(entries), entries, strict=True):
        try:
            issues.append((f"{path}:{start + 1}", _issue(entry)))
        except _Invalid as invalid:
            raise UsageError(f"{path}:{_line(lines, start, invalid.key)}: {invalid}") from None
    return issues


def _line(lines: Sequence[str], start: int, key: str | None) -> int:
    """The first line from `start` on that sets the key, which tomllib does not tell. Failing that, `start` itself."""
    sets_key = re.compile(rf"""\s*(\[+\s*(issue\.)?)?["']?{re.escape(key or "")}["']?\s*[=.\]]""")
    return 1 + next((n for n in range(start, len(lines)) if key and sets_key.match(lines[n])), start)


def _issue(entry: dict[str, Any]) -> KnownIssue:
    for key in entry:
        if key not in _KEYS:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(key.lower(), _KEYS, 1))
            raise _Invalid(key, f"unknown key {key!r}.{hint} The keys are {', '.join(_KEYS)}.")
    if missing := [key for key in _REQUIRED if key not in entry]:
        raise _Invalid(None, f"the issue lacks {' and '.join(missing)}")
    if not any(key in entry for key in _NARROWING):
        raise _Invalid(None, f"the issue would hide every such finding: give it one of {', '.join(_NARROWING)}")
    given = {key: _value(key, value) for key, value in entry.items()}
    return KnownIssue(**{"examples": given.get("cases", ()), **given})


def _value(key: str, value: Any) -> Any:
    match key:
        case "id" | "reason":
            return " ".join(_text(key, value).split())
        case "link":
            if not re.fullmatch(r"https?://\S+", _text(key, value)):
                raise _Invalid(key, f"link must be an http or https address, not {value!r}")
            return value
        case "program" | "message":
            try:
                return re.compile(_text(key, value))
            except re.error as error:
                raise _Invalid(key, f"{key} is not a regular expression: {error}") from None
        case "versions":
            return _ranges(value)
        case _:
            return _names(key, value)


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise _Invalid(key, f"{key} takes text in quotes, not {value!r}")
    return value


def _ranges(value: Any) -> dict[str, SpecifierSet]:
    advice = 'versions takes ranges such as { torch = ">=2.13,<2.15" }'
    if not isinstance(value, dict):
        raise _Invalid("versions", f"{advice}, not {value!r}")
    try:
        return {library: SpecifierSet(_text("versions", text)) for library, text in value.items()}
    except InvalidSpecifier as error:
        raise _Invalid("versions", f"{advice}: {error}") from None


def _names(key: str, value: Any) -> tuple[str, ...]:
    names = tuple(_text(key, item).strip() for item in (value if isinstance(value, list) else [value]))
    if not names and key != "examples":
        raise _Invalid(key, f"{key} is an empty list")
    for name in names:
        if name not in _CHOICES.get(key, names):
            raise _Invalid(key, f"{key} does not take {name!r}; it takes {', '.join(_CHOICES[key])}")
    if key == "ops":
        return tuple("aten." + re.sub(r"^(torch\.ops\.)?aten(\.|::)", "", name) for name in names)
    if key == "backend":
        return tuple(re.sub(r"^ort\b", "onnxruntime", name) for name in names)
    return names
