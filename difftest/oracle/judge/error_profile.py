"""How a wrong tensor's errors are spread, in a few hundred numbers: for the report's histogram, map and table."""

import math

import torch
from torch import Tensor

from difftest.oracle.judge.elements import Block, blocks
from difftest.oracle.judge.pairs import Pair
from difftest.results.records import ErrorProfile, WrongElement

# Bin 0 is an exact result; bin n is up to 2^(n-1) ULP; the last two are anything more, and NaN or infinite.
_BINS = 28
_MAP_ROWS, _MAP_COLUMNS = 16, 32
_WORST = 8


def error_profile(pair: Pair) -> ErrorProfile:
    """docs/results.md describes the fields."""
    shape = tuple(pair.got.shape)
    total = math.prod(shape)
    width = next((size for size in reversed(shape) if size > 1), 1)
    height = total // width
    rows, columns = min(height, _MAP_ROWS), min(width, _MAP_COLUMNS)
    histogram = torch.zeros(2 * _BINS, dtype=torch.int64)
    cells = torch.zeros(rows * columns, dtype=torch.int64)
    worst: list[tuple[float, WrongElement]] = []
    start = 0
    for block in blocks(pair.got, pair.expected):
        wrong, ulps = block.wrong.flatten(), (block.error / block.spacing).flatten()
        bins = (ulps.clamp(min=1).log2().ceil() + 1).clamp(max=_BINS - 2).long()
        bins = bins.masked_fill(ulps == 0, 0).masked_fill(block.error.flatten().isinf(), _BINS - 1)
        histogram += torch.bincount(bins + _BINS * wrong, minlength=2 * _BINS).cpu()
        places = wrong.nonzero().flatten().cpu() + start
        cell = places // width * rows // height * columns + places % width * columns // width
        cells += torch.bincount(cell, minlength=rows * columns)
        excess = torch.where(block.wrong, block.error / (block.allowance + block.spacing), -1.0).flatten()
        for at in excess.topk(min(_WORST, len(places))).indices.tolist():
            worst.append((float(excess[at]), _element(pair, block, at, start, float(ulps[at]))))
        start += len(wrong)
    worst.sort(key=lambda entry: (-entry[0], entry[1]["index"]))
    return {
        "tensor": pair.label,
        "shape": list(shape),
        "allowed": histogram[:_BINS].tolist(),
        "wrong": histogram[_BINS:].tolist(),
        "map": cells.view(rows, columns).tolist(),
        "worst": [element for _, element in worst[:_WORST]],
    }


def _element(pair: Pair, block: Block, at: int, start: int, ulps: float) -> WrongElement:
    def text(tensor: Tensor) -> str:
        value = tensor.item()
        return f"{value:.9g}" if isinstance(value, float | complex) else str(value)

    shape = pair.got.shape
    index = tuple((start + at) // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))
    return {
        "index": list(index),
        "got": text(block.got.flatten()[at]),
        "eager": None if pair.eager is None else text(pair.eager[index]),
        "reference": text(block.wanted.flatten()[at]),
        "ulp": f"{ulps:.3g}",
    }
