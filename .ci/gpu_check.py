"""Check every backend on a GPU, offline, from a checkout that need not be installed.

Each backend is reported as pass, fail or not available. The status is 1 if any fails, and 2 if eager cannot run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / ".ci" / "gpu_check.prog"
COMPILERS = ("inductor", "xla", "onnxruntime")
SECONDS_FOR_ALL = 450
FAULT_PROGRAMS = "".join(
    f"Program: {name}\nx = T([{size}], f32)\nr = aten.{op}.default(x)\nreturn r\n"
    for name, size, op in (("faulty", 64, "neg"), ("before", 32, "sin"), ("after", 16, "cos"))
)


@dataclass
class Run:
    status: int
    said: str
    results: list[dict[str, Any]]


def link_checkout(site: Path) -> None:
    """Lay the checkout out as an installation would, so that the adapters are found through their entry points."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        (site / package).symlink_to(ROOT / folder)
    metadata = site / "aten_difftest-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: aten-difftest\nVersion: 0\n")
    lines = [f"{name} = {target}" for name, target in project["project"]["entry-points"]["difftest.backends"].items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[difftest.backends]", *lines]))


class Checker:
    def __init__(self, device: str, scratch: Path) -> None:
        self.device, self._scratch = device, scratch
        self._deadline = time.monotonic() + SECONDS_FOR_ALL
        link_checkout(scratch)
        path = [str(scratch), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}

    def run(self, backends: str, programs: Path, *options: str) -> Run:
        out = Path(tempfile.mkdtemp(dir=self._scratch))
        command = [sys.executable, "-m", "difftest", "run", "--device", self.device, "--backends", backends]
        command += ["--traces", str(programs), "--out", str(out), "--fail-on", "none", *options]
        try:
            left = self._deadline - time.monotonic()
            done = subprocess.run(
                command, env=self._environment, cwd=self._scratch, capture_output=True, text=True, timeout=left
            )
        except subprocess.TimeoutExpired:
            return Run(-1, f"the check's {SECONDS_FOR_ALL} s ran out", [])
        export = out / "results.jsonl"
        lines = export.read_text().splitlines() if export.exists() else []
        return Run(done.returncode, done.stderr.strip(), [json.loads(line) for line in lines])

    def backend_problems(self, backend: str, run: Run) -> Iterator[str]:
        results = [result for result in run.results if result["backend"] == backend]
        if run.status or len(results) != 2 * PROGRAMS.read_text().count("\nProgram:"):
            yield f"status {run.status} with {len(results)} results: {run.said}"
        for result in results:
            name, ordinary = result["name"], result["values"] == "normal"
            allowed = ("match",) if name.startswith("exact") and ordinary else ("match", "imprecise")
            if result["verdict"] not in allowed:
                yield f"{name}, {result['values']} values: {result['verdict']}: {result['reason']}"
            elif result["device"] != self.device or not result["speedup"]:
                yield f"{name} ran on {result['device']}, with the speedup {result['speedup']}"
            elif name == "pointwise" and "on the CPU" in (result["ran_as"] or ""):
                yield f"{name}: {result['ran_as']}"
            elif name == "pointwise" and backend == "inductor" and result["executed_as"] != "generated":
                yield f"{name} was not generated code"

    def isolation_problems(self) -> Iterator[str]:
        """A wrong result, a segfault and a poisoned context each cost one case, on the backend that has the fault."""
        planted = {"wrong": "mismatch", "segfault": "crash", "poison": "crash"}
        programs = self._scratch / "faults.prog"
        programs.write_text(FAULT_PROGRAMS)
        labels = {f"compile:planted:{fault}": verdict for fault, verdict in planted.items()}
        run = self.run(",".join(labels), programs, "--values", "normal", "--no-timing")
        if run.status or len(run.results) != 3 * (len(planted) + 1):
            yield f"status {run.status} with {len(run.results)} results: {run.said}"
        for result in run.results:
            wanted = labels.get(result["backend"], "match") if result["name"] == "faulty" else "match"
            if result["verdict"] != wanted:
                yield f"{result['backend']} on {result['name']}: {result['verdict']}, not {wanted}: {result['reason']}"


def report(name: str, problems: list[str], detail: str = "") -> bool:
    print(f"{name}: {'fail' if problems else 'pass'}{detail}", *problems, sep="\n    ", flush=True)
    return not problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    start, passed = time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch:
        checker = Checker(parser.parse_args().device, Path(scratch))
        for backend in ("eager", *COMPILERS):
            run = checker.run(backend, PROGRAMS)
            if run.status == 2 and f"the backend {backend} cannot run" in run.said:
                reason = run.said.partition("cannot run: ")[2]
                for name in ("eager", *COMPILERS) if backend == "eager" else (backend,):
                    print(f"{name}: not available: {reason}", flush=True)
                if backend == "eager":
                    return 2
                continue
            times = [r["time_us"] for r in run.results if r["backend"] == backend and r["name"] == "exact-matmul"]
            detail = f" (a small matmul takes {times[0]:,.0f} us)" if times and times[0] else ""
            passed.append(report(backend, list(checker.backend_problems(backend, run)), detail))
        passed.append(report("fault isolation", list(checker.isolation_problems())))
    print(f"Checked {checker.device} in {time.monotonic() - start:.0f} s.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
