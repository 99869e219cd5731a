"""`summary.md`: a run in a page that is short enough for a CI job's summary or a comment."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from difftest.ci.status import bad_models, compared_nothing, failures, unchecked_files
from difftest.report import wording
from difftest.report.fired import firings, own_passes
from difftest.report.problems import entries, problems
from difftest.report.speedups import worst_results
from difftest.report.summary import by_backend, kernel_counts
from difftest.report.tables import whole_models
from difftest.results import INTERNAL, VERDICTS, Result
from difftest.store import StoredRun
from difftest.store.export import replace_file
from difftest.triage.findings import read_findings

SUMMARY_FILE = "summary.md"
_MOST_ROWS = 30
_LONGEST_CELL = 300


def _code(text: str, in_table: bool = True) -> str:
    """A code span, the one place where forges make no links, mentions, emoji or markup of text."""
    text = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())
    text = text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 3] + "..."
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    if in_table:  # a pipe ends a cell even in a code span, and some readers pair off the backslashes before it
        text = re.sub(r"(\\*)\|", r"\1\1\\|", text)
    return f"{fence} {text} {fence}" if text else ""


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        for row in (headers, ["---"] * len(headers), *rows[:_MOST_ROWS]):
            yield f"| {' | '.join(row)} |"
        yield ""
    if len(rows) > _MOST_ROWS:
        yield f"The report has {len(rows) - _MOST_ROWS:,} more.\n"


def _model_cell(result: Result | None) -> str:
    if result is None:
        return ""
    return f"{result.verdict}, {wording.speedup(result)}" if result.speedup else result.verdict


def _causes(run: StoredRun, folder: Path) -> Iterator[str]:
    rows = []
    for entry in entries(problems(run, read_findings(folder))):
        if (finding := entry.first.finding) is not None:
            what = entry.first.severity.words + (f", known: {entry.known}" if entry.known else "")
            texts = (finding.cause, what, entry.first.title, f"{finding.blame.stage}: {finding.blame.detail}")
            rows.append([*map(_code, (*texts, ", ".join(entry.backends))), f"{len(entry.cases):,}"])
    if rows:
        yield "### Causes\n"
        yield from _table(["cause", "symptom", "program", "blame", "backends", "cases"], rows)


def _lines(run: StoredRun, folder: Path) -> Iterator[str]:
    failing, totals, worst = failures(run), by_backend(run), worst_results(run.results)
    state = wording.counted(len(failing), "failure")
    idle = compared_nothing(run)
    if any(result.kind == INTERNAL for result in run.results):
        state += ", and a fault of difftest itself,"
    elif not failing and idle:
        state = "nothing was compared on a backend"
    elif not failing and (unchecked := unchecked_files(run)):
        state = f"{wording.counted(len(unchecked), 'model')} could not be checked"
    yield f"## difftest: {state} in {wording.counted(len(run.cases), 'case')}\n"
    if run.missing:
        yield f"**The run is unfinished:** {wording.counted(run.missing, 'result')} to go.\n"
    untried = [each.sentence for each in own_passes(firings(run)) if not each.cases][:_MOST_ROWS]
    for note in [*run.notes, *untried, *filter(None, [idle])]:
        yield f"**Note:** {_code(note, in_table=False)}\n"
    yield from _causes(run, folder)
    shown = [v for v in VERDICTS if v == "match" or any(tally.verdicts[v] for tally in totals.values())]
    rows = [
        [_code(name), *(f"{t.verdicts[v]:,}" for v in shown), f"{t.speedup:.2f}x" if t.speedup else ""]
        for name, t in totals.items()
    ]
    yield from _table(["backend", *shown, "speedup"], rows)
    yield from (f"{_code(line, in_table=False)}\n" for line in kernel_counts(run))
    if failing:
        yield "### Failures\n"
        rows = [
            [_code(backend), _code(f"{run.cases[case].title} {case}"), _code(why)]
            for (case, backend), why in failing.items()
        ]
        headers = ["backend", "case", "why"]
        if any(places := [_code(wording.place(worst[key])) for key in failing]):
            headers, rows = [*headers, "where"], [[*row, place] for row, place in zip(rows, places, strict=True)]
        yield from _table(headers, rows)
    if reasons := bad_models(run):
        yield "### Bad model files\n"
        yield from _table(["why"], [[_code(reason)] for reason in reasons])
    if models := whole_models(run, worst):
        yield "### Models\n"
        rows = [[_code(case.title), *map(_model_cell, results)] for case, results in models]
        yield from _table(["model", *map(_code, run.backends)], rows)
    if loose := [result for result in worst.values() if result.verdict == "inconclusive"]:
        yield "### Inconclusive\n"
        rows = [
            [_code(text) for text in (r.backend, f"{run.cases[r.case].title} {r.case}", str(r.reason))] for r in loose
        ]
        yield from _table(["backend", "case", "why"], rows)
    if (comparison := run.comparison) is not None:
        yield f"### Against the baseline\n\n{wording.headline(comparison)}.\n"
        yield from (f"- {_code(line, in_table=False)}" for line in wording.context(comparison))
        yield ""
        rows = [
            [_code(text) for text in (wording.change_label(c), c.backend, f"{c.title} {c.case}", c.detail)]
            for c in comparison.changes
        ]
        yield from _table(["change", "backend", "case", "detail"], rows)
    if known := run.known:
        yield "### Known issues\n"
        rows = [[_code(text) for text in (k.id, wording.known_state(k), k.reason, k.link or "")] for k in known]
        yield from _table(["issue", "state", "reason", "link"], rows)


def write_summary(run: StoredRun, folder: Path) -> None:
    replace_file(folder / SUMMARY_FILE, (f"{line}\n" for line in _lines(run, folder)))
