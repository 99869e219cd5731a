"""Fewer calls of the compiled program, no backward pass, and arguments that are nothing special."""

from dataclasses import replace

from difftest.program import Program, TensorSpec
from difftest.triage.reducer import Answer, Reducer


def plain_case(reducer: Reducer) -> None:
    _drop_earlier_calls(reducer)
    _drop_gradients(reducer)
    for name, _ in reducer.best.program.numbers:
        need = f"only with {name} as an argument, and not written into the program"
        reducer.attempt(reducer.best.program.inlined([name]), f"plain_case number {name}", need)
    for name, _ in reducer.best.program.inputs:
        program = reducer.best.program
        spec = dict(program.inputs)[name]
        if spec.constant:
            variable = _with(program, name, replace(spec, constant=False))
            reducer.attempt(variable, f"plain_case constant {name}", f"only with {name} a constant")
        if spec.shares:
            need = f"only with {name} in the memory of {spec.shares}"
            reducer.attempt(_with(program, name, replace(spec, shares=None)), f"plain_case shares {name}", need)
        elif reducer.best.earlier:
            _same_in_every_call(reducer, name)


def _with(program: Program, name: str, spec: TensorSpec) -> Program:
    return replace(program, inputs=tuple((dict(program.inputs) | {name: spec}).items()))


def _drop_earlier_calls(reducer: Reducer) -> None:
    need = "only after an earlier call of the same compiled program"
    if (
        reducer.best.earlier
        and reducer.attempt(reducer.best.program, "plain_case earlier", need, earlier=()) is not Answer.SAME
    ):
        for position in reversed(range(len(reducer.best.earlier))):
            earlier = reducer.best.earlier
            if len(earlier) > 1:
                reducer.attempt(reducer.best.program, earlier=earlier[:position] + earlier[position + 1 :])


def _same_in_every_call(reducer: Reducer, name: str) -> None:
    program = reducer.best.program
    earlier = [_with(call, name, dict(program.inputs)[name]) for call in reducer.best.earlier]
    reducer.attempt(
        program, f"plain_case same {name}", f"only if {name} is not the same in every call", earlier=earlier
    )


def _drop_gradients(reducer: Reducer) -> None:
    def keeping(names: list[str]) -> Program:
        program = reducer.best.program
        inputs = tuple((name, replace(spec, grad=name in names)) for name, spec in program.inputs)
        return replace(program, inputs=inputs, mode="train" if names else "eval")

    def wanted() -> list[str]:
        return [name for name, spec in reducer.best.program.inputs if spec.grad]

    if reducer.best.program.mode == "eval":
        return
    if reducer.attempt(keeping([]), "plain_case train", "only in training") is not Answer.SAME:
        for name in wanted():
            if others := [other for other in wanted() if other != name]:
                reducer.attempt(keeping(others))
