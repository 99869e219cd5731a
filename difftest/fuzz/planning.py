"""What the next program is made from, and how it is called. Nothing here imports torch."""

import random
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from difftest.fuzz.joining import can_join, joined
from difftest.fuzz.orders import MOST_CALLS, Order, Style
from difftest.fuzz.steering import Steering
from difftest.program import Mode, Program, case_id
from difftest.results.fired import matching
from difftest.results.hello import Feature

# One program in so many is made from a compiler's pattern.
_PATTERNS_EVERY = 4
_TRAIN, _CONSTANTS, _LATER, _AUTOCAST = 0.22, 0.15, 0.17, 0.04
_KEPT, _SEEDED, _SEEDED_BY_THE_USER, _AIMED = 0.06, 0.07, 0.5, 0.9
# Most of a small program's cost is the same whatever it holds, so up to this many share a compilation.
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
    example: Program | None = None
    """It goes in as it is, before the generator's candidates."""

    def program(self, candidates: Sequence[Program], steering: Steering) -> Program | None:
        """The better of each two candidates, for as many as fit."""
        parts = [self.example] if self.example else []
        for start in range(0, len(candidates), 2):
            best = max(candidates[start : start + 2], key=steering.promise)
            fits = sum(len(part.calls) for part in (*parts, best)) <= MOST_CALLS
            if not parts or (fits and len(parts) < self.parts and can_join(parts[0], best)):
                parts.append(best)
        return joined(parts) if parts else None


class Planner:
    def __init__(self, wishes: Wishes, steering: Steering, ran: Container[str]) -> None:
        self._wishes, self._steering, self._ran = wishes, steering, ran
        usable = {name: [p for p in each if p.mode in wishes.modes] for name, each in sorted(wishes.examples.items())}
        self._examples = {name: programs for name, programs in usable.items() if programs}
        self._patterns = matching(wishes.fired, self._examples) if wishes.fired else list(self._examples)
        random.Random(wishes.seed).shuffle(self._patterns)

    def plan(self, number: int, attempt: int) -> Plan:
        wishes, key = self._wishes, f"{self._wishes.seed} {number} {attempt}"
        chance = random.Random(f"plan {key}")
        style = self._style(chance)
        parts = 1 if style.later else chance.randint(2, _MOST_PARTS) - (style.mode == "train")
        seeds = chance.choices(wishes.seeds, k=parts)
        order = Order(key, "motif", seeds, style, 2 * parts, self._steering.appeal(), wishes.ops)
        kept = [each for each in self._steering.kept if each.program.mode in wishes.modes]
        if wishes.fired:
            kept = [each for each in kept if matching(wishes.fired, each.fired)]
            is_aimed = chance.random() < _AIMED
            from_kept = is_aimed and (not self._patterns or chance.random() < 0.3)
            turn = number + attempt if is_aimed else None
        else:
            from_kept, turn = chance.random() < _KEPT, None
            if number % _PATTERNS_EVERY == _PATTERNS_EVERY - 1 and not attempt:
                from_kept, turn = False, number // _PATTERNS_EVERY
        if from_kept and kept:
            (parent,) = chance.choices(kept, list(map(self._steering.rarity, kept)))
            return Plan(replace(order, source="neighbour", parents=[parent.program], count=2), 1)
        if turn is not None and self._patterns:
            return self._from_a_pattern(self._patterns[turn % len(self._patterns)], order, chance)
        is_seeded = chance.random() < (_SEEDED_BY_THE_USER if wishes.own_seeds else _SEEDED)
        return Plan(replace(order, source="seed") if is_seeded else order, parts)

    def _from_a_pattern(self, name: str, order: Order, chance: random.Random) -> Plan:
        """Near misses of its examples, beside an example itself until the pattern has fired."""
        examples = chance.sample(self._examples[name], len(self._examples[name]))
        is_due = not (self._steering.reached[name] or order.ops or case_id(examples[0]) in self._ran)
        style = replace(order.style, later=order.style.later and not is_due)
        parts = 1 if style.later else 2 if examples[0].mode == "train" else _MOST_PARTS + 1
        order = replace(order, source="neighbour", parents=examples, style=style, count=2 * (parts - is_due))
        return Plan(order, parts, examples[0] if is_due else None)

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
