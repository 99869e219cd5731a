"""Stepping in wherever Inductor applies a pass or a pattern, and naming it. Blame and `fired` both build on this."""

import functools
import importlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import fx
from torch._inductor import config, pattern_matcher
from torch._inductor.pattern_matcher import PatternEntry, PatternMatcherPass
from torch._inductor.scheduler import Scheduler
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from difftest.backend import Pass

from .snapshots import snapshot

_TORCH = os.path.dirname(torch.__file__) + os.sep
_GRAPH_HOOKS = (
    "pre_grad_custom_pass",
    "joint_custom_pre_pass",
    "joint_custom_post_pass",
    "post_grad_custom_pre_pass",
    "post_grad_custom_post_pass",
)
_SCHEDULER_HOOKS = ("_pre_fusion_custom_pass", "_post_fusion_custom_pass")
# Inductor calls these without its observer, by these names in these modules. Each takes a graph or its module first.
_UNOBSERVED = {
    "fx_passes.pre_grad": (
        "sink_cat_after_pointwise",
        "linear_permute_fusion",
        "permute_linear_fusion",
        "permute_matmul_fusion",
        "remove_identity",
        "fuse_conv_bn",
    ),
    "fx_passes.group_batch_fusion": ("apply_group_batch_fusion",),
    "fx_passes.joint_graph": ("canonicalize_aten_ir_passes",),
    "fx_passes.replace_random": ("fuse_seed_creation_pass",),
    "freezing": ("constant_fold",),
}


@dataclass(frozen=True)
class Step:
    """One application of a pass or a pattern."""

    kind: Literal["pass", "pattern"]
    applied: Pass | None
    """None for a mere list of patterns, each of which is a step of its own."""
    snapshot: Callable[[], Callable[[Any], bool]]
    """Call it before the step. Given the step's result, what it returns says whether the step changed anything."""
    observer: GraphTransformObserver | None = None


Interceptor = Callable[[Step, Callable[[], Any]], Any]
"""It gets a step, and the function that takes it."""


def _named(function: Any, is_own: bool = False) -> Pass:
    """By its name in the source, with those of the classes and functions around it."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    if not inspect.isroutine(owner):  # an object that is called, or one of its methods
        kind = type(owner)
        name = kind.__name__ if owner is function else f"{kind.__name__}.{function.__name__}"
        if isinstance(owner, PatternMatcherPass):
            name = owner.pass_name or kind.__name__
        return Pass(name, is_own or not kind.__module__.startswith("torch."))
    name = function.__qualname__.replace("<locals>.", "").replace("<lambda>", "lambda")
    return Pass(name, is_own or not function.__code__.co_filename.startswith(_TORCH))


def pattern_of(entry: PatternEntry) -> Pass:
    """A replacement goes by the name that it was given, or else by the function that it searches for."""
    if (handler := getattr(entry, "handler", None)) is not None:
        return _named(handler)
    searched = _named(inspect.getclosurevars(entry.extra_check).nonlocals.get("search_fn", entry.extra_check))
    return Pass(getattr(entry, "pattern_name", None) or searched.name, searched.is_own)


def entries_of(lists: Iterable[PatternMatcherPass]) -> list[PatternEntry]:
    """Each once, although a list holds it for every overload that it may start at."""
    return list({id(each): each for one in lists for entries in one.patterns.values() for each in entries}.values())


def _hooked(hook: str) -> list[Any]:
    given = getattr(config, hook)
    return list(given) if isinstance(given, list | tuple) else [given] if given else []


def _custom(function: Any, hook: str) -> Pass:
    found = _named(function, is_own=True)
    return Pass(hook, True) if found.name in ("lambda", "PatternMatcherPass") else found


def custom_passes() -> list[Pass]:
    """Those that Inductor's settings name now."""
    return [_custom(function, hook) for hook in (*_GRAPH_HOOKS, *_SCHEDULER_HOOKS) for function in _hooked(hook)]


def _observed(observer: GraphTransformObserver, function: Any) -> Pass | None:
    label, inner = observer.passname, getattr(function, "func", function)
    if label in _GRAPH_HOOKS:
        # Inductor gives one of its own passes the label of a hook.
        return _custom(function, label) if any(each in (function, inner) for each in _hooked(label)) else None
    if isinstance(getattr(function, "__self__", None), PatternMatcherPass):
        return None
    return found if (found := _named(function)).is_own else Pass(label)


def _of_graph(subject: fx.Graph | fx.GraphModule) -> Callable[[Any], bool]:
    def graph(holder: fx.Graph | fx.GraphModule) -> fx.Graph:
        return holder.graph if isinstance(holder, fx.GraphModule) else holder

    differs = snapshot(graph(subject))
    return lambda result: differs(graph(result if isinstance(result, fx.GraphModule) else subject))


def _of_schedule(nodes: list[Any]) -> Callable[[Any], bool]:
    def described(nodes: list[Any]) -> list[Any]:
        bodies = [getattr(part, "_body", None) for node in nodes for part in node.get_nodes()]
        return [*(node.get_name() for node in nodes), *(body.debug_str() for body in bodies if body is not None)]

    before = described(nodes)
    return lambda result: described(result) != before


@contextmanager
def intercepting(intercept: Interceptor) -> Iterator[None]:
    def observed(apply: Any, observer: GraphTransformObserver, function: Any) -> Any:
        step = Step("pass", _observed(observer, function), lambda: _of_graph(observer.gm), observer)
        return intercept(step, lambda: apply(observer, function))

    def pattern(apply: Any, entry: PatternEntry, match: Any, graph: fx.Graph, node: fx.Node) -> Any:
        step = Step("pattern", pattern_of(entry), lambda: _of_graph(graph))
        return intercept(step, lambda: apply(entry, match, graph, node))

    def unobserved(apply: Any, subject: Any, *more: Any, **options: Any) -> Any:
        name = type(more[0]).__name__ if apply.__name__ == "apply_group_batch_fusion" else apply.__name__
        return intercept(Step("pass", Pass(name), lambda: _of_graph(subject)), lambda: apply(subject, *more, **options))

    def scheduled(hook: str, function: Any, nodes: list[Any]) -> Any:
        return intercept(Step("pass", _custom(function, hook), lambda: _of_schedule(nodes)), lambda: function(nodes))

    def scheduling(apply: Any, *arguments: Any) -> Any:
        # Only for this long, since the caches of graphs make their keys from the settings.
        hooks = {
            hook: _around(each, functools.partial(scheduled, hook))
            for hook in _SCHEDULER_HOOKS
            for each in _hooked(hook)
        }
        with config.patch(hooks):
            return apply(*arguments)

    places: list[tuple[Any, str, Callable[..., Any]]] = [
        (GraphTransformObserver, "apply_gm_pass", observed),
        (GraphTransformObserver, "apply_graph_pass", observed),
        (Scheduler, "_init", scheduling),
        *((entry, "apply", pattern) for entry in pattern_matcher.PatternEntry.__subclasses__()),
    ]
    for name, functions in _UNOBSERVED.items():
        places += [(importlib.import_module(f"torch._inductor.{name}"), each, unobserved) for each in functions]
    with ExitStack() as stack:
        for owner, name, wrapper in places:
            stack.enter_context(patch.object(owner, name, _around(getattr(owner, name), wrapper)))
        yield


def _around(function: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function, updated=())(lambda *arguments, **options: wrapper(function, *arguments, **options))
