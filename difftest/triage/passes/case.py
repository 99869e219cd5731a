"""Fewer calls of the compiled program, no backward pass, no autocast, and arguments that are nothing special."""

from collections.abc import Collection, Hashable
from dataclasses import replace

from difftest.program import Program
from difftest.triage.reducer import Answer, Reducer


def plain_case(reducer: Reducer) -> None:
    drop_earlier_calls(reducer)
    drop_training(reducer)
    _drop_gradients(reducer)
    if dtype := reducer.best.program.autocast:
        need = f"only under autocast to {dtype}"
        reducer.attempt(replace(reducer.best.program, autocast=None), "plain_case autocast", need)
    program = reducer.best.program
    variables = tuple((name, replace(spec, constant=False)) for name, spec in program.inputs)
    if not reducer.best.earlier:
        reducer.attempt(replace(program, inputs=variables).inlined(), change="no constants, no numbers")
    for name, _ in reducer.best.program.numbers:
        need = f"only with {name} as an argument, and not written into the program"
        reducer.attempt(reducer.best.program.inlined([name]), f"plain_case number {name}", need)
    for name, _ in reducer.best.program.inputs:
        program = reducer.best.program
        spec = dict(program.inputs)[name]
        if spec.constant:
            variable = program.with_input(name, replace(spec, constant=False))
            reducer.attempt(variable, f"plain_case constant {name}", f"only with {name} a constant")
        if spec.shares:
            need = f"only with {name} in the memory of {spec.shares}"
            reducer.attempt(program.with_input(name, replace(spec, shares=None)), f"plain_case shares {name}", need)
        elif reducer.best.earlier:
            _same_in_every_call(reducer, name)


def drop_earlier_calls(reducer: Reducer) -> None:
    """All of them, or all but the first or the last, or else one at a time."""

    def keeping(numbers: tuple[int, ...], topic: str = "", need: str = "") -> bool:
        best = reducer.best
        kept, change = {n: best.earlier[n] for n in numbers}, ("earlier", numbers, numbers and len(best.earlier))
        return reducer.attempt(best.program, topic, need, kept, change) is Answer.SAME

    count = len(reducer.best.earlier)
    if not count or keeping((), "plain_case earlier", "only after an earlier call of the same compiled program"):
        return
    if count > 1 and not keeping((0,)) and not keeping((count - 1,)):
        for dropped in reversed(range(count)):
            if (left := len(reducer.best.earlier)) > 2:
                keeping(tuple(n for n in range(left) if n != dropped))


def _same_in_every_call(reducer: Reducer, name: str) -> None:
    program = reducer.best.program
    earlier = dict(enumerate(call.with_input(name, dict(program.inputs)[name]) for call in reducer.best.earlier))
    reducer.attempt(program, f"plain_case same {name}", f"only if {name} is not the same in every call", earlier)


def with_gradients_of(program: Program, names: Collection[str]) -> Program:
    inputs = tuple((name, replace(spec, grad=name in names)) for name, spec in program.inputs)
    return replace(program, inputs=inputs, mode="train" if names else "eval")


def drop_training(reducer: Reducer) -> None:
    subject, topic, need = reducer.outcome.subject, "plain_case train", "only in training"
    if subject and subject["role"] == "gradient":
        reducer.note(topic, need)
    elif reducer.best.program.mode == "train":
        reducer.attempt(with_gradients_of(reducer.best.program, ()), topic, need)


def _drop_gradients(reducer: Reducer) -> None:
    def wanted() -> list[str]:
        return [name for name, spec in reducer.best.program.inputs if spec.grad]

    def keeping(names: list[str], change: Hashable) -> bool:
        return reducer.attempt(with_gradients_of(reducer.best.program, names), change=change) is Answer.SAME

    subject, program = reducer.outcome.subject, reducer.best.program
    wrong = program.inputs[subject["position"]][0] if subject and subject["role"] == "gradient" else None
    if program.mode == "eval" or (wrong and keeping([wrong], ("only the gradient of", wrong))):
        return
    for name in wanted():
        if name != wrong and (others := [other for other in wanted() if other != name]):
            keeping(others, ("no gradient of", name))
