"""Asking a backend's worker for programs that are made from its compiler's own patterns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from difftest.program import Program
from difftest.worker.requests import Request

if TYPE_CHECKING:
    from difftest.worker.service import Service


@dataclass(frozen=True)
class PatternExamples(Request[list[tuple[str, Program]]]):
    """Each program, after the name of the pattern that it is meant to fire. A name may come several times."""

    def answer(self, service: "Service") -> list[tuple[str, Program]]:
        from difftest.backend import HasPatternExamples

        if not isinstance(service.backend, HasPatternExamples):
            return []
        with service.harness.own_work():
            return list(service.backend.pattern_examples())
