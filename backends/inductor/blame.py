"""Which stage of torch.compile with Inductor is at fault.

Switching a stage off may only hide a fault of a later one. So the stages are taken in order, and one is blamed when
what it hands on is already wrong as eager's kernels run it.
"""

import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table

from difftest.backend import Blame, OutOfBounds, Stage, torchs_decomposition, turning_point

from ..common.blame import DYNAMO, Trials, fails_in_dynamo, only_with
from ..common.models import graph_caches
from .interpreter import interpreting
from .switches import Part, Survey, survey, switched

# Each leaves the lowered loops as they are.
_CODEGEN_SWITCHES: dict[str, dict[str, Any]] = {
    "vectorisation off": {"cpp.simdlen": 1},
    "fusion off": {"max_fusion_size": 1, "epilogue_fusion": False},
    "index propagation off": {"constant_and_index_propagation": False},
    "one thread": {"cpp.threads": 1},
    "buffer reuse off": {"inplace_buffers": False, "allow_buffer_reuse": False},
    "mix-order reductions off": {"triton.mix_order_reduction": False},
    "persistent reductions off": {"triton.persistent_reductions": False},
    "split reductions off": {"split_reductions": False},
}
_PASSES = ("pass", "pattern")


def _blame(stage: Stage, detail: str, parts: Sequence[Part] = ()) -> Blame:
    # A whole pass does too many things for two failures in it to be one bug.
    if len(parts) != 1 or parts[0].kind == "pass":
        return Blame(stage, detail, "pytorch-compile", cure=_either(parts) or None)
    (part,) = parts
    return Blame(stage, detail, "pytorch-compile", torchs_decomposition(part.name) if _is_torchs(part) else str(part))


def _is_torchs(part: Part) -> bool:
    """Whether it is a decomposition that Inductor takes from torch's own table."""
    if part.kind != "decomposition" or not part.name.startswith("aten."):
        return False
    op = operator.attrgetter(part.name)(torch.ops)
    return op in decomposition_table and select_decomp_table().get(op) is decomposition_table[op]


def _either(parts: Sequence[Part]) -> str:
    return " or ".join(map(str, parts))


def _after(kept: Sequence[Part]) -> str:
    if not kept:
        return ""
    return f" after {kept[-1] if kept[-1].kind in _PASSES else f'that of {kept[-1].name}'}"


def _first_guilty(parts: list[Part], fails_with: Callable[[str, list[Part]], bool | None]) -> list[Part]:
    """The part whose turn brings the failure, given that there is none without any, and that there is with all.

    Several, where the experiments between them end in other failures.
    """
    guilty = turning_point(len(parts), lambda count: fails_with(_after(parts[:count]), parts[:count]))
    return parts[guilty.start : guilty.stop]


def _without_comments(code: str) -> str:
    return re.sub(r"(?m)^ *# .*$", "", code)


class Inquiry:
    def __init__(self, trials: Trials, dynamic: bool | None, options: Mapping[str, Any]) -> None:
        self._trials, self._dynamic, self._options = trials, dynamic, dict(options)

    def blame(self) -> Blame:
        blame = self._before_inductor() or self._in_inductor()
        if self._dynamic is not False and self._fails("static shapes", dynamic=False) is False:
            blame = only_with(blame, "dynamic shapes")
        if self._options and self._fails("default options", options=None) is False:
            blame = only_with(blame, f"the options {', '.join(self._options)}")
        return blame

    def _fails(self, name: str, is_off: Callable[[Part], bool] = lambda _: False, **changes: Any) -> bool | None:
        settings = self._settings() | changes
        return self._trials.fails(name, lambda: switched(is_off), **settings)

    def survey(self, name: str = "survey", options: Mapping[str, Any] | None = None) -> Survey:
        trials, settings = self._trials, {"dynamic": self._dynamic, "options": self._options | dict(options or {})}
        return trials.recall(name, lambda: survey(lambda: trials.run(**settings), trials.is_one_graph)) or Survey()

    def _before_inductor(self) -> Blame | None:
        dynamo = fails_in_dynamo(self._trials, self._dynamic)
        if dynamo:
            return DYNAMO
        if self._fails('backend="aot_eager"', backend="aot_eager", options=None):
            if dynamo is None:
                return _blame("unknown", 'Dynamo or AOTAutograd: backend="eager" fails in another way')
            return _blame("aot-autograd", 'AOTAutograd: backend="eager" is right, and backend="aot_eager" fails')
        return self._decomposition()

    def _decomposition(self) -> Blame | None:
        backend = "aot_eager_decomp_partition"

        @contextmanager
        def decomposing(kept: list[Part] | None) -> Iterator[None]:
            def is_off(part: Part) -> bool:
                return kept is not None and part.kind == "decomposition" and part not in kept

            # Decompositions read Inductor's settings, which this backend does not take.
            options = {key.replace("-", "_"): value for key, value in self._options.items()}
            with config.patch(options), switched(is_off):
                yield

        def fails(name: str, kept: list[Part] | None) -> bool | None:
            under = functools.partial(decomposing, kept)
            return self._trials.fails(name, under, backend=backend, dynamic=self._dynamic)

        if not fails(f'backend="{backend}"', None):
            return None
        if fails("no decompositions", []) is not False:
            return _blame("unknown", f'backend="{backend}" fails, and is not right without its decompositions either')
        parts = [part for part in self.survey().parts if part.kind == "decomposition"]
        guilty = _first_guilty(parts, lambda after, kept: fails(f"no decompositions{after}", kept))
        return _blame("decomposition", _either(guilty) or "one of Inductor's decompositions", guilty)

    def _in_inductor(self) -> Blame:
        if not self._fails("Inductor, without its caches of graphs"):
            return self._cache()
        found = self.survey()
        graph_fails = self._fails("no lowerings", lambda part: part.kind == "lowering")
        if graph_fails and (blame := self._graph_pass(found, lowered=False)):
            return blame
        loops_fail = self._trials.fails("lowered loops, interpreted", self._interpreting, **self._settings())
        if loops_fail is None and found.has_loops and self._trials.recall("bounds", self._leaves_bounds):
            loops_fail = True
        if not loops_fail and (blame := self._codegen(found, loops_fail is False, graph_fails is False)):
            return blame
        if graph_fails is not False:
            blame = self._graph_pass(found, lowered=True)
            return blame or _blame("unknown", "after the decompositions, but no switch of Inductor's cures it")
        guilty = self._lowerings(found)
        where = _either(guilty) or "a lowering"
        if loops_fail or (found.is_lowered and not found.has_loops):
            return _blame("lowering", where, guilty)
        return _blame("unknown", f"{where}, or the code generated for it: falling back to eager's kernel cures it")

    def _cache(self) -> Blame:
        def fails(name: str, of_autograd: bool) -> bool | None:
            return self._trials.fails(name, functools.partial(graph_caches, of_autograd), **self._settings())

        if not self._trials.uses_caches or not fails("with both caches of graphs", True):
            return _blame("unknown", "the failure does not recur when compiled afresh: it is flaky")
        if fails("without AOTAutograd's cache", False) is False:
            return _blame("aot-autograd", "AOTAutograd's cache: it gives a graph what was compiled for another")
        return _blame("backend", "Inductor's cache of graphs: it gives a graph what was compiled for another")

    def _settings(self) -> dict[str, Any]:
        return {"dynamic": self._dynamic, "options": self._options}

    @contextmanager
    def _interpreting(self) -> Iterator[None]:
        with switched(), interpreting():
            yield

    def _leaves_bounds(self) -> bool:
        try:
            with self._interpreting():
                self._trials.run(**self._settings())
        except Exception as error:
            return isinstance(error, OutOfBounds)
        return False

    def _graph_pass(self, found: Survey, lowered: bool) -> Blame | None:
        """Without lowerings, there is nothing to build, and no later fault that a pass could merely expose."""

        def fails(name: str, kept: list[Part], lowered: bool = lowered) -> bool | None:
            def is_off(part: Part) -> bool:
                return part not in kept if part.kind in _PASSES else part.kind == "lowering" and not lowered

            return self._fails(name if lowered else f"{name}, and no lowerings", is_off)

        parts = [part for part in found.parts if part.kind in _PASSES]
        if not parts or fails("no graph passes", []) is not False:
            return None
        guilty = _first_guilty(parts, lambda after, kept: fails(f"no graph passes{after}", kept))
        if lowered:
            return _blame("unknown", f"{_either(guilty)}, or a later stage that it exposes: switching it off cures it")
        kept = parts[: parts.index(guilty[0])]
        if fails(f"no graph passes{_after(kept)}", kept, lowered=True) is not False:
            return None
        return _blame("graph-pass", _either(guilty), guilty)

    def _lowerings(self, found: Survey) -> list[Part]:
        def fails(after: str, kept: list[Part]) -> bool | None:
            return self._fails(f"no lowerings{after}", lambda part: part.kind == "lowering" and part not in kept)

        return _first_guilty([part for part in found.parts if part.kind == "lowering"], fails)

    def _cure(self, found: Survey) -> str | None:
        for name, options in _CODEGEN_SWITCHES.items():
            is_same = found.code and _without_comments(self.survey(name, options).code) == _without_comments(found.code)
            if not is_same and self._fails(name, options=self._options | options) is False:
                return name
        return None

    def _codegen(self, found: Survey, loops_are_right: bool, falling_back_cures: bool) -> Blame | None:
        cure = self._cure(found) if found.is_lowered else None
        raises_after_lowering = found.is_lowered and not found.code
        if not (cure or loops_are_right or raises_after_lowering):
            return None
        guilty = self._lowerings(found) if falling_back_cures else []
        what = f"the code for {' or '.join(part.name for part in guilty)}" if guilty else "the generated code"
        why = "the lowered loops are right when interpreted" if loops_are_right else "it raises after lowering"
        if cure:
            options = ", ".join(f"{key}={value}" for key, value in _CODEGEN_SWITCHES[cure].items())
            why = f"right with {cure} ({options})"
        # The other switches are about how operators meet.
        is_narrow = len(guilty) == 1 and cure in (None, "vectorisation off")
        culprit = f"the {'vector ' * bool(cure)}code for {guilty[0].name}" if is_narrow else None
        return replace(_blame("codegen", f"{what}: {why}"), culprit=culprit, cure=cure)
