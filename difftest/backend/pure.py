"""A function of tensors as a pure module, and tensors as NumPy's arrays. Reproducers quote this file."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch


class Pure(torch.nn.Module):
    """It holds the `constant` inputs as buffers, takes the others, and returns the `written` ones after the outputs.

    `numbers` are the outputs that are Python numbers in eager.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Sequence[torch.Tensor],
        constant: list[int],
        written: list[int],
        numbers: list[int],
    ) -> None:
        super().__init__()
        self.function, self.count = function, len(inputs)
        self.constant, self.written, self.numbers = constant, written, numbers
        for n in constant:
            self.register_buffer(f"constant{n}", inputs[n].clone())

    def forward(self, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rest = iter(given)
        inputs = [getattr(self, f"constant{n}") if n in self.constant else next(rest) for n in range(self.count)]
        inputs = [x.clone() if n in self.written else x for n, x in enumerate(inputs)]
        return (*self.function(*inputs), *(inputs[n] for n in self.written))

    def given(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(x for n, x in enumerate(inputs) if n not in self.constant)

    def outputs(self, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[Any]:
        """It also copies what was written back into the inputs."""
        count = len(results) - len(self.written)
        for n, value in zip(self.written, results[count:], strict=True):
            if (value.shape, value.dtype) == (inputs[n].shape, inputs[n].dtype):
                inputs[n].copy_(value)
            else:
                inputs[n].data = value
        return [y.item() if n in self.numbers and y.numel() == 1 else y for n, y in enumerate(results[:count])]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    import ml_dtypes  # it takes most of a second to load

    dense = torch.empty(tensor.numel(), dtype=tensor.dtype)
    dense.view(tensor.shape).copy_(tensor)
    name = str(tensor.dtype).removeprefix("torch.")
    return dense.view(torch.uint8).numpy().view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def to_torch(array: np.ndarray) -> torch.Tensor:
    dense = torch.empty(array.size, dtype=getattr(torch, array.dtype.name))
    dense.view(torch.uint8).numpy()[:] = array.flatten().view(np.uint8)
    return dense.view(array.shape)
