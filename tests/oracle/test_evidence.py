import pytest
import torch

from difftest.oracle.expected import Observation
from difftest.oracle.judge.evidence import evidence


@pytest.mark.parametrize(
    ("calls", "got", "aspect", "expected"),
    [
        ("r = aten.neg.default(x)", [0.0, -100.0], "zeros", ["-0.0"]),
        ("e = aten.exp.default(x); r = aten.neg.default(e)", [-1.0, 7.0], "values", [-torch.inf]),
    ],
)
def test_what_only_an_exemption_narrows_has_evidence(bench, calls, got, aspect, expected):
    case = bench(f"x = T([2], f32, values=[0, 100]); {calls}; return r")
    found = evidence(Observation([torch.tensor(got)], case.inputs), case.reference, None)
    assert (found.aspect, found.expected) == (aspect, expected)
