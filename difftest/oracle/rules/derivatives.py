"""What a backend may do differently when it differentiates with formulas of its own."""

from dataclasses import replace

import torch
from torch import Tensor

from difftest.oracle.expected import Expected, Observation, Reference


def excused(seen: Observation, reference: Reference) -> Observation:
    """The observation, with eager's convention wherever the backend's gradients are as right as eager's.

    - Only torch tells a gradient that is absent from one that is all zeros.
    - Whether an infinite gradient becomes NaN, by 0 * inf or inf - inf, depends on how its formula is arranged. So
      where eager's is not finite, NaN and an infinity count as one. The opposite infinity and a number stay wrong.
    """
    slots = [n for n in sorted({*reference.gradients, *reference.absent}) if n not in seen.absent]
    forward = len(seen.outputs) - len(slots)
    gradients = dict(zip(slots, seen.outputs[forward:], strict=False))
    zeros = {n for n, gradient in gradients.items() if n in reference.absent and not gradient.any()}
    expected = dict(zip(reference.gradients, reference.outputs[reference.forward :], strict=True))
    kept = [_as_in_eager(gradient, expected.get(n)) for n, gradient in gradients.items() if n not in zeros]
    return replace(seen, outputs=[*seen.outputs[:forward], *kept], absent=seen.absent | zeros)


def _as_in_eager(got: Tensor, expected: Expected | None) -> Tensor:
    if expected is None or (got.shape, got.dtype) != (expected.value.shape, expected.dtype) or got.isfinite().all():
        return got
    wanted = expected.value.to(got.device)
    alike = ~got.isfinite() & ~wanted.isfinite() & (got.isnan() | wanted.isnan())
    return torch.where(alike, wanted.to(got.dtype), got)
