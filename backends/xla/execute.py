"""Running a translated function on torch's tensors."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from difftest.backend import Executable, Failed

from .compile import refusals
from .graph import Functional
from .transfer import to_jax, to_torch


def executable(function: Any, functional: Functional, device: jax.Device) -> Executable:
    """Wrap a translated function, compiled or not, so that it takes and gives torch tensors."""
    dtypes = [meta.dtype for meta in functional.outputs] + [at.dtype for _, at in functional.gradients or ()]
    shown = {region.layout.dtype for region in functional.reads} | set(dtypes)

    def load(inputs: Sequence[Tensor]) -> list[jax.Array]:
        # Drawing the seed from torch makes torch.manual_seed govern this backend as it does the others.
        seed = jax.device_put(np.uint32(int(torch.randint(2**32, ()))), device)
        return [seed, *(to_jax(tensor, device) for tensor in functional.given(inputs))]

    def run(arguments: Sequence[jax.Array]) -> Any:
        try:
            return jax.block_until_ready(function(*arguments))
        except jax.errors.JaxRuntimeError:
            with refusals():  # entered only now, to stay out of the timing
                raise

    def fetch(result: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        values, counts, contents = result
        for array in (*values, *contents):
            if array.devices() != {device}:
                raise Failed(f"JAX computed on {array.devices()}, not on {device}")
        for region, array in zip(functional.writes, contents, strict=True):
            region.within(inputs).copy_(to_torch(array, region.layout.dtype, functional.device))
        outputs = [to_torch(array, dtype, functional.device) for array, dtype in zip(values, dtypes, strict=True)]
        return [rows if count is None else rows[: int(count)] for rows, count in zip(outputs, counts, strict=True)]

    notes = ["complex32 held as complex64, which is XLA's narrowest"] if torch.complex32 in shown else []
    return Executable(run, load, fetch, notes=notes)
