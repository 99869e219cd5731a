"""Whether an adapter keeps its side of the protocol."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from difftest.api.checker import Checker, Divergence
from difftest.program import Program, format_program, parse_programs
from difftest.results import Result
from difftest.results.blame import Blame
from difftest.results.outcomes import Outcome
from difftest.runner.draws import answer
from difftest.runner.pool import Pool
from difftest.worker.requests import Time

_OP = "aten.neg.default"
_RIGHT = ("match", "skipped", "unsupported")


def _hook_problems(pool: Pool, label: str, program: Program) -> Iterator[str]:
    """Timing, blame and the script, on a program that the backend gets right."""
    from difftest.aten import execute
    from difftest.backend.triage import Script
    from difftest.inputs import draw
    from difftest.oracle.judge.evidence import Evidence
    from difftest.triage import reproducer
    from difftest.triage.probe import Probe
    from difftest.triage.specimen import Specimen
    from difftest.worker.experiments import FindBlame, WriteScript

    lane, hello, scratch = pool.lane(0), pool.hellos[label], pool.nursery.scratch
    if not hello.versions:
        yield "versions: it names no library, so a finding could not say what it was found in"
    probe, inputs = Probe(lane, label, hello.features), draw(program)
    probe.focus(specimen := Specimen.of(program, inputs))
    supposed = Result("", label, "normal", "mismatch")
    replies = {
        "timing": answer(lambda: lane.call(label, Time(program, against_eager=True))),
        "blame": answer(lambda: lane.call(label, FindBlame(specimen.whole, lane.draw_file, supposed, scratch / "lab"))),
        "script": answer(lambda: lane.call(label, WriteScript(specimen.whole, lane.draw_file, Blame()))),
    }
    yield from (f"{hook}: {reply.reason}" for hook, reply in replies.items() if isinstance(reply, Outcome))
    if isinstance(script := replies["script"], Script) and script.device is None:
        wanted = execute(program, inputs, "cpu")[program.outputs[0]].flatten()[:8].tolist()
        evidence = Evidence(("outputs", 0), "values", wanted, 1e-4, list(range(len(wanted))))
        path, timeout = scratch / "repro.py", pool.settings.timeout
        path.write_text(reproducer.source("", probe.calls(), lane.device, script, supposed, evidence, timeout))
        if (ran := reproducer.confirm(path, "timeout", pool.nursery, timeout, tries=1))["status"] != 0:
            yield f"script: by itself, it ends with status {ran['status']}:\n{ran['output']}"


class _Conformance(Checker):
    def _conclude(self, *_: object) -> None:
        """No check fails by itself: `check` lists the problems of them all."""

    def check(self, op: str) -> None:
        import torch

        __tracebackhide__ = True
        text = Path(__file__).with_suffix(".prog").read_text().replace(_OP, op)
        programs = [program for _, program in parse_programs(text) if isinstance(program, Program)]
        programs.append(replace(programs[0], name="loses-gradients", mode="train"))
        found = {str(program.name): self.check_program(format_program(program))[-1] for program in programs}
        model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU())
        found["a model"] = self.check_module(model, torch.linspace(-2, 2, 24).view(3, 8))[-1]
        failed = {name: each for name, each in found.items() if each.verdict not in _RIGHT and each.known is None}
        problems = [f"{name}: {each.verdict}: {each.reason}" for name, each in failed.items()]
        if (plain := found["plain"]).verdict == "match":
            problems += _hook_problems(self._started(), plain.backend, programs[0])
        elif plain.verdict in _RIGHT:
            problems.append(f"it must take {op} in f32, or else the `op` that you give: {plain.reason}")
        if problems:
            raise Divergence("\n".join([f"{plain.backend} does not conform:", *problems]), list(failed.values()))


def check_backend(
    backend: str,
    *,
    device: str = "auto",
    options: Mapping[str, str] | None = None,
    known: str | Path | Sequence[str | Path] = (),
    op: str = _OP,
) -> None:
    """Raise `Divergence`, with every problem, unless the backend's adapter keeps to the protocol.

    The backend must take `op`, a unary operator, in f32.
    """
    __tracebackhide__ = True
    with _Conformance([backend], device=device, values="normal", options=options, known=known, mode="eval") as checker:
        checker.check(op)
