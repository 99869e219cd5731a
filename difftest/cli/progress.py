"""What a run shows while it works, and when it ends."""

import sys
import threading
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from difftest.cli.terminal import STYLES, console, print_table, printable, say
from difftest.report.summary import FINDINGS, by_backend, title
from difftest.store import VERDICTS, CaseRecord, Result, StoredRun

_SECONDS_BETWEEN_LINES = 15


class Display:
    """A progress bar on a terminal, and a line now and then in a pipe. Findings are shown as they arrive."""

    def __init__(self, cases: Mapping[str, CaseRecord], total: int, done: int) -> None:
        self._cases, self._total, self._done, self._first = cases, total, done, done
        self._start = self._last_line = time.monotonic()
        self._mutex = threading.Lock()
        self._shown: set[tuple[str, str, str]] = set()
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn("results"), TimeElapsedColumn())
        left = (TimeRemainingColumn(), TextColumn("left"))
        self._bar = Progress(*columns, *left, console=console(), transient=True, speed_estimate_period=300)
        self._task = self._bar.add_task("", total=total, completed=done)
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
            self._bar.advance(self._task, len(results))
            for result in results:
                if result.verdict in FINDINGS and (result.case, result.backend, result.verdict) not in self._shown:
                    self._shown.add((result.case, result.backend, result.verdict))
                    rest = f" {result.backend} {result.case} {title(self._cases[result.case])}: {result.reason}"
                    line = Text.assemble((result.verdict, STYLES[result.verdict]), printable(rest))
                    self._bar.console.print(line, no_wrap=True, overflow="ellipsis")
            now = time.monotonic()
            if not self._live and now - self._last_line > _SECONDS_BETWEEN_LINES:
                self._last_line = now
                left = (now - self._start) / (self._done - self._first) * (self._total - self._done)
                say(f"{self._done:,}/{self._total:,} results, {timedelta(seconds=round(left))} left")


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
    say(f"\nCases by their worst verdict over the value profiles ({', '.join(run.meta['identity']['values'])}):")
    print_table(["backend", *shown, "speedup"], rows, numeric=True)
