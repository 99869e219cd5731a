"""How much of a sample `inductor+gpu-sim` compares, and what a case costs in all of the run's processes.

python benchmarks/gpu_sim.py --traces PATH --out DIR [--limit 500]

Its caches start empty. A case's cost includes eager, the reference and both value profiles.
"""

import argparse
import contextlib
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from difftest.report.speedups import worst_results
from difftest.results.verdicts import COMPARED
from difftest.store import read_run

BACKEND = "inductor+gpu-sim"


def cpu_seconds(root: psutil.Process) -> float:
    total = 0.0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def results_in(run: Path) -> int:
    address = f"file:{run / 'run.sqlite'}?mode=ro"
    with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(address, uri=True)) as database:
        return int(database.execute("select max(rowid) from results").fetchone()[0] or 0)
    return 0


def costs(command: list[str], run: Path) -> list[float]:
    """Each case adds four results, so the time between those is one case's."""
    found: list[float] = []
    with tempfile.TemporaryDirectory() as cache:
        process = subprocess.Popen(command, env=os.environ | {"DIFFTEST_CACHE_DIR": cache})
        root, before = psutil.Process(process.pid), 0.0
        while process.poll() is None:
            if new := results_in(run) // 4 - len(found):
                now = cpu_seconds(root)
                found, before = found + [(now - before) / new] * new, now
            time.sleep(0.1)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--traces", required=True)
    parser.add_argument("--limit", default="500")
    parser.add_argument("--out", type=Path, required=True)
    asked = parser.parse_args()
    command = [sys.executable, "-m", "difftest", "run", "--backends", BACKEND, "--traces", asked.traces]
    command += ["--limit", asked.limit, "--out", str(asked.out), "--device", "cpu", "--jobs", "1", "--no-timing"]
    seconds, run = costs(command, asked.out), read_run(asked.out)
    worst = [result.verdict for result in worst_results(run.results).values() if result.backend == BACKEND]
    compared = sum(verdict in COMPARED for verdict in worst)
    print(f"Compared {compared} of {len(worst)} ({compared / len(worst):.1%}): {dict(Counter(worst))}")
    print(f"CPU seconds for a case: median {statistics.median(seconds):.2f}, mean {statistics.mean(seconds):.2f}")


if __name__ == "__main__":
    main()
