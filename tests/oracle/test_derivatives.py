"""What is excused in a backend with derivatives of its own, and what is not."""

import math

import pytest
from lab import check

from difftest.backend import Executable, Target, in_eager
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
