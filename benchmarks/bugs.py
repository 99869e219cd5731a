"""Keep the list of bugs, which is the folder difftest/bugs.

python benchmarks/bugs.py [GLOB ...]    runs them, or those named as in 'tvm/*', and exits with 1 if one is gone
python benchmarks/bugs.py --page        writes docs/bugs.md
python benchmarks/bugs.py --add RUN/findings/ID --title TITLE [--link URL | --none-found] [--needs AVX2]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from difftest.ci import bugs as listed
from difftest.ci.bugs import AVX2, CARD, CLOSING, NONE_FOUND, NOT_SEARCHED, OPENING, Bug, read_bug, read_bugs
from difftest.cli.terminal import Status
from difftest.errors import UsageError
from difftest.program import case_id, format_program, parse_program
from difftest.program.printing import format_line
from difftest.results import Result
from difftest.results.symptoms import VALUES
from difftest.store import read_run
from difftest.triage.findings import PROGRAM, read_findings

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "bugs.md"
SILENT = "Silently wrong values"
STRUCTURE = "Wrong shapes, dtypes and aliasing"
CRASHES = "Crashes and hangs"
ERRORS = "Errors on valid programs"
SLIGHT = "Other strides, and signs of zero"
SIMULATED = "Simulated GPU code, not yet confirmed on a card"
SECTIONS = (SILENT, STRUCTURE, CRASHES, ERRORS, SLIGHT, SIMULATED)

INTRODUCTION = """\
# Bugs found

The list has {confirmed} confirmed causes, of which {silent} are silently wrong values. Of those, {nonfinite} take a NaN
or an infinity among the inputs. Another {simulated} are in [simulated GPU code](gpu.md), and do not count as confirmed.

Each row is one file of [`difftest/bugs`](../difftest/bugs), whose [header](ci.md#the-listed-bugs) names the guilty
code. A confirmed bug shows on an x86 CPU with AVX2, both in difftest and in a script that does without it. Which
failures share a cause is model-labelled, from their blame and symptom. Not all were found unaided: the models and some
programs restate public reports, and some programs were written to try one argument of an operator.

Versions: {versions}.

```sh
difftest run --traces difftest/bugs/tvm --backends tvm --triage    # with a reproducer for each
difftest check difftest/bugs/models/round-size-to-tens.py --backends inductor
make bugs                                                          # runs them all, and says which are gone
```

Some depend on the vector width. On a CPU with AVX-512, set `ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2`.

Of all {total}, {reported} have an upstream report, and a search found none for {none_found}. A search is a query or two
in a stored copy of GitHub's issues, so it can miss a report. None has been filed from here."""


def section_of(bug: Bug) -> str:
    if CARD in bug.needs:
        return SIMULATED
    if bug.verdict != "mismatch":
        return ERRORS if bug.verdict == "error" else CRASHES
    by_symptom = {VALUES: SILENT, "distribution": SILENT, "strides": SLIGHT, "sign of zero": SLIGHT}
    return by_symptom.get(bug.symptom, STRUCTURE)


def _row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"


def _upstream(bug: Bug) -> str:
    if bug.link is None:
        return bug.upstream
    thread = re.fullmatch(r"https://github\.com/[^/]+/([^/]+)/\w+/(\d+)", bug.link)
    return f"[{f'{thread[1]} {thread[2]}' if thread else 'report'}]({bug.link})"


def _family(bug: Bug) -> str:
    return bug.backends[0].partition("+")[0]


def _counts(sections: Mapping[str, Sequence[Bug]]) -> str:
    families = [name for name, _ in Counter(_family(bug) for own in sections.values() for bug in own).most_common()]
    rows = [_row("By first backend", *families, "All"), "|---|" + "--:|" * (len(families) + 1)]
    for name, own in sections.items():
        rows.append(_row(name, *(sum(_family(bug) == family for bug in own) for family in families), len(own)))
    return "\n".join(rows)


def page(bugs: Sequence[Bug]) -> str:
    bugs = sorted(bugs, key=lambda bug: (_family(bug), bug.stage, bug.name))
    sections = {name: [bug for bug in bugs if section_of(bug) == name] for name in SECTIONS}
    introduction = INTRODUCTION.format(
        total=len(bugs),
        confirmed=len(bugs) - len(sections[SIMULATED]),
        silent=len(sections[SILENT]),
        nonfinite=sum(not bug.is_model and all(map(listed.has_nonfinite, bug.programs)) for bug in sections[SILENT]),
        simulated=len(sections[SIMULATED]),
        versions=", ".join(sorted({" ".join(pair) for bug in bugs for pair in bug.versions.items()})),
        reported=sum(bug.link is not None for bug in bugs),
        none_found=sum(bug.upstream == NONE_FOUND for bug in bugs),
    )
    parts = [introduction, _counts(sections)]
    for name, own in sections.items():
        rows = [_row("Bug", "Backends", "Stage", "Upstream"), "|---|---|---|---|"]
        for bug in own:
            title = f"[{bug.title}](../difftest/bugs/{bug.name}{bug.path.suffix})"
            rows.append(_row(title, ", ".join(bug.backends), bug.stage, _upstream(bug)))
        parts += [f"## {name}", "\n".join(rows)] if own else []
    return "\n\n".join(parts) + "\n"


def _results(bugs: Sequence[Bug], backend: str, out: Path) -> dict[str, list[Result]]:
    """By bug. They are all programs, or all models of one mode."""
    if bugs[0].is_model:
        arguments = ["check", *(str(bug.path) for bug in bugs), "--mode", bugs[0].mode]
    else:
        arguments = ["run", *(word for bug in bugs for word in ("--traces", str(bug.path)))]
    arguments += f"--backends {backend} --device cpu --values normal --no-timing --no-cache --fail-on none".split()
    done = subprocess.run([sys.executable, "-m", "difftest", *arguments, "--out", out], stdout=subprocess.DEVNULL)
    if done.returncode != Status.USAGE:  # a run of nothing but errors has that status too, and still has its results
        done.check_returncode()
    run = read_run(out)
    results = {result.case: result for result in run.results if result.backend == backend}
    models = {case.name: case.id for case in run.cases.values()}
    return {
        bug.name: [results[case] for case in ([models[bug.path.stem]] if bug.is_model else map(case_id, bug.programs))]
        for bug in bugs
    }


def check(bugs: Sequence[Bug], scratch: Path) -> int:
    """A bug is still there if each of its programs shows it on each of its backends."""
    batches, gone = defaultdict(list), set()
    for bug in bugs:
        for backend in bug.backends:
            batches[backend, bug.is_model, bug.mode].append(bug)
    for number, ((backend, _, _), own) in enumerate(sorted(batches.items())):
        results = _results(own, backend, scratch / str(number))
        for bug in own:
            others = [result for result in results[bug.name] if not bug.is_shown_by(result)]
            print(f"{'gone' if others else 'still there':<12}{backend}: {bug.name}", flush=True)
            for result in others:
                print(f"{'':<12}now {result.verdict}{f': {result.reason}' if result.reason else ''}", flush=True)
                gone.add(bug.name)
    print(f"\n{len(bugs) - len(gone)} of {len(bugs)} are still there.")
    return int(bool(gone))


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def header(facts: Mapping[str, Any]) -> str:
    return "\n".join([OPENING, *(f"# {key} = {_toml(value)}" for key, value in facts.items() if value), CLOSING, ""])


def steady_part(message: str) -> str:
    """The longest stretch of an error's message without a number, which may change with the program's sizes."""
    return max(re.split(r"\S*[\d/]\S*|\n", message), key=len).strip()[:80].strip()


def releases(versions: Mapping[str, str]) -> dict[str, str]:
    """Of a finding's versions, those that are a library's release."""
    return {name: text.partition("+")[0] for name, text in versions.items() if re.match(r"\d+\.\d+\S*$", text)}


def stem_of(title: str) -> str:
    words = re.findall(r"[a-z0-9]+", re.sub(r"'|,(?=\d)", "", title.lower()))
    return "-".join([word for word in words if word not in ("a", "an", "the")][:12])


def add(source: Path, title: str, upstream: str, needs: Sequence[str], folder: Path) -> Path:
    """Write the file of a triaged finding."""
    run = source.resolve().parents[1]
    finding = next((each for each in read_findings(run) if each.id == source.resolve().name), None)
    if finding is None or not (source / PROGRAM).exists():
        raise UsageError(f"{source} is not the folder of a finding with a {PROGRAM}")
    if finding.blame.stage == "difftest":
        raise UsageError(f"{finding.id} is difftest's own fault")
    if finding.reproducer.get("needs_card"):
        needs = [*needs, CARD]
    elif not finding.reproducer.get("confirmed"):
        raise UsageError(f"{finding.id} is not confirmed: its reproducer did not show the bug")
    path = folder / re.sub(r"\W.*", "", finding.backend) / f"{stem_of(title)}.prog"
    if path.exists():
        raise UsageError(f"{path} exists already")
    program = replace(parse_program((source / PROGRAM).read_text()), name=path.stem)
    sort = finding.symptom.sort or VALUES
    facts = {
        "title": title,
        "backends": [finding.backend],
        "verdict": finding.verdict,
        "symptom": {"mismatch": sort, "error": steady_part(finding.reason.split(": ", 1)[-1])}.get(finding.verdict),
        "stage": finding.blame.stage,
        "guilty": finding.blame.detail,
        "culprit": finding.blame.culprit,
        "versions": releases(finding.versions),
        "needs": list(needs),
        "upstream": upstream,
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{header(facts)}\n{format_line([program])}{format_program(program)}")
    try:
        read_bug(path)
    except UsageError:
        path.unlink()
        raise
    return path


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--page", action="store_true")
    parser.add_argument("--add", type=Path)
    parser.add_argument("--title")
    parser.add_argument("--link", dest="upstream", default=NOT_SEARCHED)
    parser.add_argument("--none-found", dest="upstream", action="store_const", const=NONE_FOUND)
    parser.add_argument("--needs", action="append", default=[], choices=[AVX2])
    given = parser.parse_args()
    if given.add:
        if not stem_of(given.title or ""):
            parser.error("--add needs a --title")
        print(add(given.add, given.title, given.upstream, given.needs, listed.FOLDER))
    bugs = read_bugs(listed.FOLDER)
    if given.add or given.page:
        PAGE.write_text(page(bugs))
        return 0
    if not (chosen := [bug for bug in bugs if any(fnmatchcase(bug.name, glob) for glob in given.names)]):
        parser.error(f"no bug is named {' or '.join(given.names)}")
    with tempfile.TemporaryDirectory() as scratch:
        return check(chosen, Path(scratch))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UsageError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
