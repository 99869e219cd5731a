"""Programs that fire Inductor's patterns, derived from the tables of the installed torch and from the user's own."""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torch._inductor.fx_passes import freezing_patterns
from torch._inductor.pattern_matcher import PatternEntry, ReplacementPatternEntry

from difftest.backend import Program

from ...common.examples import written_examples
from ..passes import entries_of, pattern_of
from .candidates import Candidate
from .traced import traced
from .walked import is_walkable, walked

# The candidates that a name may try, which its entries share. Tracing one costs twenty times as much as walking it.
_WALKS, _TRACES = 200, 20
_LEAST_TRIES = 16


def examples(entries: Iterable[PatternEntry], device: str) -> list[tuple[str, Program]]:
    """`device` is what the patterns' checks are shown."""
    frozen = set(map(id, entries_of([*freezing_patterns.pass_patterns, freezing_patterns.binary_folding_pass])))
    by_name: dict[str, list[PatternEntry]] = {}
    for entry in entries:
        if isinstance(entry, ReplacementPatternEntry) or is_walkable(entry.pattern):
            by_name.setdefault(pattern_of(entry).name, []).append(entry)
    found = {name: list(_of_name(name, group, frozen, device)) for name, group in sorted(by_name.items())}
    for name, program in written_examples(Path(__file__).with_name("passes.prog")):
        found.setdefault(name, []).append(program)
    return [(name, each) for name, programs in found.items() for each in programs]


def _of_name(name: str, entries: Sequence[PatternEntry], frozen: set[int], device: str) -> Iterator[Program]:
    """One for each entry whose checks can be met. If there is none, one that only has the pattern's form."""
    unmet: list[Candidate] = []
    is_met = False
    for position, entry in enumerate(entries):
        make, tries = (traced, _TRACES) if isinstance(entry, ReplacementPatternEntry) else (walked, _WALKS)
        choices = random.Random(f"{name} {position}")
        for attempt in range(min(tries, max(tries // len(entries), _LEAST_TRIES))):
            if (candidate := make(entry, choices, attempt, id(entry) in frozen)) is None:
                continue
            if not candidate.is_accepted(entry, device):
                unmet.append(candidate)
                continue
            if program := candidate.program():
                is_met = True
                yield program
                break
    if not is_met and unmet and (program := unmet[0].program()):
        yield program
