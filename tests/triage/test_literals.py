"""The inputs in `repro.py` and `reduced.prog` are the specimen's, bit for bit."""

import math

import numpy as np
import pytest
import torch

from difftest.aten import TORCH_DTYPES
from difftest.inputs import Draw, draw
from difftest.oracle.judge.elements import same_bits
from difftest.program import DTYPES, parse_program
from difftest.triage.literals import Writer
from difftest.triage.specimen import Specimen

LAYOUTS = [
    "[]",
    "[0, 3]",
    "[2, 3]",
    "[5, 7], DTYPE, stride=(1, 5)",
    "[4, 3], DTYPE, stride=(8, 2), offset=3",
    "[6, 5], DTYPE, stride=(0, 1)",
    "[40, 30]",
    "[7, 9], DTYPE, values=[1, 0, 0, 1]",
    f"[2, 50], DTYPE, values={[0] * 98 + [1]}",
]


def specimens(dtype):
    for layout in LAYOUTS:
        spec = layout.replace("DTYPE", dtype) if "DTYPE" in layout else f"{layout}, {dtype}"
        program = parse_program(f"x = T({spec})\nr = aten.clone.default(x)\nreturn r")
        for theme in ("ordinary", "edge values", "huge values", *["infinities"] * (DTYPES[dtype].kind == "float")):
            yield Specimen.of(program, draw(program, 0, Draw("special", theme)))


def evaluated(specimen, arrays):
    writer = Writer(arrays, "cpu")
    lines = writer.tensor("x", specimen.program.inputs[0][1], specimen.inputs[0])
    names = {"torch": torch, "np": np, "inf": math.inf, "nan": math.nan}
    exec("\n".join([*writer.imports, *lines]), names)
    return names["x"]


@pytest.mark.parametrize("dtype", sorted(DTYPES.keys() - {"c32"}))
def test_written_inputs_keep_their_bits_and_layout(dtype):
    for specimen in specimens(dtype):
        (tensor,) = specimen.inputs
        (parsed,) = draw(parse_program(specimen.text()))
        for copy in (evaluated(specimen, "torch"), parsed):
            assert (copy.shape, copy.dtype, copy.storage_offset()) == (
                tensor.shape,
                tensor.dtype,
                tensor.storage_offset(),
            )
            assert copy.stride() == tensor.stride() or not tensor.numel()
            assert same_bits(copy, tensor)
        array = evaluated(specimen, "numpy")
        assert array.shape == tuple(tensor.shape)
        assert array.tobytes() == tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


NANS = {
    "f64": [0xFFF8000000000000, 0x7FF8000000000123, 0xFFF0000000000001, 0x7FF8000000000000],
    "f32": [0xFFC00000, 0x7FC00123, 0xFF800001, 0x7FC00000],
    "c64": [0xFFC00000, 0x7FC00123, 0xFF800001, 0x7FC00000],
    "f16": [0xFE00, 0x7E01, 0xFC01, 0x7E00],
    "bf16": [0xFFC0, 0xFFFF, 0x7F81, 0x7FC0],
    "f8e5m2": [0x7D, 0x7E, 0x7F, 0xFE],
    "f8e4m3fn": [0x7F, 0xFF],
}


@pytest.mark.parametrize("dtype", NANS)
@pytest.mark.parametrize("repeats", [1, 20])
def test_a_nan_keeps_its_sign_and_payload(dtype, repeats):
    size = 4 if dtype == "c64" else DTYPES[dtype].size
    content = b"".join(bits.to_bytes(size, "little") for bits in NANS[dtype]) * repeats
    tensor = torch.frombuffer(bytearray(content), dtype=TORCH_DTYPES[dtype])
    program = parse_program(f"x = T([{len(tensor)}], {dtype})\nr = aten.clone.default(x)\nreturn r")
    specimen = Specimen.of(program, [tensor])
    assert same_bits(draw(parse_program(specimen.text()))[0], tensor)
    assert same_bits(evaluated(specimen, "torch"), tensor)
    assert evaluated(specimen, "numpy").tobytes() == content
