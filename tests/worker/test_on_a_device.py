"""A case that is drawn, shared, timed and triaged on a device. The second device stands in for a GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import second_device
import torch
from second_device import DEVICE

from difftest.backend import Executable, Target
from difftest.inputs import Draw
from difftest.program import parse_program
from difftest.results.outcomes import NoRoom, Poisoned
from difftest.settings import Settings
from difftest.triage.probe import Probe
from difftest.worker.baseline import Baseline
from difftest.worker.harness import Harness
from difftest.worker.service import Service
from difftest.worker.sharing import receive
from difftest_backends.eager import Eager

SQUARE = "T([300, 300], f32)"
BACKWARD = parse_program(f"g = {SQUARE}\ny = {SQUARE}\nr = aten._softmax_backward_data.default(g, y, 1, f32)\nreturn r")
TRAINED = replace(parse_program(f"x = {SQUARE}\nr = aten.sin.default(x)\nreturn r"), mode="train")


class Zeros(Eager):
    def compile(self, program, inputs):
        right = super().compile(program, inputs)
        return Executable(lambda tensors: [torch.zeros_like(output) for output in right.run(tensors)])


def _services(*backends):
    harness = Harness(Settings(threads=1, full_size=True, resize=False), DEVICE, lambda _: None)
    return Baseline(Eager(Target(DEVICE)), harness), *(Service(kind(Target(DEVICE)), harness) for kind in backends)


def _checked(program, path):
    eager, right, wrong = _services(Eager, Zeros)
    assert eager.run_eager(program, ("normal", 0), False) is None
    eager.expect(program, ("normal", 0), path, False, "host")
    (call,) = receive(path)[0].calls
    assert {t.device.type for t in (*call.tensors, *call.eager.outputs, call.reference.outputs[0].value)} == {DEVICE}
    assert right.time(program, against_eager=True).speedup
    return [(outcome.verdict, outcome.shared_through) for outcome in (s.check(program, path) for s in (right, wrong))]


@pytest.mark.parametrize("program", [BACKWARD, TRAINED], ids=["saved tensors", "cotangents"])
def test_a_draw_stays_on_the_device(program, tmp_path):
    assert second_device.run(_checked, program, tmp_path / "draw") == [("match", "host"), ("mismatch", "host")]


def _drawn_twice(path):
    (eager,) = _services()
    eager.run_eager(BACKWARD, ("special", 3), False)
    eager.expect(BACKWARD, ("special", 3), path, False, "host")
    drawn = receive(path)[0]
    lane = SimpleNamespace(device=DEVICE, draw_file=path, call=lambda _, request: request.answer(eager))
    again, other = (Probe(lane, "eager").draw(BACKWARD, 0, w)[0] for w in (drawn.which, Draw("normal", "ordinary")))
    return [
        all(torch.equal(a.cpu(), b) for a, b in zip(drawn.calls[0].tensors, t, strict=True)) for t in (again, other)
    ]


def test_triage_gets_the_bits_that_the_run_had(tmp_path):
    assert second_device.run(_drawn_twice, tmp_path / "draw") == [True, False]


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), NoRoom),
        (RuntimeError("CUDA error: out of memory"), NoRoom),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), Poisoned),
        (RuntimeError("a slip of ours"), RuntimeError),
    ],
)
def test_a_device_that_fails_in_our_own_work_is_no_fault_of_difftest(error, told):
    with pytest.raises(told), Harness(Settings(), "cpu", lambda _: None).request():
        raise error
