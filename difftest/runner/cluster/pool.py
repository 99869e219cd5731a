"""A pool whose lanes are on the nodes of a cluster."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from difftest.cache.installation import build
from difftest.errors import UsageError
from difftest.processes.nursery import Stopped
from difftest.program import Program
from difftest.program.models import Compilable
from difftest.results import Result
from difftest.results.hello import Hello
from difftest.results.outcomes import InternalFault
from difftest.results.verdicts import LOST_NODES
from difftest.runner.cluster.agent import Agent, Batch, Offer
from difftest.runner.cluster.connection import Connection, Machine, NodeLost
from difftest.runner.cluster.placement import KillsNodes, Node, Placement
from difftest.runner.cluster.uploads import pack, values_of
from difftest.runner.lane import Sink
from difftest.runner.pool import Pool
from difftest.runner.threads import Feed, in_threads
from difftest.settings import EAGER, BackendSpec, Settings
from difftest.store.database import differences
from difftest.store.merging import joined

_SECONDS_TO_PLACE = 120.0
_MOST_REVIVALS = 10


def usable(machines: Sequence[Machine], device: str) -> tuple[str, list[Machine]]:
    """The run's device, and the machines that have one free, with only the resources that the run needs."""
    if device == "auto":
        device = "cuda" if any(machine.gpus for machine in machines) else "cpu"
    if device == "cuda":
        chosen = [machine for machine in machines if machine.gpus]
    else:
        chosen = [replace(machine, gpus=0) for machine in machines if machine.cores]
    if not chosen:
        raise UsageError(f"no node of the Ray cluster has a free {'GPU' if device == 'cuda' else 'CPU'}")
    return device, chosen


def _libraries(offer: Offer) -> dict[str, dict[str, str]]:
    return {label: hello.versions for label, hello in offer.hellos.items()}


def require_alike(offers: Mapping[str, Offer]) -> None:
    """Raise `UsageError`, with their names, if some nodes cannot run or have other libraries than most."""
    problems = [f"{name}: {offer.problem}" for name, offer in offers.items() if offer.problem]
    found = {name: _libraries(offer) for name, offer in offers.items() if not offer.problem}
    usual = max(found, key=lambda name: list(found.values()).count(found[name]), default="")
    for name, libraries in found.items():
        if changed := differences(found[usual], libraries):
            problems.append(f"{name}: from {usual}, it differs in {'; '.join(changed)}")
    if problems:
        raise UsageError("\n  ".join(["these nodes are refused:", *problems]))


def _together(hellos: Sequence[Hello]) -> Hello:
    """One backend's greeting for all the nodes, in whatever order they come."""
    settings = {
        key: value if len(seen := {str(hello.settings.get(key)) for hello in hellos}) == 1 else joined(seen)
        for key, value in hellos[0].settings.items()
    }
    return replace(hellos[0], hardware=joined(hello.hardware for hello in hellos), settings=settings)


class ClusterPool(Pool):
    """Its own workers only check and generate programs, on the CPU. So this machine needs no GPU and no compiler."""

    def __init__(
        self,
        specs: Sequence[BackendSpec],
        settings: Settings,
        connection: Connection,
        machines: Sequence[Machine],
        jobs: int | None,
        tell: Callable[[str], None],
    ) -> None:
        self._uploads = [pack(spec) for spec in specs]
        super().__init__([BackendSpec(EAGER)], replace(settings, device="cpu"))
        self.settings = settings
        self._connection, self._machines, self._jobs, self._tell = connection, machines, jobs or 0, tell
        self._build = build()
        self._offers: dict[Node, Offer] = {}
        self._revivals: Counter[str] = Counter()

    def close(self) -> None:
        super().close()
        self._connection.close()

    def _enlist(self, machine: Machine) -> tuple[Node, Offer]:
        connection = self._connection
        actor = connection.place(machine, max(machine.cores, machine.gpus, self._jobs) + 2)
        node = Node(machine, functools.partial(connection.call, actor))
        try:
            if (theirs := node.call(Agent.build, timeout=_SECONDS_TO_PLACE)) != self._build:
                offer = Offer(problem=f"its difftest build is {theirs}, and this one is {self._build}")
            else:
                offer = node.call(Agent.start, self._uploads, self.settings, machine.cores)
        except InternalFault as fault:
            offer = Offer(problem=f"difftest does not start there: {fault.last_line}")
        except NodeLost:
            connection.dismiss(actor)
            raise
        if offer.problem:
            connection.dismiss(actor)
        return node, offer

    def start_early(self) -> None:
        """Its backends start on the nodes."""

    def start(self) -> None:
        """Raise `UsageError` unless every node that answers can run every backend, with the same libraries."""
        self._first[EAGER].stop()
        threads = ThreadPoolExecutor(len(self._machines))
        try:
            for machine, future in [(machine, threads.submit(self._enlist, machine)) for machine in self._machines]:
                try:
                    node, offer = future.result()
                    self._offers[node] = offer
                except NodeLost as lost:
                    self._tell(f"left out the node {machine.name}: {lost}")
        finally:
            threads.shutdown(wait=False)
        if not self._offers:
            raise UsageError("no node of the Ray cluster could be started")
        require_alike({node.machine.name: offer for node, offer in self._offers.items()})
        offers = list(self._offers.values())
        self.left_out = offers[0].left_out
        self.hellos = {label: _together([offer.hellos[label] for offer in offers]) for label in offers[0].hellos}

    def spread(self) -> list[str]:
        """Each node has spread over its own GPUs."""
        return [f"{node.machine.name}: {note}" for node, offer in self._offers.items() for note in offer.notes]

    def default_jobs(self, cases: int) -> int:
        return sum(offer.lanes for offer in self._offers.values())

    def _revive(self, lost: Node) -> Node | None:
        """Ray may have ended only the agent, as it does when memory runs short."""
        self._revivals[lost.machine.id] += 1
        if self._revivals[lost.machine.id] <= _MOST_REVIVALS:
            with contextlib.suppress(NodeLost, Stopped):
                node, offer = self._enlist(lost.machine)
                if _libraries(offer) == {label: hello.versions for label, hello in self.hellos.items()}:
                    node.lanes = lost.lanes
                    return node
        return None

    def run(
        self,
        cases: Iterable[tuple[str, Compilable]],
        sink: Sink,
        jobs: int = 1,
        done: Collection[tuple[str, str, str]] = (),
        deadline: float | None = None,
    ) -> None:
        # Every node gets a lane, so that it can stand in for a lost one. The rest go by the nodes' sizes.
        for node in self._offers:
            node.lanes = 1
        for _ in range(jobs - len(self._offers)):
            min(self._offers, key=lambda node: node.lanes / self._offers[node].lanes).lanes += 1
        placement = Placement(list(self._offers), self._revive, self._tell)
        pending = Feed(cases, deadline)

        # A thread keeps its case until some lane has run it: a fuzzer's other threads may be waiting for the verdicts.
        def feed() -> None:
            for case, program in pending:
                assert isinstance(program, Program), "a model's file is not sent to other machines"
                for results, code in self._run_case(placement, case, program, done):
                    sink(results, code)

        in_threads([feed] * jobs, deadline, self.close)

    def _run_case(
        self, placement: Placement, case: str, program: Program, done: Collection[tuple[str, str, str]]
    ) -> list[Batch]:
        settings = self.settings
        keys = list(itertools.product([case], self.hellos, settings.values))
        try:
            return placement.run(case, program, values_of(program), {key for key in keys if key in done})
        except KillsNodes as error:
            self._tell(f"gave up on the case {case}: {error}")
            lost = Result(case, EAGER, "", "skipped", str(error), LOST_NODES, device=settings.device, mode=program.mode)
            lost = replace(lost, dtype=settings.dtype, seed=settings.seed, threads=settings.threads)
            return [([replace(lost, backend=key[1], values=key[2]) for key in keys if key not in done], {})]
