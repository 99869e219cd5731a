"""The second check: a graph as it was traced against what the compiler made of it, both in f64.

Rounding plays no part in that, so a wrong decomposition or pass stands out at any depth and in any dtype.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from difftest.aten.dtypes import promoted
from difftest.aten.tables import Trait
from difftest.backend.models import Graph, Place
from difftest.inputs import copies
from difftest.inputs.domains import is_inexact
from difftest.inputs.tensors import overlaps
from difftest.inputs.training import cotangent
from difftest.models.closeness import Spread, distance, relative_error, scale_of
from difftest.models.exact import FILLS, Watcher, exact
from difftest.models.locating import IN_F64, Prints, first_lost
from difftest.models.places import Places
from difftest.models.recording import Recorder, Recording
from difftest.models.sampling import SameDraws
from difftest.oracle.arithmetic import all_finite
from difftest.program import Program
from difftest.results.blame import Blame

_PRODUCTS = Trait("mm addmm bmm baddbmm convolution convolution_backward")
# No tensor counts as smaller than this part of the largest, or of 1/64 of an input.
# Moving the inputs by the second shows what is ill-posed.
_LEAST, _NUDGE = 2.0**-20, 2.0**-30
# Where rounded constants explain more than this, the graph does not count as compared.
_TOO_LOOSE = 2.0**-6
Key = tuple[str, int]


class NotCompared(Exception):
    """The message says why."""


@dataclass(frozen=True)
class WrongGraph:
    reason: str
    place: Place
    blame: Blame | None


@dataclass
class _Side:
    recording: Recording
    keys: list[Key]
    draws: SameDraws

    def values(
        self, watch: Watcher = lambda *_: None, changes: dict[str, Callable[[Tensor], Tensor]] | None = None
    ) -> dict[Key, Tensor]:
        """Computed in f64, and kept in f32, which has more digits than are compared."""
        found = exact(self.recording, watch, changes)
        return {key: _single(found.pop(0)) for key in self.keys}


def _single(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32) if is_inexact(tensor.dtype) else tensor


def _jiggled(size: float) -> Callable[[Tensor], Tensor]:
    def change(tensor: Tensor) -> Tensor:
        random = torch.Generator().manual_seed(tensor.numel())
        signs = (2 * torch.randint(2, tensor.shape, generator=random, dtype=torch.int8) - 1).to(tensor.device)
        return tensor.to(promoted(tensor.dtype, torch.float64)) * (1 + size * signs.double())

    return change


class GraphCall:
    """It keeps a copy of the inputs, since the comparison must wait until the real backward pass has been compiled."""

    def __init__(self, graph: Graph) -> None:
        own = iter(copies([given.detach() for given in graph.inputs if isinstance(given, Tensor)]))
        self.inputs = [next(own) if isinstance(given, Tensor) else given for given in graph.inputs]
        self.gradients = {n: t.is_leaf for n, t in enumerate(graph.inputs) if isinstance(t, Tensor) and t.requires_grad}
        self.graph = replace(graph, inputs=())

    def _side(self, function: Callable[..., Sequence[Any]], varied: bool) -> _Side:
        given, leaves, draws = list(self.inputs), {}, SameDraws(varied)
        with torch.enable_grad():
            for n, is_leaf in self.gradients.items():
                # Autograd lets nothing write to a leaf.
                is_leaf = is_leaf or overlaps(given[n])
                leaves[n] = (given[n].data if is_leaf else given[n].clone()).requires_grad_()
                given[n] = leaves[n] if is_leaf else given[n].data.copy_(leaves[n])
        with ExitStack() as stack:
            is_final = function is self.graph.final
            recorder = Recorder(self.graph.final_place if is_final else Places(self.graph.place), draws)
            stack.callback(recorder.undo)
            with self.graph.comparing(), recorder:
                with self.graph.conditions():
                    outputs = {("output", n): y for n, y in enumerate(function(*given)) if isinstance(y, Tensor)}
                live = [y for y in outputs.values() if y.requires_grad] if self.graph.has_backward() else []
                with _disable_current_modes():
                    roots = [cotangent(y, n).to(y.device) for n, y in enumerate(live)]
                found = torch.autograd.grad(live, [*leaves.values()], roots, allow_unused=True) if live else ()
            outputs |= {
                ("input", n): t for n, t in enumerate(given) if isinstance(t, Tensor) and recorder.has_written(t)
            }
            outputs |= {("the gradient of input", n): g for n, g in zip(leaves, found, strict=False) if g is not None}
            recording = recorder.finish(list(outputs.values()))
        if recording.flaw:
            raise NotCompared(recording.flaw)
        return _Side(replace(recording, outputs=[y.new_empty(0) for y in recording.outputs]), list(outputs), draws)

    def forward(self) -> tuple[Program, list[Tensor]]:
        """The traced graph's forward pass, and its inputs. Those that need a gradient still do."""
        recorder = Recorder()
        try:
            with self.graph.comparing(), recorder, self.graph.conditions(), torch.no_grad():
                outputs = [y for y in self.graph.traced(*self.inputs) if isinstance(y, Tensor)]
            recording = recorder.finish(outputs)
        finally:
            recorder.undo()
        if recording.flaw or not all(call.op.startswith("aten.") for call in recording.program.calls):
            raise NotCompared(recording.flaw or "it calls a custom operator")
        trained = {self.inputs[n].untyped_storage()._cdata for n in self.gradients}
        return recording.program, [
            t.detach().requires_grad_(t.untyped_storage()._cdata in trained) for t in recording.inputs
        ]

    def _differing(self, ours: _Side, wanted: dict[Key, Tensor], theirs: _Side) -> Iterator[tuple[Key, float]]:
        got = theirs.values()
        least = _LEAST * max([*map(scale_of, wanted.values()), *(scale_of(t) / 64 for t in ours.recording.inputs), 0.0])

        @functools.cache
        def moved() -> tuple[dict[Key, Tensor], dict[Key, Tensor]]:
            inputs = zip(ours.recording.program.inputs, ours.recording.inputs, strict=True)
            nudged = {name: _jiggled(_NUDGE) for (name, _), t in inputs if is_inexact(t.dtype)}
            folded = _folded(self.graph, ours, theirs)
            return ours.values(changes=nudged), theirs.values(changes=folded) if folded else got

        for key in wanted | got:
            some = wanted[key] if key in wanted else got[key]
            absent = self.inputs[key[1]] if key[0] == "input" else some.new_zeros(()).expand(some.shape)
            old, new = _single(wanted.get(key, absent)), _single(got.get(key, absent))
            if old.shape != new.shape or is_inexact(old.dtype) != is_inexact(new.dtype):
                yield key, math.inf
                continue
            dtype = old.dtype
            # Where eager has no number, several answers are right.
            new = new if all_finite(old) else torch.where(old.isfinite(), new, old)
            if distance(new, old, dtype, least=least) is not None:
                continue
            nudged, rounded = (each.get(key, absent) for each in moved())
            if not is_inexact(dtype):
                if torch.equal(nudged, old) and torch.equal(rounded, new):
                    yield key, relative_error(new, old)
                continue
            spread = Spread.between(nudged + (rounded - new).nan_to_num_(0.0, 0.0, 0.0), old)
            if distance(new, old, dtype, spread=spread, least=least) is None:
                yield key, relative_error(new, old)
            elif spread.overall > _TOO_LOOSE * max(scale_of(old), least):
                raise NotCompared("rounding its constants, or its ties, could explain a gross error")

    def _problem(self, ours: _Side, wanted: dict[Key, Tensor], theirs: _Side) -> tuple[Key, float] | None:
        return next(self._differing(ours, wanted, theirs), None)

    def compare(self) -> WrongGraph | None:
        """Raises `NotCompared`, or whatever the graphs raise."""
        floats = [t for t in self.inputs if isinstance(t, Tensor) and t.is_floating_point() and not all_finite(t)]
        if any(t.isnan().any() or t.isposinf().any() for t in floats):
            raise NotCompared("an input has a NaN or an infinity")
        varied = True
        ours, theirs = self._side(self.graph.traced, varied), self._side(self.graph.final, varied)
        problem = self._problem(ours, wanted := ours.values(), theirs)
        if problem is not None and problem[0][0] != "the gradient of input" and ours.draws.has_drawn:
            # The two may only lay their random numbers out differently, which equal numbers cannot show.
            varied = False
            ours, theirs = self._side(self.graph.traced, varied), self._side(self.graph.final, varied)
            if (problem := self._problem(ours, wanted := ours.values(), theirs)) is None:
                raise NotCompared("it uses its random numbers in another way than eager")
        if problem is None:
            return self._if_narrowed(ours, theirs)
        key, error = problem
        blame = None
        with suppress(RuntimeError, NotCompared):  # a stage may need more of the compiler than its graph
            stages = ((blame, self._side(function, varied)) for blame, function in self.graph.stages)
            blame = next((blame for blame, side in stages if self._problem(ours, wanted, side)), self.graph.passes)
        del wanted
        size = "is wrong" if error == math.inf else f"is off by {error:.2g} of its norm"
        return WrongGraph(
            f"with its graph in f64, {key[0]} {key[1]} of the graph {size}", _place(ours, theirs, key), blame
        )

    def _if_narrowed(self, ours: _Side, theirs: _Side) -> WrongGraph | None:
        """A kernel may lose precision. Autograd, which only orders eager's kernels, may not."""
        if not (theirs.recording.is_narrow and self.graph.stages and _narrowed(ours, theirs)):
            return None
        blame, function = self.graph.stages[0]
        place = _narrowed(ours, self._side(function, True))
        what = f"a product of the {'backward' if place and place.backward else 'forward'} pass"
        return None if place is None else WrongGraph(f"{what} is computed in 16 bits; in eager it is not", place, blame)


def _folded(graph: Graph, ours: _Side, theirs: _Side) -> dict[str, Callable[[Tensor], Tensor]]:
    """For each constant that the compiler has worked out ahead, a change of the size of its rounding."""
    recording = theirs.recording
    constants = {t.untyped_storage()._cdata for t in graph.constants()}
    inputs = zip(recording.program.inputs, recording.inputs, strict=True)
    names = [name for (name, _), tensor in inputs if tensor.untyped_storage()._cdata in constants]
    known = {0, 1, -1, *(leaf for call in ours.recording.program.calls if call.op in FILLS for leaf in call.leaves)}
    for call in recording.program.calls:
        if call.op in FILLS and any(type(leaf) is float and leaf not in known for leaf in call.leaves):
            names += call.names
    dtypes = {name: recording.dtypes[name] for name in names}
    return {name: _jiggled(torch.finfo(dtype).eps) for name, dtype in dtypes.items() if is_inexact(dtype)}


def _products(side: _Side) -> Iterator[tuple[tuple[bool, int], bool, Place]]:
    """For each product: its pass and size, whether it is in 16 bits, and its place."""
    recording = side.recording
    for call, place in zip(recording.program.calls, recording.places, strict=True):
        if call.op in _PRODUCTS and is_inexact(dtype := recording.dtypes[call.uses[0]]):
            size = max(recording.sizes.get(name, 0) for name in call.names)
            yield (place.backward, size), torch.finfo(dtype).bits <= 16, place


def _narrowed(ours: _Side, theirs: _Side) -> Place | None:
    narrow = {key for key, is_narrow, _ in _products(theirs) if is_narrow}
    narrow -= {key for key, is_narrow, _ in _products(ours) if is_narrow}
    return next((place for key, _, place in _products(ours) if key in narrow), None)


def _place(ours: _Side, theirs: _Side, key: Key) -> Place:
    """The compiled graph knows best, since a call that it adds after a right value spoils only what reads that."""
    if key not in ours.keys or key not in theirs.keys:
        return Place()
    before, after, final = Prints(), Prints(), theirs.recording
    ours.values(before), theirs.values(after)
    index = first_lost(final, after.by_call, before, IN_F64, theirs.keys.index(key))
    makers = {name: n for n, call in enumerate(final.program.calls) for name in call.names}
    while (
        index is not None and final.places[index].module is None and len(uses := final.program.calls[index].uses) == 1
    ):
        index = makers.get(uses[0])
    if index is not None and final.places[index].module is not None:
        return final.places[index]
    index = first_lost(ours.recording, before.by_call, after, IN_F64, ours.keys.index(key))
    return Place() if index is None else ours.recording.places[index]
