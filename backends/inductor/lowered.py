"""What Inductor did with one graph: which buffer holds each value, and after which kernel it is there.

While Inductor writes a graph's wrapper, a comment goes in after each kernel. A copy of the wrapper that calls a
function at those comments then runs the very same kernels.
"""

import ast
import functools
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._inductor import ir, scheduler
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload

from difftest.backend import is_view

_MARK = "# difftest mark"
_MARKS = re.compile(rf"{_MARK} (\d+)")
_LAUNCH = re.compile(r"\b((?:cpp|triton)_\w+|extern_kernels\.\w+|(?:torch\.ops\.\w+|aten)\.[\w.]+?)(?:\.run)?\(")
_KEPT = "difftest_kept"


@dataclass(frozen=True)
class Stored:
    """A node whose value lies in a buffer."""

    node: fx.Node
    buffer: ir.Buffer
    view: ir.ReinterpretView | None
    mark: int
    group: object
    """Those of one group come from one loop nest or library call, where they may be passed on unrounded."""
    inlined: frozenset[str]
    """The nodes that its loop computes for itself, even if a buffer has them."""


def base_of(node: fx.Node) -> Iterator[fx.Node]:
    """The node, and each whose memory it is a view of or has written to."""
    yield node
    op = node.target
    is_same = op is operator.getitem or (isinstance(op, OpOverload) and (is_view(op) or op._schema.is_mutable))
    if is_same and node.args and isinstance(node.args[0], fx.Node):
        yield from base_of(node.args[0])


def _overwritten(graph: fx.Graph) -> set[str]:
    """The nodes whose buffers come to hold something else, through a pass that made a call in place."""
    found: set[str] = set()
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            targets = node.all_input_nodes
        elif isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            pairs = zip(node.target._schema.arguments, node.args, strict=False)
            written = [value for formal, value in pairs if formal.alias_info and formal.alias_info.is_write]
            targets = [
                leaf for leaf in torch.utils._pytree.tree_leaves([written, node.kwargs]) if isinstance(leaf, fx.Node)
            ]
        else:
            continue
        found |= {base.name for target in targets for base in base_of(target)}
    return found


def _unwrapped(box: Any) -> tuple[Any, ir.ReinterpretView | None]:
    data = box.data if isinstance(box, ir.TensorBox) else box
    view = data if isinstance(data, ir.ReinterpretView) else None
    data = data if view is None else view.data
    return (data.data if isinstance(data, ir.StorageBox) else data), view


@dataclass
class Lowered:
    graph: GraphLowering
    final: fx.Graph
    """The graph after its passes, but for the last ones, which make calls work in place."""
    boxes: dict[str, Any] = field(default_factory=dict)
    """What each node was lowered to, by name."""
    counts: dict[str, int] = field(default_factory=dict)
    """How many operations there were by then."""
    copies: list[tuple[Any, Any]] = field(default_factory=list)
    """Values that a library call gets as a copy, in the layout that it wants, each with that copy."""
    marks: list[list[scheduler.BaseSchedulerNode]] = field(default_factory=lambda: [[]])
    """What has run just before each mark."""
    source: str = ""

    @functools.cached_property
    def launches(self) -> dict[int, set[str]]:
        """For each mark that follows a kernel, the nodes that the kernel has a part in."""
        found = {}
        for mark, ran in enumerate(self.marks):
            work: list[Any] = [each.node for each in ran if not isinstance(each.node, ir.NopKernel | ir.MultiOutput)]
            if work:
                found[mark] = {origin.name for operation in work for origin in operation.get_origins()}
        return found

    @functools.cached_property
    def stored(self) -> list[Stored]:
        """In the graph's order, with one node for each buffer."""
        graph = self.graph
        mark_of = {each.get_name(): mark for mark, ran in enumerate(self.marks) for each in ran}
        nest_of = {each.get_name(): nest for nest in graph.scheduler.nodes for each in nest.get_nodes()}
        writers: dict[str, list[tuple[int, Any]]] = {}
        for position, operation in enumerate(graph.operations):
            for name in (name for output in operation.get_outputs() for name in output.get_mutation_names()):
                writers.setdefault(name, []).append((position, operation))
        gone, overwritten = {*graph.removed_buffers, *graph.inplaced_to_remove}, _overwritten(graph.graph)
        copies = {id(_unwrapped(source)[0]): copy for source, copy in self.copies if _unwrapped(source)[1] is None}
        found: dict[str, Stored] = {}
        for node in self.final.nodes:
            buffer, view = _unwrapped(self.boxes.get(node.name))
            if view is None and not isinstance(buffer, ir.Buffer) and id(buffer) in copies:
                buffer, view = _unwrapped(copies[id(buffer)])
            if node.name in overwritten or not isinstance(node.meta.get("val"), Tensor):
                continue
            if not isinstance(buffer, ir.OperationBuffer) or (name := buffer.get_name()) in gone or name in found:
                continue
            if any(position >= self.counts[node.name] for position, _ in writers.get(name, ())):
                continue
            operations = [buffer, *(operation for _, operation in writers.get(name, ()))]
            if all(each.get_operation_name() in mark_of for each in operations):
                last = operations[-1].get_operation_name()
                group = node.args[0] if isinstance(buffer, ir.MultiOutput) else nest_of.get(last, node)
                loops = [each for each in operations if isinstance(each, ir.ComputedBuffer)]
                inlined = frozenset(origin.name for loop in loops for origin in loop.get_origins())
                mark = max(mark_of[each.get_operation_name()] for each in operations)
                found[name] = Stored(node, buffer, view, mark, group, inlined)
        return list(found.values())

    @functools.cached_property
    def inner(self) -> dict[int, list[tuple[fx.Node, str]]]:
        """By mark, the results of library calls that are only a part of what a node was lowered to."""
        claimed, nodes = (
            {each.buffer.get_name() for each in self.stored},
            {node.name: node for node in self.final.nodes},
        )
        owners: dict[str, str] = {}
        for name, count in self.counts.items():
            owners |= {each.get_operation_name(): name for each in self.graph.operations[len(owners) : count]}
        found: dict[int, list[tuple[fx.Node, str]]] = {}
        for mark, ran in enumerate(self.marks):
            for each in ran:
                call, node = each.node, nodes.get(owners.get(each.get_name(), ""))
                if isinstance(call, ir.ExternKernel) and node is not None and call.get_name() not in claimed:
                    found.setdefault(mark, []).append((node, call.get_name()))
        return found

    def kernel(self, mark: int) -> tuple[str, str]:
        """The name and the code of the one before that mark."""
        parts = _MARKS.split(self.source)
        text = next((parts[n - 1] for n in range(1, len(parts), 2) if int(parts[n]) == mark), "")
        lines = [line.strip() for line in text.splitlines() if _LAUNCH.search(line.partition("#")[0])]
        launch = _LAUNCH.search(lines[-1]) if lines else None
        if launch is None:
            return "of the wrapper", ""
        definition = re.search(
            rf"^{re.escape(launch[1])} = async_compile.*?^'''.*?$", self.source, re.DOTALL | re.MULTILINE
        )
        return launch[1], "\n\n".join([*([definition[0]] if definition else []), lines[-1]])

    def marked(self, module: ModuleType) -> Callable[[list[Any], Callable[[int, dict[str, Any]], None]], Any]:
        """The wrapper, with a function that gets each mark and the variables there."""
        tree = ast.parse(_MARKS.sub(r"_difftest_mark(\1, locals())", self.source))
        tree.body = [
            statement
            for statement in tree.body
            if isinstance(statement, ast.FunctionDef | ast.ClassDef)
            or (isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in ("runner", "call"))
        ]
        scope = dict(vars(module))
        exec(compile(tree, str(module.__file__), "exec"), scope)

        def call(arguments: list[Any], at_mark: Callable[[int, dict[str, Any]], None]) -> Any:
            scope["_difftest_mark"] = at_mark
            try:
                return scope["call"](arguments)
            finally:
                del scope["_difftest_mark"]

        return call


def _copy(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


@contextmanager
def noting(built: Callable[[Lowered, ModuleType], None]) -> Iterator[None]:
    """Tell of each graph that Inductor builds in this block."""
    copy_input = ir.ExternKernel.copy_input
    reinplace, run_node = post_grad.reinplace_inplaceable_ops, GraphLowering.run_node
    mark_run, free, build = (
        scheduler.BaseSchedulerNode.mark_run,
        scheduler.Scheduler.free_buffers,
        GraphLowering.compile_to_module,
    )

    def before_reinplacing(*arguments: Any) -> None:
        vars(arguments[-1])[_KEPT] = _copy(arguments[-1])
        reinplace(*arguments)

    def lower(graph: GraphLowering, node: fx.Node) -> Any:
        # Subgraphs, and the candidates of autotuning, have names.
        if graph.name is None and _KEPT not in vars(graph):
            vars(graph)[_KEPT] = Lowered(graph, vars(node.graph).pop(_KEPT, None) or _copy(node.graph))
        result = run_node(graph, node)
        if lowered := vars(graph).get(_KEPT):
            lowered.boxes[node.name], lowered.counts[node.name] = result, len(graph.operations)
        return result

    def copy_for_library(source: Any) -> Any:
        copy = copy_input(source)
        if lowered := vars(V.graph).get(_KEPT):
            lowered.copies.append((source, copy))
        return copy

    def will_run(node: scheduler.BaseSchedulerNode) -> None:
        if lowered := vars(V.graph).get(_KEPT):
            lowered.marks[-1].append(node)
        mark_run(node)

    def has_run(self: scheduler.Scheduler) -> None:
        if (lowered := vars(V.graph).get(_KEPT)) and lowered.marks[-1]:
            if not V.graph.cpp_wrapper:
                V.graph.wrapper_code.writeline(f"{_MARK} {len(lowered.marks) - 1}")
            lowered.marks.append([])
        free(self)

    def to_module(graph: GraphLowering) -> Any:
        module = build(graph)
        if (lowered := vars(graph).pop(_KEPT, None)) and isinstance(module, ModuleType):
            lowered.source = Path(str(module.__file__)).read_text()
            built(lowered, module)
        return module

    with ExitStack() as stack:
        for owner, name, hook in (
            (post_grad, "reinplace_inplaceable_ops", before_reinplacing),
            (GraphLowering, "run_node", lower),
            (GraphLowering, "compile_to_module", to_module),
            (ir.ExternKernel, "copy_input", staticmethod(copy_for_library)),
            (scheduler.BaseSchedulerNode, "mark_run", will_run),
            (scheduler.Scheduler, "free_buffers", has_run),
        ):
            stack.enter_context(patch.object(owner, name, hook))
        yield
