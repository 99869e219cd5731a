"""Values for the arguments that a pattern leaves open, by their names and types in the schema."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")

SIZE = 4
"""Of nearly every dimension, so that another axis or permutation is valid too."""
_FLOATS = (torch.float32, torch.float32, torch.bfloat16, torch.float16)
_DTYPES = (*_FLOATS, torch.float64, torch.int8, torch.int8, torch.int32, torch.int64, torch.bool)
# The first attempts are plain, so that a pattern without checks gets a plain example.
_PLAIN_ATTEMPTS = 6
_FIXED: Mapping[str, Any] = {"groups": 1, "attr": "none", "scalars": [], "algorithm": "", "min": -0.5, "max": 2.0}
# An operand may be a number or a tensor. The pattern's name for it hints at which.
_SHARE_OF_NUMBERS = {"slope": 1.0, "value": 1.0, "_scale": 0.0, "scales": 0.0}
_PER_SPATIAL_DIMENSION = {"stride": 1, "dilation": 1, "padding": 1, "output_padding": 0, "kernel_size": 3}


class Chooser:
    """For one candidate."""

    def __init__(self, choices: random.Random, attempt: int) -> None:
        self._random, self._is_plain = choices, attempt < _PLAIN_ATTEMPTS
        self._dtype = torch.float32 if self._is_plain else self._pick(*_FLOATS)
        self._size = SIZE if self._is_plain else self._pick(SIZE, SIZE, 2 * SIZE)
        self._shapes: list[list[int]] = []

    def _pick(self, *items: Item) -> Item:
        return self._random.choice(items)

    def _chance(self, share: float) -> bool:
        return self._random.random() < share

    def _seldom(self, share: float) -> bool:
        return not self._is_plain and self._chance(share)

    def _square(self) -> list[int]:
        shape = [self._size] * self._pick(1, 2, 2, 3, 3, 4, 4)
        return [1, *shape[1:]] if self._seldom(0.15) else shape

    def tensor(self, beside: Tensor | None, mixed: float = 0.15) -> Tensor:
        shape, dtype = self._square(), self._dtype
        if beside is not None and self._chance(0.8):
            like, kept = list(beside.shape), self._random.randrange(max(beside.dim(), 1))
            lone = [size if at == kept else 1 for at, size in enumerate(like)]
            halved = [max(size // 2, 1) for size in like[:1]] + like[1:]
            shape = halved if self._seldom(0.25) else self._pick(like, like, like, like, like[-1:], lone, lone[1:])
            dtype = beside.dtype
        self._shapes.append(shape)
        return torch.ones(shape, dtype=self._pick(*_DTYPES) if self._seldom(mixed) else dtype)

    def value(self, parameter: torch.Argument, subject: Tensor | None, op: Any, keyword: str) -> Any:
        """`subject` is the first of the call's tensors that is known. `keyword` is the pattern's name for it."""
        name, kind = parameter.name, str(parameter.real_type)
        if kind.startswith("Optional["):
            kind = kind.removeprefix("Optional[").removesuffix("]")
            if kind == "Tensor" and self._chance(0.3):
                return None
        if name in _FIXED and kind != "Tensor":
            return _FIXED[name]
        shape = list(subject.shape) if subject is not None else self._square()
        match kind:
            case "Tensor":
                takes_number = name == "other" and torch.Tag.pointwise in op.tags
                share = next((share for word, share in _SHARE_OF_NUMBERS.items() if word in keyword), 0.3)
                return (
                    self._pick(0.5, 3.0)
                    if takes_number and self._chance(share)
                    else self._operand(name, subject, op, keyword)
                )
            case "List[Tensor]":
                first = self.tensor(subject)
                return [first, *(first.clone() for _ in range(self._pick(1, 2)))]
            case "List[Optional[Tensor]]":
                return [torch.zeros(self._size, dtype=torch.int64)]
            case "List[int]" | "List[SymInt]":
                return self._integers(name, shape)
            case "int" | "SymInt":
                return self._dim(shape) if name.startswith("dim") else self._pick(1, 2, 2, self._size)
            case "number" | "float":
                is_default = parameter.default_value is not None and self._chance(0.8)
                return parameter.default_value if is_default else self._pick(2.0, 0.5, 3, 0.25)
            case "bool":
                return self._chance(0.8) if name == "keepdim" else bool(parameter.default_value) != self._seldom(0.1)
            case "ScalarType" if keyword == "to_float":
                return torch.float32
            case "ScalarType":
                return self._pick(*_DTYPES) if self._seldom(0.1) else self._pick(self._dtype, self._dtype, *_FLOATS[1:])
        return {"Device": torch.device("cpu"), "Layout": torch.strided}.get(kind, parameter.default_value)

    def _operand(self, name: str, subject: Tensor | None, op: Any, keyword: str) -> Any:
        if subject is not None and name == "index":
            dim = self._dim(subject.shape)
            shape = [1 if at == dim % subject.dim() else size for at, size in enumerate(subject.shape)]
            return torch.zeros(self._pick(shape, shape, [self._size]), dtype=torch.int64)
        if name in ("condition", "mask"):
            return self.tensor(subject).bool()
        if subject is not None and name in ("weight", "W") and subject.dim() > 2 and self._chance(0.8):
            return subject.new_ones([self._size, self._size, *[3] * (subject.dim() - 2)])
        if subject is not None and name in ("bias", "B"):
            return subject.new_ones(self._size)
        if "weight" in keyword and self._seldom(0.5):
            return self.tensor(subject).to(torch.int8)
        return self.tensor(subject, mixed=0.6 if op is torch.ops.prims.convert_element_type.default else 0.15)

    def _dim(self, shape: Sequence[int]) -> int:
        return self._pick(-1, len(shape) - 1, 1, self._random.randrange(max(len(shape), 1)))

    def _integers(self, name: str, shape: list[int]) -> list[int]:
        if name in _PER_SPATIAL_DIMENSION:
            return [_PER_SPATIAL_DIMENSION[name]] * max(len(shape) - 2, 1)
        if name == "dims":
            return self._random.sample(range(len(shape)), len(shape)) if self._seldom(0.3) else _swapped(len(shape))
        if name == "dim":
            return [self._dim(shape)]
        if name == "split_sizes":
            whole = self._pick(*shape or [1])
            parts = self._pick(2, max(whole // self._size, 1))
            return [whole // parts] * parts
        count, last = math.prod(shape), shape[-1] if shape else 1
        earlier = [each for each in self._shapes if math.prod(each) == count] or [shape]
        others = [self._pick(*earlier), [count // last, last], [2, count // last // 2, last], [self._size, *shape]]
        others += [[-1, *shape[1:]]] * (name == "size" and not self._is_plain)
        # Inductor calls a view `reshape` only once those that change nothing are gone.
        return self._pick(*[each for each in (shape, *others, self._square()) if name != "shape" or each != shape])


def _swapped(rank: int) -> list[int]:
    order = list(range(rank))
    return order[:-2] + order[-2:][::-1]
