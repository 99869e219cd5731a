"""What a run was asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field

PROFILES = ("normal", "special")
EAGER = "eager"


@dataclass(frozen=True)
class BackendSpec:
    """`NAME+VARIANT:ARGUMENT`, with its options."""

    name: str
    variants: tuple[str, ...] = ()
    argument: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    optional: bool = False
    """Nobody asked for it by name, so it is left out if its libraries are not installed."""
    setup: tuple[str, ...] = ()
    """Python files that its worker runs first, by their absolute paths."""
    located: str | None = None
    """On a cluster's node, the copy of the file that `argument` names."""

    @property
    def label(self) -> str:
        return "+".join([self.name, *self.variants]) + ("" if self.argument is None else f":{self.argument}")


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    seed: int = 0
    dtype: str | None = None
    values: tuple[str, ...] = PROFILES
    full_size: bool = False
    timing: bool = True
    threads: int = 2
    timeout: float = 300.0
    in_process: bool = False
    resize: bool = True
    """Whether a backend with dynamic shapes gets further calls, at sizes of difftest's choosing."""
    warms_up: bool = True
    """Whether a new worker first compiles a trivial program. One that will take a single model does not."""
    fired: tuple[str, ...] = field(default=(), repr=False)
    """Globs. A case in which no such pass fires is left out. They change no result, so the cache's keys lack them."""
