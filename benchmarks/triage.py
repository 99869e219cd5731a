"""Triage of programs that are known to be miscompiled, as they are and padded. See docs/triage.md.

python benchmarks/triage.py OUT
"""

import statistics
import subprocess
import sys
from pathlib import Path

from difftest.program import Program, parse_program, parse_programs
from difftest.store import read_run
from difftest.triage.findings import PROGRAM, folder_of, read_findings

ROOT = Path(__file__).parents[1]
FOLDERS = {"as written": ROOT / "tests" / "programs", "padded": ROOT / "benchmarks" / "padded"}
BACKENDS = {"inductor": "inductor", "inductor-dynamic": "inductor+dynamic", "onnxruntime": "onnxruntime"}


def difftest(*args: object) -> None:
    subprocess.run([sys.executable, "-m", "difftest", *map(str, args)], check=True, stdout=sys.stderr)


def main(out: Path) -> None:
    seconds = []
    print("| Program | Form | Calls | Of the original | Largest input | Stage | Confirmed | Seconds |")
    print("|---|---|--:|--:|--:|---|---|--:|")
    for stem, backend in BACKENDS.items():
        text = (FOLDERS["as written"] / f"wrong-{stem}.prog").read_text()
        calls = {p.name: len(p.calls) for _, p in parse_programs(text) if isinstance(p, Program)}
        for form, source in FOLDERS.items():
            folder = out / f"{stem}-{source.name}"
            if not (folder / "index.html").exists():
                settings = ("--no-timing", "--values", "normal", "--fail-on", "none", "--out", folder)
                difftest("run", "--traces", source / f"wrong-{stem}.prog", "--backends", backend, *settings)
            difftest("triage", folder, "--jobs", 1)
            cases = read_run(folder).cases
            for finding in read_findings(folder):
                reduced = parse_program((folder_of(folder, finding) / PROGRAM).read_text())
                name = cases[finding.cases[0]].name
                largest = max((spec.numel for _, spec in reduced.inputs), default=0)
                cells = [name, form, len(reduced.calls), calls[name], largest, finding.blame.stage]
                cells += ["yes" if finding.reproducer["confirmed"] else "no", round(finding.seconds)]
                print(f"| {' | '.join(map(str, cells))} |", flush=True)
                seconds.append(finding.seconds)
    print(
        f"\n{len(seconds)} findings, in a median of {statistics.median(seconds):.0f} s and at most {max(seconds):.0f}"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
