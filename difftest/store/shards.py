"""Which part of a selection a run holds."""

import re
from dataclasses import dataclass

from difftest.errors import UsageError

# In a run's identity: "2/4", or "1,2/4" for a merger of some shards. A whole run has none.
SHARD = "shard"


@dataclass(frozen=True)
class Shard:
    number: int
    """From 1."""
    count: int

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
        if match is None or not int(match[2]):
            raise UsageError(f"--shard takes I/N, such as 2/8 for the second of eight, not {text!r}")
        number, count = int(match[1]), int(match[2])
        if not 1 <= number <= count:
            advice = "" if number else f" Add 1 to each index, so 0/{count} is 1/{count}; in Slurm, --array=1-{count}."
            raise UsageError(f"there is no shard {text}: they run from 1/{count} to {count}/{count}.{advice}")
        return cls(number, count)


def shards_in(label: str) -> list[Shard]:
    numbers, _, count = label.partition("/")
    return [Shard(int(number), int(count)) for number in numbers.split(",")]
