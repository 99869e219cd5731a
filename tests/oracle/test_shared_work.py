"""What judging eager has worked out saves the other backends time, and changes no outcome."""

from dataclasses import replace

import pytest
import torch

from difftest.oracle.arithmetic import Arithmetic
from difftest.oracle.judge import judge
from difftest.oracle.reference import again
from difftest.worker.tensor_files import load, save

PROGRAMS = {
    "two outputs": "x = T([64], f32); s = aten.sin.default(x); r = aten.exp.default(x); return s, r",
    "a write": "x = T([64], f32); r = aten.neg.default(x); aten.exp_.default(x); return r",
    "indices": "x = T([64], f32); v, r = aten.topk.default(x, 5); return v, r",
}


@pytest.mark.parametrize("text", PROGRAMS.values(), ids=PROGRAMS)
def test_only_eagers_very_bits_get_its_measure(bench, text):
    case = bench(text)
    eager, reference = case.run(), case.reference
    ulp = judge(eager, reference).ref_max_ulp
    same = judge(case.run(), reference, eager, eager_ulp=ulp)
    assert same.verdict == "match" and same == judge(case.run(), reference, eager)
    for position in range(len(eager.outputs) + len(eager.inputs)):
        seen = case.run()
        [*seen.outputs, *seen.inputs][position][-1] += 1
        wrong = judge(seen, reference, eager, eager_ulp=ulp)
        assert wrong.verdict == "mismatch" and wrong == judge(seen, reference, eager)


def test_a_looser_reference_travels_with_its_draw(bench, tmp_path):
    reference = bench("x = T([8, 64], f16); r = aten.sum.dim_IntList(x, [1]); return r").reference
    again(reference, "cpu", Arithmetic.NARROW)
    save(reference, tmp_path / "draw")
    loaded = load(tmp_path / "draw")
    (kept,) = loaded.looser.values()
    assert again(loaded, "cpu", Arithmetic.NARROW) is kept
    fresh = again(replace(loaded), "cpu", Arithmetic.NARROW)
    assert fresh is not kept and torch.equal(fresh.outputs[0].bound, kept.outputs[0].bound)
