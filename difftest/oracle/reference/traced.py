"""The reference of the operators that eager calls, for a backward pass, for autocast and for casts that hide."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from difftest.aten import execute, flatten
from difftest.aten.autograd import with_backward
from difftest.inputs import copies, draw
from difftest.oracle.expected import Reference
from difftest.oracle.reference.measured import reference
from difftest.program import Program
from difftest.sources.notation import spec_of
from difftest.sources.tracing import program_of


def traced_reference(
    program: Program, tensors: Sequence[Tensor], device: str, dtypes: Sequence[torch.dtype] = ()
) -> Reference:
    """`tensors` are the inputs, then the cotangents. Each draw is traced, since some derivatives branch on values."""

    def forward(*inputs: Tensor) -> list[Tensor]:
        names = execute(program, inputs, device)
        return [names[name] for name in program.outputs]

    step = with_backward(program, forward)
    module = make_fx(lambda *arguments: step(arguments), _error_on_data_dependent_ops=False)(*copies(tensors, device))
    specs = dict(program.inputs)
    for output, cotangent in enumerate(tensors[len(specs) :]):
        specs[program.fresh_name(f"cotangent{output}")] = spec_of(cotangent)
    joint = program_of(module, specs, stem=program.fresh_name("step") + "_")
    constants = draw(Program(joint.inputs[len(specs) :], (), ()), device=device)
    gradients = flatten(module.graph.output_node().args)[len(program.outputs) :]
    absent = frozenset(n for n, gradient in zip(program.gradients, gradients, strict=True) if gradient is None)
    found = reference(joint, [*tensors, *constants], device, dtypes)
    return replace(found, gradients=tuple(n for n in program.gradients if n not in absent), absent=absent)
