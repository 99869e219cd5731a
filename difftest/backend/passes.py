"""What an adapter may add to say which of its compiler's passes change a case."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from difftest.program import Program
from difftest.results.hello import Pass


@dataclass
class Watch:
    fired: set[str] = field(default_factory=set)
    """Add the name of each pass that changes what is compiled. It counts even if compiling then fails."""
    is_all: bool = False
    """The names are all that is wanted. Once it has them, the adapter may raise instead of finishing."""


@runtime_checkable
class HasPasses(Protocol):
    def passes(self) -> Collection[Pass]:
        """All that could fire. It is asked once in a run, and perhaps before anything has been compiled."""

    def watching(self, watch: Watch) -> AbstractContextManager[None]:
        """A case is compiled and called in such blocks, and never timed in one. Its code must stay as it is."""


@runtime_checkable
class HasPatternExamples(Protocol):
    def pattern_examples(self) -> Iterable[tuple[str, Program]]:
        """Programs for the fuzzer to start from, each after the name of the pass or pattern that it is meant to fire.

        They are valid in eager, and the same every time. Equal sizes let more of their near misses be valid too.
        """
