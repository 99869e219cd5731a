"""`issue.md`: a bug report for the user to review and file, under the headings of its project's form."""

import platform
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from difftest import __version__
from difftest.results import Result
from difftest.text import printable
from difftest.triage.findings import NEEDS_CARD, SCRIPT, Finding


@dataclass(frozen=True)
class _Form:
    where: str
    description: str = "Description"
    reproducer: str = "Reproducer"
    logs: str = "Output"
    system: str = "Versions"
    todo: str = ""
    tag: str = ""


_TORCH_TODO = (
    "Add the output of `python -m torch.utils.collect_env` under Versions. If a fuzzer made the program, PyTorch asks "
    'for the label "topic: fuzzer".'
)
_TORCH = "https://github.com/pytorch/pytorch/issues"
_FORMS = {
    "pytorch": _Form(_TORCH, "🐛 Describe the bug", todo=_TORCH_TODO),
    "pytorch-compile": _Form(
        f"{_TORCH}, as a torch.compile bug", "🐛 Describe the bug", logs="Error logs", todo=_TORCH_TODO
    ),
    "pytorch-onnx": _Form(_TORCH, "🐛 Describe the bug", todo=_TORCH_TODO, tag="[ONNX] "),
    "jax": _Form("https://github.com/jax-ml/jax/issues", system="System info"),
    "onnxruntime": _Form(
        "https://github.com/microsoft/onnxruntime/issues",
        "Describe the issue",
        "To reproduce",
        system="System information",
        todo="The form also asks how urgent it is, and whether ONNX Runtime is a released package.",
    ),
    "openvino": _Form("https://github.com/openvinotoolkit/openvino/issues"),
    "iree": _Form("https://github.com/iree-org/iree/issues"),
    "tvm": _Form("https://github.com/apache/tvm/issues"),
    "difftest": _Form("difftest's tracker. The fault is difftest's own, not the compiler's"),
    "other": _Form("the tracker of the backend's project"),
}
_LONGEST_SCRIPT = 20_000
_ANSWERS = {True: "fails", False: "right", None: "does not decide"}
_FIGURES = ("against f64, in ULP", "against eager", "against eager, relative")


def _text(words: str) -> str:
    """One line that Markdown shows as it is, and that mentions nobody."""
    line = re.sub(r"([\\`*\[\]<>|&~#$])|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", " ".join(words.split()))
    return line.replace("@", "&#64;")


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _compiler() -> str:
    try:
        return subprocess.run(["c++", "--version"], capture_output=True, text=True).stdout.partition("\n")[0]
    except OSError:
        return "none"


def _system(finding: Finding, machine: Mapping[str, Any]) -> list[list[str]]:
    facts = finding.versions | {
        "Python": platform.python_version(),
        "Platform": f"{platform.system()} {platform.release()}",
        "Architecture": platform.machine(),
        **machine,
    }
    if finding.blame.project == "onnxruntime":
        facts |= {"API": "Python", "Execution Provider": "CUDA" if machine["Device"] == "cuda" else "Default CPU"}
    if finding.blame.project == "pytorch-compile" and machine["Device"] == "cpu":
        facts["C++ compiler"] = _compiler()
    return [[name, str(value)] for name, value in facts.items()]


def _errors(result: Result, eager: Result | None) -> list[list[str]]:
    def figure(value: float | None) -> str:
        return "-" if value is None else f"{value:.3g}"

    def column(each: Result | None) -> list[str]:
        return list(map(figure, (each.ref_max_ulp, each.max_abs, each.max_rel) if each else [None] * len(_FIGURES)))

    return list(map(list, zip(_FIGURES, column(result), column(eager), strict=True))) if result.worst else []


def draft(
    finding: Finding,
    program: str,
    script: str | None,
    files: Sequence[str],
    result: Result,
    eager: Result | None,
    machine: Mapping[str, Any],
) -> str:
    """`result` and `eager` are the results of the backend and of eager on the reduced program."""
    form, reproducer = _FORMS[finding.blame.project], finding.reproducer
    notes = [
        f"A draft by difftest {__version__}. Check it, and search for duplicates, before you file it at {form.where}."
    ]
    notes += [form.todo] * bool(form.todo) + [f"Attach {', '.join(files)}."] * bool(files)
    if reproducer.get("needs_card"):
        notes.append(f"Run {SCRIPT} on a card first.")
    elif script is not None and not reproducer.get("confirmed"):
        notes.append(f"{SCRIPT} did not show the bug when it was run: find out why first.")
    parts = [f"<!-- {' '.join(notes)} -->", f"# {form.tag}{_text(finding.title)}", f"### {form.description}"]
    parts.append(f"With {_text(finding.backend)}: {_text(finding.reason)}." + " It is flaky." * finding.flaky)
    parts += ["\n".join(f"- {_text(need[0].upper() + need[1:])}." for need in finding.needs)] * bool(finding.needs)
    parts.append(f"Stage: **{_text(finding.blame.stage)}**: {_text(finding.blame.detail)}.")
    if (where := finding.where) is not None:
        places = {"the module": where["module"], "the line": where["source"], "the kernel": where["kernel"]}
        named = ", ".join(f"{what} {name}" for what, name in places.items() if name)
        parts += [f"In the model that it was found in, it starts in {_text(named)}."] * bool(named)
    if rows := _errors(result, eager):
        parts.append(_table(["Largest error", "This backend", "Eager"], rows))
    if finding.models:
        more = f" and {len(finding.models) - 5} more" if len(finding.models) > 5 else ""
        parts.append(f"It was found in calls of {_text(', '.join(finding.models[:5]))}{more}.")
    parts.append(f"### {form.reproducer}")
    if script is None:
        parts += [f"There is no script: {_text(reproducer['problem'])}. The calls:", _fenced(program[:_LONGEST_SCRIPT])]
    else:
        parts.append(_fenced(script, "python") if len(script) <= _LONGEST_SCRIPT else f"See the attached `{SCRIPT}`.")
        parts += [NEEDS_CARD] if reproducer.get("needs_card") else [f"### {form.logs}", _fenced(reproducer["output"])]
    if finding.experiments:
        rows = [[e.name, _ANSWERS[e.fails] + f" ({e.result[:200]})" * (e.fails is None)] for e in finding.experiments]
        parts += ["### Ablation", _table(["Experiment", "Result"], rows)]
    parts += [f"### {form.system}", _table(["", ""], _system(finding, machine))]
    return printable("\n\n".join(parts) + "\n")
