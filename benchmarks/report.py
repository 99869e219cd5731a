"""The report's size and speed for the whole dataset on four backends. See docs/report.md.

python benchmarks/report.py RUN OUT

The results are generated. Their reasons, code and error profiles are those of RUN, a real run with mismatches.
"""

import random
import re
import shutil
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

from difftest.report import write_report
from difftest.results import Result
from difftest.runner.identity import record
from difftest.sources import load
from difftest.store import StoredRun, read_run

CASES, MODELS = 18_208, 155
BACKENDS = ["eager", "inductor", "onnxruntime", "xla"]
# Sets a control, and waits until the browser has laid out and painted what follows.
_FILTER = """async ([name, value]) => {
  const control = document.querySelector(`#view [name=${name}]`), start = performance.now();
  control.value = value;
  control.dispatchEvent(new Event(name === "q" ? "input" : "change"));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""
_FILTERS = [
    ("q", "a"),
    ("q", "conv f16"),
    ("q", ""),
    ("sort", "case"),
    ("sort", "speedup"),
    ("backend", "xla"),
    ("dtype", "f16"),
    ("verdict", "mismatch"),
    ("model", "suite/model-7"),
]


def generated(real: StoredRun) -> StoredRun:
    chance = random.Random(0)
    wrong = [r for r in real.results if r.verdict == "mismatch" and (r.case, r.backend) in real.code]
    seeds = [record(case) for case in load([]).cases]
    identity = real.meta["identity"] | {"backends": BACKENDS, "values": ["normal", "special"], "timing": True}
    code: dict[tuple[str, str], str] = {}
    run = StoredRun({"identity": identity, "command": "difftest run", "started": "now", "invalid": []}, {}, [], code)

    def resized(text: str) -> str:
        return re.sub(r"\b\d{2,}\b", lambda _: str(chance.randint(10, 2048)), text)

    for number in range(CASES):
        seed = seeds[number % len(seeds)]
        models = {f"suite/model-{chance.randrange(MODELS)}": chance.randint(1, 48) for _ in range(chance.randint(1, 2))}
        case = replace(seed, id=f"{chance.getrandbits(64):016x}", program=resized(seed.program), models=models)
        run.cases[case.id] = case
        size = {"ran_as": f"{resized(seed.program)}# scaled down", "elements": chance.randint(1, 2**19), "scaled": True}
        for backend in BACKENDS:
            like = chance.choice(wrong) if chance.random() < 0.02 else None
            code |= {(case.id, backend): real.code[like.case, like.backend]} if like else {}
            names = ("time_us", "eager_time_us", "speedup", "speedup_low", "speedup_high", "compile_s", "gb_per_s")
            timing = {name: chance.lognormvariate(0, 1) for name in names}
            for values in identity["values"]:
                errors = {name: chance.random() for name in ("max_abs", "max_rel", "max_ulp", "ref_max_ulp")}
                base = replace(like or Result("", "", "", "match"), case=case.id, backend=backend, values=values)
                fields: dict[str, Any] = {**vars(base), **size, **timing, **errors}
                run.results.append(Result(**fields))
    return run


def main(real: Path, out: Path) -> None:
    run = generated(read_run(real))
    start = time.perf_counter()
    path = write_report(run, out)
    figures = {"Size": f"{path.stat().st_size / 1e6:.1f} MB", "Written in": f"{time.perf_counter() - start:.1f} s"}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        views = {"Overview": ("", "#matrix"), "List of cases": ("#/cases", "#cases")}
        for name, (address, ready) in views.items():
            seconds = []
            for _ in range(3):
                page = browser.new_page()
                start = time.perf_counter()
                page.goto(path.resolve().as_uri() + address)
                page.wait_for_selector(ready)
                seconds.append(time.perf_counter() - start)
            figures[f"{name} opens in"] = f"{statistics.median(seconds):.2f} s"
        waits = [page.evaluate(_FILTER, change) for change in _FILTERS]
        figures["A filter takes"] = f"{statistics.median(waits):.0f} ms, and at most {max(waits):.0f}"
        browser.close()
    print("\n".join(f"| {' | '.join(row)} |" for row in (figures, ["--:"] * len(figures), figures.values())))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
