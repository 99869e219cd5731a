"""Near misses differ from a pattern in one way, and are mostly valid."""

from contextlib import suppress

import pytest

from difftest.aten import execute
from difftest.fuzz.choices import Choices
from difftest.fuzz.near_misses import near_miss
from difftest.inputs import draw
from difftest.program import format_program, parse_program

PATTERN = parse_program("""Mode: train
x = T([4, 4, 4], f32, grad=True)
w = T([4, 4, 4], f32, constant=True)
mask = T([4, 1, 4], f32)
a = aten.permute.default(w, [0, 2, 1])
b = aten.matmul.default(x, a)
c = aten.div.Tensor(b, 3.0)
d = aten.add.Tensor(c, mask)
r = aten.softmax.int(d, -1)
return r""")


@pytest.fixture(scope="module")
def misses():
    return [near_miss(PATTERN, Choices(seed)) for seed in range(150)]


@pytest.mark.parametrize(
    "trace",
    [
        "softmax.int(d, 1)",
        "permute.default(w, [1, 2, 0])",
        "alpha=",
        "div.Tensor(b, factor)",
        "mask = T([4, 4, 4]",
        "bf16",
        "matmul.default(a, x)",
        "return r, c",
        "again = ",
    ],
)
def test_each_kind_of_change_is_made(misses, trace):
    assert any(trace in format_program(miss) for miss in misses)


def test_most_are_valid_and_all_are_new(misses):
    valid = 0
    for miss in misses:
        with suppress(RuntimeError, IndexError):
            execute(miss, draw(miss), "cpu")
            valid += 1
        assert parse_program(format_program(miss)) == miss
    assert valid > 0.8 * len(misses)
    assert sum(miss == PATTERN for miss in misses) < 3  # a second change may undo the first


def test_the_mode_and_the_roles_of_inputs_stay(misses):
    for miss in misses:
        inputs = dict(miss.inputs)
        assert miss.mode == "train"
        assert "w" not in inputs or inputs["w"].constant
        assert "x" not in inputs or inputs["x"].grad


def test_the_same_seed_gives_the_same_miss(misses):
    assert [near_miss(PATTERN, Choices(seed)) for seed in range(10)] == misses[:10]
