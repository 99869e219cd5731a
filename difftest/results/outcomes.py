"""What workers and the coordinator tell each other. Nothing here needs torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Where a draw's values come from: a profile and the draw's number in it, or a file of tensors.
Source = tuple[str, int] | Path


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
    settings: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why the backend cannot run."""
    not_installed: bool = False
    footprint: Footprint | None = None


@dataclass
class Plan:
    """How a case will run."""

    draws: dict[str, int] = field(default_factory=dict)
    """How many each profile has."""
    memory: int = 0
    facts: dict[str, Any] = field(default_factory=dict)
    """Fields for each of the case's results."""
    refusal: str | None = None


@dataclass
class Outcome:
    """One backend on one draw."""

    verdict: str
    fields: dict[str, Any] = field(default_factory=dict)
    """Other fields of the result."""
    code: str = ""
    fatal: bool = False
    """The backend cannot go on to the case's other draws."""
    weaknesses: frozenset[str] = frozenset()


def failure(verdict: str, reason: str, *, fatal: bool = True, **fields: Any) -> Outcome:
    return Outcome(verdict, {"reason": reason, **fields}, fatal=fatal)


class WorkerLost(Exception):
    """The worker's process is gone. `verdict` is `crash` or `timeout`."""

    def __init__(self, verdict: str, reason: str) -> None:
        super().__init__(reason)
        self.verdict = verdict


# Ends the account of a process that was killed from outside.
OUT_OF_MEMORY = " (out of memory, most likely)"
# The kind of a result that an `InternalFault` cost.
INTERNAL = "fault of difftest"


class InternalFault(Exception):
    """difftest's own code raised. The message is the traceback."""


class Poisoned(Exception):
    """The device can run nothing more in this process."""


# What a worker says it is doing. Only the backend's phases count against --timeout.
BACKEND_PHASES = ("compiling", "running", "being timed")
OWN_PHASE = "being checked"
