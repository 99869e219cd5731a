from lab import check

from difftest.backend import Target
from difftest.registry import choose_backends
from difftest_backends.aoti import Aoti


def test_a_program_with_a_constant_and_a_write_is_packaged_and_right():
    text = (
        "x = T([5, 8], f32)\nw = T([8], f32, constant=True)\nr = aten.mul.Tensor(x, w)\naten.relu_.default(x)\nreturn r"
    )
    outcome = check(Aoti(Target()), text)
    assert (outcome.verdict, outcome.executed_as) == ("match", "generated"), outcome.reason


def test_it_runs_only_when_named():
    assert "aoti" not in [spec.name for spec in choose_backends(None)]
    assert [spec.name for spec in choose_backends("aoti")] == ["eager", "aoti"]
