"""What a backend may do differently when it differentiates with formulas of its own."""

from dataclasses import replace

from difftest.oracle.expected import Observation, Reference


def excused(seen: Observation, reference: Reference) -> Observation:
    """The observation, with eager's convention wherever the backend's gradients are as right as eager's.

    Only torch tells a gradient that is absent from one that is all zeros.
    """
    slots = [n for n in sorted({*reference.gradients, *reference.absent}) if n not in seen.absent]
    forward = len(seen.outputs) - len(slots)
    gradients = dict(zip(slots, seen.outputs[forward:], strict=False))
    zeros = {n for n, gradient in gradients.items() if n in reference.absent and not gradient.any()}
    kept = [gradient for n, gradient in gradients.items() if n not in zeros]
    return replace(seen, outputs=[*seen.outputs[:forward], *kept], absent=seen.absent | zeros)
