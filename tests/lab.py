"""An adapter's blame and script, in this process, so that a test can plant a fault with monkeypatch."""

import tempfile
from pathlib import Path

from difftest.backend.protocol import Target
from difftest.inputs import Draw, draw
from difftest.oracle.reference import reference
from difftest.program import parse_program
from difftest.results import FINDINGS
from difftest.results.symptoms import Symptom
from difftest.settings import Settings
from difftest.worker.experiments import WorkerLab
from difftest.worker.service import BackendRaised, ReferenceDraw, Service
from difftest_backends.eager import Eager


def investigate(backend, text):
    """The blame for a program that the backend fails on, and the lab, whose `notebook` has the experiments."""
    settings = Settings(device="cpu", full_size=True)
    service, eager = (Service(each, settings, "cpu", lambda _: None) for each in (backend, Eager(Target())))
    prepared = service.prepared(parse_program(text))
    inputs = draw(prepared.program)
    seen = eager.observe(prepared, inputs)
    expected = reference(prepared.program, inputs, "cpu", [output.dtype for output in seen.outputs])
    drawn = ReferenceDraw(Draw("normal", "ordinary"), expected, seen)
    try:
        outcome = service.judged(prepared, service.observe(prepared, inputs), drawn)
    except BackendRaised as raised:
        outcome = raised.outcome
    assert outcome.verdict in FINDINGS, f"there is nothing to blame: {outcome}"
    with tempfile.TemporaryDirectory() as folder:
        symptom = Symptom.of(outcome.verdict, outcome.fields)
        lab = WorkerLab(service, prepared.program, drawn, symptom, outcome.fields["reason"], Path(folder, "notes"))
        return backend.blame(lab), lab
