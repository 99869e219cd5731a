"""What has been tried and found, and how promising that makes a program. Nothing here imports torch."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from difftest.program import Program, TensorSpec

_CLASSES = {"f16": "half", "bf16": "half", "i8": "byte", "u8": "byte", "i16": "i32"}


def _layout(spec: TensorSpec) -> str:
    if not spec.numel or spec.numel > 2**15:
        return "long" if spec.numel else "empty"
    if spec.stride is None:
        return "offset" if spec.offset else "plain"
    return "permuted" if spec.span - spec.offset == spec.numel else "sparse"


def features(program: Program) -> set[str]:
    """Each operator: alone, with each dtype and layout that reaches it, with its keywords, and after each other."""
    found: set[str] = set()
    reaching = {name: {_CLASSES.get(spec.dtype, spec.dtype), _layout(spec)} for name, spec in program.inputs}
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


@dataclass
class Steering:
    tried: Counter[str] = field(default_factory=Counter)
    judged: Counter[str] = field(default_factory=Counter)
    """Those of `tried` whose verdicts are in."""
    failed: dict[str, Counter[str]] = field(default_factory=dict)
    """By backend."""

    def note_tried(self, program: Program) -> None:
        self.tried.update(features(program))

    def note_verdicts(self, program: Program, failing: Iterable[str]) -> None:
        found = features(program)
        self.judged.update(found)
        for backend in failing:
            self.failed.setdefault(backend, Counter()).update(found)

    def _freshness(self, found: Iterable[str]) -> float:
        """Falls for each backend on which something in the program has mostly failed: it would only fail again."""
        found = list(found)
        risks = (
            max((failed[each] / (self.judged[each] + 1) for each in found if failed[each] > 1), default=0.0)
            for _, failed in sorted(self.failed.items())
        )
        return math.prod(1 - risk for risk in risks)

    def appeal(self) -> dict[str, float]:
        """Of each operator that has been tried, from 1 down."""
        return {op: self._freshness([op]) / math.sqrt(1 + n) for op, n in self.tried.items() if " " not in op}

    def promise(self, program: Program) -> float:
        found = sorted(features(program))
        novelty = sum(1 / (1 + self.tried[each]) for each in found) / math.sqrt(len(found))
        return novelty * self._freshness(found) ** 2
