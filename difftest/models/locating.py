"""Finding the first of eager's values that another run of the same model no longer has.

The two runs need not have the same operators or layouts. Values are matched by sums that ignore the order of elements.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from difftest.aten import resolve, traits
from difftest.aten.interpret import tensors_in
from difftest.models.recording import Recording

# The count of a tensor's elements, and the sums of their squares, signed squares and magnitudes.
Print = tuple[int, float, float, float]
IN_F64, AS_RECORDED = 2.0**-34, 2.0**-21


def print_of(tensor: Tensor) -> Print | None:
    """None for a tensor that could match by chance, such as a mask or a constant one."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided or not tensor.numel() or tensor.is_meta:
        return None
    values = tensor.detach().double().nan_to_num(3.0, 2.0, -2.0).clamp_(-(2.0**20), 2.0**20).flatten()
    sizes = values.abs()
    if not sizes.any() or (len(values) > 1 and sizes.min() == sizes.max()):
        return None
    return len(values), float(sizes @ sizes), float(values @ sizes), float(sizes.sum())


class Prints:
    """A `Watcher` of one run."""

    def __init__(self) -> None:
        self.by_call: dict[int, list[Print]] = {}

    def __call__(self, index: int, result: Any) -> None:
        self.by_call[index] = [found for tensor in tensors_in(result) if (found := print_of(tensor))]

    def __iter__(self) -> Any:
        return (found for prints in self.by_call.values() for found in prints)


class Observer(TorchDispatchMode):
    """Takes the prints of what operators read and make, be it in compiled code or between its graphs."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.prints = Prints()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not getattr(op, "is_view", False) and op not in traits.UNINITIALISED:
            plain = [tensor for tensor in tensors_in([result, list(args)]) if type(tensor) is Tensor]
            self.prints(len(self.prints.by_call), plain)
        return result


class _Bag:
    def __init__(self, prints: Iterable[Print], tolerance: float) -> None:
        self._tolerance = tolerance
        self._by_count: defaultdict[int, list[Print]] = defaultdict(list)
        for each in sorted(prints):
            self._by_count[each[0]].append(each)

    def __contains__(self, wanted: Print) -> bool:
        count, squares, signed, sizes = wanted
        known, slack = self._by_count[count], self._tolerance * squares
        start, stop = (bisect.bisect(known, (count, squares + side * slack)) for side in (-1, 1))
        return any(
            abs(p[2] - signed) <= slack and abs(p[3] - sizes) <= self._tolerance * sizes for p in known[start:stop]
        )


def _depths(recording: Recording) -> dict[str, int]:
    """The longest path to each value. The backward pass starts beyond the whole forward one."""
    calls = recording.program.calls
    depths: dict[str, int] = {}
    for call, place in zip(calls, recording.places, strict=True):
        operands = [depths.setdefault(name, len(calls) * place.backward) for name in call.uses]
        depths |= dict.fromkeys(call.names, 1 + max(operands, default=0))
    return depths


def first_lost(
    recording: Recording, ours: Mapping[int, list[Print]], theirs: Iterable[Print], tolerance: float, output: int
) -> int | None:
    """The call that starts the trouble in that output.

    A value that the other run lacks may only have been fused away, and then one that follows from it is there again.
    Of the calls that are lost for good, it is the one with the deepest operand that was still right.
    """
    calls, bag = recording.program.calls, _Bag(theirs, tolerance)
    makers = {name: index for index, call in enumerate(calls) for name in call.names}
    parents = [[makers[name] for name in call.uses if name in makers] for call in calls]
    wanted = {makers.get(recording.program.outputs[output], -1)}
    for index in reversed(range(len(calls))):
        wanted.update(parents[index] if index in wanted else ())
    is_view = [traits.is_view(resolve(call.op)) for call in calls]
    right = {n for n in wanted if n >= 0 and not is_view[n] and ours.get(n) and ours[n][0] in bag}
    # Backward operators read forward values, and that says nothing about those.
    sound = set(right)
    for index in reversed(range(len(calls))):
        if index in sound:
            sound.update(p for p in parents[index] if recording.places[p].backward == recording.places[index].backward)
    depths, given = _depths(recording), dict(recording.program.inputs)
    deepest: dict[int, int] = {}
    lost: set[int] = set()
    roots: list[tuple[int, int]] = []
    for index in sorted(wanted - {-1}):
        known = [*(deepest[parent] for parent in parents[index]), *(depths[n] for n in calls[index].uses if n in given)]
        deepest[index] = depths[calls[index].names[0]] if index in right else max(known, default=0)
        if index not in sound and any(parent in lost for parent in parents[index]):
            lost.add(index)
        elif index not in sound and not is_view[index] and ours.get(index):
            lost.add(index)
            roots.append((deepest[index], -index))
    return -max(roots)[1] if roots else None
