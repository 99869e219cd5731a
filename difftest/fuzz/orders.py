"""What a campaign asks its generator for. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from difftest.program import Mode, Program

MOST_CALLS = 30


@dataclass(frozen=True)
class Style:
    """How a program is compiled and called."""

    mode: Mode = "eval"
    constants: bool = False
    later: bool = False
    autocast: str | None = None


@dataclass(frozen=True)
class Order:
    key: str
    """It seeds every choice, so equal orders give the same programs."""
    source: Literal["motif", "seed", "neighbour"] = "motif"
    """A `neighbour` is a near miss of one of `parents`, and keeps that one's mode, constants and autocast."""
    parents: Sequence[Program] = ()
    style: Style = Style()
    count: int = 1
    appeal: Mapping[str, float] = field(default_factory=dict)
    ops: Sequence[str] = ()
    """Each program calls one of these, if any are given."""
