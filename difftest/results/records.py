"""What is stored about a case and about a result. Later releases may add fields, with defaults, and remove none."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias, TypedDict

from difftest.program import Mode
from difftest.results.blame import Stage
from difftest.results.verdicts import Kind, Phase, Verdict

# Where a draw's tensors lie while other workers take them, the quickest first.
Way: TypeAlias = Literal["gpu", "host", "file"]
WAYS: tuple[Way, ...] = ("gpu", "host", "file")


class Subject(TypedDict):
    """One of a case's tensors: an output by its position, or an input or its gradient by the input's."""

    role: Literal["output", "input", "gradient"]
    position: int


class Worst(TypedDict):
    tensor: str
    index: list[int]
    value: str


class Spread(TypedDict):
    """How many of a tensor's elements are wrong, and whether they are its last ones or those of each row."""

    wrong: int
    total: int
    tail: bool


class WrongElement(TypedDict):
    index: list[int]
    got: str
    eager: str | None
    reference: str
    ulp: str


class ErrorProfile(TypedDict):
    tensor: str
    shape: list[int]
    allowed: list[int]
    wrong: list[int]
    map: list[list[int]]
    worst: list[WrongElement]


class Where(TypedDict):
    """Where a model went wrong. Each is None if it is not known."""

    call: int | None
    tensor: str | None
    module: str | None
    source: str | None
    stage: Stage | None
    kernel: str | None


class Layer(TypedDict):
    """The kernels of one module in one pass. Their largest error is in epsilons, and None if it is not finite."""

    module: str | None
    backward: bool
    error: float | None
    verdict: Verdict


@dataclass
class CaseRecord:
    id: str
    program: str
    """As recorded, in `.prog` notation. For a model, the text of its file or of its graph."""
    ops: list[str]
    name: str | None = None
    op: str | None = None
    args: str | None = None
    models: dict[str, int] = field(default_factory=dict)
    aliases: list[str] = field(default_factory=list)
    synthetic: bool = False
    mode: Mode = "eval"
    file: str | None = None
    """A model's file. It is empty for a graph of `difftest watch` that none was written for, and None for a program."""
    passed_over: list[str] | None = None
    """If `--fired` has left the case out, what fired in it instead."""

    @property
    def title(self) -> str:
        return (self.op or self.name or " → ".join(self.ops)) + (" (train)" if self.mode == "train" else "")


class _Slotted:
    """`vars` gives a copy of the fields. A dictionary for each of a dataset's results would take some 100 MB."""

    __slots__: tuple[str, ...] = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: getattr(self, name) for name in self.__dataclass_fields__}


@dataclass(slots=True)
class Result(_Slotted):
    """One case on one backend under one value profile. docs/results.md describes the fields."""

    case: str
    backend: str
    values: str
    verdict: Verdict
    reason: str | None = None
    kind: Kind | None = None
    draw: str | None = None
    worst: Worst | None = None
    flaky: bool = False
    weak: str | None = None
    suspect: str | None = None
    device: str = "cpu"
    dtype: str | None = None
    seed: int = 0
    threads: int | None = None
    ran_as: str | None = None
    scaled: bool = False
    budget: int | None = None
    elements: int | None = None
    executed_as: str | None = None
    dense_copies: bool = False
    max_abs: float | None = None
    max_rel: float | None = None
    max_ulp: float | None = None
    ref_max_ulp: float | None = None
    compile_s: float | None = None
    time_us: float | None = None
    eager_time_us: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    known: str | None = None
    floor_us: float | None = None
    eager_floor_us: float | None = None
    overhead_only: bool = False
    gb_per_s: float | None = None
    cached: bool = False
    error_profile: ErrorProfile | None = None
    mode: Mode = "eval"
    calls: int | None = None
    call: int | None = None
    subject: Subject | None = None
    spread: Spread | None = None
    phase: Phase | None = None
    exception: str | None = None
    message: str | None = None
    signal: str | None = None
    timeout_s: float | None = None
    transient: bool = False
    exemptions: list[str] | None = None
    constrained: float | None = None
    where: Where | None = None
    source_text: str | None = None
    kernels_judged: int | None = None
    kernels_unjudged: int | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    layers: list[Layer] | None = None
    simulated: bool = False
    candidate: int | None = None
    device_time_us: float | None = None
    eager_device_time_us: float | None = None
    kernel_speedup: float | None = None
    kernel_speedup_low: float | None = None
    kernel_speedup_high: float | None = None
    cpu_nodes: list[str] | None = None
    shared_through: Way | None = None
    fired: list[str] | None = None
    origin: str | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.case, self.backend, self.values


@dataclass
class KnownRecord:
    """What a run showed about one known issue. The lists hold ids of cases."""

    id: str
    reason: str
    link: str | None = None
    labelled: list[str] = field(default_factory=list)
    other_versions: list[str] = field(default_factory=list)
    """They fit the pattern on versions outside the issue's ranges, so they are not labelled."""
    passed: list[str] = field(default_factory=list)
    """The issue's examples that were right, in a run where nothing fits the pattern."""
