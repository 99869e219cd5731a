import pytest
import torch

from difftest.inputs import draw
from difftest.program import parse_program

LOSS = "r = aten.multilabel_margin_loss.default(x, t, {}); return r"


@pytest.mark.parametrize("reduction", [0, 1, 2])
def test_margins_may_overflow_before_they_are_divided_and_must_otherwise_be_right(bench, reduction):
    labels = "t = T([2, 4], i64, values=[2, 0, -1, 3, 1, -1, -1, -1]); " + LOSS.format(reduction)
    huge = bench(f"x = T([2, 4], f32, values=[1.0, 3e38, 0.5, 1.0]); {labels}")
    (overflowed,) = huge.run().outputs
    assert overflowed.isinf().any()
    assert huge.verdict(overflowed) in ("match", "imprecise")
    ordinary = bench(f"x = T([2, 4], f32); {labels}")
    (right,) = ordinary.run().outputs
    assert [ordinary.verdict(each) for each in (right, right * 1.01, right + torch.inf)] == ["match", *["mismatch"] * 2]


def test_labels_are_distinct_classes_and_then_padding():
    text = "x = T([40, 5], f32); t = T([40, 5], i64); " + LOSS.format(1)
    rows = draw(parse_program(text.replace("; ", "\n")))[1].tolist()
    counts = [sum(label >= 0 for label in row) for row in rows]
    assert set(counts) == set(range(6))
    assert all(len(set(row[:n])) == n and row[n:] == [-1] * (5 - n) for row, n in zip(rows, counts, strict=True))
