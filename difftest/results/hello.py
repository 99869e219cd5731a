"""What a worker says of its backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

# What an adapter can take beyond a program that is called once, in `eval` mode. docs/backends.md describes each.
Feature: TypeAlias = Literal["train", "own derivatives", "calls", "autocast", "dynamic", "simulated"]


class Pass(NamedTuple):
    """A pass or a pattern of a compiler. Its name is the same in every run."""

    name: str
    is_own: bool = False
    """It is the user's, and not one that comes with the compiler."""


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
    passes: dict[str, bool] | None = None
    """What could fire, and whether each is the user's own. None if it cannot tell. Empty until it has been asked."""
