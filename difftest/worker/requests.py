"""What the coordinator can ask of a worker. Nothing here imports torch.

A request names its case, so that a new worker can take over after a crash.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from difftest.program import Program, parse_program
from difftest.results.outcomes import Outcome
from difftest.results.records import Way
from difftest.results.times import Times
from difftest.worker.plan import Plan, Source

if TYPE_CHECKING:
    from difftest.worker.baseline import Baseline
    from difftest.worker.service import Service

Reply = TypeVar("Reply")
# What a compiler is warmed up on, and whose time is the floor of a call's.
TRIVIAL = parse_program("x = T([64], f32)\nr = aten.add.Tensor(x, x)\nreturn r")


class Request(Generic[Reply]):
    """It is pickled, and `answer` runs in the worker."""

    def answer(self, service: "Service") -> Reply:
        raise NotImplementedError


def _baseline(service: "Service") -> "Baseline":
    from difftest.worker.baseline import Baseline

    assert isinstance(service, Baseline), "only eager's worker takes this request"
    return service


@dataclass(frozen=True)
class Validate(Request[list[str | None]]):
    """For each program, why the installed torch cannot call it."""

    programs: Sequence[Program]

    def answer(self, service: "Service") -> list[str | None]:
        return list(map(_baseline(service).problem, self.programs))


class DeviceMemory(Request[tuple[int, int]]):
    """The bytes of the worker's GPU that no process holds, and all its bytes."""

    def answer(self, service: "Service") -> tuple[int, int]:
        return service.harness.device_memory()


@dataclass(frozen=True)
class MakePlan(Request[Plan]):
    """How a case will run. It allocates no tensor."""

    program: Program
    resized: bool

    def answer(self, service: "Service") -> Plan:
        return _baseline(service).plan(self.program, self.resized)


@dataclass(frozen=True)
class RunEager(Request[Outcome | None]):
    """Run eager on a draw, and keep what it gives for `Expect`. The reply is only ever a failure."""

    program: Program
    source: Source
    resized: bool = False
    """Some backend wants further calls, at other sizes."""

    def answer(self, service: "Service") -> Outcome | None:
        return _baseline(service).run_eager(self.program, self.source, self.resized)


@dataclass(frozen=True)
class Expect(Request[Outcome | None]):
    """Compute a draw's reference, and save it at `path` for the other backends.

    The reply is eager's verdict if eager ran, or a `skipped` one if there is no reference.
    """

    program: Program
    source: Source
    path: Path | None
    resized: bool = False
    way: Way = "file"
    """The best that may be tried. Unless it is a file, the draw lasts until this worker draws again or dies."""

    def answer(self, service: "Service") -> Outcome | None:
        return _baseline(service).expect(self.program, self.source, self.path, self.resized, self.way)


@dataclass(frozen=True)
class Check(Request[Outcome]):
    """The verdict on the draw that `Expect` saved at `path`."""

    program: Program
    path: Path
    prepared: bytes | None = None
    """From the case's `Plan`."""

    def answer(self, service: "Service") -> Outcome:
        return service.check(self.program, self.path, self.prepared)


@dataclass(frozen=True)
class Compile(Request[Outcome | None]):
    """Compile ahead of `Time`, while other lanes may still work. The reply is only ever a failure."""

    program: Program

    def answer(self, service: "Service") -> Outcome | None:
        return service.compile(self.program)


@dataclass(frozen=True)
class Screen(Request[list[str] | None]):
    """The passes that fire in a case, at the least cost."""

    program: Program

    def answer(self, service: "Service") -> list[str] | None:
        return service.screen(self.program)


class ListPasses(Request[dict[str, bool]]):
    """The passes that could fire, and whether each is the user's own."""

    def answer(self, service: "Service") -> dict[str, bool]:
        return service.passes()


@dataclass(frozen=True)
class Time(Request[Times | Outcome]):
    """The times of the case's first call, or the failure that prevented them."""

    program: Program
    against_eager: bool
    on_device: bool = False

    def answer(self, service: "Service") -> Times | Outcome:
        return service.time(self.program, self.against_eager, self.on_device)


class Release(Request[None]):
    """Give back the memory of the last case."""

    def answer(self, service: "Service") -> None:
        service.release()


class BecomeTemplate:
    """For a worker that has only started. If it answers True, it makes copies of itself from then on."""
