import pytest
import torch

from difftest.api import Checker, Divergence, UsageError


class Scaled(torch.nn.Module):
    def __init__(self, compiled_factor):
        super().__init__()
        self.fc, self.compiled_factor = torch.nn.Linear(4, 4), compiled_factor

    def forward(self, x, shift=0.0):
        return self.fc(x) * (self.compiled_factor if torch.compiler.is_compiling() else 1) + shift


def test_a_live_module_is_checked_in_both_modes_and_left_as_it_is():
    module = Scaled(1)
    with Checker("compile:aot_eager", values="normal") as checker:
        results = checker.check_module(module, torch.randn(3, 4))
        assert {(result.mode, result.verdict) for result in results} == {("eval", "match"), ("train", "match")}
        assert module.fc.weight.grad is None
        with pytest.raises(Divergence, match="stage: dynamo") as caught:
            checker.check_module(Scaled(2), calls=[{"x": torch.randn(3, 4), "shift": 1.0}])
        assert caught.value.results[0].where["tensor"] == "the output"
        with pytest.raises(UsageError, match="shapes cannot be multiplied"):
            checker.check_module(module, torch.randn(3, 5))
        assert checker.check_row("aten.neg.default", "((T([2], f32),), {})")[-1].verdict == "match"
