"""Print the tables of docs/coverage.md from runs' folders: verdicts by backend, and what is behind them.

python benchmarks/verdict_tables.py RUN [RUN...]
"""

import sys
from collections import Counter
from pathlib import Path

from difftest.report.speedups import worst_results
from difftest.report.summary import by_backend
from difftest.results import COMPARED, VERDICTS
from difftest.store import StoredRun, read_run


def print_tables(run: StoredRun) -> None:
    print(f"\n`{run.meta['command']}`\n")
    print(f"| Backend | Cases | Numbers compared | {' | '.join(VERDICTS)} |\n|---|{'--:|' * (len(VERDICTS) + 2)}")
    for name, tally in by_backend(run).items():
        total, compared = tally.verdicts.total(), sum(tally.verdicts[verdict] for verdict in COMPARED)
        counts = " | ".join(f"{tally.verdicts[verdict]:,}" for verdict in VERDICTS)
        print(f"| {name} | {total:,} | {compared / total:.1%} | {counts} |")
    ops: dict[tuple[str, str], Counter[str]] = {}
    for result in worst_results(run.results).values():
        if result.verdict != "match":
            op = run.cases[result.case].title.removeprefix("aten.").removesuffix(".default")
            ops.setdefault((result.backend, result.verdict), Counter())[op] += 1
    print("\n| Backend | Verdict | Ops |\n|---|---|---|")
    for (backend, verdict), counted in sorted(ops.items()):
        print(f"| {backend} | {verdict} | {', '.join(f'`{op}` {n:,}' for op, n in counted.most_common())} |")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        print_tables(read_run(Path(folder)))
