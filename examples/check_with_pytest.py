"""difftest inside a project's own tests: pytest examples/check_with_pytest.py"""

from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from difftest.api import Checker


@pytest.fixture(scope="session")
def checker() -> Iterator[Checker]:
    """One for the whole session, because its workers take seconds to start."""
    with Checker("inductor") as warm:
        yield warm


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate) * up


def test_a_function(checker: Checker) -> None:
    checker.check_function(swiglu, torch.empty(4, 67), torch.empty(67, 4).t(), redraw=True)


def test_a_row(checker: Checker) -> None:
    checker.check_row("aten._softmax.default", "((T([8, 131], f16), -1, False), {})")


def test_a_file_of_programs(checker: Checker) -> None:
    checker.check_traces(Path(__file__).with_name("chains.prog"), case="rms-norm")
