"""The second stage: from a functional graph to a JAX function, by our rules. JAX derives the backward pass."""

import contextlib
import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

from difftest.backend import Declined, Unsupported, bind, is_slip

from .graph import Functional, Meta, constant, steered
from .rules import DERIVATIVES, RULES, Site
from .rules.registry import JAX_DTYPES, Inexpressible, is_inexact, opmath, rounded, wide
from .transfer import to_numpy


def argument_types(functional: Functional, sharding: Any = None) -> list[jax.ShapeDtypeStruct]:
    types = [((), np.uint32), *((shape, JAX_DTYPES[dtype]) for shape, dtype in functional.arguments)]
    return [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype in types]


def translate(functional: Functional) -> Callable[..., Any]:
    """A function of a random seed and `functional.arguments`. It runs op by op unless it is compiled.

    It returns the graph's three lists. In `train` mode the outputs end with the gradients.
    """
    if functional.gradients is None:
        return lambda seed, *arguments: _forward(functional, seed, arguments)
    places, count = [functional.reads.index(region) for region in functional.gradients], len(functional.reads)

    def step(seed: Array, *arguments: Array) -> Any:
        def forward(*leaves: Array) -> Any:
            reads = dict(enumerate(arguments[:count])) | dict(zip(places, leaves, strict=True))
            results = _forward(functional, seed, list(reads.values()))
            return [results[0][n] for n in functional.cotangents], results

        with _our_work("the backward pass"):
            (values, counts, contents), gradients = pulled_back(
                forward, [arguments[n] for n in places], arguments[count:]
            )
        return [*values, *gradients], [*counts, *[None] * len(places)], contents

    return step


def pulled_back(function: Callable[..., Any], leaves: Sequence[Array], cotangents: Sequence[Array]) -> Any:
    """For a function that returns a list and some more: the more, and the list's gradients as torch defines them."""
    _, backward, more = jax.vjp(function, *leaves, has_aux=True)
    # A complex gradient in torch is the conjugate of JAX's.
    return more, [jnp.conj(gradient) for gradient in backward([jnp.conj(each) for each in cotangents])]


def _forward(functional: Functional, seed: Array, arguments: Sequence[Array]) -> Any:
    remaining, apply = iter(arguments), apply_rule if functional.gradients is None else apply_differentiably
    values: dict[fx.Node, Any] = {}
    for position, node in enumerate(functional.graph.nodes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return tuple(list(part) for part in args[0])
        if node.op == "placeholder":
            values[node] = next(remaining)
        elif node.target is constant:
            values[node] = jnp.asarray(to_numpy(args[0]))
        elif node.target is steered:
            values[node] = _steered(*args)
        elif node.target is operator.getitem:
            values[node] = args[0][args[1]]
            if values[node] is None:
                raise Declined(f"difftest's XLA rule for {node.args[0].target} does not give result {args[1]}")
        else:
            values[node] = apply(Site(node, functional.device, seed, position), args, kwargs)
    raise AssertionError("the graph has no output")


def apply_rule(site: Site, args: Any, kwargs: Any, rule: Callable[..., Any] | None = None) -> Any:
    with _our_work(site.op):
        return _finished((rule or RULES[site.op])(site, *bind(site.op, args, kwargs).values()), site.node.meta["type"])


def apply_differentiably(site: Site, args: Any, kwargs: Any) -> Any:
    """The rule's value with ATen's derivative, which is computed in the wide dtype and rounded once."""
    op = site.op
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Array)]
    if op not in DERIVATIVES and all(opmath(x.dtype) == x.dtype for x in operands):
        return apply_rule(site, args, kwargs)
    wide_args, wide_kwargs = tree_map_only(_is_array, wide, (args, kwargs))
    path = apply_rule(replace(site, is_wide=True), wide_args, wide_kwargs, DERIVATIVES.get(op))
    if op not in RULES:  # its value comes from a decomposition
        return path
    value = apply_rule(site, *tree_map_only(_is_array, lax.stop_gradient, (args, kwargs)))
    return jax.tree.map(lambda a, b: _steered(a, b) if is_inexact(a.dtype) else a, value, path)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Array)


@jax.custom_jvp
def _steered(value: Array, path: Array) -> Array:
    return value


_steered.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@contextlib.contextmanager
def _our_work(what: object) -> Iterator[None]:
    """XLA has not been asked yet, so nothing that goes wrong is its `error`."""
    try:
        yield
    except Inexpressible as error:
        raise Declined(f"difftest's XLA rule for {what} does not take {error}") from None
    except (Declined, Unsupported, MemoryError):
        raise
    except Exception as error:
        if is_slip(error):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        if isinstance(error, NotImplementedError) or (isinstance(error, TypeError) and "not accept dtype" in cause):
            raise Unsupported(f"JAX refuses {what}: {cause}") from error
        # Without a cause in JAX's frames, the worker knows it for ours.
        slip = RuntimeError(f"difftest's XLA rule for {what} failed: {cause}")
        slip.add_note(traceback.format_exc())
        raise slip from None


def _finished(value: Any, meta: Any) -> Any:
    """Rules compute in a wide dtype; this is each op's one rounding."""
    if value is None or meta is None:
        return None
    if not isinstance(meta, Meta):
        return [_finished(part, expected) for part, expected in zip(value, meta, strict=True)]
    if value.shape != meta.shape:
        raise ValueError(f"a rule gave the shape {list(value.shape)}, not {list(meta.shape)}")
    return rounded(value, meta.dtype)
