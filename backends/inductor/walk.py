"""One call of one of Inductor's graphs: each buffer is judged as it comes, from the buffers that it was made of."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.virtualized import V

from difftest.backend import Auditor, Blame, OutOfBounds, Place, Result, Step, WrongKernel

from .interpreter import Memory, PartialMemory, flattened, loops_of
from .lowered import Lowered, Stored, base_of
from .nodes import constant, evaluate, is_random, real

_JUDGED = ("match", "imprecise", "mismatch")


def _copy(tensor: Tensor) -> Tensor:
    return flattened(tensor.detach()).clone().as_strided(tensor.shape, tensor.stride())


def _lowering(node: fx.Node) -> Blame:
    return Blame("lowering", f"the lowering of {node.target}", "pytorch-compile", f"the lowering of {node.target}")


class Walk:
    def __init__(
        self, lowered: Lowered, arguments: Sequence[Any], auditor: Auditor, place: Callable[[fx.Node], Place]
    ) -> None:
        self._lowered, self._auditor, self._place = lowered, auditor, place
        graph, final = lowered.graph, lowered.final
        self._order = {node: position for position, node in enumerate(final.nodes)}
        self._symbols = Memory(graph, arguments, keeps=False)
        self._written = {
            base for node in final.nodes if node.target is torch.ops.aten.copy_.default for base in base_of(node)
        }
        self._values: dict[fx.Node, Any] = {}
        self._buffers: dict[fx.Node, tuple[str, Tensor]] = {}
        self._inner: dict[fx.Node, dict[str, Tensor]] = {}
        self._targets: dict[fx.Node, Tensor] = {}
        for node, value in zip(final.find_nodes(op="placeholder"), arguments, strict=True):
            if isinstance(value, Tensor):
                self._targets |= {node: value} if node in self._written else {}
                is_donated = isinstance(graph.graph_inputs_original.get(node.name), ir.DonatedBuffer)
                value = _copy(value) if is_donated or node in self._written else value.detach()
                self._buffers[node] = node.name, value
            self._values[node] = value
        self._by_mark: dict[int, list[Stored]] = {}
        for stored in lowered.stored:
            self._by_mark.setdefault(stored.mark, []).append(stored)
        self._drawn = self._only_random()
        self._last_mark = {self._group(each): each.mark for each in sorted(lowered.stored, key=lambda each: each.mark)}
        self._inlined = {name for stored in lowered.stored for name in stored.inlined - {stored.node.name}}
        self._waiting: dict[object, list[Stored]] = {}
        self._readers = {node: len(node.users) for node in final.nodes}
        self._settled: set[fx.Node] = set()
        self._covered: set[str] = set()
        self._failed: set[str] = set()

    def _only_random(self) -> set[fx.Node]:
        """The nodes that come from random numbers and from no input. Their values are simply given."""
        drawn: set[fx.Node] = set()
        read: set[fx.Node] = set()
        for node in self._lowered.final.nodes:
            is_input = node.op == "placeholder" and isinstance(node.meta.get("val"), Tensor)
            if is_random(node):
                drawn.add(node)
            elif is_input or read.intersection(node.all_input_nodes):
                read |= {node} if not isinstance(node.meta.get("val"), torch.SymInt) else set()
            elif drawn.intersection(node.all_input_nodes):
                drawn.add(node)
        return drawn

    def _group(self, stored: Stored) -> object:
        return stored.node if stored.node in self._drawn else stored.group

    def at_mark(self, mark: int, variables: dict[str, Any]) -> None:
        with self._auditor.working():
            for node, name in self._lowered.inner.get(mark, ()):
                if isinstance(part := variables.get(name), Tensor):
                    self._inner.setdefault(node, {})[name] = _copy(part)
            named = [(each, variables.get(each.buffer.get_name())) for each in self._by_mark.get(mark, ())]
            here = [(each, tensor) for each, tensor in named if isinstance(tensor, Tensor)]
            # Of two buffers of one kernel in the same memory, the first has been overwritten.
            latest = {tensor.data_ptr(): each for each, tensor in here}
            for each, tensor in here:
                if latest[tensor.data_ptr()] is each or isinstance(each.buffer.layout, ir.NonOwningLayout):
                    self._keep(each, _copy(tensor))
            for group in [group for group in self._waiting if self._last_mark[group] <= mark]:
                self._judge_group(self._waiting.pop(group), mark)

    def _keep(self, stored: Stored, copy: Tensor) -> None:
        value, traced = copy, stored.node.meta["val"]
        if stored.view is not None:
            layout = stored.view.get_layout()
            try:
                size, stride, (offset,) = map(self._symbols.integers, (layout.size, layout.stride, [layout.offset]))
            except NotImplementedError:
                return
            value = copy.as_strided(size, stride, offset)
        if (value.dtype, value.dim()) == (traced.dtype, traced.dim()):
            self._values[stored.node], self._buffers[stored.node] = value, (stored.buffer.get_name(), copy)
            self._waiting.setdefault(self._group(stored), []).append(stored)

    def _judge_group(self, group: list[Stored], mark: int) -> None:
        group = [stored for stored in group if stored.node in self._values]
        nodes = [stored.node for stored in group]
        inlined = {name for stored in group for name in stored.inlined} | {node.name for node in nodes}
        if nodes:
            self._judge(nodes, [self._values[node] for node in nodes], inlined, mark)
        for node in nodes:
            if node.name not in self._inlined or node in self._drawn:
                self._settle(node)

    def _settle(self, node: fx.Node) -> None:
        """No later step needs what the node was made of."""
        pending = [node]
        while pending:
            if (node := pending.pop()) not in self._settled:
                self._settled.add(node)
                for source in node.all_input_nodes:
                    self._readers[source] -= 1
                    if not self._readers[source]:
                        for kept in (self._values, self._buffers, self._inner):
                            kept.pop(source, None)
                        pending.append(source)

    def _known(self, node: fx.Node) -> Any:
        """Its value if no operator is needed for that, or else None."""
        if node.op == "get_attr":
            return constant(self._lowered.graph.module, node)
        if isinstance(size := node.meta.get("val"), torch.SymInt) and node not in self._values:
            try:
                return self._symbols.integers([size.node.expr])[0]
            except NotImplementedError:
                return None
        return self._values.get(node)

    def _step(
        self, targets: Sequence[fx.Node], got: Sequence[Tensor], inlined: Collection[str]
    ) -> tuple[Step, list[fx.Node]]:
        """And the nodes that it computes."""
        given: dict[fx.Node, Any] = {}
        computed: set[fx.Node] = set()
        pending = list(targets)
        while pending:
            if (node := pending.pop()) in given or node in computed:
                continue
            is_again = (
                node.name in inlined and node.op == "call_function" and (node in targets or node not in self._drawn)
            )
            is_again &= not isinstance(node.meta.get("val"), torch.SymInt)
            if not is_again and (value := self._known(node)) is not None:
                given[node] = value
            else:
                computed.add(node)
                pending += node.all_input_nodes
        nodes = sorted(computed, key=self._order.__getitem__)

        def function(*inputs: Any) -> list[Tensor]:
            values = dict(zip(given, inputs, strict=True))
            for node in nodes:
                values[node] = evaluate(node, values, copies=True)
            return [values[target] for target in targets]

        return Step(function, list(given.values()), got, [f"the value {node.name}" for node in targets]), nodes

    def _judge(self, targets: Sequence[fx.Node], got: Sequence[Tensor], inlined: Collection[str], mark: int) -> None:
        step, nodes = self._step(targets, got, inlined)
        result = self._auditor.judge(step, self._place(targets[-1]) if inlined else None)
        (self._covered if result.verdict in _JUDGED else self._failed).update(node.name for node in nodes)
        wrong = targets[result.subject["position"] if result.subject else 0]
        describe = functools.cache(functools.partial(self._describe, wrong, nodes, result, inlined, mark))
        # Low precision can explain much in a long step that it cannot in any one of its nodes.
        is_loose = result.verdict in ("imprecise", "inconclusive")
        if result.verdict == "mismatch" or (is_loose and describe().result.verdict == "mismatch"):
            self._auditor.kernel_is_wrong(describe)

    def _describe(
        self, wrong: fx.Node, nodes: list[fx.Node], result: Result, inlined: Collection[str], mark: int
    ) -> WrongKernel:
        """If the loops are wrong as they were lowered, the first wrong node is at fault. If not, their code is."""
        culprit, blame = wrong, Blame("unknown", f"the lowering of {wrong.target}, or its code", "pytorch-compile")
        is_library = any(
            each.node is wrong and isinstance(each.buffer, ir.ExternKernel) for each in self._lowered.stored
        )
        for node, own in self._interpreted(nodes, inlined):
            if own.verdict == "mismatch":
                culprit, blame, result = node, _lowering(node), result if result.verdict == "mismatch" else own
                break
            if node is wrong and own.verdict in _JUDGED:
                detail = f"the code for {wrong.target}: the lowered loops are right when interpreted"
                blame = Blame("codegen", detail, "pytorch-compile")
        else:
            blame = _lowering(wrong) if is_library else blame
        launches = [each for each, names in self._lowered.launches.items() if each <= mark and culprit.name in names]
        name, code = self._lowered.kernel(launches[-1] if launches else mark)
        return WrongKernel(name, code, result, self._place(culprit), blame)

    def _interpreted(self, nodes: list[fx.Node], inlined: Collection[str]) -> Iterator[tuple[fx.Node, Result]]:
        """The result for each node as it was lowered, where its loops can be interpreted."""
        memory = PartialMemory(self._lowered.graph, (), keeps=False)
        memory.symbols = self._symbols.symbols
        memory.hold({name: tensor for node, (name, tensor) in self._buffers.items() if node not in nodes})
        for parts in self._inner.values():
            memory.hold(parts)
        for node in nodes:
            box, traced = self._lowered.boxes.get(node.name), node.meta.get("val")
            if isinstance(box, ir.IRNode) and isinstance(traced, Tensor):
                try:
                    with V.set_graph_handler(self._lowered.graph):
                        value = loops_of(memory, box).to(real(traced.device), traced.dtype)
                except OutOfBounds as error:
                    yield node, Result("", "", "", "mismatch", f"for the value {node.name}, {error}")
                except (NotImplementedError, RuntimeError, TypeError, KeyError):
                    continue
                else:
                    yield node, self._auditor.judge(self._step([node], [value], {*inlined, node.name})[0])

    def finish(self, outputs: Sequence[Any]) -> None:
        """What the graph returns and writes is judged as it is now, since a later kernel may have spoilt it."""
        final, last = self._lowered.final, len(self._lowered.marks)
        with self._auditor.working():
            returned: Any = final.output_node().args[0]
            for node, tensor in zip(returned, outputs, strict=True):
                if (
                    isinstance(node, fx.Node)
                    and isinstance(tensor, Tensor)
                    and [*base_of(node)][-1].op == "call_function"
                ):
                    self._judge([node], [tensor.detach()], (), last)
            for node in final.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
                if (tensor := self._targets.get(node.all_input_nodes[0])) is not None:
                    self._judge([node], [tensor.detach()], {node.name}, last)
            failed, launches = self._failed - self._covered, self._lowered.launches.values()
            # A kernel that only copies to an output or an input has none of the graph's calls, and was seen just now.
            calls = {node.name for node in final.nodes if node.op == "call_function"}
            judged = sum(
                not names & failed and bool(names & self._covered or not (names & calls or failed))
                for names in launches
            )
            self._auditor.kernels_ran(judged, len(launches) - judged)
