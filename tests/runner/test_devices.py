"""What a lane does on a GPU. Draws are shared between real workers on the CPU, and the GPU's memory is a stand-in."""

import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from difftest.processes.nursery import Nursery
from difftest.program import parse_program
from difftest.runner.draws import Draws
from difftest.runner.gpus import GpuMemory
from difftest.runner.limits import Memory, Quiet, Short
from difftest.runner.pool import Pool
from difftest.settings import BackendSpec, Settings
from difftest.worker.requests import Check
from difftest.worker.sharing import NotShared, Sharer, receive

PROGRAM = parse_program("x = T([300, 300], f32)\nr = aten.neg.default(x)\nreturn r")
OTHER = BackendSpec("compile", argument="eager")
# In its worker alone, the profiler watches the CPU's operators in place of a GPU's kernels.
SETUP = """
import torch
from difftest.worker import device_timing, timing

one = torch.ones(1)
device_timing.GPU = device_timing.Profiler("cpu", one.sign_, "aten::sign_")
timing.cache_flusher = lambda device: one.sum
"""


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    (setup := tmp_path_factory.mktemp("setup") / "profiled.py").write_text(SETUP)
    specs = [BackendSpec("eager"), replace(OTHER, setup=(str(setup),))]
    with Pool(specs, Settings(device="cpu", values=("normal",))) as pool:
        pool.start()
        yield pool


@pytest.fixture
def lane(pool, monkeypatch):
    monkeypatch.setattr(pool.lane(0), "ways", {"gpu": 0, "host": 0})
    return pool.lane(0)


def verdicts(lane):
    return {outcome.verdict for outcome in Draws(lane, PROGRAM).run(("normal", 0), [OTHER.label]).values()}


def test_a_draws_tensors_are_not_written_to_disk(lane):
    assert verdicts(lane) == {"match"} and lane.ways == {"gpu": 0, "host": 0}
    assert lane.draw_file.stat().st_size < 20_000


def test_a_draw_is_made_again_if_eager_dies_before_it_is_read(lane, monkeypatch):
    call, victims = lane.call, [lane.workers["eager"]]

    def killing(label, request):
        if isinstance(request, Check) and victims:
            process = victims.pop()._process
            os.kill(process.pid, signal.SIGKILL)
            process.wait()
        return call(label, request)

    monkeypatch.setattr(lane, "call", killing)
    assert verdicts(lane) == {"match"} and lane.ways == {"gpu": 1, "host": 0}
    assert verdicts(lane) == {"match"} and lane.ways == {"gpu": 0, "host": 0}


def test_a_file_serves_once_the_other_ways_have_failed_often(lane):
    lane.ways |= {"gpu": 3, "host": 3}
    assert verdicts(lane) == {"match"} and lane.draw_file.stat().st_size > 300 * 300 * 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="eager's profiler would work")
def test_device_times_reach_the_results_and_a_profiler_that_fails_costs_only_them(lane, monkeypatch):
    monkeypatch.setattr(lane, "device", "cuda")
    results = []
    lane.run("case", PROGRAM, (), lambda found, _: results.extend(found))
    assert [(result.verdict, result.speedup > 0) for result in results] == [("match", True)] * 2
    failed, profiled = results
    assert failed.kernel_speedup is None
    assert profiled.kernel_speedup == profiled.eager_device_time_us / profiled.device_time_us


def test_a_reader_has_its_own_copy_and_notices_damage(tmp_path):
    sharer, path, base = Sharer(), tmp_path / "draw", torch.arange(6.0)
    sharer.share([base[1::2], base.view(torch.int32), torch.empty(0)], path, "host")
    (view, whole, _), way = receive(path)
    assert (way, view.tolist(), view.stride()) == ("host", [1, 3, 5], (2,))
    whole.zero_()
    assert not view.any() and receive(path)[0][0].tolist() == [1, 3, 5]
    sharer._block[0] += 1
    with pytest.raises(NotShared, match="changed"):
        receive(path)
    descriptors = psutil.Process().num_fds()
    sharer.release()
    assert psutil.Process().num_fds() == descriptors - 1


def test_a_draw_that_would_crowd_the_device_goes_through_a_file(tmp_path):
    Sharer().share(torch.ones(1000), tmp_path / "draw", "gpu", room=8000)
    assert receive(tmp_path / "draw")[1] == "file"


def test_shared_memory_that_a_worker_leaves_is_removed(tmp_path):
    nursery = Nursery()
    counters, other = Path("/dev/shm", nursery.scratch.name), tmp_path / "other"
    for path in (counters, other):
        path.touch()
        (nursery.scratch / path.name).symlink_to(path)
    nursery.close()
    assert other.exists() and not counters.exists()


class Holder:
    """A worker on a card of 100 bytes."""

    def __init__(self, card, held):
        self.card, self.held = card, held
        card.append(self)

    def call(self, request):
        return 100 - sum(holder.held for holder in self.card), 100

    def stop(self):
        self.held = 0


def gpu(*held, foreign=0):
    card, memory = [], GpuMemory(100, Memory(1000), Quiet())
    Holder(card, foreign)
    memory.workers += [Holder(card, amount) for amount in held]
    return memory, {"eager": memory.workers[0]}


@pytest.mark.parametrize(("need", "left"), [(25, [5, 60, 10]), (80, [5, 0, 10]), (90, [5, 0, 0])])
def test_the_workers_that_hold_most_are_replaced_until_a_case_fits(need, left):
    memory, workers = gpu(5, 60, 10)
    with memory.admit(need, workers):
        assert [worker.held for worker in memory.workers] == left


def test_a_case_is_refused_if_another_program_has_the_memory():
    memory, workers = gpu(5, 20, foreign=50)
    with pytest.raises(Short) as raised, memory.admit(60, workers):
        pass
    assert raised.value.free == 50
    with memory.admit(50, workers):
        pass


def test_no_worker_is_replaced_under_another_lanes_case():
    memory, workers = gpu(5, 60)

    def large():
        with memory.admit(50, workers):
            pass

    with memory.admit(10, workers):
        thread = threading.Thread(target=large)
        thread.start()
        thread.join(0.2)
        assert memory.workers[1].held == 60
    thread.join()
    assert memory.workers[1].held == 0
