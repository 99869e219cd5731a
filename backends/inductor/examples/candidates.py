"""A function that may fire a pattern: asking the pattern's own checks about it, and writing it as a program."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch._inductor.pattern_matcher import GraphPatternEntry, Match, PatternEntry, is_match
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from difftest.backend import Inexpressible, Mode, Program, program_of, spec_of

from ..snapshots import snapshot

Faker = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Candidate:
    function: Callable[..., Any]
    """Eager accepts it on the inputs."""
    inputs: Sequence[Tensor]
    graph: Callable[[Faker], fx.Graph] | None
    """The graph as the pattern would meet it. None if it is the pattern's own example, and needs no check."""
    constants: Collection[int] = ()
    gradients: Collection[int] = ()
    is_resized: bool = False
    """It is called again with a larger batch."""

    def is_accepted(self, entry: PatternEntry, device: str) -> bool:
        """Far quicker than compiling, but blind to most of what earlier passes would do."""
        if self.graph is None:
            return True
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        storages: dict[int, torch.UntypedStorage] = {}

        def fake(tensor: Tensor) -> Tensor:
            memory = tensor.untyped_storage()
            shared = storages.setdefault(memory._cdata, torch.UntypedStorage(memory.nbytes(), device="meta"))
            meta = torch.empty(0, dtype=tensor.dtype, device="meta")
            meta.set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())
            return FakeTensor(mode, meta, torch.device(device))

        try:
            graph = self.graph(fake)
            with mode, V.set_fake_mode(mode):
                remove_noop_ops(graph)
                matches = ((entry.pattern.match(node), node) for node in reversed(graph.nodes))
                return any(is_match(m) and entry.extra_check(m) and _acts(entry, m, node) for m, node in matches)
        except Exception:  # the checks and handlers assume much that a draft may lack
            return False

    def program(self) -> Program | None:
        """Composite operators stay whole, so another axis or permutation needs no other change to be valid."""
        specs = {
            f"x{n}": replace(spec_of(tensor), constant=n in self.constants, grad=n in self.gradients)
            for n, tensor in enumerate(self.inputs)
        }
        module = make_fx(lambda *inputs: self.function(*inputs), pre_dispatch=True)(*self.inputs)
        try:
            program = program_of(module, specs)
        except Inexpressible:
            return None
        mode: Mode = "train" if self.gradients else "eval"
        used = {name for call in program.calls for name in call.uses}
        inputs = tuple((name, spec) for name, spec in program.inputs if name in used)
        if not program.calls or not program.outputs:
            return None
        program = replace(program, inputs=inputs, mode=mode)
        return self._called_again(program) if self.is_resized else program

    def _called_again(self, program: Program) -> Program | None:
        """None if the batch size is written into a call."""
        larger = {
            f"x{n}": tensor if n in self.constants or tensor.dim() < 2 else torch.cat([tensor, tensor])
            for n, tensor in enumerate(self.inputs)
        }
        try:
            self.function(*larger.values())
        except RuntimeError:
            return None
        inputs = tuple((name, replace(spec, shape=tuple(larger[name].shape))) for name, spec in program.inputs)
        return program.followed_by([replace(program, inputs=inputs)]) if inputs != program.inputs else None


def _acts(entry: PatternEntry, match: Match, node: fx.Node) -> bool:
    """A handler of graphs has checks of its own, and may leave the graph as it is."""
    if not isinstance(entry, GraphPatternEntry):
        return True
    replacements: list[Any] = []
    match.replace_by_example = lambda *given, **_: replacements.append(given)  # type: ignore[method-assign,assignment]
    graph = node.graph
    differs = snapshot(graph)
    entry.apply(match, graph, node)
    return bool(replacements) or differs(graph)
