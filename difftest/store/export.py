"""A run as strict JSON: `results.jsonl`, a line for each case, backend and value profile, and `comparison.json`."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from difftest.errors import UsageError
from difftest.results import CaseRecord, Result
from difftest.store.changes import Comparison

RESULTS_FILE = "results.jsonl"
COMPARISON_FILE = "comparison.json"
FORMAT_VERSION = 1


def result_line(case: CaseRecord, result: Result) -> str:
    fields = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in vars(result).items()}
    about = {"case": case.id, "name": case.name, "op": case.op, "args": case.args, "models": sorted(case.models)}
    extra = {"aliases": case.aliases, "synthetic": case.synthetic, "format": FORMAT_VERSION}
    return json.dumps(about | fields | extra, allow_nan=False) + "\n"


def replace_file(path: Path, pieces: Iterable[str]) -> None:
    """Write the whole file or leave the old one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(pieces)
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def write_results(folder: Path, cases: Mapping[str, CaseRecord], results: Iterable[Result]) -> None:
    replace_file(folder / RESULTS_FILE, (result_line(cases[result.case], result) for result in results))


def write_comparison_json(folder: Path, comparison: Comparison) -> None:
    replace_file(folder / COMPARISON_FILE, [json.dumps(comparison.to_json(), indent=1, allow_nan=False), "\n"])
