"""Who is at fault for a finding."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

# docs/triage.md says what each means.
Stage: TypeAlias = Literal[
    "eager",
    "dynamo",
    "aot-autograd",
    "exporter",
    "decomposition",
    "graph-pass",
    "hlo-pass",
    "optimizer",
    "lowering",
    "codegen",
    "kernel",
    "importer",
    "compiler",
    "backend",
    "difftest",
    "unknown",
]
Project: TypeAlias = Literal[
    "pytorch", "pytorch-compile", "pytorch-onnx", "jax", "onnxruntime", "openvino", "iree", "tvm", "difftest", "other"
]


@dataclass(frozen=True)
class Blame:
    stage: Stage = "unknown"
    detail: str = "the experiments do not decide"
    """One line that names the pass, operator or kernel."""
    project: Project = "other"
    """Whose bug it is, which decides the form of the draft report."""
    culprit: str | None = None
    """Names a piece of code so narrow that two failures in it with one symptom are one bug, whatever their programs."""
    cure: str | None = None
    """The switch that cures it, where that is too broad to be a culprit."""

    @property
    def is_shared(self) -> bool:
        """Whether the guilty code is torch's own, which other compilers run too."""
        return self.stage == "eager" or (self.culprit or "").startswith(torchs_decomposition(""))


def torchs_decomposition(op: object) -> str:
    """The culprit that all adapters name alike."""
    return f"torch's decomposition of {op}"


@dataclass(frozen=True)
class Experiment:
    """One variant of a failure that an adapter tried."""

    name: str
    fails: bool | None
    """None if it does not decide."""
    result: str
    """Its verdict and reason."""
