"""The fuzzer's work that needs torch, or that may crash, as requests to an eager worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from difftest.fuzz.orders import Order
from difftest.program import Program
from difftest.worker.requests import Request

if TYPE_CHECKING:
    from difftest.worker.service import Service


@dataclass(frozen=True)
class Catalogued(Request[set[str]]):
    """The operators that the fuzzer knows, among these globs."""

    globs: Sequence[str]

    def answer(self, service: "Service") -> set[str]:
        from difftest.fuzz.generate import catalogued

        return catalogued(self.globs)


@dataclass(frozen=True)
class Generate(Request[list[Program]]):
    order: Order
    scratch: Path

    def answer(self, service: "Service") -> list[Program]:
        from difftest.fuzz.generate import generate

        with service.harness.own_work():
            return generate(self.order, self.scratch)
