from dataclasses import dataclass

import pytest

from difftest.aten import execute
from difftest.inputs import copy_of, draw, prepare
from difftest.oracle.expected import Observation
from difftest.oracle.judge import judge
from difftest.oracle.reference import reference
from difftest.program import parse_program


@dataclass
class Bench:
    """One draw of a program: eager's result, and the verdict on any other."""

    program: object
    inputs: list

    def run(self):
        own = [copy_of(tensor) for tensor in self.inputs]
        names = execute(self.program, own, "cpu")
        return Observation([names[name] for name in self.program.outputs], own)

    @property
    def reference(self):
        return reference(self.program, self.inputs, "cpu", [output.dtype for output in self.run().outputs])

    def judge(self, *outputs, inputs=None, eager=None, keeps_layout=False):
        eager = eager or self.run()
        seen = Observation(list(outputs), eager.inputs if inputs is None else inputs)
        return judge(seen, self.reference, eager, keeps_layout)

    def verdict(self, *outputs):
        return self.judge(*outputs).verdict


@pytest.fixture
def bench():
    def build(text, which=None):
        program = prepare(parse_program(text.replace("; ", "\n")), "cpu", budget=None).dense().program
        return Bench(program, draw(program, 0, which))

    return build
