"""One self-contained page. Its first screen is plain HTML; its scripts draw the other views from packed data."""

import base64
import functools
import hashlib
import importlib.resources
import importlib.util
import urllib.parse
from pathlib import Path

import jinja2

from difftest.ci.status import bad_models
from difftest.report import payload, tables, wording
from difftest.report.fired import firings, own_passes
from difftest.report.problems import entries, headline, problems
from difftest.report.speedups import speedups_by_model, worst_results
from difftest.report.summary import by_backend, kernel_counts
from difftest.results import FINDINGS, VERDICTS
from difftest.store import StoredRun
from difftest.store.changes import Comparison
from difftest.store.export import replace_file
from difftest.triage.findings import read_findings

REPORT_FILE = "index.html"
COMPARISON_PAGE = "comparison.html"
_PAGE = "difftest.report.page"
_SCRIPTS = ("dom.js", "data.js", "charts.js", "list.js", "finding.js", "model.js", "case.js", "views.js")


def _link(view: str, *path: str, **query: object) -> str:
    parts = (urllib.parse.quote(part, safe="", errors="replace") for part in path)
    return "/".join([f"#/{view}", *parts]) + (f"?{urllib.parse.urlencode(query, errors='replace')}" if query else "")


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PAGE, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "short": _without_namespace}
    environment.globals |= {"wording": wording, "link": _link, "FINDINGS": FINDINGS}
    return environment.get_template(name)


def _without_namespace(title: str) -> str:
    return " → ".join(op.removeprefix("aten.").removesuffix(".default") for op in title.split(" → "))


def _digest(script: bytes) -> str:
    """What lets the browser run this script and no other."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"


@functools.cache
def _plotly() -> tuple[str, str] | None:
    """plotly.js, packed, and its digest, if it is installed. Importing it would take longer than all the rest."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        return None
    script = (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    return payload.packed(script), _digest(script)


def write_comparison(comparison: Comparison, folder: Path) -> Path:
    replace_file(folder / COMPARISON_PAGE, _template("comparison.html.j2").generate(comparison=comparison))
    return folder / COMPARISON_PAGE


def write_report(run: StoredRun, folder: Path) -> Path:
    """With the findings that triage has left in the folder."""
    worst, totals = worst_results(run.results), by_backend(run)
    found = problems(run, read_findings(folder))
    listed = entries(found)
    new = [entry for entry in listed if not entry.known]
    sources = (importlib.resources.files(_PAGE).joinpath(name).read_text(encoding="utf-8") for name in _SCRIPTS)
    script = '"use strict";\n' + "\n".join(sources)
    data = {"index": payload.index(run, worst, found, listed), "findings": payload.findings(found, folder)}
    data |= {f"parcel-{number}": parcel for number, parcel in enumerate(payload.parcels(run, found))}
    digests = [_digest(script.encode())]
    if plotly := _plotly():
        data["plotly"], plotly_digest = plotly
        digests.append(plotly_digest)
    page = _template("report.html.j2").generate(
        run=run,
        identity=run.identity,
        comparison=run.comparison,
        new=new,
        known=[entry for entry in listed if entry.known],
        headline=headline(new),
        totals=totals,
        ops=tables.by_op(run, worst, found),
        models=tables.by_model(run, worst),
        whole_models=tables.whole_models(run, worst),
        kernel_counts=kernel_counts(run),
        firings=(passes := firings(run)),
        own_passes=own_passes(passes),
        bad_models=bad_models(run),
        model_speeds=speedups_by_model(run),
        verdicts=[v for v in reversed(VERDICTS) if v == "match" or any(t.verdicts[v] for t in totals.values())],
        finished=len({result.case for result in run.results}),
        scaled=len({result.case for result in run.results if result.scaled}),
        skipped=len({case for (case, _), result in worst.items() if result.verdict == "skipped"}),
        cached=sum(result.cached for result in run.results),
        data=data,
        script=script,
        digests=" ".join(digests),
    )
    replace_file(folder / REPORT_FILE, page)
    return folder / REPORT_FILE
