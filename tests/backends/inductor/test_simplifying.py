import random

import sympy
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from difftest_backends.inductor.simplifying import is_linear, quickened

SIMPLIFY = sympy.simplify
SYMBOLS = [*sympy.symbols("x0:4", integer=True, nonnegative=True), sympy.Symbol("s7", integer=True, positive=True)]
SYMBOLS += [sympy.Symbol("x1_div_c0"), sympy.Symbol("tmp3", integer=True)]


def test_the_quick_simplification_gives_what_sympy_gives():
    chance, quick = random.Random(0), quickened(SIMPLIFY)
    x, y, _, _, size, *_ = SYMBOLS
    others = [
        size * x + size * y,
        size**2 * y + size * x,
        FloorDiv(x, 3),
        ModularIndexing(x + 4 * y, 1, 7),
        x / 2,
        0.5 * y,
    ]
    linear = changed = 0
    for number in range(80):
        terms = chance.sample([1, *SYMBOLS], chance.randint(1, 4)) + chance.sample(others, 2 * (number % 4 == 0))
        factors = [chance.choice([1, -1, 2, 3, -8, 64, 3136]) for _ in terms]
        index = chance.choice([1, -1, 4]) * sympy.Add(*(f * term for f, term in zip(factors, terms, strict=True)))
        wanted = SIMPLIFY(index)
        assert sympy.srepr(quick(index)) == sympy.srepr(wanted), index
        linear, changed = linear + is_linear(index), changed + (wanted != index)
    assert linear >= 60 and changed >= 2
