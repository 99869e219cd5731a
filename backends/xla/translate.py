"""The second stage: from a functional graph to a JAX function, by our rules."""

import operator
from collections.abc import Callable
from typing import Any

import jax
from torch import fx

from difftest.backend import Declined, Unsupported, bind

from .graph import Functional, Meta, constant
from .rules import RULES, Site
from .rules.registry import Inexpressible, rounded
from .transfer import to_numpy


def translate(functional: Functional) -> Callable[..., Any]:
    """A function of a random seed and the graph's arguments. It runs op by op unless it is compiled."""

    def program(seed: jax.Array, *arguments: jax.Array) -> Any:
        remaining = iter(arguments)
        values: dict[fx.Node, Any] = {}
        for position, node in enumerate(functional.graph.nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return tuple(list(part) for part in args[0])
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.target is constant:
                values[node] = jax.numpy.asarray(to_numpy(args[0]))
            elif node.target is operator.getitem:
                values[node] = args[0][args[1]]
                if values[node] is None:
                    raise Declined(f"difftest's XLA rule for {node.args[0].target} does not give result {args[1]}")
            else:
                values[node] = apply_rule(Site(node, functional.device, seed, position), args, kwargs)
        raise AssertionError("the graph has no output")

    return program


def apply_rule(site: Site, args: Any, kwargs: Any) -> Any:
    op, meta = site.op, site.node.meta["type"]
    try:
        return _finished(RULES[op](site, *bind(op, args, kwargs).values()), meta)
    except Inexpressible as error:
        raise Declined(f"difftest's XLA rule for {op} does not take {error}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        if isinstance(error, TypeError) and "does not accept dtype" in cause:
            raise Unsupported(f"JAX refuses {op}: {cause}") from error
        raise Declined(f"difftest's XLA rule for {op} failed, so XLA was not asked: {cause}") from error


def _finished(value: Any, meta: Any) -> Any:
    """Rules compute in a wide dtype; this is each op's one rounding."""
    if value is None or meta is None:
        return None
    if not isinstance(meta, Meta):
        return [_finished(part, expected) for part, expected in zip(value, meta, strict=True)]
    if value.shape != meta.shape:
        raise ValueError(f"it gave the shape {list(value.shape)}, not {list(meta.shape)}")
    return rounded(value, meta.dtype)
