"""What a run shows while it works, and when it ends."""

import sys
import textwrap
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from difftest.cli.fired import print_fired
from difftest.cli.terminal import STYLES, console, print_table, say
from difftest.report import wording
from difftest.report.speedups import (
    speedups_by_backend,
    speedups_by_model,
    speedups_by_op,
    speedups_of_whole_models,
    worst_results,
)
from difftest.report.summary import by_backend, kernel_counts
from difftest.results import FINDINGS, PASSED, VERDICTS, CaseRecord, Result
from difftest.settings import EAGER
from difftest.store import StoredRun
from difftest.store.changes import CodeChange, Comparison
from difftest.text import printable

_SECONDS_BETWEEN_LINES = 15
_DIFF_LINES = 24
_MOST_OF_A_KIND = 20
_MOST_INCONCLUSIVE = 5
_FEW_MODELS = 10
_LONGEST_REASON = 300
_LEFT_OUT = {
    "overhead": "call overhead alone",
    "view": "views",
    "cpu": "work that fell back to the CPU",
    "wrong": "wrong results",
    "inconclusive": "inconclusive results",
}


class Display:
    """A progress bar on a terminal, and a line now and then in a pipe. Findings are shown as they arrive."""

    def __init__(self, cases: Mapping[str, CaseRecord], total: int | None, done: int, timing: bool) -> None:
        """In a run with `timing`, the bar is drawn only when results arrive, which is never beside a running clock."""
        self._cases, self._total, self._done, self._first = cases, total, done, done
        self._start = self._last_line = time.monotonic()
        self._mutex = threading.Lock()
        self._shown: set[tuple[str, str, str]] = set()
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("results{task.description}"), TimeElapsedColumn())
        left = (TimeRemainingColumn(), TextColumn("left"))
        self._bar = Progress(
            *columns, *left, console=console(), transient=True, speed_estimate_period=300, auto_refresh=not timing
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._passed_over = 0
        self._live = sys.stdout.isatty()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def add(self, results: Sequence[Result]) -> None:
        with self._mutex:
            self._done += len(results)
            if any(result.cached for result in results):  # they say nothing about the time that is left
                self._first += len(results)
                self._bar.reset(self._task, completed=self._done)
            else:
                self._bar.update(self._task, advance=len(results), refresh=self._live)
            for result in results:
                if result.verdict in FINDINGS and (result.case, result.backend, result.verdict) not in self._shown:
                    self._shown.add((result.case, result.backend, result.verdict))
                    rest = f" {result.backend} {result.case} {self._cases[result.case].title}: {result.reason}"
                    known = f" (known: {result.known})" if result.known else ""
                    style = "dim" if known else STYLES[result.verdict]
                    line = Text.assemble((result.verdict, style), printable(known + rest))
                    self._bar.console.print(line, no_wrap=True, overflow="ellipsis")
            now, has_news = time.monotonic(), self._done > self._first or self._passed_over
            if not self._live and has_news and now - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = now
                say(self._state(now - self._start))

    def pass_over(self) -> None:
        with self._mutex:
            self._passed_over += 1
            self._bar.update(self._task, description=self._left_out())

    def _left_out(self) -> str:
        return f", {wording.counted(self._passed_over, 'case')} left out by --fired"

    def _state(self, elapsed: float) -> str:
        if self._passed_over:
            return f"{self._done:,} results{self._left_out()}, in {timedelta(seconds=round(elapsed))}"
        if self._total is None:
            return f"{self._done:,} results of {len(self._cases):,} programs, in {timedelta(seconds=round(elapsed))}"
        left = elapsed / (self._done - self._first) * (self._total - self._done)
        return f"{self._done:,}/{self._total:,} results, {timedelta(seconds=round(left))} left"


def _print_each_speedup(run: StoredRun, compilers: Sequence[str]) -> None:
    worst = worst_results(result for result in run.results if run.cases[result.case].file is not None)

    def cell(result: Result | None) -> str:
        if result is None or not result.speedup:
            return "-"
        return wording.speedup(result) + ("" if result.verdict in PASSED else f", {result.verdict}")

    rows = [[case.title, *(cell(worst.get((case.id, name))) for name in compilers)] for case in run.cases.values()]
    if rows := [row for row in rows if set(row[1:]) - {"-"}]:
        say("\nSpeedups of whole models, with 95% intervals:")
        print_table(["model", *compilers], rows)


def _print_wrong_models(run: StoredRun) -> None:
    """New before known. A model that goes wrong in the same place in both modes has one block."""
    blocks: dict[object, list[Result]] = {}
    wrong = (r for r in run.results if r.verdict in FINDINGS and run.cases[r.case].file is not None)
    for result in sorted(worst_results(wrong).values(), key=lambda r: (r.known is not None, FINDINGS.index(r.verdict))):
        case, parts = run.cases[result.case], wording.whereabouts(result) or {"reason": str(result.reason)}
        key = (case.file or case.id, result.backend, result.verdict, result.known, *parts.items())
        blocks.setdefault(key, []).append(result)
    for results in list(blocks.values())[:_MOST_OF_A_KIND]:
        first, modes = results[0], " and ".join(sorted(run.cases[result.case].mode for result in results))
        rest = f" {run.cases[first.case].name} on {first.backend}, in {modes}"
        rest += f" (known: {first.known})" if first.known else ""
        console().print(Text.assemble("\n", (first.verdict, STYLES[first.verdict]), printable(rest)), soft_wrap=True)
        for label, text in {**wording.whereabouts(first), "reason": first.reason or ""}.items():
            say(f"  {label:<7} {textwrap.shorten(text, _LONGEST_REASON) if label == 'reason' else text}")
    if len(blocks) > _MOST_OF_A_KIND:
        say(f"\nThe report has {len(blocks) - _MOST_OF_A_KIND:,} more.")


def _print_speed(run: StoredRun) -> None:
    compilers = [name for name in run.backends if name != EAGER]
    tables = {
        "Mean speedups of operators": speedups_by_op(run),
        "Mean speedups of models, weighted by calls": speedups_by_model(run),
    }
    if len({case.name for case in run.cases.values() if case.file is not None}) > _FEW_MODELS:
        tables["Speedups of whole models"] = speedups_of_whole_models(run)
    else:
        _print_each_speedup(run, compilers)
    for title, groups in tables.items():
        rows = []
        for name in compilers:
            ranked = sorted((mean, group) for group, means in groups.items() if (mean := means[name].speedup))
            if len(ranked) > 1:
                rows.append([name, *(f"{mean:.2f}x {group}" for mean, group in (ranked[0], ranked[-1]))])
        if rows:
            say(f"\n{title}:")
            print_table(["backend", "lowest", "highest"], rows)
    if any(result.kernel_speedup and run.cases[result.case].file is None for result in run.results):
        say(f"\n{wording.BY_DEVICE_TIME}")
    left_out = sum((mean.left_out for mean in speedups_by_backend(run).values()), Counter[str]())
    if left_out:
        counts = ", ".join(f"{_LEFT_OUT[why]} ({count:,})" for why, count in sorted(left_out.items()))
        say(f"\nSpeedups are geometric means, without timings of: {counts}.")


def _print_inconclusive(run: StoredRun) -> None:
    """It is a fault of the case and not of a backend, so each case is named once."""
    found = {result.case: result for result in run.results if result.verdict == "inconclusive"}
    if found:
        say(f"\nInconclusive, and so not compared, on some backend or profile: {wording.counted(len(found), 'case')}.")
    for result in list(found.values())[:_MOST_INCONCLUSIVE]:
        say(f"  {result.case} {run.cases[result.case].title}: {result.reason}")


def print_summary(run: StoredRun) -> None:
    summaries = by_backend(run)
    shown = [v for v in VERDICTS if v in ("match", "mismatch") or any(s.verdicts[v] for s in summaries.values())]
    rows: list[list[str | Text]] = [
        [
            name,
            *(Text(f"{s.verdicts[v]:,}", STYLES[v] if s.verdicts[v] else "dim") for v in shown),
            "-" if s.speedup is None else f"{s.speedup:.2f}x",
        ]
        for name, s in summaries.items()
    ]
    if cached := sum(result.cached for result in run.results):
        timed = ", with their timings" if any(result.cached and result.time_us for result in run.results) else ""
        say(f"\n{cached:,} of {len(run.results):,} results are from the cache{timed}. --no-cache runs them again.")
    _print_wrong_models(run)
    _print_speed(run)
    print_fired(run)
    say(f"\nCases by their worst verdict over the value profiles ({', '.join(run.identity['values'])}):")
    print_table(["backend", *shown, "speedup"], rows, numeric=True)
    for position, line in enumerate(kernel_counts(run)):
        say(line if position else f"\n{line}")
    _print_inconclusive(run)
    for position, issue in enumerate(run.known):
        if not position:
            say("\nKnown issues. The table counts their findings, but those that are labelled do not fail the run:")
        say(f"  {issue.id}: {wording.known_state(issue)}. {issue.reason} {issue.link or ''}".rstrip())
    if (comparison := run.comparison) is not None:
        say("")
        print_comparison(comparison)


def _print_code(changes: Sequence[CodeChange], is_whole: bool) -> None:
    """Unless it is whole, the start of the first diff, and only the figures of the next few."""
    for number, change in enumerate(changes if is_whole else changes[:_MOST_OF_A_KIND]):
        say(f"code changed {change.backend} {change.case} {change.title}: {wording.code_effect(change)}")
        for line in (change.diff or "").splitlines()[: None if is_whole else 0 if number else _DIFF_LINES]:
            style = {"+": "green", "-": "red"}.get(line[:1], "")
            console().print(Text(f"    {printable(line)}", style), soft_wrap=True)
    if changes and not is_whole:
        say("The HTML has the differences of the code, and `difftest compare --diff` prints them.")


def print_comparison(comparison: Comparison, diffs: bool = False) -> None:
    say(f"From {comparison.old} to {comparison.new}:")
    for line in wording.context(comparison):
        say(f"  {line}")
    seen: Counter[str] = Counter()
    for change in comparison.changes:
        seen[change.kind] += 1
        if seen[change.kind] <= _MOST_OF_A_KIND:
            label = (printable(wording.change_label(change)), STYLES["mismatch"] if change.regression else "")
            rest = printable(f" {change.backend} {change.case} {change.title}: {change.detail}")
            console().print(Text.assemble(label, rest), soft_wrap=True)
    if hidden := sum(max(0, count - _MOST_OF_A_KIND) for count in seen.values()):
        say(f"The JSON and the HTML have {hidden:,} more.")
    _print_code(comparison.code_changes, diffs)
    say(f"{wording.headline(comparison)}.")
