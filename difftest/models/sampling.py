"""Random numbers that two forms of one graph agree on, whichever operators they draw them with."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import is_non_overlapping_and_dense_or_false

from difftest.aten import bind
from difftest.aten.tables import Table

_LEVELS = 64
# From uniform numbers and the call's arguments. Only their use matters here, and not their distribution.
_RULES: Table[Callable[[Tensor, dict[str, Any]], Tensor]] = Table(
    {
        "rand rand_like": lambda u, a: u,
        "randn randn_like": lambda u, a: 4 * u - 1.5,
        "uniform": lambda u, a: a["from"] + (a["to"] - a["from"]) * u,
        "normal_.default normal_functional": lambda u, a: a["mean"] + a["std"] * (4 * u - 1.5),
        # A dropout keeps what is above its rate.
        "bernoulli": lambda u, a: u > 1 - a.get("p", a["self"]),
    }
)


class SameDraws:
    """A `Sampler` whose numbers depend on their count alone, so a compiler may reorder, drop or repeat a draw."""

    def __init__(self, varied: bool) -> None:
        """If they are not `varied` they are all alike, and neither their layout nor a comparison's side matters."""
        self._varied = varied
        self.has_drawn = False

    def __call__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments = {name: v.clone() if isinstance(v, Tensor) else v for name, v in bind(op, args, kwargs).items()}
        torch.manual_seed(0)
        result = op(*args, **kwargs)
        if (rule := _RULES.get(op)) is not None and isinstance(result, Tensor) and not result.is_complex():
            levels = torch.randint(_LEVELS, [result.numel()], generator=torch.Generator().manual_seed(result.numel()))
            # Every floating dtype holds these exactly.
            uniform = ((levels + 0.5) / _LEVELS if self._varied else torch.full([len(levels)], 0.5)).to(result.device)
            is_dense = is_non_overlapping_and_dense_or_false(result)
            laid_out = uniform.as_strided(result.shape, result.stride()) if is_dense else uniform.view(result.shape)
            result.copy_(rule(laid_out, arguments))
        self.has_drawn = True
        return result
