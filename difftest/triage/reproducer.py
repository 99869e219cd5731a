"""`repro.py`: the backend's script, with the inputs and a check around it. And running it, to confirm it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from difftest.aten import traits
from difftest.aten.shapes import written_inputs
from difftest.aten.source import literal, safe_names
from difftest.backend.triage import Script
from difftest.oracle.judge.evidence import Evidence
from difftest.processes.nursery import Nursery
from difftest.program import Program
from difftest.results import Result, Verdict
from difftest.sources.notation import spec_of
from difftest.triage.checks import comparison, failure_check, observed
from difftest.triage.findings import Confirmation
from difftest.triage.inlining import applied, given, global_names, own_names, without_run
from difftest.triage.literals import Writer

CANNOT_RUN = 2
_ON_ERROR = "sys.excepthook = lambda *e: sys.__excepthook__(*e) or sys.exit(2)  # exits: 1 bug, 0 fixed, 2 cannot run"
_LONGEST_OUTPUT = 4000
# What the inputs and the checks may need. Each is imported only if it is used.
_MODULES = ("base64", "copy", "faulthandler", "os", "re", "runpy", "traceback", "zlib")
_OWN_NAMES = frozenset({*_MODULES, "actual", "expected", "ml_dtypes", "outputs", "run", "tolerances"})

Calls = Sequence[tuple[Program, Sequence[Tensor]]]


def _comment(text: str) -> str:
    lines = textwrap.wrap(re.sub(r"[^\x20-\x7e]", " ", text), 110)
    return "\n".join(f"# {line}" for line in lines)


def with_setup(script: Script, paths: Sequence[str]) -> Script:
    """The script loads the user's own files, and not copies, so that it passes once they are mended."""
    lines = [
        f"sys.path.append({os.path.dirname(path)!r})\n_setup{n} = runpy.run_path({path!r})\n"
        for n, path in enumerate(paths)
    ]
    return replace(script, body="".join([script.subject, *lines, script.body.removeprefix(script.subject)]))


def on_any_threads(script: Script) -> Script:
    def kept(lines: Sequence[str]) -> list[str]:
        return [line for line in lines if line.strip() not in script.threads]

    return replace(script, imports=kept(script.imports), body="\n".join(kept(script.body.split("\n"))), threads=())


def _inputs(calls: Calls, writer: Writer, taken: set[str]) -> tuple[list[str], list[list[str]]]:
    """The statements that make each call's arguments, and those arguments. The calls share their constants."""
    last, arguments = calls[-1][0], []
    blocks, plain = [], safe_names(last)

    def free(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    final = {key: free(plain[key]) for key, _ in last.inputs}
    for number, (call, tensors) in enumerate(calls, 1):
        suffix, count = f"_{number}" * (number < len(calls)), len(call.inputs)
        names = {key: final[key] if s.constant or not suffix else free(final[key] + suffix) for key, s in call.inputs}
        new = [(key, s, x) for (key, s), x in zip(call.inputs, tensors, strict=False) if number == 1 or not s.constant]
        specs = {names[key]: replace(spec, shares=spec.shares and names[spec.shares]) for key, spec, _ in new}
        stems = [f"grad_output{n or ''}{suffix}" for n in range(len(tensors) - count)]
        cotangents = {free(stem): spec_of(tensor) for stem, tensor in zip(stems, tensors[count:], strict=True)}
        numbers = {free(plain[key] + suffix): value for key, value in call.numbers}
        lines = writer.tensors(specs, [tensor for _, _, tensor in new])
        lines += [f"{name} = {literal(value)}" for name, value in numbers.items()]
        blocks += lines + writer.tensors(cotangents, tensors[count:])
        arguments.append([*names.values(), *numbers, *cotangents])
    return blocks, arguments


def source(
    title: str, calls: Calls, device: str, script: Script, result: Result, evidence: Evidence | None, timeout: float
) -> str:
    """Each of the `calls` comes with its inputs and cotangents. The last is the one that fails."""
    writer, program = Writer(script.arrays, device), calls[-1][0]
    body, run = without_run(script.body)
    eager = script.eager and applied(script.eager)
    taken = global_names("\n".join([*script.imports, script.body])) | own_names(run) | own_names(eager or "")
    inputs, arguments = _inputs(calls, writer, taken | _OWN_NAMES)
    statements = [given(run, names) for names in arguments]
    writes = bool(written_inputs(program))
    if evidence is None:
        if writes and result.verdict == "crash":  # the calls are repeated
            statements = [f"inputs = copy.deepcopy([{', '.join(names)}])\n{run}" for names in arguments]
        check = failure_check(result, timeout, statements)
    else:
        lines = _compared(evidence, program, script.arrays, run, None if writes else eager, arguments[-1])
        check = "\n".join([*statements[:-1], *lines])
    own = ["import torch" if script.arrays == "torch" else "import numpy as np", *writer.imports]
    harness = body.removeprefix(script.subject).strip()
    # A check follows plain settings at once, and a function after a blank line.
    rest = [harness, check] if "\n " in harness else [f"{harness}\n{check}".strip()]
    return assembled(title, [*script.imports, *own], [script.subject, "\n".join(inputs), *rest])


def _compared(
    evidence: Evidence, program: Program, arrays: str, run: str, eager: str | None, names: Sequence[str]
) -> list[str]:
    numbers = {name for call in program.calls if call.op in traits.READS_A_NUMBER for name in call.names}
    role, position = evidence.subject
    is_number = role == "outputs" and not numbers.isdisjoint(program.outputs[position : position + 1])

    def of(outputs: str) -> str:
        return observed(evidence, arrays, outputs, is_number)

    if "inputs" in own_names(of("outputs")):
        lines = [f"inputs = [{', '.join(names)}]", f"outputs = {run}", f"actual = {of('outputs')}"]
    elif of("outputs").count("outputs") > 1:
        lines = [f"outputs = {given(run, names)}", f"actual = {of('outputs')}"]
    else:
        lines = [f"actual = {of(given(run, names))}"]
    # Only of values does eager say more than `expected` does.
    shows_eager = eager and len(lines) == 1 and evidence.aspect in ("values", "zeros")
    return [*lines, *comparison(evidence, of(given(eager, names)) if eager and shows_eager else None)]


def assembled(title: str, imports: Sequence[str], parts: Sequence[str]) -> str:
    """Python's own modules come first, in one line, and only those that are used."""
    body = "\n\n".join(part.strip() for part in parts if part.strip())
    standard = {f"import {name}" for name in (*_MODULES, "sys")} | {"from math import inf, nan"}
    rest = "\n".join(line for line in dict.fromkeys(imports) if line not in standard)
    used = global_names(f"{rest}\n{body}")
    constants = ", ".join(name for name in ("inf", "nan") if name in used)
    head = [_comment(title), f"import {', '.join(sorted({'sys', *used.intersection(_MODULES)}))}", _ON_ERROR]
    head += [f"from math import {constants}"] * bool(constants)
    return "\n".join([*head, rest, "", body, ""])


def confirm(path: Path, verdict: Verdict, nursery: Nursery, timeout: float, tries: int) -> Confirmation:
    """Run the script in a new process that cannot import difftest."""
    # A None in sys.modules makes an import fail.
    boot = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(['difftest', 'difftest_backends']));"
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    found = Confirmation()
    for _ in range(tries):
        process = nursery.spawn(
            [sys.executable, "-c", boot, str(path)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"OMP_WAIT_POLICY": "PASSIVE", "PYTHONWARNINGS": "ignore", "PYTHONUNBUFFERED": "1"},
        )
        output = errors = b""
        with contextlib.suppress(subprocess.TimeoutExpired):
            output, errors = process.communicate(timeout=timeout)
        status = process.returncode
        nursery.end(process)
        died = status is not None and status not in (0, CANNOT_RUN, -signal.SIGTERM) and b"it lives" not in output
        is_there = died if verdict == "crash" else status == 1
        # Libraries' warnings would bury the values.
        output += b"" if is_there and verdict in ("mismatch", "error") else errors
        text = output.decode(errors="replace").strip()
        text = text if len(text) <= _LONGEST_OUTPUT else f"{text[:_LONGEST_OUTPUT]}\n..."
        found = {"confirmed": is_there, "status": status, "output": text}
        if is_there:
            break
    return found
