"""Which lane of which node takes a case, and what becomes of the case when the node is lost."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from difftest.errors import UsageError
from difftest.runner.cluster.agent import Agent, Batch
from difftest.runner.cluster.connection import AgentCall, Machine, NodeLost

# A node's processes do not all die at once, so its last answer may blame a backend for the node's own end.
GRACE = 2.0


@dataclass(eq=False)
class Node:
    """One life of an agent."""

    machine: Machine
    call: AgentCall
    lanes: int = 0
    busy: set[int] = field(default_factory=set)
    claimed: bool = False
    """A case has the node to itself, or is waiting to."""


class KillsNodes(Exception):
    """Two nodes were lost under the case, and on the second it ran alone."""


class Placement:
    def __init__(
        self, nodes: Sequence[Node], revive: Callable[[Node], Node | None], tell: Callable[[str], None]
    ) -> None:
        """`revive` gives a lost node's successor, if its machine can have one. It may take long."""
        self._nodes, self._revive, self._tell = list(nodes), revive, tell
        self._reviving = 0
        self._changed = threading.Condition()

    def run(self, *args: Any) -> list[Batch]:
        """Have some lane run a case. `args` are those of `Agent.run`, after the lane's number."""
        lost: list[str] = []
        while len(lost) < 2:
            with self._seat(alone=bool(lost)) as (node, number):
                began = False
                try:
                    if lost:
                        node.call(Agent.ping)  # a node that is dead already says nothing against this case
                    began = True
                    batches = node.call(Agent.run, number, *args)
                    if _suggests_dying(batches):
                        time.sleep(GRACE)
                        node.call(Agent.ping)
                    return batches
                except NodeLost:
                    self._lose(node)
                    lost += [node.machine.name] * began
        raise KillsNodes(f"the node {lost[0]} was lost while it ran this case, and then {lost[1]} with it alone")

    @contextmanager
    def _seat(self, alone: bool) -> Iterator[tuple[Node, int]]:
        with self._changed:
            while (node := self._vacancy(alone)) is None:
                if not self._nodes and not self._reviving:
                    raise UsageError("every node was lost. The results so far are stored: resume with the same --out")
                self._changed.wait()
            if alone:
                node.claimed = True
                self._changed.wait_for(lambda: not node.busy)
            number = min(set(range(node.lanes)) - node.busy)
            node.busy.add(number)
        try:
            yield node, number
        finally:
            with self._changed:
                node.busy.remove(number)
                if alone:
                    node.claimed = False
                self._changed.notify_all()

    def _vacancy(self, alone: bool) -> Node | None:
        open_ = (n for n in self._nodes if not n.claimed and (alone or len(n.busy) < n.lanes))
        return min(open_, key=lambda node: len(node.busy) / node.lanes, default=None)

    def _lose(self, node: Node) -> None:
        with self._changed:
            if node not in self._nodes:
                return
            self._nodes.remove(node)
            self._reviving += 1
        self._tell(f"lost the node {node.machine.name}: its cases will be run again")
        threading.Thread(target=self._replace, args=(node,), daemon=True).start()

    def _replace(self, node: Node) -> None:
        successor = None
        try:
            if successor := self._revive(node):
                self._tell(f"the node {node.machine.name} is back")
        finally:
            with self._changed:
                self._nodes += [successor] if successor else []
                self._reviving -= 1
                self._changed.notify_all()


def _suggests_dying(batches: Sequence[Batch]) -> bool:
    results = (result for results, _ in batches for result in results)
    return any(result.verdict in ("crash", "timeout") or result.transient for result in results)
