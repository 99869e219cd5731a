"""What is excused in a backend with derivatives of its own, and what is not."""

import math

import pytest
import torch
from lab import check

from difftest.aten import resolve
from difftest.aten.tables import Trait
from difftest.backend import Executable, Target, in_eager
from difftest.oracle.bounds.elementwise import is_elementwise
from difftest.oracle.rules.branches import SLOPES
from difftest_backends.eager import Eager

# The gradient of x is y times a cotangent: an infinity, NaN and a number.
PRODUCT = """Mode: train
x = T([3], f32, values=[1.0], grad=True)
y = T([3], f32, values=[inf, nan, 2.0])
r = aten.mul.Tensor(x, y)
return r"""


class Changed(Eager):
    def __init__(self, features, result, place, change):
        super().__init__(Target())
        self.features, self.change = frozenset(features), (result, place, change)

    def compile(self, program, inputs):
        def run(arguments):
            results = [each.detach() for each in in_eager(program, "cpu").run(arguments)]
            result, place, change = self.change
            results[result][place] = change(results[result][place])
            return results

        return Executable(run)


@pytest.mark.parametrize(
    ("result", "place", "change", "verdict"),
    [
        (1, 0, lambda _: math.nan, "match"),
        (1, 1, lambda _: math.inf, "match"),
        (1, 0, lambda g: -g, "mismatch"),
        (1, 0, lambda _: 0.0, "mismatch"),
        (1, 1, lambda _: 0.0, "mismatch"),
        (1, 2, lambda _: math.nan, "mismatch"),
        (0, 0, lambda _: math.nan, "mismatch"),
    ],
)
def test_nan_and_infinity_are_one_only_in_a_gradient_that_is_not_finite(result, place, change, verdict):
    assert check(Changed({"train", "own derivatives"}, result, place, change), PRODUCT).verdict == verdict


def test_torchs_own_derivatives_get_no_such_excuse():
    assert check(Changed({"train"}, 1, 0, lambda _: math.nan), PRODUCT).verdict == "mismatch"


def test_every_gradient_with_branches_is_elementwise():
    assert [op for op in Trait(" ".join(SLOPES.rules)) if not is_elementwise(resolve(op))] == []


def test_a_gradient_may_round_its_threshold_as_the_forward_pass_does(bench):
    inputs = "g = T([2], bf16, values=[3.0]); x = T([2], bf16, values=[0.1, 0.2]); "
    case = bench(f"{inputs}r = aten.hardshrink_backward.default(g, x, 0.1); return r")
    verdicts = [case.verdict(torch.tensor(each, dtype=torch.bfloat16)) for each in ([0, 3], [3, 3], [0, 3.5], [0, 0])]
    assert verdicts == ["match", "match", "mismatch", "mismatch"]
