"""The workers' services on the second device."""

import tempfile
from pathlib import Path

import torch

from difftest.backend import Executable, Target
from difftest.settings import Settings
from difftest.worker.baseline import Baseline
from difftest.worker.harness import Harness
from difftest.worker.service import Service
from difftest_backends.eager import Eager
from second_device import DEVICE, attention_kernels


class Wrong(Eager):
    """Its wrong last element takes the judge through every looser reference."""

    def compile(self, program, inputs):
        right = super().compile(program, inputs)

        def spoilt(output):
            if not isinstance(output, torch.Tensor) or output.layout != torch.strided or output.dtype == torch.bool:
                return output
            output = output.clone(memory_format=torch.contiguous_format)
            output.view(-1)[-1:].nan_to_num_().add_(3)
            return output

        return Executable(lambda tensors: [spoilt(output) for output in right.run(tensors)])


def outcomes(program, sources=(("normal", 0),), budget=2**11):
    """Eager's and the wrong backend's, for each draw. The wrong one has None if eager refuses the draw."""
    attention_kernels.register()
    harness = Harness(Settings(threads=1, resize=False), DEVICE, lambda _: None)
    harness.budget = budget
    eager, wrong = Baseline(Eager(Target(DEVICE)), harness), Service(Wrong(Target(DEVICE)), harness)
    plan, found = eager.plan(program, False), []
    with tempfile.TemporaryDirectory() as folder:
        for profile, index in () if plan.refusal else sources:
            path, source = Path(folder, f"{profile}{index}"), (profile, index % plan.draws[profile])
            right = eager.run_eager(program, source, False) or eager.expect(program, source, path, False)
            found.append((right, wrong.check(program, path) if path.exists() else None))
    return found
