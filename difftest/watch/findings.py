"""What the script's process leaves for the command. Nothing here imports torch."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path

from difftest.results import CaseRecord
from difftest.results.hello import Hello
from difftest.results.outcomes import Outcome

BACKEND = "inductor"


@dataclass
class Watched:
    hello: Hello | None = None
    threads: int = 0
    graphs: dict[int, tuple[CaseRecord, Outcome]] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        """After each graph, since the script may be killed."""
        path.with_suffix(".partial").write_bytes(pickle.dumps(self))
        path.with_suffix(".partial").replace(path)

    @classmethod
    def read(cls, path: Path) -> "Watched":
        # The file is this command's own, in a folder that only its user can open.
        found: Watched = pickle.loads(path.read_bytes()) if path.exists() else cls()
        return found
