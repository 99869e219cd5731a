"""Which module and source line eager is at."""

import sys
import traceback
from collections.abc import Callable
from dataclasses import replace

import torch

from difftest.backend.models import Place, source_of


class Places:
    """An operator of the backward pass is placed where the forward one that it belongs to was."""

    def __init__(self, forward: Callable[[], Place]) -> None:
        self._forward = forward
        self._by_number: dict[int, Place] = {}

    def __call__(self) -> Place:
        if (node := torch._C._current_autograd_node()) is not None:
            return replace(self._by_number.get(node._sequence_nr(), Place()), backward=True)
        place = self._forward()
        self._by_number.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
        return place


def in_module(root: torch.nn.Module) -> Callable[[], Place]:
    """From Python's stack, since a hook would keep some modules from their fast paths."""
    names = {id(module): name for name, module in root.named_modules()}

    def place() -> Place:
        lines: list[tuple[str, int]] = []
        modules: list[str] = []
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code is torch.nn.Module._call_impl.__code__ and id(own := frame.f_locals["self"]) in names:
                modules.append(names[id(own)])
                if own is root:
                    return Place(modules[0], source_of(lines))
            elif not frame.f_globals.get("__name__", "").startswith(
                ("difftest.", "torch._", "torch.nn.modules.module")
            ):
                lines.append((frame.f_code.co_filename, frame.f_lineno))
        return Place()

    return place
