"""Time and memory of `difftest traces` on a folder of operator logs, and on ten times as many distinct rows.

python benchmarks/loading.py FOLDER
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

_FIRST_SIZE = re.compile(r"T\(\[(\d+)")


class Cost(NamedTuple):
    rows: int
    cases: int
    wall: float
    cpu: float
    megabytes: float


def multiply(logs: Path, into: Path, times: int) -> None:
    """Copy the logs with another batch size each time, so that no cache of tensors or rows spans the copies."""
    for path in logs.rglob("*.txt"):
        text = path.read_text()
        for copy in range(times):
            target = into / str(copy) / path.relative_to(logs)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(_grown(text, copy))


def _grown(text: str, by: int) -> str:
    return _FIRST_SIZE.sub(lambda match: f"T([{int(match[1]) + by}", text)


def measure(folder: Path) -> Cost:
    command = [sys.executable, "-m", "difftest", "traces", "--traces", str(folder), "--json"]
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output)
        _, status, usage = os.wait4(process.pid, 0)  # unlike Popen.wait, this gives the child's own peak memory
        wall = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"difftest traces failed on {folder}")
        output.seek(0)
        summary = json.load(output)
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(summary["rows"], summary["cases"], wall, usage.ru_utime + usage.ru_stime, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path, help="a folder of operator logs")
    parser.add_argument("--repeat", type=int, default=3, help="runs of each size; the median by CPU time is shown")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        multiply(options.logs, Path(scratch), 10)
        runs = [(measure(options.logs), measure(Path(scratch))) for _ in range(options.repeat)]
    small, large = (sorted(costs, key=lambda cost: cost.cpu)[len(costs) // 2] for costs in zip(*runs, strict=True))
    print(f"{'rows':>10}{'cases':>10}{'wall s':>10}{'CPU s':>10}{'peak MiB':>10}")
    for cost in (small, large):
        print(f"{cost.rows:>10,}{cost.cases:>10,}{cost.wall:>10.2f}{cost.cpu:>10.2f}{cost.megabytes:>10.0f}")
    print("".join(f"{after / before:>9.1f}x" for before, after in zip(small, large, strict=True)))


if __name__ == "__main__":
    main()
