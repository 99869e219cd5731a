"""What a case should give: its values in f64, each with its bound."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from difftest.aten.tables import Trait
from difftest.oracle.arithmetic import Arithmetic
from difftest.oracle.expected import Reference
from difftest.oracle.reference.compute import memory_needed
from difftest.oracle.reference.measured import loosened, reference
from difftest.oracle.reference.traced import traced_reference
from difftest.program import Program

__all__ = ["again", "memory_needed", "reference", "reference_of_call"]

# A looser reference with more elements is made again when it is needed, to save memory, unless it took noisy runs.
_MOST_KEPT = 2**20
# In f64 these would return their operand, and their cast would be lost. A trace has it as `_to_copy`.
_MAY_CAST = Trait("to type_as")


def reference_of_call(
    program: Program, tensors: Sequence[Tensor], device: str, dtypes: Sequence[torch.dtype] = ()
) -> Reference:
    """For a program that is called once, in either mode."""
    is_plain = program.mode == "eval" and not program.autocast and not any(c.op in _MAY_CAST for c in program.calls)
    compute = reference if is_plain else traced_reference
    return compute(program.inlined(), tensors, device, dtypes)


def again(known: Reference, device: torch.device | str, arithmetic: Arithmetic) -> Reference:
    """The same reference with the bounds of another arithmetic."""
    key = (arithmetic, str(device))
    if key in known.looser:
        return known.looser[key]
    found = loosened(known, torch.device(device), arithmetic)
    found = replace(found, gradients=known.gradients, absent=known.absent, labels=known.labels)
    if found.is_measured or sum(expected.value.numel() for expected in found.tensors) <= _MOST_KEPT:
        known.looser[key] = found
    return found
