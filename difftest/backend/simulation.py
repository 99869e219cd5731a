"""What an adapter adds if it only simulates a device. It also has the feature `simulated`."""

from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable


@dataclass
class SimulatedRun:
    """One way to run compiled code. The runner chooses the first two fields, and the adapter fills in the others."""

    candidate: int = 0
    """Which of the configurations to use that the device would choose between by timing them."""
    doubt: str | None = None
    """One of `doubts`: the stand-ins behave in that way instead."""
    candidates: int = 1
    """How many the code that ran has."""
    doubts: set[str] = field(default_factory=set)
    """The other ways in which the device may do what stand-ins did, each as the end of "it is right if ..."."""
    uses_eager: bool = False
    """Whether eager's kernels stood in for some of the device's."""


@runtime_checkable
class Simulates(Protocol):
    def simulate(self, run: SimulatedRun) -> None:
        """Run everything in that way from now on."""
