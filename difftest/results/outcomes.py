"""A result while it is being made: one backend on one draw."""

from dataclasses import dataclass, field, fields

from difftest.results.blame import Blame
from difftest.results.records import Result
from difftest.results.verdicts import BAD_MODEL, INTERNAL

_STORED = tuple(each.name for each in fields(Result))


@dataclass(slots=True)
class Outcome(Result):
    """Whoever learns one of a result's fields sets it. The fields that are added here are never stored with it."""

    case: str = field(default="", kw_only=True)
    backend: str = field(default="", kw_only=True)
    values: str = field(default="", kw_only=True)
    code: str = ""
    """What the backend generated, or the traceback of a fault of difftest."""
    fatal: bool = False
    """The backend cannot go on to the case's other draws."""
    recurred: bool = False
    """It is a crash that a new process had too."""
    not_shared: bool = False
    """The draw never reached the backend's worker."""
    weaknesses: frozenset[str] = frozenset()
    imprecision: "Outcome | None" = None
    """What an inconclusive outcome would have been, if not a match."""
    blame: Blame | None = None
    """For a model, if checking it has shown whose fault it is."""

    def result(self) -> Result:
        return Result(*(getattr(self, name) for name in _STORED))


def skipped(reason: str, *, transient: bool = False) -> Outcome:
    return Outcome("skipped", reason, fatal=True, transient=transient)


def bad_model(reason: str, *, transient: bool = False) -> Outcome:
    """The model's file cannot be loaded, or eager cannot run it."""
    return Outcome("skipped", reason, BAD_MODEL, fatal=True, transient=transient)


class WorkerLost(Exception):
    """The worker's process is gone. Its outcome is a crash, a timeout, or a skip for want of memory."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.reason)
        self.outcome = outcome


class InternalFault(Exception):
    """difftest's own code raised. The message is the traceback."""

    @property
    def last_line(self) -> str:
        return str(self).strip().splitlines()[-1]

    @property
    def outcome(self) -> Outcome:
        return Outcome("skipped", f"{INTERNAL}: {self.last_line}", INTERNAL, code=str(self), fatal=True)


class Poisoned(Exception):
    """The device can run nothing more in this process."""


class NoRoom(Exception):
    """The device's memory ran out during difftest's own work."""
