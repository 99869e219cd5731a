"""What has been tried, reached and found, and how promising that makes a program. Nothing here imports torch."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from difftest.program import DTYPES, Program, TensorSpec
from difftest.results import FINDINGS, Result

_ALONE_OR_DTYPE = frozenset({"", *DTYPES})
_COMMENT = re.compile(r"(?m)(?:^|\s)(?:#(?!pragma)|//).*$")
_CONSTRUCT = re.compile(r"#pragma [a-z ]+|\b[A-Za-z_][\w.:-]*+(?:<[\w:, ]*+>(?:::\w+)?)?(?=\()")
# A generated kernel is named after its kind and then its operators, and a variable has a number.
_INCIDENTAL = re.compile(r"_fused\w*|(?<![a-z])\d+|^[a-z_]+\d+\w*\.")


def kernel_kinds(code: str) -> set[str]:
    """The functions, templates and pragmas that generated code uses, in whatever language.

    They tell a vectorised loop from a scalar one, and a tiled, parallel, split or library kernel from a plain one.
    """
    return {_INCIDENTAL.sub("", text).strip() for text in set(_CONSTRUCT.findall(_COMMENT.sub("", code)))}


def _layout(spec: TensorSpec) -> str:
    if not spec.numel or spec.numel > 2**15:
        return "long" if spec.numel else "empty"
    if spec.stride is None:
        return "offset" if spec.offset else "plain"
    return "permuted" if spec.span - spec.offset == spec.numel else "sparse"


def features(program: Program) -> set[str]:
    """Each operator: alone, with each dtype, layout and role that reaches it, with its keywords, and after another."""
    found: set[str] = set()
    reaching = {
        name: {spec.dtype, _layout(spec), *["grad"] * spec.grad, *["constant"] * spec.constant}
        for name, spec in program.inputs
    }
    reaching |= {name: {"number"} for name, _ in program.numbers}
    makers: dict[str, str] = {}
    for call in program.calls:
        traits = set(itertools.chain.from_iterable(reaching[name] for name in call.uses))
        found |= {
            call.op,
            *(f"{call.op} {trait}" for trait in traits),
            *(f"{call.op} {key}=" for key, _ in call.kwargs),
        }
        found |= {f"{makers[name]} > {call.op}" for name in call.uses if name in makers}
        reaching |= dict.fromkeys(call.names, traits)
        makers |= dict.fromkeys(call.names or call.uses[:1], call.op)
    return found


def _suspects(program: Program, result: Result) -> set[str]:
    """The features of the calls that lead to a wrong output, or of them all if the result names none."""
    subject = result.subject
    if subject is None or subject["role"] != "output" or subject["position"] >= len(program.outputs):
        return features(program)
    needed, calls = {program.outputs[subject["position"]]}, []
    for call in reversed(program.calls):
        if needed.intersection(call.names or call.uses[:1]):
            needed.update(call.uses)
            calls.append(call)
    return features(replace(program, calls=tuple(reversed(calls))))


@dataclass(frozen=True)
class Kept:
    """A program that was the first to reach something."""

    program: Program
    fired: Sequence[str]
    firsts: Sequence[str]


@dataclass
class Steering:
    tried: Counter[str] = field(default_factory=Counter)
    judged: Counter[str] = field(default_factory=Counter)
    """Those of `tried` whose verdicts are in."""
    failed: dict[str, Counter[str]] = field(default_factory=dict)
    """By compiler, whichever variant."""
    reached: Counter[str] = field(default_factory=Counter)
    """The programs in which each pass has fired, and for which each kind of kernel was generated."""
    kept: list[Kept] = field(default_factory=list)

    def note_tried(self, program: Program) -> None:
        self.tried.update(features(program))

    def note_results(self, program: Program, results: Sequence[Result], kinds: Collection[str] = ()) -> None:
        self.judged.update(features(program))
        suspects: dict[str, set[str]] = {}
        for result in (result for result in results if result.verdict in FINDINGS):
            suspects.setdefault(result.backend.partition("+")[0], set()).update(_suspects(program, result))
        for compiler, found in suspects.items():
            self.failed.setdefault(compiler, Counter()).update(found)
        fired = sorted({name for result in results for name in result.fired or ()})
        reached = sorted({*fired, *kinds})
        # The neighbours of a failure would mostly fail in the same way.
        if not suspects and (firsts := [each for each in reached if not self.reached[each]]):
            self.kept.append(Kept(program, fired, firsts))
        self.reached.update(reached)

    def rarity(self, kept: Kept) -> float:
        return max(1 / max(self.reached[each], 1) for each in kept.firsts)

    def _freshness(self, found: Iterable[str]) -> float:
        """Falls for each compiler on which something in the program has mostly failed: it would only fail again."""
        found = list(found)
        risks = (
            max((failed[each] / (self.judged[each] + 1) for each in found if failed[each] > 1), default=0.0)
            for _, failed in sorted(self.failed.items())
        )
        return math.prod(1 - risk for risk in risks)

    def appeal(self) -> dict[str, float]:
        """Of each operator that has been tried, alone and with a dtype, from 1 down."""
        known = (each for each in self.tried if each.partition(" ")[2] in _ALONE_OR_DTYPE)
        powers = {each: 1 if " " in each else 0.5 for each in known}
        return {each: self._freshness([each]) / (1 + self.tried[each]) ** power for each, power in powers.items()}

    def promise(self, program: Program) -> float:
        found = sorted(features(program))
        novelty = sum(1 / (1 + self.tried[each]) for each in found) / len(found) ** 0.75
        return novelty * self._freshness(found) ** 2
