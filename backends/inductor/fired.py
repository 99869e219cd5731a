"""Which of Inductor's passes and patterns change a case, and which could."""

import gc
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor import pattern_matcher
from torch._inductor.pattern_matcher import PatternEntry, PatternMatcherPass

from difftest.backend import Model, Pass

from ..common.models import Conditions, compiled_model
from .passes import Step, custom_passes, intercepting, pattern_of
from .switches import building_nothing

_TRACERS = ("fwd_only", "joint_fwd_bwd")


def _traces_a_pattern() -> bool:
    """Inductor tidies the graphs of its patterns with other patterns. Those graphs are not the case's."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name in _TRACERS and code.co_filename == pattern_matcher.__file__ for code in codes)


class Record:
    """Make it after the setup files have run, and before the worker hides what it holds from the collector."""

    def __init__(self) -> None:
        # Nothing else leads to a pattern that the user has registered and that no pass applies.
        entries = (each for each in gc.get_objects() if issubclass(type(each), PatternEntry))
        self._known = {found for found in map(pattern_of, entries) if found.is_own}
        self._lists: set[PatternMatcherPass] = set()

    def passes(self, device: str, options: Mapping[str, Any], under: Conditions = nullcontext) -> set[Pass]:
        """Inductor registers its patterns when it first needs them, and names its passes as it runs them."""
        if not self._lists:
            model = Model(torch.nn.Linear(2, 2, device=device).eval(), "eval", list, lambda kind: kind())
            compiled = compiled_model(model, under, options=dict(options))
            with self.noting(set()), building_nothing(), suppress(Exception), compiled.conditions(), torch.no_grad():
                compiled.call(torch.ones(2, 2, device=device))
        entries = (entry for each in self._lists for entries in each.patterns.values() for entry in entries)
        return {*self._known, *custom_passes(), *map(pattern_of, entries)}

    @contextmanager
    def noting(self, fired: set[str]) -> Iterator[None]:
        """A pass that raises has fired too, since it has decided what became of the case."""
        apply = PatternMatcherPass.apply

        def apply_list(patterns: PatternMatcherPass, *arguments: Any, **options: Any) -> int:
            if not _traces_a_pattern():
                self._lists.add(patterns)
            return apply(patterns, *arguments, **options)

        def note(step: Step, take: Callable[[], Any]) -> Any:
            if step.applied is None or step.applied.name in fired or _traces_a_pattern():
                return take()
            self._known.add(step.applied)
            differs = step.snapshot()
            try:
                result = take()
            except Exception:
                fired.add(step.applied.name)
                raise
            if differs(result):
                fired.add(step.applied.name)
            return result

        with intercepting(note), patch.object(PatternMatcherPass, "apply", apply_list):
            yield
