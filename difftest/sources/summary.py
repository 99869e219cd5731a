"""What a set of cases holds, in numbers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from difftest.sources.cases import Case


@dataclass(frozen=True, slots=True)
class OperatorUse:
    """The cases that call an operator, with their rows and models."""

    cases: int
    rows: int
    models: int


@dataclass(frozen=True, slots=True)
class Summary:
    rows: int
    cases: int
    ops: int
    models: int
    synthetic: int
    by_op: dict[str, OperatorUse]
    by_model: dict[str, int]
    """How many cases each model has."""


def summarise(cases: Sequence[Case]) -> Summary:
    callers: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        for op in {call.op for call in case.program.calls}:
            callers[op].append(case)
    by_op = {
        op: OperatorUse(len(found), sum(case.rows for case in found), len({m for case in found for m in case.models}))
        for op, found in sorted(callers.items())
    }
    by_model = Counter(model for case in cases for model in case.models)
    return Summary(
        rows=sum(case.rows for case in cases),
        cases=len(cases),
        ops=len(by_op),
        models=len(by_model),
        synthetic=sum(case.synthetic for case in cases),
        by_op=by_op,
        by_model=dict(sorted(by_model.items())),
    )
