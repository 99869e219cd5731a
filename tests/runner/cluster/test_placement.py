"""Which GPU or node gets what. The GPUs and nodes here are stand-ins."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from difftest.errors import UsageError
from difftest.results import Result
from difftest.results.hello import Hello
from difftest.runner import gpus, pool
from difftest.runner.cluster import placement
from difftest.runner.cluster.agent import Agent, Offer
from difftest.runner.cluster.connection import Machine, NodeLost
from difftest.runner.cluster.placement import KillsNodes, Node, Placement
from difftest.runner.cluster.pool import require_alike, usable
from difftest.runner.cluster.uploads import pack
from difftest.settings import BackendSpec, Settings

TWO = "GPU 0: A100 (UUID: GPU-a)\nGPU 1: A100 (UUID: GPU-b)\n"
SPLIT = TWO + "  MIG 3g.20gb Device 0: (UUID: MIG-c)\n  MIG 3g.20gb Device 1: (UUID: MIG-d)\n"


@pytest.mark.parametrize(
    ("variable", "listing", "expected"),
    [
        (None, "", []),
        (None, TWO, ["0", "1"]),
        (None, SPLIT, ["GPU-a", "MIG-c", "MIG-d"]),
        ("", TWO, []),
        ("3, 1", TWO, ["3", "1"]),
        ("GPU-b,-1,0", TWO, ["GPU-b"]),
    ],
)
def test_visible_gpus(monkeypatch, variable, listing, expected):
    monkeypatch.setattr(gpus, "_listing", lambda: listing)
    monkeypatch.delenv(gpus.VISIBLE, raising=False)
    if variable is not None:
        monkeypatch.setenv(gpus.VISIBLE, variable)
    assert gpus.visible_gpus() == expected


class GpuWorker:
    def __init__(self, spec, settings, nursery, environment):
        self.spec, self.gpu = spec, environment[gpus.VISIBLE]

    def start(self):
        return Hello("cuda", "T400" if self.gpu == "7" else "A100")

    def call(self, *request):
        return 2**20, 2**20

    def stop(self):
        pass


def test_each_gpu_has_its_own_workers_memory_and_quiet(monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE, "5,7,2")
    monkeypatch.setattr(pool, "ProcessWorker", GpuWorker)
    with pool.Pool([BackendSpec("eager"), BackendSpec("xla")], Settings()) as workers:
        workers.start()
        assert workers.spread() == ["left out GPU 7: it is T400, and the first is A100"]
        assert workers.default_jobs(1000) == 2
        lanes = [workers.lane(number) for number in range(3)]
    assert [[worker.gpu for worker in lane.workers.values()] for lane in lanes] == [["5"] * 2, ["2"] * 2, ["5"] * 2]
    assert len({id(worker) for lane in lanes for worker in lane.workers.values()}) == 6
    first, second, third = lanes
    assert first.quiet is third.quiet is not second.quiet and first.memory is third.memory is not second.memory
    with first.memory.reserve(2**20), second.memory.reserve(2**20):
        assert first.memory.capacity == 2**20


def test_a_cluster_with_gpus_runs_on_them_unless_told_otherwise():
    head, big = Machine("a", "head", 4, 0), Machine("b", "big", 32, 8)
    assert usable([head, big], "auto") == ("cuda", [big])
    assert usable([head, big], "cpu") == ("cpu", [head, Machine("b", "big", 32, 0)])
    with pytest.raises(UsageError, match="free GPU"):
        usable([head], "cuda")


def test_nodes_that_differ_are_refused_by_name():
    old, new = (Offer({"eager": Hello(versions={"torch": version})}) for version in ("2.11", "2.13"))
    require_alike({"a": new, "b": new})
    with pytest.raises(UsageError) as raised:
        require_alike({"odd": old, "a": new, "b": new, "stale": Offer(problem="its difftest build is 0")})
    assert str(raised.value).splitlines()[1:] == [
        "  stale: its difftest build is 0",
        '  odd: from a, it differs in eager.torch ("2.13", then "2.11")',
    ]


def test_a_backends_module_travels_with_what_it_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    for name, text in {"mine.py": "import os, parts.a", "parts/a.py": "import mine", "unrelated.py": ""}.items():
        (tmp_path / name).write_text(text)
    assert sorted(pack(BackendSpec("compile", argument="mine:backend")).files) == ["mine.py", "parts/a.py"]


class Mortal:
    """Two lanes. The case `fatal` kills it. With `together`, it does so under a second case."""

    def __init__(self, name, together=None):
        self.dead, self.together = threading.Event(), together
        self.node = Node(Machine(name, name, 2, 0), self.call, lanes=2)

    def call(self, method, number=None, case=None):
        if self.together and method is Agent.run:
            self.together.wait(60)
            if case != "fatal":
                self.dead.wait(60)
        if case == "fatal":
            self.dead.set()
        if self.dead.is_set():
            raise NodeLost
        if case == "crashes":
            return [([Result(case, "xla", "normal", "crash")], {})]
        return [([Result(case, "xla", "normal", "match")], {})]


def test_a_case_that_kills_nodes_is_given_up_and_its_neighbour_is_not():
    first, successors = Mortal("first", threading.Barrier(2)), []

    def revive(_):
        successors.append(Mortal("next"))
        return successors[-1].node

    nodes = Placement([first.node], revive, lambda _: None)
    with ThreadPoolExecutor(2) as threads:
        fatal, innocent = (threads.submit(nodes.run, case) for case in ("fatal", "innocent"))
        assert isinstance(fatal.exception(60), KillsNodes)
        assert innocent.result(60)[0][0][0].verdict == "match"
    assert sum(mortal.dead.is_set() for mortal in successors) == 1


def test_a_crash_counts_only_if_its_node_lives_on(monkeypatch):
    dying = Mortal("dying")
    monkeypatch.setattr(placement, "GRACE", 0)
    assert Placement([dying.node], lambda _: None, print).run("crashes")[0][0][0].verdict == "crash"
    dying.node.call = lambda method, *args: dying.call(method, *args or (0, "fatal"))
    with pytest.raises(UsageError, match="every node was lost"):
        Placement([dying.node], lambda _: None, print).run("crashes")
