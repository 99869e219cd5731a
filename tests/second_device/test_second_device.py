"""The device objects to what CUDA objects to, or the tests that use it would show nothing."""

import contextlib

import pytest
import torch

import second_device
from second_device import DEVICE


def _mix(how):
    here, there = torch.ones(2), torch.ones(2, device=DEVICE)
    {
        "operands": lambda: here + there,
        "list": lambda: torch.cat([there, here]),
        "written number": lambda: here.sum().add_(there.sum()),
        "generator": lambda: there.normal_(generator=torch.Generator()),
    }[how]()


@pytest.mark.parametrize("how", ["operands", "list", "written number", "generator"])
def test_mixing_devices_raises(how):
    with pytest.raises(RuntimeError, match="same device"):
        second_device.run(_mix, how)


def _mix_quietly():
    with contextlib.suppress(RuntimeError):
        _mix("operands")


def test_mixing_fails_even_if_it_is_caught():
    with pytest.raises(AssertionError, match="was caught"):
        second_device.run(_mix_quietly)


def _compute():
    x = torch.arange(4.0).to(DEVICE).requires_grad_()
    (x[torch.tensor([3, 1])] * torch.tensor(2.0)).sum().backward()
    return x.grad.device.type, x.grad.tolist()


def test_numbers_and_indices_may_be_on_the_cpu():
    assert second_device.run(_compute) == (DEVICE, [0, 2, 0, 2])


def _draw(device):
    return torch.randn(4, device=device, generator=torch.Generator(device).manual_seed(1)).tolist()


def test_its_generator_has_numbers_of_its_own():
    first, again, on_cpu = (second_device.run(_draw, device) for device in (DEVICE, DEVICE, "cpu"))
    assert first == again != on_cpu
