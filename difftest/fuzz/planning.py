"""What the next program is made from, and how it is called. Nothing here imports torch."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from difftest.fuzz.joining import can_join, joined
from difftest.fuzz.orders import MOST_CALLS, Order, Style
from difftest.fuzz.steering import Steering
from difftest.program import Mode, Program
from difftest.results.fired import matching
from difftest.results.hello import Feature

# One program in so many is the patterns' turn. Every other turn goes to examples, while any has not fired.
_PATTERNS_EVERY, _NEAR_MISSES = 3, 0.6
_MOST_EXAMPLES, _RIVALS = 6, 5
_TRAIN, _CONSTANTS, _LATER, _AUTOCAST = 0.22, 0.15, 0.17, 0.04
_KEPT, _SEEDED, _SEEDED_BY_THE_USER, _AIMED = 0.06, 0.07, 0.5, 0.9
# Up to this many small programs share a compilation.
_MOST_PARTS = 3


@dataclass(frozen=True)
class Wishes:
    seed: int | str
    seeds: Sequence[Program]
    ops: Sequence[str] = ()
    own_seeds: bool = False
    """Whether the user chose the seeds, and so wants more programs made from them."""
    modes: Sequence[Mode] = ("eval",)
    features: Collection[Feature] = ()
    """What at least one of the backends under test takes."""
    examples: Mapping[str, Sequence[Program]] = field(default_factory=dict)
    """By the pattern that they are meant to fire."""
    fired: Sequence[str] = ()
    """The globs of the passes to aim at."""


@dataclass(frozen=True)
class Plan:
    order: Order
    parts: int

    def program(self, candidates: Sequence[Program], steering: Steering) -> Program | None:
        """The better of each two candidates, for as many as fit."""
        parts: list[Program] = []
        for start in range(0, len(candidates), 2):
            if _fits(best := max(candidates[start : start + 2], key=steering.promise), parts, self.parts):
                parts.append(best)
        return joined(parts) if parts else None


def _fits(program: Program, parts: Sequence[Program], most: int) -> bool:
    calls = sum(len(part.calls) for part in (*parts, program))
    return not parts or (len(parts) < most and calls <= MOST_CALLS and can_join(parts[0], program))


def _batches(examples: Mapping[str, Sequence[Program]]) -> list[dict[str, Program]]:
    """Each pattern's first example, then its second and so on, in groups that can be joined."""
    batches: list[dict[str, Program]] = []
    for position in range(_MOST_EXAMPLES):
        start = len(batches)
        for name, program in ((name, each[position]) for name, each in examples.items() if position < len(each)):
            batch = next((each for each in batches[start:] if _fits(program, [*each.values()], _MOST_PARTS)), None)
            if batch is None:
                batches.append(batch := {})
            batch[name] = program
    return batches


class Planner:
    def __init__(self, wishes: Wishes, steering: Steering) -> None:
        self._wishes, self._steering = wishes, steering
        names = matching(wishes.fired, sorted(wishes.examples)) if wishes.fired else sorted(wishes.examples)
        random.Random(wishes.seed).shuffle(names)
        usable = {name: [each for each in wishes.examples[name] if each.mode in wishes.modes] for name in names}
        self._examples = {name: programs for name, programs in usable.items() if programs}
        unfired = {name: programs for name, programs in self._examples.items() if not steering.reached[name]}
        self._batches = [] if wishes.ops else _batches(unfired)

    def plan(self, number: int, attempt: int) -> Plan | Program:
        """A program needs no generator. `attempt` counts the plans for this number that gave nothing new."""
        wishes, key = self._wishes, f"{self._wishes.seed} {number} {attempt}"
        chance = random.Random(f"plan {key}")
        every = 1 if wishes.fired else _PATTERNS_EVERY
        turn, is_patterns_turn = number // every, number % every == every - 1
        if is_patterns_turn and turn % 2 == 0 and not attempt and (due := self._due(turn // 2)):
            return joined(due)
        style = self._style(chance)
        parts = 1 if style.later else chance.randint(2, _MOST_PARTS) - (style.mode == "train")
        seeds = chance.choices(wishes.seeds, k=parts)
        order = Order(key, "motif", seeds, style, 2 * parts, self._steering.appeal(), wishes.ops)
        kept = [each for each in self._steering.kept if each.program.mode in wishes.modes]
        if wishes.fired:
            kept = [each for each in kept if matching(wishes.fired, each.fired)]
            from_pattern = chance.random() < _AIMED
            from_kept = from_pattern and (not self._examples or chance.random() < 0.3)
        else:
            from_pattern = is_patterns_turn and not attempt and chance.random() < _NEAR_MISSES
            from_kept = not from_pattern and chance.random() < _KEPT
        if from_kept and kept:
            (parent,) = chance.choices(kept, list(map(self._steering.rarity, kept)))
            return Plan(replace(order, source="neighbour", parents=[parent.program], count=2), 1)
        if from_pattern and self._examples:
            return self._near_misses(order, chance)
        is_seeded = chance.random() < (_SEEDED_BY_THE_USER if wishes.own_seeds else _SEEDED)
        return Plan(replace(order, source="seed") if is_seeded else order, parts)

    def _due(self, batch: int) -> list[Program]:
        """The examples, as they are, of those of its patterns that have not fired yet."""
        examples = self._batches[batch] if batch < len(self._batches) else {}
        return [program for name, program in examples.items() if not self._steering.reached[name]]

    def _near_misses(self, order: Order, chance: random.Random) -> Plan:
        """Of the most promising of a few patterns, since a compiler may have a hundred that are much alike."""
        some = [chance.sample(each, len(each)) for each in chance.choices(list(self._examples.values()), k=_RIVALS)]
        parents = max(some, key=lambda examples: self._steering.promise(examples[0]))
        parts = 1 if order.style.later else 2 if parents[0].mode == "train" else _MOST_PARTS + 1
        return Plan(replace(order, source="neighbour", parents=parents, count=2 * parts), parts)

    def _style(self, chance: random.Random) -> Style:
        modes, features = self._wishes.modes, self._wishes.features
        trains = "eval" not in modes or ("train" in modes and "train" in features and chance.random() < _TRAIN)
        autocast = chance.choice(("bf16", "bf16", "f16"))
        return Style(
            "train" if trains else "eval",
            constants=not trains and chance.random() < _CONSTANTS,
            later=chance.random() < _LATER / (3 if trains else 1),
            autocast=autocast if "autocast" in features and chance.random() < _AUTOCAST else None,
        )
