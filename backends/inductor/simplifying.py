"""The answers of `sympy.simplify`, sooner. Inductor asks for one on every index of a loop that it may vectorise."""

import functools
from collections.abc import Callable
from typing import Any

import sympy

_MOST_REMEMBERED = 4096


def is_linear(expression: Any) -> bool:
    """A sum of whole multiples of different symbols and a whole number, such as `x0 + 64*x1 - 1`."""
    terms = [term.as_coeff_Mul() for term in sympy.Add.make_args(expression)]
    is_collected = len({rest for _, rest in terms}) == len(terms)
    return is_collected and all(
        factor.is_Integer and factor != 0 and (rest is sympy.S.One or (rest.is_Symbol and not rest.is_zero))
        for factor, rest in terms
    )


def quickened(simplify: Callable[..., Any]) -> Callable[..., Any]:
    """Sympy takes milliseconds to find that a linear index is as simple as it can be."""
    remembered = functools.lru_cache(_MOST_REMEMBERED, typed=True)(simplify)

    @functools.wraps(simplify)
    def quick(expr: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not isinstance(expr, sympy.Expr) or not expr.is_commutative:
            return simplify(expr, *args, **kwargs)
        return expr if is_linear(expr) else remembered(expr)

    return quick
