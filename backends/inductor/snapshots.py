"""Telling whether a pass has changed a graph, without printing it or asking anything of its symbolic sizes."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx


def _parts(graph: fx.Graph) -> Iterator[Any]:
    """A node's arguments are immutable, so holding on to them keeps what they were."""
    for node in graph.nodes:
        # The partitioner reads `recompute`. The rest of a node's meta follows from the graph, or is bookkeeping.
        yield from (node, node.op, node.target, node.args, node.kwargs, node.meta.get("recompute"))
        if node.op == "get_attr" and graph.owning_module is not None:
            held = operator.attrgetter(node.target)(graph.owning_module)
            if isinstance(held, fx.GraphModule):
                yield from _parts(held.graph)
            elif isinstance(held, Tensor):
                yield from (held, None if held.is_inference() else held._version)


def _described(parts: list[Any]) -> list[Any]:
    """Nodes go by their places, so that one which is replaced by its like makes no difference."""
    places = {part: place for place, part in enumerate(parts) if isinstance(part, fx.Node)}

    def leaf(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return f"%{places.get(value)}"
        return f"@{id(value)}" if isinstance(value, Tensor) or callable(value) else value

    return [repr(fx.node.map_aggregate(part, leaf)) for part in parts]


def snapshot(graph: fx.Graph) -> Callable[[fx.Graph], bool]:
    """A function that says whether a graph differs from what this one is now."""
    before = list(_parts(graph))

    def differs(later: fx.Graph) -> bool:
        after = list(_parts(later))
        if len(after) != len(before):
            return True
        return not all(map(operator.is_, before, after)) and _described(before) != _described(after)

    return differs
