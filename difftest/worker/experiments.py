"""Running an adapter's experiments on one failure, in its worker."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from difftest.backend.investigation import Blame, Fact, Notebook, Script
from difftest.backend.protocol import Declined, Executable
from difftest.inputs import Prepared
from difftest.oracle.judge import judge
from difftest.oracle.judge.evidence import Evidence, evidence
from difftest.program import Program
from difftest.results.symptoms import Symptom
from difftest.worker.service import BackendRaised, ReferenceDraw, Service


class WorkerLab:
    """A `Lab`. Before each step it writes down what a death would mean, for the process that comes after."""

    def __init__(
        self, service: Service, program: Program, drawn: ReferenceDraw, symptom: Symptom, reason: str, file: Path
    ) -> None:
        self.program, self.verdict, self.reason = program, symptom.verdict, reason
        self._service, self._drawn, self._symptom, self._file = service, drawn, symptom, file
        # The file is this command's own, in a folder that only its user can open.
        self.notebook: Notebook = pickle.loads(file.read_bytes()) if file.exists() else Notebook()

    def _save(self) -> None:
        self._file.write_bytes(pickle.dumps(self.notebook))

    def inputs(self) -> list[Tensor]:
        return self._service.copies(self._drawn.reference.inputs)

    def fails(self, name: str, build: Callable[[], Executable], *, keeps_layout: bool | None = None) -> bool | None:
        experiments = self.notebook.experiments
        if name not in experiments:
            experiments[name] = (self.verdict in ("crash", "timeout") or None, "the process died or ran out of time")
            self._save()
            verdict, fields = self._try(build, keeps_layout)
            is_same = self._symptom.resembles(Symptom.of(verdict, fields))
            answer = False if verdict in ("match", "imprecise") else is_same or None
            experiments[name] = (answer, verdict + (f": {fields['reason']}" if fields.get("reason") else ""))
            self._save()
        return experiments[name][0]

    def _try(self, build: Callable[[], Executable], keeps_layout: bool | None) -> tuple[str, dict[str, str]]:
        service, drawn = self._service, self._drawn
        try:
            with service.backend_work("compiling"):
                executable = build()
            seen = service.run(executable, drawn.reference.inputs)
        except BackendRaised as raised:
            return raised.outcome.verdict, raised.outcome.fields
        keeps_layout = service.backend.keeps_layout if keeps_layout is None else keeps_layout
        judgement = judge(seen, drawn.reference, drawn.eager, keeps_layout)
        return judgement.verdict, vars(judgement)

    def recall(self, name: str, find: Callable[[], Fact]) -> Fact | None:
        facts = self.notebook.facts
        if name not in facts:
            facts[name] = None
            self._save()
            facts[name] = find()
            self._save()
        found: Fact | None = facts[name]
        return found


def _blame(
    service: Service, prepared: Prepared, drawn: ReferenceDraw, symptom: Symptom, reason: str, file: Path
) -> Blame:
    blame = getattr(service.backend, "blame", None)
    if blame is None:
        return Blame(detail="the backend's adapter has no experiments")
    found: Blame = blame(WorkerLab(service, prepared.program, drawn, symptom, reason, file))
    return found


def _script(service: Service, prepared: Prepared, drawn: ReferenceDraw, blame: Blame) -> Script | str:
    """The script, or why there is none."""
    script = getattr(service.backend, "script", None)
    if script is None:
        return "the backend's adapter writes no scripts"
    try:
        found: Script = script(prepared.program, service.copies(drawn.reference.inputs), blame)
    except Declined as error:
        return str(error)
    return found


def _evidence(service: Service, prepared: Prepared, drawn: ReferenceDraw) -> Evidence | None:
    seen = service.observe(prepared, drawn.reference.inputs)
    return evidence(seen, drawn.reference, drawn.eager if service.backend.keeps_layout else None)


TASKS: dict[str, Callable[..., Any]] = {"blame": _blame, "script": _script, "evidence": _evidence}
