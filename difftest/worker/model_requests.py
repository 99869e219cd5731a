"""What the coordinator can ask of a worker about a whole model. Nothing here imports torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from difftest.program.models import ModelFile
from difftest.results.outcomes import Outcome
from difftest.results.times import Times
from difftest.worker.plan import Plan
from difftest.worker.requests import Request

if TYPE_CHECKING:
    from difftest.worker.service import Service


@dataclass(frozen=True)
class PlanModel(Request[Plan]):
    file: ModelFile

    def answer(self, service: "Service") -> Plan:
        return service.models.plan(self.file)


@dataclass(frozen=True)
class ExpectModel(Request[Outcome]):
    """Run eager on a draw, and save what it did at `path`. The reply is eager's verdict, or a `skipped` one."""

    file: ModelFile
    draw: tuple[str, int]
    path: Path
    judges: bool = True

    def answer(self, service: "Service") -> Outcome:
        return service.models.expect(self.file, self.draw, self.path, self.judges)


@dataclass(frozen=True)
class ScreenModel(Request[list[str] | None]):
    file: ModelFile

    def answer(self, service: "Service") -> list[str] | None:
        return service.models.screen(self.file)


@dataclass(frozen=True)
class CheckModel(Request[Outcome]):
    file: ModelFile
    path: Path

    def answer(self, service: "Service") -> Outcome:
        return service.models.check(self.file, self.path).outcome


@dataclass(frozen=True)
class ExplainModel(Request[Outcome]):
    """The outcome again, with what experiments tell of its stage and place."""

    file: ModelFile
    path: Path
    outcome: Outcome
    notebook: Path

    def answer(self, service: "Service") -> Outcome:
        from difftest.worker.model_experiments import explain

        return explain(service, self.file, self.path, self.outcome, self.notebook)


@dataclass(frozen=True)
class TimeModel(Request[Times | Outcome]):
    file: ModelFile
    against_eager: bool
    on_device: bool = False

    def answer(self, service: "Service") -> Times | Outcome:
        return service.models.time(self.file, self.against_eager, self.on_device)
