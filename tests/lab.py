"""An adapter's blame and script, in this process, so that a test can plant a fault with monkeypatch."""

import tempfile
from pathlib import Path

from difftest.backend import Target
from difftest.program import parse_program
from difftest.results import FINDINGS
from difftest.settings import Settings
from difftest.worker.baseline import Baseline
from difftest.worker.experiments import WorkerLab
from difftest.worker.harness import Harness
from difftest.worker.service import Service
from difftest.worker.tensor_files import load
from difftest_backends.eager import Eager


def _checked(backend, text, folder, source=("normal", 0)):
    settings, program, path = (
        Settings(device="cpu", full_size=True, resize=False),
        parse_program(text),
        Path(folder, "draw"),
    )
    service = Service(backend, Harness(settings, "cpu", lambda _: None))
    eager = Baseline(Eager(Target()), Harness(settings, "cpu", lambda _: None))
    refusal = eager.run_eager(program, source, False) or eager.expect(program, source, path, False)
    assert path.exists(), refusal
    return service, service.prepared(program).program, load(path), service.check(program, path)


def check(backend, text, source=("normal", 0)):
    """The backend's outcome on one draw."""
    with tempfile.TemporaryDirectory() as folder:
        return _checked(backend, text, folder, source)[-1]


def investigate(backend, text):
    """The blame for a program that the backend fails on, and the lab, whose `notebook` has the experiments."""
    with tempfile.TemporaryDirectory() as folder:
        service, program, drawn, outcome = _checked(backend, text, folder)
        assert outcome.verdict in FINDINGS, f"there is nothing to blame: {outcome}"
        lab = WorkerLab(service, program, drawn, outcome, Path(folder, "notes"))
        return backend.blame(lab), lab
