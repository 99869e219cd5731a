"""How a case will run. Nothing here imports torch."""

from dataclasses import dataclass, field
from pathlib import Path

# Where a draw's values come from: a profile and the draw's number in it, or a file with the inputs of each call.
Source = tuple[str, int] | Path


@dataclass
class Plan:
    draws: dict[str, int] = field(default_factory=dict)
    """How many each profile has."""
    memory: int = 0
    ran_as: str | None = None
    scaled: bool = False
    elements: int | None = None
    budget: int | None = None
    refusal: str | None = None
    is_fixed: bool = False
    """Whether every draw has the same values."""
    prepared: bytes | None = None
    """The case as eager's worker has scaled and adapted it, pickled, which saves the other workers that search."""
