"""The bundled synthetic rows, through the input rules and the oracle, with eager as the backend."""

import pytest
import torch

from difftest.aten import execute
from difftest.inputs import NotRunnable, copy_of, draw, draws, prepare, validate
from difftest.oracle.expected import Observation
from difftest.oracle.judge import judge, weaknesses
from difftest.oracle.reference import reference
from difftest.sources import load

CASES = [case for case in load(["bundled"]).cases if case.synthetic]
CONSTANT = ("fill_", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros")


def observed(program, inputs):
    own = [copy_of(tensor) for tensor in inputs]
    names = execute(program, own, "cpu")
    return Observation([names[name] for name in program.outputs], own)


def onednn_breaks_gelu(x):
    """In torch 2.13 with AVX-512, it is NaN at inf and overflows just below (pytorch/pytorch#185770)."""
    got = torch.nn.functional.gelu(x)
    return ((x > 0) & (got.isnan() | (got.isinf() & x.isfinite()))).any()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_eager_is_right_and_its_result_is_worth_comparing(op):
    name = op.split(".")[1]
    rows = [case.program for case in CASES if case.op == op]
    if "cudnn" in name:
        with pytest.raises(NotRunnable, match="needs CUDA"):
            prepare(rows[0], "cpu")
        return
    # Eager's f16 grid sampler can crash on the CPU.
    trials = [(row, "f32" if "grid_sampler" in name else None, "normal") for row in rows] + [
        (rows[0], "f32", "special")
    ]
    for row, dtype, profile in trials:
        validate(row)
        program = prepare(row, "cpu", dtype).dense().program
        for which in draws(program, profile):
            inputs = draw(program, 0, which)
            seen = observed(program, inputs)
            expected = reference(program, inputs, "cpu", [output.dtype for output in seen.outputs])
            found = judge(seen, expected)
            if name == "gelu" and onednn_breaks_gelu(inputs[0]):
                assert found.verdict == "mismatch"
                continue
            assert found.verdict in ("match", "imprecise"), (which, found.reason)
            if profile == "normal" and name not in CONSTANT and seen.outputs[0].numel():
                assert not weaknesses(expected)
                assert not any(output.numel() and torch.isnan(output).all() for output in seen.outputs)
