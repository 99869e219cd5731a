"""One self-contained page: totals, an op-by-backend matrix, and every case."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from difftest.report import wording
from difftest.report.summary import Tally, by_backend, severity, title, worst_results
from difftest.store import FINDINGS, VERDICTS, CaseRecord, Result, StoredRun
from difftest.store.changes import Comparison
from difftest.store.export import replace_file

REPORT_FILE = "index.html"
COMPARISON_PAGE = "comparison.html"
# Generated code is long, and a fault's first few cases show it as well as all of them.
_LISTINGS_PER_CELL = 3
_LONGEST_LISTING = 20_000


@dataclass
class _Row:
    case: CaseRecord
    results: list[Result] = field(default_factory=list)
    code: dict[str, str] = field(default_factory=dict)

    @property
    def severity(self) -> int:
        return max(map(severity, self.results))

    @property
    def ran_as(self) -> list[str]:
        """Eager's text, then each note that a backend adds, under the backend's name."""
        first = self.results[0].ran_as or ""
        lines = first.splitlines()
        for result in self.results[1:]:
            lines += [
                f"# {result.backend}: {n[2:]}"
                for n in (result.ran_as or "").splitlines()
                if n[:2] == "# " and n not in first
            ]
        return list(dict.fromkeys(lines))


@dataclass
class _Group:
    name: str
    cells: dict[str, Tally]
    rows: list[_Row] = field(default_factory=list)


def _groups(run: StoredRun) -> list[_Group]:
    """One for each op, or each longer program. The worst come first, and so do their worst cases."""
    rows: dict[str, _Row] = {}
    for result in run.results:
        rows.setdefault(result.case, _Row(run.cases[result.case])).results.append(result)
    groups: dict[str, _Group] = {}
    for row in sorted(rows.values(), key=lambda row: -row.severity):
        name = title(row.case)
        group = groups.setdefault(name, _Group(name, {backend: Tally() for backend in run.backends}))
        group.rows.append(row)
        for key, result in worst_results(row.results).items():
            cell = group.cells[result.backend]
            cell.add(result)
            is_listed = result.verdict in (*FINDINGS, "skipped") and cell.verdicts[result.verdict] <= _LISTINGS_PER_CELL
            if is_listed and key in run.code:
                row.code[result.backend] = run.code[key][:_LONGEST_LISTING]
    return sorted(groups.values(), key=lambda group: (-group.rows[0].severity, group.name))


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    if math.isinf(value):
        return "∞"
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("difftest.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": _figure, "count": "{:,}".format}
    return environment.get_template(name, globals={"wording": wording})


def write_comparison(comparison: Comparison, folder: Path) -> Path:
    replace_file(folder / COMPARISON_PAGE, _template("comparison.html.j2").generate(comparison=comparison))
    return folder / COMPARISON_PAGE


def write_report(run: StoredRun, folder: Path) -> Path:
    identity, totals = run.meta["identity"], by_backend(run)
    page = _template("report.html.j2").generate(
        run=run,
        comparison=run.comparison,
        known=run.known,
        identity=identity,
        totals=totals,
        groups=_groups(run),
        verdicts=[v for v in reversed(VERDICTS) if v == "match" or any(t.verdicts[v] for t in totals.values())],
        findings=sum(tally.verdicts[verdict] for tally in totals.values() for verdict in FINDINGS),
        finished=len({result.case for result in run.results}),
        scaled=len({result.case for result in run.results if result.scaled}),
    )
    replace_file(folder / REPORT_FILE, page)
    return folder / REPORT_FILE
