"""Whether speedups can be believed. Run it on an idle machine: python benchmarks/timing.py

Eager is timed against itself, as two graphs that are built and called apart, and against a backend that does its
work twice. Both go through `difftest run`. The status is 1 if a target is missed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from difftest.report.speedups import left_out_as
from difftest.results import Result
from difftest.store import read_run

# Large enough that torch.compile's own cost for a call, which the planted backend also pays, is a few percent.
_LARGE = {
    "add": ("[4096, 2048], f32", "aten.add.Tensor(x, x)"),
    "gelu": ("[4096, 1024], f16", "aten.gelu.default(x)"),
    "tanh": ("[2048, 1024], f32", "aten.tanh.default(x)"),
    "softmax": ("[4096, 1024], f32", "aten._softmax.default(x, 1, False)"),
    "cumsum": ("[2048, 1024], f32", "aten.cumsum.default(x, 1)"),
    "amax": ("[8192, 1024], f32", "aten.amax.default(x, [0])"),
    "mm": ("[768, 768], f32", "aten.mm.default(x, x)"),
    "pool": ("[16, 64, 56, 56], f32", "aten.avg_pool2d.default(x, [3, 3], [2, 2])"),
}


def twice(graph: Any, example_inputs: Any) -> Callable[..., Any]:
    """The planted torch.compile backend."""

    def run(*inputs: Any) -> Any:
        graph.forward(*inputs)
        return graph.forward(*inputs)

    return run


def timed(backend: str, device: str, *selection: str) -> list[Result]:
    with tempfile.TemporaryDirectory() as out:
        options = ["--backends", backend, "--device", device, "--values", "normal", "--no-cache", "--fail-on", "none"]
        command = [sys.executable, "-m", "difftest", "run", *selection, *options, "--out", out]
        subprocess.run(command, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL, check=True)
        return [result for result in read_run(Path(out)).results if result.backend == backend and result.speedup]


def against_itself(cases: int, device: str) -> bool:
    results = timed("eager", device, "--limit", str(cases))
    counted = [result for result in results if left_out_as(result) is None]
    is_met = bool(counted)
    for name, chosen in (("all timed cases", results), ("those that count in means", counted)):
        if chosen:
            held = statistics.mean((r.speedup_low or 0) <= 1 <= (r.speedup_high or 0) for r in chosen)
            mean = statistics.geometric_mean(r.speedup or 0 for r in chosen)
            print(f"Eager against itself, {name} ({len(chosen)}): 1.0 in {held:.1%} of intervals, mean {mean:.4f}")
            is_met &= held >= 0.9 and abs(mean - 1) <= 0.02
    return is_met


def against_twice(cases: int, device: str) -> bool:
    chosen = list(_LARGE.items())[:cases]
    with tempfile.NamedTemporaryFile("w", suffix=".prog") as file:
        file.writelines(f"Program: {name}\nx = T({spec})\nr = {call}\nreturn r\n" for name, (spec, call) in chosen)
        file.flush()
        results = timed(f"compile:{Path(__file__).stem}:twice", device, "--traces", file.name, "--full-size")
    speedups = sorted(result.speedup or 0 for result in results)
    print(f"Work done twice, {len(results)} large cases: {', '.join(f'{speedup:.2f}' for speedup in speedups)}")
    return len(speedups) == len(chosen) and all(0.4 <= speedup <= 0.6 for speedup in speedups)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200, help="for eager against itself")
    parser.add_argument("--large", type=int, default=len(_LARGE), help="for the planted backend")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    is_met = against_itself(options.cases, options.device) & against_twice(options.large, options.device)
    print("The targets are met." if is_met else "A target is missed.")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
