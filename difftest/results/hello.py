"""What a worker says of its backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

# What an adapter can take beyond a program that is called once, in `eval` mode. docs/backends.md describes each.
Feature: TypeAlias = Literal["train", "own derivatives", "calls", "dynamic", "simulated"]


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
    other_code: dict[str, str] = field(default_factory=dict)
    """A hash of each module that it has loaded from outside the installed packages and the libraries' checkouts."""
    code: dict[str, str] = field(default_factory=dict)
    """A hash of each of its libraries, which whoever started the worker adds."""
