"""An adapter's blame and script, in this process, so that a test can plant a fault with monkeypatch."""

import tempfile
from pathlib import Path

from difftest.inputs import Draw, draw
from difftest.oracle import reference
from difftest.program import parse_program
from difftest.runner.lab import WorkerLab
from difftest.runner.protocol import Target
from difftest.runner.service import BackendRaised, Exhibit, Service
from difftest.runner.settings import Settings
from difftest.runner.symptoms import Symptom
from difftest.store import FINDINGS
from difftest_backends.eager import Eager


def investigate(backend, text):
    """The blame for a program that the backend fails on, and the lab, whose `notebook` has the experiments."""
    settings = Settings(device="cpu", full_size=True)
    service, eager = (Service(each, settings, "cpu", lambda _: None) for each in (backend, Eager(Target())))
    prepared = service.prepared(parse_program(text))
    inputs = draw(prepared.program)
    seen = eager.observe(prepared, inputs)
    expected = reference(prepared.program, inputs, "cpu", [output.dtype for output in seen.outputs])
    exhibit = Exhibit(Draw("normal", "ordinary"), expected, seen)
    try:
        outcome = service.judged(prepared, service.observe(prepared, inputs), exhibit)
    except BackendRaised as raised:
        outcome = raised.outcome
    assert outcome.verdict in FINDINGS, f"there is nothing to blame: {outcome}"
    with tempfile.TemporaryDirectory() as folder:
        symptom = Symptom.of(outcome.verdict, outcome.fields)
        lab = WorkerLab(service, prepared.program, exhibit, symptom, outcome.fields["reason"], Path(folder, "notes"))
        return backend.blame(lab), lab
