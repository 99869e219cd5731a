"""Looking inside what torch.compile makes with Inductor: the hooks that tell an `Auditor` of graphs and kernels."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.decomposition import select_decomp_table
from torch.utils._python_dispatch import _disable_current_modes

from difftest.backend import Auditor, Blame, Graph, Place, place_of

from ..common.models import Conditions, graph_caches
from .lowered import Lowered, noting
from .names import module_names
from .nodes import constants, is_collective, run_graph
from .walk import Walk

AuditorFor = Callable[[int, Place], Auditor | None]
_AOT = Blame(
    "aot-autograd", "AOTAutograd: the graph is wrong once it is functional and differentiated", "pytorch-compile"
)
_PARTITIONER = Blame("aot-autograd", "AOTAutograd's partitioner, as Inductor sets it up", "pytorch-compile")
_DECOMPOSITION = Blame("decomposition", "one of Inductor's decompositions", "pytorch-compile")
_PASS = Blame("graph-pass", "one of Inductor's graph passes", "pytorch-compile")


@dataclass
class _Traced:
    """One of Dynamo's graphs."""

    number: int
    place: Place
    module: fx.GraphModule
    compiled: Callable[..., Sequence[Any]]
    paths: set[str]
    is_cached: bool
    has_code: bool
    calls: int = 0
    parts: list[Lowered] = field(default_factory=list)
    """Those of its forward and backward graphs that have run."""


@dataclass
class _Call:
    traced: _Traced
    auditor: Auditor
    names: dict[str | None, str | None]
    waits: bool = False
    """For its backward pass."""

    def place(self, node: fx.Node, backward: bool = False) -> Place:
        return place_of(node, lambda path: self.names.get(path, self.names[None]), backward)


class _Follower(fx.Interpreter):
    """Runs Dynamo's graph, and knows where it is."""

    node: fx.Node | None = None
    extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        self.node = n
        return super().run_node(n)


def _cache_hits() -> int:
    return int(counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"])


def _conditions() -> Callable[[], Any]:
    """Those of now, for later."""
    gradients = torch.is_grad_enabled()
    autocasts = {d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)}

    @contextmanager
    def again() -> Iterator[None]:
        with torch.set_grad_enabled(gradients), ExitStack() as stack:
            for device, dtype in autocasts.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield

    return again


def _staged(module: fx.GraphModule, decomposes: bool, **partitioning: Any) -> Callable[..., Sequence[Any]]:
    """The graph after AOTAutograd, in eager's kernels."""

    def run(*inputs: Any) -> Sequence[Any]:
        own = fx.GraphModule(module, copy.deepcopy(module.graph))
        with _disable_current_modes(), graph_caches(of_autograd=False):
            compiled = aot_module_simplified(
                own,
                inputs,
                lambda graph, _: make_boxed_func(graph.forward),
                partition_fn=functools.partial(min_cut_rematerialization_partition, **partitioning),
                decompositions=select_decomp_table() if decomposes else None,
                keep_inference_input_mutations=True,
            )
        outputs: Sequence[Any] = compiled(*inputs)
        return outputs

    return run


class Hooks:
    def __init__(self, simulating: Conditions | None = None) -> None:
        self._simulating = simulating
        self._auditor_for: AuditorFor = lambda *_: None
        self._numbers, self._loads = itertools.count(), 0
        self._lowered: dict[str, Lowered] = {}
        """By the key of its wrapper, for when the cache of graphs gives that again."""
        self._forward: _Call | None = None
        self._backward: dict[int, _Call] = {}
        """By the number of autograd's node."""
        self._interprets = False
        self._node: fx.Node | None = None
        """The last that was interpreted."""

    def forget(self) -> None:
        self._lowered.clear()
        self._backward.clear()

    @contextmanager
    def auditing(self, auditor_for: AuditorFor) -> Iterator[None]:
        compile_graph, load = OutputGraph._call_user_compiler, PyCodeCache.load_by_key_path

        def on_graph(output: OutputGraph, module: fx.GraphModule, inputs: Any) -> Any:
            if getattr(output.compiler_fn, "_compiler_name", None) != "inductor":
                return compile_graph(output, module, inputs)
            kept = fx.GraphModule(module, copy.deepcopy(module.graph))
            paths = {path for node in kept.graph.nodes for path, _ in (node.meta.get("nn_module_stack") or {}).values()}
            code, hits, loads = output.root_tx.f_code, _cache_hits(), self._loads
            place = Place(code.co_qualname, f"{code.co_filename}:{code.co_firstlineno}")
            compiled = compile_graph(output, module, inputs)
            traced = _Traced(
                next(self._numbers), place, kept, compiled, paths, _cache_hits() > hits, self._loads > loads
            )
            return lambda *arguments: self._call_traced(traced, arguments)

        def on_load(key: str, *arguments: Any, **options: Any) -> ModuleType:
            module = load(key, *arguments, **options)
            self._loads += 1
            if key in self._lowered:
                self._intercept(self._lowered[key], module)
            return module

        self._auditor_for = auditor_for
        try:
            with (
                patch.object(OutputGraph, "_call_user_compiler", on_graph),
                patch.object(PyCodeCache, "load_by_key_path", on_load),
                noting(self._intercept),
            ):
                yield
        finally:
            self._auditor_for = lambda *_: None

    def _intercept(self, lowered: Lowered, module: Any) -> None:
        self._lowered[module.key] = lowered
        plain = vars(module).setdefault("difftest_call", module.call)
        marked = functools.cache(lambda: lowered.marked(module))
        # A CUDA graph replays its kernels without the wrapper, and the C++ wrapper has no Python to stop in.
        is_hidden = lowered.graph.cpp_wrapper or config.triton.cudagraphs
        module.call = lambda arguments: self._call_lowered(lowered, plain, None if is_hidden else marked, arguments)

    def _call_traced(self, traced: _Traced, inputs: Sequence[Any]) -> Sequence[Any]:
        traced.calls += 1
        auditor = self._auditor_for(traced.number, traced.place)
        if auditor is None:
            return traced.compiled(*inputs)
        if auditor.runs_traced:
            outputs: Sequence[Any] = traced.module(*inputs)
            return outputs
        call, conditions, trains = _Call(traced, auditor, {None: None}), _conditions(), torch.is_grad_enabled()
        with auditor.working():
            call.names = module_names(traced.paths)
            auditor.graph_will_run(self._graph(call, inputs, conditions, trains))
        outer, self._forward = self._forward, call
        try:
            outputs = traced.compiled(*inputs)
        finally:
            self._forward = outer
        call.waits = any(isinstance(output, Tensor) and output.requires_grad for output in outputs)
        return outputs

    def _graph(self, call: _Call, inputs: Sequence[Any], conditions: Callable[[], Any], trains: bool) -> Graph:
        traced, follower = call.traced, _Follower(call.traced.module)
        module = traced.module

        @contextmanager
        def interpreting() -> Iterator[None]:
            if traced.has_code and not traced.parts:
                raise NotImplementedError("Inductor made its code out of sight, as in another process")
            if any(is_collective(node) for part in traced.parts for node in part.final.nodes):
                raise NotImplementedError("it talks to other processes")
            before, self._interprets = self._interprets, True
            try:
                with self._simulating() if self._simulating else nullcontext():
                    yield
            finally:
                self._interprets = before

        def final_place() -> Place:
            node, backward = self._node, torch._C._current_autograd_node() is not None
            is_noted = node is not None and any(
                map(node.meta.get, ("stack_trace", "nn_module_stack", "fwd_nn_module_stack"))
            )
            return call.place(node, backward) if node and is_noted else Place(backward=backward)

        return Graph(
            inputs,
            trains=trains,
            text=lambda: module.code.strip(),
            traced=follower.run,
            final=traced.compiled,
            stages=[
                (_AOT, _staged(module, False)),
                (_PARTITIONER, _staged(module, False, compiler="inductor")),
                (_DECOMPOSITION, _staged(module, True, compiler="inductor")),
            ],
            # The stages are made for this call's inputs, so they say nothing of a graph that was made for others.
            # Nor are they made for a pretended card.
            passes=_PASS if traced.calls == 1 and not traced.is_cached and not self._simulating else None,
            place=lambda: Place() if follower.node is None else call.place(follower.node),
            final_place=final_place,
            conditions=conditions,
            comparing=interpreting,
            constants=lambda: [t for part in traced.parts for t in constants(part.final, part.graph.module)],
            has_backward=lambda: not traced.parts or any(part.graph.is_backward for part in traced.parts),
            is_complete=lambda: not call.waits and self._forward is not call,
        )

    def _call_lowered(
        self,
        lowered: Lowered,
        plain: Callable[[list[Any]], Any],
        marked: Callable[[], Any] | None,
        arguments: list[Any],
    ) -> Any:
        if self._interprets:
            return run_graph(lowered.final, lowered.graph.module, arguments, functools.partial(setattr, self, "_node"))
        is_backward, node = lowered.graph.is_backward, torch._C._current_autograd_node()
        call = self._backward.pop(node._sequence_nr(), None) if is_backward and node else self._forward
        if call is None:
            return plain(arguments)
        if is_backward:
            call.waits = False
        elif not lowered.graph.is_inference:
            self._backward[torch._C._autograd._get_sequence_nr() - 1] = call
        call.traced.parts += [lowered] * all(part is not lowered for part in call.traced.parts)
        walk = run = None
        with call.auditor.working():
            run = marked and marked()
            walk = run and Walk(lowered, arguments, call.auditor, functools.partial(call.place, backward=is_backward))
        if not (walk and run):
            call.auditor.kernels_ran(0, len(lowered.launches))
            return plain(arguments)
        outputs = run(arguments, walk.at_mark)
        walk.finish(outputs)
        return outputs
