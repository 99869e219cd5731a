"""The record of a comparison of two runs. docs/ci.md describes its JSON."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT_VERSION = 1
# In the order in which they are listed.
KINDS = (
    "broken",
    "no longer compared",
    "less accurate",
    "slower",
    "new finding",
    "fails differently",
    "flaky",
    "fixed",
    "newly compared",
    "more accurate",
    "faster",
)


@dataclass(frozen=True)
class Change:
    kind: str
    regression: bool
    case: str
    title: str
    backend: str
    values: str
    old: str | None
    new: str
    """The two verdicts. A new finding has no old one."""
    detail: str
    known: str | None = None


@dataclass(frozen=True)
class Speed:
    """One backend, over the cases that both runs timed."""

    cases: int
    ratio: float
    """The geometric mean of the new speedup over the old."""
    margin: float
    margin_us: float
    """The factor, and the time, that a case's change had to exceed."""


@dataclass(frozen=True)
class Code:
    """One backend's shared cases, by whether their generated code changed."""

    changed: int
    same: int
    unknown: int
    timed: int
    """How many of the changed ones were right and timed in both runs."""
    ratio: float | None
    """The geometric mean of their new speedup over the old."""
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Side:
    """A case in one of the runs, at its worst over the value profiles."""

    verdict: str
    ref_max_ulp: float | None
    time_us: float | None
    speedup: float | None


@dataclass(frozen=True)
class CodeChange:
    case: str
    title: str
    backend: str
    old: Side
    new: Side
    diff: str | None
    """In the unified format, without comments. None once a backend has many."""


@dataclass(frozen=True)
class Comparison:
    old: str
    new: str
    differences: list[str]
    """In versions and settings."""
    caveats: list[str]
    shared: int
    """How many results both runs have."""
    only_old: dict[str, list[str]]
    only_new: dict[str, list[str]]
    """By backend, the cases with a result that the other run lacks."""
    speed: dict[str, Speed]
    changes: list[Change]
    pairs: dict[str, str] = field(default_factory=dict)
    """The old run's backend by the new run's, where their names differ."""
    code: dict[str, Code] = field(default_factory=dict)
    code_changes: list[CodeChange] = field(default_factory=list)

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.regression]

    @property
    def counts(self) -> dict[str, int]:
        counted = Counter(change.kind for change in self.changes)
        return {kind: counted[kind] for kind in KINDS}

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, "regressions": len(self.regressions), "counts": self.counts, **asdict(self)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Comparison":
        given = {key: value for key, value in stored.items() if key in cls.__dataclass_fields__}
        given["speed"] = {backend: Speed(**speed) for backend, speed in stored["speed"].items()}
        given["changes"] = [Change(**change) for change in stored["changes"]]
        given["code"] = {backend: Code(**code) for backend, code in stored.get("code", {}).items()}
        given["code_changes"] = [
            CodeChange(**change | {side: Side(**change[side]) for side in ("old", "new")})
            for change in stored.get("code_changes", ())
        ]
        return cls(**given)
