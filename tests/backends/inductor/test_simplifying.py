import random

import sympy
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from difftest_backends.inductor.simplifying import is_linear, quickened

SIMPLIFY = sympy.simplify
SYMBOLS = [*sympy.symbols("x0:4", integer=True, nonnegative=True), sympy.Symbol("s7", integer=True, positive=True)]
SYMBOLS += [sympy.Symbol("x1_div_c0"), sympy.Symbol("tmp3", integer=True)]


def test_a_linear_index_is_what_sympy_makes_of_it():
    chance = random.Random(0)
    for _ in range(80):
        terms = chance.sample([1, *SYMBOLS], chance.randint(1, 4))
        factors = [chance.choice([1, -1, 2, 3, -8, 64, 3136]) for _ in terms]
        index = chance.choice([1, -1, 4]) * sympy.Add(*(f * term for f, term in zip(factors, terms, strict=True)))
        assert is_linear(index) and sympy.srepr(SIMPLIFY(index)) == sympy.srepr(index)


def test_any_other_index_is_left_to_sympy():
    x, y, _, _, size, *_ = SYMBOLS
    shared = size * x + size * y
    quick, uncollected = quickened(SIMPLIFY), sympy.Add(x, x, evaluate=False)
    for index in (shared, FloorDiv(shared, 3), ModularIndexing(shared, 1, 7), uncollected) * 2:
        assert quick(index) == SIMPLIFY(index) != index
