"""The memory of a long run. Other options go to `difftest run`.

python benchmarks/sweep_memory.py workers --traces PATH --limit 2000
python benchmarks/sweep_memory.py coordinator --traces PATH

`workers` is a real run. `coordinator` is the real command, store, cache and report, on generated results.
"""

import contextlib
import random
import resource
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection
from os import environ
from typing import Any
from unittest import mock

import psutil

from difftest import cli
from difftest.processes.workers import ProcessWorker
from difftest.program import Program, format_program
from difftest.results import COMPARED, Result, Verdict
from difftest.runner.lane import Lane, Sink

_MB = 10**6
_PARTS = 8
# One result in eight is no match, which is more than the dataset has.
_VERDICTS: dict[Verdict, int] = {"match": 87, "imprecise": 5, "unsupported": 2, "error": 3, "mismatch": 3}
_FIGURES = "max_abs max_rel max_ulp ref_max_ulp compile_s time_us eager_time_us speedup speedup_low speedup_high"
_CODE_LINES = 100


def difftest_run(options: list[str]) -> None:
    with (
        mock.patch.object(sys, "argv", ["difftest", "run", "--device", "cpu", "--fail-on", "none", *options]),
        contextlib.redirect_stdout(sys.stderr),
    ):
        try:
            cli.main()
        except SystemExit as ended:
            if ended.code:
                raise


def workers(options: list[str]) -> None:
    sizes: dict[str, list[float]] = defaultdict(list)
    processes: dict[str, set[int]] = defaultdict(set)
    recycle = ProcessWorker.recycle

    def measured(worker: ProcessWorker) -> None:
        if worker._process is not None:
            sizes[worker.spec.label].append(psutil.Process(worker._process.pid).memory_info().rss / _MB)
            processes[worker.spec.label].add(worker._process.pid)
        recycle(worker)

    with mock.patch.object(ProcessWorker, "recycle", measured):
        difftest_run(["--no-timing", "--no-cache", "--jobs", "1", *options])
    print(f"| Worker | Cases | Processes | Median resident MB in each of {_PARTS} parts of the run | Most |")
    print("|---|--:|--:|---|--:|")
    for label, found in sizes.items():
        step = -(-len(found) // _PARTS)
        medians = ", ".join(f"{statistics.median(found[n : n + step]):.0f}" for n in range(0, len(found), step))
        print(f"| {label} | {len(found):,} | {len(processes[label])} | {medians} | {max(found):.0f} |")


def error_profile() -> Any:
    """As large as the oracle's for a tensor whose elements are all wrong."""
    element = {"index": [1, 2, 3, 4], "got": "0.123456789", "eager": "0.12345", "reference": "0.1234567", "ulp": "123"}
    spread = {"allowed": [1000] * 28, "wrong": [1000] * 28, "map": [[512] * 32] * 16}
    return {"tensor": "output 0", "shape": [8, 32, 32, 32], "worst": [element] * 8, **spread}


def generated(lane: Lane, case: str, program: Program, done: Collection[tuple[str, str, str]], sink: Sink) -> None:
    """Stands in for `Lane.run`."""
    chance = random.Random(case)
    ran_as = f"{format_program(program)}# scaled down from {chance.randrange(10**8):,} elements"

    def numbers(count: int) -> str:
        return ", ".join(f"{chance.random():.4g}" for _ in range(count))

    for profile in lane.settings.values:
        results, code = [], {}
        for label in lane.workers:
            (verdict,) = chance.choices(list(_VERDICTS), list(_VERDICTS.values()))
            result = Result(case, label, profile, verdict, ran_as=ran_as, scaled=True, executed_as="generated")
            result.threads, result.budget, result.elements = lane.settings.threads, 2**18, chance.randrange(2**19)
            for name in (*_FIGURES.split(), "floor_us", "eager_floor_us", "gb_per_s") if verdict in COMPARED else ():
                setattr(result, name, chance.lognormvariate(0, 1))
            if verdict != "match":
                result.reason, result.draw = f"output 0: {numbers(25)}", "huge values"
                code[case, label] = "\n".join(f"    auto tmp{n} = f({numbers(5)});" for n in range(_CODE_LINES))
            if verdict in ("imprecise", "mismatch"):
                result.worst = {"tensor": "output 0", "index": [1, 2, 3], "value": numbers(1)}
            result.error_profile = error_profile() if verdict == "mismatch" else None
            results.append(result)
        sink(results, code)
    if lane.witness is not None:
        lane.witness(case, program, list(lane.workers))


def coordinator(options: list[str]) -> None:
    with mock.patch.object(Lane, "run", generated):
        difftest_run(["--jobs", "1", *options])
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"The coordinator's peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / _MB:.0f} MB")


if __name__ == "__main__":
    measure = {"workers": workers, "coordinator": coordinator}.get("".join(sys.argv[1:2]))
    if measure is None:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        if measure is coordinator:  # generated results must never reach the real cache
            environ["DIFFTEST_CACHE_DIR"] = f"{scratch}/cache"
        measure(["--out", f"{scratch}/run", *sys.argv[2:]])
