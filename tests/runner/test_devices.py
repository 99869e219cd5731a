"""What a lane does on a GPU. Draws are shared between real workers on the CPU, and the GPU's memory is a stand-in."""

import os
import signal
import threading

import psutil
import pytest
import torch

from difftest.processes.janitor import LEFTOVER
from difftest.processes.nursery import Nursery
from difftest.program import parse_program
from difftest.runner.draws import Draws
from difftest.runner.gpus import GpuMemory
from difftest.runner.limits import Memory, Quiet, Short
from difftest.runner.pool import Pool
from difftest.settings import BackendSpec, Settings
from difftest.worker import device_timing, timing
from difftest.worker.requests import Check
from difftest.worker.sharing import NotShared, Sharer, receive

PROGRAM = parse_program("x = T([300, 300], f32)\nr = aten.neg.default(x)\nreturn r")
OTHER = BackendSpec("compile", argument="eager")


@pytest.fixture(scope="module")
def pool():
    with Pool([BackendSpec("eager"), OTHER], Settings(device="cpu", values=("normal",))) as pool:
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


@pytest.mark.skipif(torch.cuda.is_available(), reason="the profiler would work")
def test_a_profiler_that_fails_costs_only_the_devices_times(lane, monkeypatch):
    monkeypatch.setattr(lane, "device", "cuda")
    results = []
    lane.run("case", PROGRAM, (), lambda found, _: results.extend(found))
    assert [(r.verdict, r.speedup > 0, r.kernel_speedup) for r in results] == [("match", True, None)] * 2


def test_device_times_reach_the_results(monkeypatch):
    """The profiler watches the CPU's operators in place of a GPU's kernels."""
    one = torch.ones(1)
    monkeypatch.setattr(device_timing, "GPU", device_timing.Profiler("cpu", one.sign_, "aten::sign_"))
    monkeypatch.setattr(timing, "cache_flusher", lambda _: one.sum)
    results = []
    with Pool([BackendSpec("eager")], Settings(device="cpu", values=("normal",), in_process=True)) as pool:
        pool.start()
        pool.lane(0).device = "cuda"
        pool.lane(0).run("case", PROGRAM, (), lambda found, _: results.extend(found))
    (result,) = results
    assert result.kernel_speedup == result.eager_device_time_us / result.device_time_us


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


def test_a_file_that_a_worker_leaves_elsewhere_is_removed(tmp_path):
    nursery, counters = Nursery(), tmp_path / "counters"
    counters.touch()
    (nursery.scratch / f"counters{LEFTOVER}").symlink_to(counters)
    nursery.close()
    assert not counters.exists()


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
