"""What a worker says of its backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

# What an adapter can take beyond a program that is called once, in `eval` mode. docs/backends.md describes each.
Feature: TypeAlias = Literal["train", "own derivatives", "calls", "dynamic"]


@dataclass
class Footprint:
    """What a worker's backend has used."""

    used: dict[str, bool] = field(default_factory=dict)
    """Names for `stamp`, and whether each existed."""
    doubt: str | None = None
    """Why the backend may depend on more than that."""


@dataclass
class Hello:
    """A worker's first answer."""

    device: str = "cpu"
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str | bool | None] = field(default_factory=dict)
    features: Sequence[Feature] = ()
    problem: str | None = None
    """Why the backend cannot run."""
    not_installed: bool = False
    footprint: Footprint | None = None
