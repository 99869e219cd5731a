"""Whose generated code differs between two runs, and what that did to its error and its speed."""

import difflib
import itertools
import math
import re
import statistics
from collections.abc import Sequence

from difftest.ci.speed import Timing, interval, timings
from difftest.results import INTERNAL, PASSED, VERDICTS, Result
from difftest.store import StoredRun
from difftest.store.changes import Code, CodeChange, Side

Pair = tuple[Result, Result]
# Comments name files, and count the graphs that the process has compiled.
_COMMENT = re.compile(r"\s*((#|//)(\s.*)?)?")
_MOST_DIFFS = 200
_MOST_LINES = 300


def _lines(run: StoredRun, results: Sequence[Result]) -> list[str] | None:
    """None if the run kept no code, or kept a traceback or a model's wrong kernel in its place."""
    text = run.code.get((results[0].case, results[0].backend))
    if not text or any(result.kind == INTERNAL or result.where for result in results):
        return None
    return [line for line in text.splitlines() if not _COMMENT.fullmatch(line)]


def _diff(old: list[str], new: list[str]) -> str:
    lines = list(itertools.islice(difflib.unified_diff(old, new, lineterm=""), 2, None))
    more = [f"... and {len(lines) - _MOST_LINES:,} more lines"] if len(lines) > _MOST_LINES else []
    return "\n".join([*lines[:_MOST_LINES], *more])


def _side(results: Sequence[Result], timing: Timing | None) -> Side:
    errors = [result.ref_max_ulp for result in results if result.ref_max_ulp is not None]
    worst = max((result.verdict for result in results), key=VERDICTS.index)
    error = max(errors) if errors and all(map(math.isfinite, errors)) else None
    return Side(worst, error, timing.time, timing.speedup) if timing else Side(worst, error, None, None)


def compare_code(
    old: StoredRun, new: StoredRun, pairs: Sequence[Pair], compares_speed: bool
) -> tuple[Code, list[CodeChange]]:
    """For the pairs of one backend. Cases whose verdict changed come first, and only the first ones get a diff."""
    by_case: dict[str, list[Pair]] = {}
    for pair in sorted(pairs, key=lambda pair: pair[0].verdict == pair[1].verdict):
        by_case.setdefault(pair[1].case, []).append(pair)
    changes: list[CodeChange] = []
    ratios: list[float] = []
    same = 0
    for case, own in by_case.items():
        was, now = zip(*own, strict=True)
        before, after = _lines(old, was), _lines(new, now)
        same += before is not None and before == after
        if before is None or after is None or before == after:
            continue
        is_timed = compares_speed and all(result.verdict in PASSED for result in (*was, *now))
        clocks = (timings(*pair, on_device) for on_device in (True, False) for pair in own if is_timed)
        timed = next(filter(None, clocks), None)
        ratios += [timed[1].speedup / timed[0].speedup] if timed else []
        sides = _side(was, timed and timed[0]), _side(now, timed and timed[1])
        diff = _diff(before, after) if len(changes) < _MOST_DIFFS else None
        changes.append(CodeChange(case, new.cases[case].title, now[0].backend, *sides, diff))
    ratio = statistics.geometric_mean(ratios) if ratios else None
    return Code(len(changes), same, len(by_case) - len(changes) - same, len(ratios), ratio, *interval(ratios)), changes
