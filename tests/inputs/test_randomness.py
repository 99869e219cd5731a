"""Drawing on a device. The second device stands in for a GPU."""

import hashlib

import pytest
import second_device
import torch
from second_device import DEVICE

from difftest.inputs import draw, draws
from difftest.inputs.randomness import Hashed
from difftest.inputs.tensors import storage_of
from difftest.program import parse_program

CALLS = [
    "x = T([300, 300], f16); y = T([300, 300], f16, stride=(1, 310)); r = aten.div.Tensor(x, y)",
    "x = T([70000], i32); r = aten.eq.Scalar(x, 3)",
    "x = T([70000], i64); r = aten.neg.default(x)",
    "x = T([70000], c64); r = aten.reciprocal.default(x)",
    "x = T([9, 8000], b8); i = T([9, 8000], i64); r = aten.gather.default(x, 1, i)",
    "x = T([9, 8000], f64, stride=(2, 1)); i = T([9, 8000], i64); r = aten.scatter.value(x, 1, i, 2.0)",
]


def _program(text):
    return parse_program(text.replace("; ", "\n") + "\nreturn r")


def _digest(text, device, seed=0):
    program, digest = _program(text), hashlib.sha256()
    for which in draws(program, "normal") + draws(program, "special"):
        for tensor in draw(program, seed, which, device=device):
            assert tensor.device.type == device
            digest.update(storage_of(tensor).cpu().view(torch.uint8).numpy())
    return digest.hexdigest()


def test_the_hash_is_splitmix64():
    def splitmix(position):
        z = position * 0x9E3779B97F4A7C15 % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    random = Hashed(5, "cpu")
    start = random._position
    got = [n % 2**64 for _ in range(2) for n in random.integers(-(2**63), 2**63 - 1, [4]).tolist()]
    assert got == [splitmix(start + n) for n in range(1, 9)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hashed_numbers_have_their_distributions(dtype):
    count, random = 2**18, Hashed(0, "cpu")
    normal, uniform = random.normal([count], dtype), random.uniform(-1, 3, [count], dtype)
    for shares in (torch.special.ndtr(normal.double()), (uniform.double() + 1) / 4):
        # Kolmogorov and Smirnov's test, at one in a thousand.
        assert (shares.sort().values - torch.arange(count) / count).abs().max() < 1.95 / count**0.5
        assert len(shares.unique()) > 0.98 * count
    assert torch.corrcoef(torch.stack([normal, normal.roll(1), uniform])).triu(1).abs().max() < 0.01
    assert random.integers(-2, 3, [count]).unique().tolist() == [-2, -1, 0, 1, 2]


@pytest.mark.parametrize("text", CALLS)
def test_a_large_draw_is_made_on_the_device_and_can_be_made_again(text):
    first, again, other = (second_device.run(_digest, text, DEVICE, seed) for seed in (0, 0, 1))
    assert first == again and len({first, other, _digest(text, "cpu")}) == 3


def test_a_small_case_has_the_same_values_on_every_device():
    text = CALLS[0].replace("300, 300", "30, 30")
    assert second_device.run(_digest, text, DEVICE) == _digest(text, "cpu")


def test_a_devices_bits_stay_the_same_for_stored_runs():
    assert second_device.run(_digest, CALLS[0], DEVICE)[:16] == "f90b42d648196ae1"
