"""The listed bugs: the files of `difftest/bugs/`, each one cause, with its facts in a header. See docs/ci.md."""

import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast, get_args

from difftest.ci.toml_files import Invalid, as_names, as_text, check_keys, is_link, line_of, parse_toml
from difftest.errors import UsageError
from difftest.program import MODES, Mode, ParseError, Program, parse_programs
from difftest.results import FINDINGS, Result, Verdict
from difftest.results.blame import Blame, Stage
from difftest.results.symptoms import VALUES, Symptom
from difftest.results.verdicts import STRUCTURAL

FOLDER = Path(__file__).parents[1] / "bugs"
OPENING, CLOSING = "# /// bug", "# ///"
NONE_FOUND, NOT_SEARCHED = "none found", "not searched"
AVX2, CARD = "AVX2", "a card"
MISMATCHES = (VALUES, *STRUCTURAL, "sign of zero")

_REQUIRED = ("title", "backends", "verdict", "stage", "guilty", "versions", "upstream")
_KEYS = (*_REQUIRED, "symptom", "culprit", "mode", "needs", "issue")


@dataclass(frozen=True)
class Bug:
    path: Path
    title: str
    backends: tuple[str, ...]
    verdict: Verdict
    symptom: str
    """For a mismatch, one of `MISMATCHES`. For an error, a part of its message. Otherwise empty."""
    stage: Stage
    guilty: str
    versions: Mapping[str, str]
    upstream: str
    """A link, `NONE_FOUND` or `NOT_SEARCHED`."""
    culprit: str | None = None
    """As in `Blame`."""
    mode: Mode = "eval"
    """For a model. A program has its own."""
    needs: tuple[str, ...] = ()
    header: tuple[str, ...] = field(default=(), repr=False)
    """The TOML, each line at its place in the file."""
    issues: tuple[dict[str, Any], ...] = field(default=(), repr=False)
    """Its `[[issue]]` tables, which `known_files` checks."""

    @property
    def name(self) -> str:
        return f"{self.path.parent.name}/{self.path.stem}"

    @property
    def link(self) -> str | None:
        return self.upstream if is_link(self.upstream) else None

    @property
    def is_model(self) -> bool:
        return self.path.suffix == ".py"

    @functools.cached_property
    def programs(self) -> list[Program]:
        """Each shows the bug on every one of the backends."""
        programs = []
        for line, program in () if self.is_model else parse_programs(_text(self.path)):
            if isinstance(program, ParseError):
                raise UsageError(f"{self.path}:{line}: {program.cause}")
            programs.append(program)
        return programs

    def is_shown_by(self, result: Result) -> bool:
        if result.verdict != self.verdict:
            return False
        if self.verdict == "mismatch":
            return Symptom.of(result).sort == self.symptom
        return self.symptom in (result.message or "")


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _header(path: Path) -> tuple[int, list[str]]:
    """Where it opens, and its TOML below as many blank lines as keep the line numbers."""
    lines = [line.rstrip() for line in _text(path).split("\n")]
    if OPENING not in lines:
        raise UsageError(f"{path}:1: the file has no header, which starts with the line {OPENING!r}")
    start = lines.index(OPENING)
    toml = [""] * (start + 1)
    for line in lines[start + 1 :]:
        if line == CLOSING:
            return start, toml
        if not line.startswith("#"):
            break
        toml.append(line[1:])
    raise UsageError(f"{path}:{len(toml) + 1}: the header must end with the line {CLOSING!r}")


def read_bug(path: Path) -> Bug:
    start, lines = _header(path)
    try:
        return _bug(path, parse_toml(path, lines), tuple(lines))
    except Invalid as invalid:
        raise UsageError(f"{path}:{line_of(lines, start, invalid.key)}: {invalid}") from None


def _bug(path: Path, table: dict[str, Any], header: tuple[str, ...]) -> Bug:
    def one(key: str, choices: tuple[str, ...] | None = None, default: str | None = None) -> Any:
        return as_names(key, as_text(key, table[key]), choices)[0] if key in table else default

    check_keys("header", table, _KEYS, _REQUIRED)
    verdict, versions, issues = one("verdict", FINDINGS), table["versions"], table.get("issue", [])
    if ("symptom" in table) != (verdict in ("mismatch", "error")):
        raise Invalid("verdict", "a mismatch or an error has a symptom, and a crash or a timeout has none")
    if not (backends := as_names("backends", table["backends"])):
        raise Invalid("backends", "backends is an empty list")
    if not isinstance(versions, dict) or not versions:
        raise Invalid("versions", f'versions takes a table such as {{ torch = "2.13.0" }}, not {versions!r}')
    if not is_link(upstream := one("upstream")) and upstream not in (NONE_FOUND, NOT_SEARCHED):
        raise Invalid("upstream", f"upstream takes a link, {NONE_FOUND!r} or {NOT_SEARCHED!r}, not {upstream!r}")
    if not isinstance(issues, list) or not all(isinstance(issue, dict) for issue in issues):
        raise Invalid("issue", "each known issue starts with [[issue]]")
    return Bug(
        path,
        one("title"),
        backends,
        verdict,
        one("symptom", MISMATCHES if verdict == "mismatch" else None, ""),
        one("stage", get_args(Stage)),
        one("guilty"),
        {library: as_text("versions", version) for library, version in versions.items()},
        upstream,
        one("culprit"),
        cast(Mode, one("mode", MODES, "eval")),
        as_names("needs", table.get("needs", []), (AVX2, CARD)),
        header,
        tuple(issues),
    )


def read_bugs(folder: Path) -> list[Bug]:
    return [read_bug(path) for path in sorted(folder.glob("*/*")) if path.suffix in (".prog", ".py")]


@functools.cache
def bundled_bugs() -> tuple[Bug, ...]:
    return tuple(read_bugs(FOLDER))


def has_nonfinite(program: Program) -> bool:
    """Whether an input is given a NaN or an infinity."""
    values = (value for _, spec in program.inputs for value in spec.values or ())
    return any(isinstance(value, float) and not math.isfinite(value) for value in values)


def _outline(program: Program) -> tuple[object, ...]:
    """What two reductions of one failure have in common, whatever their sizes and overloads."""
    ops = {call.op.split(".")[1].rstrip("_") for call in program.calls}
    kinds = {re.sub(r"^b?f\d\d$", "float", spec.dtype) for _, spec in program.inputs}
    return ops, kinds, program.mode, program.times_called > 1, has_nonfinite(program)


def listed_as(
    backend: str, program: Program, result: Result, blame: Blame, bugs: Iterable[Bug] | None = None
) -> Bug | None:
    """The listed bug that a reduced program's failure is. It is for the reader, and decides no exit status.

    They have one backend and symptom, the same stage if the list knows it, and either the same culprit or a program of
    the same outline. A bug of a backend is also one of its variants.
    """
    names = {backend, backend.partition("+")[0]}
    alike = [
        bug
        for bug in (bundled_bugs() if bugs is None else bugs)
        if names & set(bug.backends) and bug.is_shown_by(result) and bug.stage in (blame.stage, "unknown")
    ]
    outlined = [bug for bug in alike if _outline(program) in map(_outline, bug.programs)]
    found = outlined or [bug for bug in alike if bug.culprit is not None and bug.culprit == blame.culprit]
    return found[0] if len(found) == 1 else None
