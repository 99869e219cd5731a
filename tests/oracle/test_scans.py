"""The oracle's quick searches give just what passes over whole tensors give."""

import math

import pytest
import torch

from difftest.oracle import scans
from difftest.oracle.judge.elements import judged
from difftest.oracle.ledger import distance, shifted

SPECIALS = torch.tensor([math.nan, math.inf, -math.inf, 0.0, 65504.0, 1e6, 1.0], dtype=torch.float64)
BOUNDS = torch.tensor([0.0, 1e-3, 1e5, math.inf], dtype=torch.float64)


def operands():
    """Every combination of special values and bounds, among many ordinary elements, in differing layouts."""
    random = torch.Generator().manual_seed(0)
    got, wanted, bound = torch.rand(3, 2**14, dtype=torch.float64, generator=random)
    table = torch.cartesian_prod(SPECIALS, SPECIALS, BOUNDS)
    places = torch.randperm(2**14, generator=random)[: len(table)]
    got[places], wanted[places], bound[places] = table.T
    return got.view(64, 256).T.contiguous().T, wanted.view(64, 256), bound.view(64, 256)


def everything():
    got, wanted, bound = operands()
    found = [distance(got, wanted), distance(got, wanted[0]), shifted(wanted, bound, 1), shifted(got, bound, -1)]
    for dtype in (torch.float16, torch.float32):
        block = judged((), got.to(dtype), wanted, bound, dtype)
        found += [block.error, block.allowance, block.spacing]
    return found


def test_picking_out_what_is_not_finite_changes_nothing(monkeypatch):
    assert scans.not_finite(operands()[0]) is not ...
    quick = everything()
    monkeypatch.setattr(scans, "_WORTH_SEARCHING", math.inf)
    torch.testing.assert_close(quick, everything(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("values", [[], [0.0, -0.0], [0.0, -1.0], [0.0, 2.0], [0.0, math.nan], [False, True], [0, -3]])
def test_any_of_is_any(values):
    tensor = torch.tensor(values)
    assert scans.any_of(tensor) == tensor.any()
