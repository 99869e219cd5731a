"""A model's check in this process, so that a test can plant a fault with monkeypatch."""

import tempfile
import textwrap
from pathlib import Path

from difftest.backend import Target
from difftest.program.models import ModelFile
from difftest.settings import Settings
from difftest.worker.harness import Harness
from difftest.worker.model_experiments import explain
from difftest.worker.service import Service
from difftest_backends.eager import Eager

FILES = Path(__file__).with_name("model_files")
BLOCKS = FILES / "blocks.py"


def service_of(backend):
    return Service(backend, Harness(Settings(device="cpu"), "cpu", lambda _: None))


def check_draws(backend, path, mode="eval", draws=(("normal", 0),), explains=True):
    """The backend's outcome on each draw in turn. Without a backend, eager's."""
    eager, file, outcomes = service_of(Eager(Target())), ModelFile(str(path), mode), []
    service = backend and service_of(backend)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "draw")
        for draw in draws:
            outcome = eager.models.expect(file, draw, saved, judges=backend is None)
            if backend is not None:
                assert outcome.verdict == "match", outcome
                outcome = service.models.check(file, saved).outcome
                if outcome.verdict == "mismatch" and explains:
                    outcome = explain(service, file, saved, outcome, Path(folder, "notes"))
            outcomes.append(outcome)
    return outcomes


def check_model(backend, path, mode="eval", explains=True):
    return check_draws(backend, path, mode, explains=explains)[0]


def model_file(folder, forward, inputs="[torch.randn(4, 8)]", init="pass", name="model.py", more=""):
    """`forward` is the body of a method that takes `x` and `*rest`."""

    def indented(text):
        return textwrap.indent(textwrap.dedent(text).strip(), " " * 8)

    path = Path(folder, name)
    path.write_text(
        "import torch\nfrom torch import nn\n\n"
        f"class Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n{indented(init)}\n\n"
        f"    def forward(self, x, *rest):\n{indented(forward)}\n\n"
        f"def get_init_inputs():\n    return []\n\ndef get_inputs():\n    return {inputs}\n\n{textwrap.dedent(more)}"
    )
    return path


def blocks_with(folder, arguments):
    path = Path(folder, "blocks.py")
    path.write_text(BLOCKS.read_text().replace("    return []\n", f"    return {arguments}\n"))
    return path
