"""Check that the bugs of bugs.toml are still there, or write their page.

python benchmarks/bugs.py          exits with 1 if a program no longer gives its verdict
python benchmarks/bugs.py --page   writes docs/bugs.md
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from difftest.program import case_id, parse_program
from difftest.report.speedups import worst_results
from difftest.store import read_run

LIST = Path(__file__).with_name("bugs.toml")
PAGE = Path(__file__).parents[1] / "docs" / "bugs.md"
BACKENDS = {
    "inductor": "Inductor",
    "inductor+gpu-sim": "Inductor's GPU code, simulated and not yet confirmed on a card",
    "eager": "Eager",
    "xla": "XLA",
    "onnxruntime": "ONNX export and ONNX Runtime",
}


def read() -> dict[str, Any]:
    return tomllib.loads(LIST.read_text())


def page() -> str:
    listed = read()
    parts = [listed["introduction"].strip()]
    for backend, name in BACKENDS.items():
        parts.append(f"## {name}")
        for bug in (bug for bug in listed["bug"] if bug["backend"] == backend):
            report = f" [Upstream report]({bug['link']})." if "link" in bug else ""
            facts = f"`{bug['verdict']}`, from {bug['source']}. Blame: `{bug['stage']}`, {bug['detail']}.{report}"
            parts += [f"### {bug['title']}", facts, f"```\n{bug['program'].strip()}\n```"]
    return "\n\n".join(parts) + "\n"


def check(folder: Path) -> int:
    bugs, gone = read()["bug"], 0
    for backend in BACKENDS:
        own = [bug for bug in bugs if bug["backend"] == backend]
        traces, out = folder / f"{backend}.prog", folder / backend
        traces.write_text("".join(f"Program: {n}\n{bug['program']}\n" for n, bug in enumerate(own)))
        options = f"--backends {backend} --device cpu --values normal --no-timing --no-cache --fail-on none".split()
        command = [sys.executable, "-m", "difftest", "run", "--traces", str(traces), "--out", str(out), *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        results = worst_results(read_run(out).results)
        for bug in own:
            verdict = results[case_id(parse_program(bug["program"])), backend].verdict
            gone += verdict != bug["verdict"]
            print(f"{'still there' if verdict == bug['verdict'] else f'now {verdict}':<15} {backend}: {bug['title']}")
    print(f"\n{len(bugs) - gone} of {len(bugs)} are still there.")
    return int(gone > 0)


if __name__ == "__main__":
    if sys.argv[1:] == ["--page"]:
        PAGE.write_text(page())
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(check(Path(scratch)))
