"""A sweep beside a plain loop, on the same cases at the same sizes, each from empty caches.

python benchmarks/sweep.py --traces PATH [--limit 200] [--work DIR] [loop] [cold] [repeated]

With --work, each part can be run alone, and the table has all that were run there. `repeated` needs `cold` before it.
"""

import argparse
import contextlib
import ctypes
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from difftest.cli.selection import choose
from difftest.runner.pool import cores
from difftest.store import read_run

TITLES = {"loop": "Plain loop", "cold": "difftest, cold", "repeated": "difftest, repeated"}
_SET_CHILD_SUBREAPER = 36


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def run(command: list[str | Path], home: Path) -> int:
    """With every cache under `home`. Inductor keeps its precompiled header in the temporary folder, whatever else."""
    caches = {"TMPDIR": home, "TORCHINDUCTOR_CACHE_DIR": home / "inductor", "DIFFTEST_CACHE_DIR": home / "difftest"}
    environment = os.environ | {name: str(path) for name, path in caches.items()} | {"ORT_DISABLE_TELEMETRY": "1"}
    with (home / "log.txt").open("a") as log:
        return subprocess.run([sys.executable, *command], env=environment, stdout=log, stderr=log).returncode


def timed(work: Callable[[], object]) -> dict[str, Any]:
    def cpu() -> float:
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, start = cpu(), time.perf_counter()
    work()
    return {"wall": time.perf_counter() - start, "cpu": cpu() - before}


def loop(traces: list[str], limit: int, work: Path) -> dict[str, Any]:
    """Reading the traces and scaling the cases is not charged to the loop."""
    from difftest.inputs import NotRunnable, prepare

    programs = []
    for case in choose(traces, None, None, None, limit).cases:
        with contextlib.suppress(NotRunnable):
            programs.append(prepare(case.program, "cpu").dense().program)
    home = emptied(work / "loop")
    given, log = home / "programs.pickle", home / "outcomes.txt"
    given.write_bytes(pickle.dumps(programs))
    log.touch()

    def through_crashes() -> None:
        while status := run([Path(__file__).with_name("plain_loop.py"), given, log], home):
            if status > 0:
                sys.exit(f"the loop failed:\n{(home / 'log.txt').read_text()[-2000:]}")
            with log.open("a") as file:
                print("crashed", file=file)

    return timed(through_crashes) | {"cases": len(programs), "outcomes": Counter(log.read_text().split())}


def sweep(traces: list[str], limit: int, work: Path, part: str) -> dict[str, Any]:
    home = emptied(work / "sweep") if part == "cold" else work / "sweep"
    if not home.exists():
        sys.exit("`repeated` needs `cold` to have run with the same --work")
    out = emptied(home / part)
    options = f"--limit {limit} --backends inductor,onnxruntime --device cpu --no-timing --fail-on none".split()

    def command() -> None:
        if run(["-m", "difftest", "run", *(f"--traces={path}" for path in traces), *options, "--out", out], home):
            sys.exit(f"the sweep failed:\n{(home / 'log.txt').read_text()[-2000:]}")

    figures, stored = timed(command), read_run(out)
    return figures | {"cases": len(stored.cases), "outcomes": Counter(result.verdict for result in stored.results)}


def print_table(rows: dict[str, dict[str, Any]]) -> None:
    print(f"On {cores()} cores:\n")
    print("| | Cases | Seconds | CPU seconds | Times as fast as the loop | Outcomes |\n|---|--:|--:|--:|--:|---|")
    for part, row in rows.items():
        ratio = f"{rows['loop']['wall'] / row['wall']:.1f}" if "loop" in rows else "-"
        outcomes = ", ".join(f"{count} {name}" for name, count in Counter(row["outcomes"]).most_common())
        print(f"| {TITLES[part]} | {row['cases']} | {row['wall']:.1f} | {row['cpu']:.1f} | {ratio} | {outcomes} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(TITLES)}; by default all")
    parser.add_argument("--traces", action="append", default=[])
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--work", type=Path)
    asked = parser.parse_args()
    if unknown := set(asked.parts) - TITLES.keys():
        parser.error(f"there is no part {min(unknown)}")
    if sys.platform == "linux":  # adopt the workers as they end, so that their CPU time counts
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory() as scratch:
        work = (asked.work or Path(scratch)).absolute()
        for part in asked.parts or TITLES:
            same = (asked.traces, asked.limit, work)
            (work / f"{part}.json").write_text(json.dumps(loop(*same) if part == "loop" else sweep(*same, part)))
        paths = {part: work / f"{part}.json" for part in TITLES}
        print_table({part: json.loads(path.read_text()) for part, path in paths.items() if path.exists()})


if __name__ == "__main__":
    main()
