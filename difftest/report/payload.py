"""The data that the report's scripts read: an index of all cases, and the rest in parcels that open on demand."""

import base64
import gzip
import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from difftest.program import DTYPES
from difftest.program.models import ARCHIVE, SOURCE
from difftest.report import wording
from difftest.report.fired import fired_by_case
from difftest.report.problems import Entry, Problem, models_of
from difftest.report.speedups import left_out_as, speedup_of
from difftest.results import VERDICTS, CaseRecord, Result
from difftest.store import StoredRun
from difftest.triage.findings import DRAFT, PROGRAM, SCRIPT, folder_of

CASES_PER_PARCEL = 256
_LONGEST_TEXT = 40_000
_LONGEST_SUMMARY = 160
_DTYPE = re.compile(rf"\b({'|'.join(DTYPES)})\b")
# What a case's page has no use for, or gets in another way.
_LEFT_OUT: tuple[str, ...] = (
    "case",
    "kind",
    "draw",
    "worst",
    "suspect",
    "device",
    "dtype",
    "seed",
    "threads",
    "error_profile",
)
_LEFT_OUT += ("budget", "floor_us", "eager_floor_us", "subject", "spread", "exception", "message", "origin", "fired")
_FIELDS = [each.name for each in fields(Result) if each.name not in _LEFT_OUT]


def packed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 5, mtime=0)).decode()


def _packed_json(value: Any) -> str:
    return packed(json.dumps(value, separators=(",", ":"), allow_nan=False).encode())


def _short(value: Any) -> Any:
    """JSON has no infinity, and a reader no use for a fifth digit."""
    if type(value) is not float:
        return value
    return float(f"{value:.4g}") if value < 1e308 else None if math.isnan(value) else "Infinity"


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}\n... and {len(text) - _LONGEST_TEXT:,} more"


class _Names(dict[str, int]):
    """Numbers each name as it is first met."""

    def __missing__(self, name: str) -> int:
        self[name] = len(self)
        return self[name]


def _summary(case: CaseRecord) -> str:
    if case.file is not None:
        return case.file.rpartition("/")[2] or "a watched graph"
    inputs = re.findall(r"T\((\[.*?\]), (\w+)", case.program)
    return ", ".join(f"{dtype}{shape.replace(' ', '')}" for shape, dtype in inputs)[:_LONGEST_SUMMARY]


def index(
    run: StoredRun, worst: Mapping[tuple[str, str], Result], problems: Sequence[Problem], entries: Sequence[Entry]
) -> str:
    """A row for each case, in the order of the parcels. `page/data.js` gives the columns their names."""
    ops, models, backends = _Names(), _Names(), run.backends
    position = {case: n for n, case in enumerate(run.cases)}
    passes, fired = _Names(), fired_by_case(run)
    rows = []
    for case in run.cases.values():
        results = [worst.get((case.id, backend)) for backend in backends]
        cells = [
            r
            and [
                VERDICTS.index(r.verdict),
                *map(_short, (r.max_ulp, r.ref_max_ulp, speedup_of(r, case))),
                left_out_as(r) if r.speedup else None,
                r.known,
                r.reason,
                *([{"place": wording.place(r), "line": r.source_text, **r.where}] if r.where else []),
            ]
            for r in results
        ]
        elements = next((r.elements for r in results if r and r.elements is not None), None)
        replayed = run.identity.get("dtype") or "f16"
        recorded = _DTYPE.findall(case.program) if case.file is None else []
        dtypes = sorted({replayed if dtype == "f16" else dtype for dtype in recorded})
        about = [
            case.id,
            case.name,
            case.mode,
            [ops[op] for op in case.ops],
            [models[name] for name in models_of(case)],
        ]
        lists = (fired.get((case.id, backend)) for backend in backends)
        numbers = [None if names is None else [passes[name] for name in names] for names in lists]
        rows.append([*about, dtypes, _summary(case), elements, cells, case.file, numbers])
    listed = [
        {"backend": p.backend, "verdict": p.verdict, "title": p.title, "cases": [position[case] for case in p.results]}
        | {"id": p.finding and p.finding.id, "first": p.worst[0].case}
        for p in problems
    ]
    return _packed_json(
        {"ops": list(ops), "models": list(models), "backends": backends, "verdicts": VERDICTS, "cases": rows}
        | {"passes": list(passes), "entries": [[problem.number for problem in each.problems] for each in entries]}
        | {"problems": listed, "fields": _FIELDS, "parcel": CASES_PER_PARCEL, "rerun": _rerun(run)}
    )


def _rerun(run: StoredRun) -> dict[str, list[str]]:
    """The options that decide any result, those for programs alone, and those that named the traces."""
    identity = run.identity
    options = ["--backends", ",".join(run.backends), "--device", identity["device"]]
    for label, settings in identity.get("options", {}).items():
        options += [word for key, value in settings.items() for word in ("--option", f"{label}.{key}={value}")]
    options += [word for path in identity.get("setup", ()) for word in ("--setup", path)]
    for name in ("seed", "threads"):
        options += [f"--{name}", str(identity.get(name))] if identity.get(name) else []
    options += ["--values", ",".join(identity["values"])] * (len(identity["values"]) == 1)
    options += ["--no-timing"] * (not identity.get("timing"))
    modes = sorted({case.mode for case in run.cases.values() if case.file is None})
    programs = ["--mode", ",".join(modes)] * (modes != ["eval"]) + ["--full-size"] * bool(identity.get("full-size"))
    programs += ["--dtype", str(identity["dtype"])] if identity.get("dtype") else []
    command = next((line for line in run.meta.get("command", "").split("\n") if "--traces" in line), "")
    try:
        words = shlex.split(command.replace("--traces=", "--traces "))
    except ValueError:
        words = []
    traces = [word for at, flag in enumerate(words) if flag == "--traces" for word in words[at : at + 2]]
    return {"options": options, "programs": [*programs, "--no-cache"], "traces": traces}


def _model_code(run: StoredRun, results: Sequence[Result]) -> dict[str, dict[str, str | None]]:
    """By backend. A run keeps the code of the last profile that gave some, and each may name another kernel."""
    found: dict[str, dict[str, str | None]] = {}
    for r in sorted(results, key=lambda r: run.identity["values"].index(r.values)):
        kernel = r.where["kernel"] if r.where else None
        if (r.case, r.backend) in run.code and r.verdict != "match" and (kernel or r.backend not in found):
            found[r.backend] = {"text": _cut(run.code[r.case, r.backend]), "kernel": kernel, "values": r.values}
    return found


def parcels(run: StoredRun, problems: Sequence[Problem]) -> list[str]:
    """Every case's program and results. A program has code and error profiles only among a problem's worst cases."""
    shown = {result.key for problem in problems for result in problem.worst}
    faults = (
        result for result in run.results if result.verdict == "skipped" and (result.case, result.backend) in run.code
    )
    shown |= {result.key for result, _ in zip(faults, range(3), strict=False)}
    results: dict[str, list[Result]] = {case: [] for case in run.cases}
    for result in run.results:
        results[result.case].append(result)

    def detail(case: CaseRecord) -> dict[str, Any]:
        rows = [[_short(getattr(result, name)) for name in _FIELDS] for result in results[case.id]]
        listings = [
            {"backend": r.backend, "code": _cut(run.code.get((r.case, r.backend), "")), "profile": r.error_profile}
            for r in results[case.id]
            if r.key in shown
        ]
        about = {"program": _cut(case.program), "whole": len(case.program) <= _LONGEST_TEXT, "models": case.models}
        if case.file is None:
            return about | {"results": rows, "shown": listings}
        return about | {
            "results": rows,
            "code": _model_code(run, results[case.id]),
            "more": [{"where": wording.whereabouts(r), "profile": r.error_profile} for r in results[case.id]],
            "checkable": case.file.endswith((SOURCE, ARCHIVE)),
        }

    # One parcel at a time, since the rows of a whole dataset would take much memory.
    cases, size = list(run.cases.values()), CASES_PER_PARCEL
    return [_packed_json([detail(case) for case in cases[at : at + size]]) for at in range(0, len(cases), size)]


def findings(problems: Sequence[Problem], folder: Path) -> str:
    """Triage's records and files, by id."""
    found = {}
    for finding in (problem.finding for problem in problems if problem.finding):
        paths = (folder_of(folder, finding) / name for name in (PROGRAM, SCRIPT, DRAFT))
        files = {path.name: path.read_text(errors="replace") for path in paths if path.is_file()}
        record = {key: value for key, value in asdict(finding).items() if key not in ("cases", "signatures")}
        # Half a script would be worse than none.
        found[finding.id] = record | {
            "files": {name: text for name, text in files.items() if len(text) <= _LONGEST_TEXT}
        }
    return _packed_json(found)
