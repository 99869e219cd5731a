"""Running difftest's commands from a checkout, for gpu_check.py."""

import functools
import importlib.metadata
import importlib.util
import json
import shutil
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
TESTS = ROOT / "tests"
SECONDS_FOR_A_PART = 450
LIBRARIES = {"xla": "jax", "onnxruntime": "onnxruntime", "gpu-sim": "triton"}
DISTRIBUTIONS = ("torch", "triton", "jax", "onnxruntime", "onnxruntime-gpu", "plotly")

Record = dict[str, Any]
Problems = Iterator[str]


class Stop(Exception):
    """A problem after which the part cannot go on."""


@dataclass
class Run:
    folder: Path
    results: list[Record]

    def of(self, backend: str) -> list[Record]:
        if found := [result for result in self.results if result["backend"] == backend]:
            return found
        raise Stop(f"{backend} gave no result")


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


def is_installed(part: str) -> bool:
    """Whether its library is there at all. One that is there and does not work is a failure."""
    return part not in LIBRARIES or importlib.util.find_spec(LIBRARIES[part]) is not None


@functools.cache
def versions() -> dict[str, str]:
    return {name: each.version for name in DISTRIBUTIONS for each in importlib.metadata.distributions(name=name)}


class Part:
    """One part's folder and time, and the commands that it runs."""

    def __init__(self, device: str, folder: Path, environment: dict[str, str]) -> None:
        self.device, self.folder, self._environment = device, folder, environment
        self.notes: list[str] = []
        self._deadline = time.monotonic() + SECONDS_FOR_A_PART

    def python(self, *args: str | Path) -> subprocess.CompletedProcess[str]:
        left = self._deadline - time.monotonic()
        try:
            return subprocess.run(
                [sys.executable, *args],
                env=self._environment,
                cwd=self.folder,
                capture_output=True,
                text=True,
                timeout=left,
            )
        except subprocess.TimeoutExpired:
            raise Stop(f"its {SECONDS_FOR_A_PART} s ran out in: python {' '.join(map(str, args))}") from None

    def difftest(self, *args: str | Path, status: int = 0) -> None:
        done = self.python("-m", "difftest", *args)
        if done.returncode != status:
            raise Stop(f"difftest {args[0]} ended with {done.returncode}, not {status}: {done.stderr.strip()}")

    def run(self, command: str, backends: str, *args: str | Path, device: str | None = None) -> Run:
        """`difftest run` or `difftest check`. A backend that cannot start stops the part."""
        device = device or self.device
        out = Path(tempfile.mkdtemp(prefix=f"{command}-{device}-", dir=self.folder))
        self.difftest(command, "--device", device, "--backends", backends, "--out", out, "--fail-on", "none", *args)
        if not (out / "index.html").exists():
            raise Stop(f"difftest {command} wrote no report")
        return Run(out, [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()])

    def triage(self, run: Run, *args: str) -> dict[Path, Record]:
        """Each finding, by its reproducer."""
        self.difftest("triage", run.folder, *args)
        records = sorted(run.folder.glob("findings/*/finding.json"))
        return {path.with_name("repro.py"): json.loads(path.read_text()) for path in records}

    def programs(self, **ops: str) -> Path:
        """A file with a program of each name, which calls those operators one after another."""
        lines = []
        size = 2**17 if self.device == "cuda" else 64  # large enough to be drawn on the card, which triage must repeat
        for name, chain in ops.items():
            calls = [f"x{n + 1} = aten.{op}.default(x{n})" for n, op in enumerate(chain.split())]
            lines += [f"Program: {name}", f"x0 = T([{size}], f32)", *calls, f"return x{len(calls)}"]
        (path := self.folder / "programs.prog").write_text("\n".join(lines))
        return path

    def fault(self, name: str) -> Path:
        """A file for --setup that breaks a compiler. It is a copy, so emptying it mends the compiler."""
        return Path(shutil.copy(TESTS / "setups" / name, self.folder))

    def device_for(self, backend: str) -> str:
        """ONNX Runtime's wheel for the CPU is whole, and is checked on the device that it was made for."""
        is_cpu_wheel = "onnxruntime" in versions() and "onnxruntime-gpu" not in versions()
        return "cpu" if backend == "onnxruntime" and is_cpu_wheel else self.device

    def exits(self, script: Path, status: int, when: str) -> Problems:
        if (done := self.python(script)).returncode != status:
            said = (done.stdout + done.stderr).strip()[-2000:]
            yield f"{script.parent.name}/{script.name} ended with {done.returncode}, not {status}, {when}: {said}"
