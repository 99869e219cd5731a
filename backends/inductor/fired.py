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
from .passes import Step, custom_passes, entries_of, intercepting, pattern_of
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
        self._own = [entry for entry in entries if pattern_of(entry).is_own]
        self._known = set(map(pattern_of, self._own))
        self._lists: dict[PatternMatcherPass, None] = {}
        """In the order in which Inductor first applied them."""

    def passes(self, device: str, options: Mapping[str, Any], under: Conditions = nullcontext) -> set[Pass]:
        patterns = self.patterns(device, options, under)
        return {*self._known, *custom_passes(), *map(pattern_of, patterns)}

    def patterns(self, device: str, options: Mapping[str, Any], under: Conditions = nullcontext) -> list[PatternEntry]:
        """Inductor registers its patterns when it first needs them, and names its passes as it runs them."""
        if not self._lists:
            model = Model(torch.nn.Linear(2, 2, device=device).eval(), "eval", list, lambda kind: kind())
            compiled = compiled_model(model, under, options=dict(options))
            with self.noting(set()), building_nothing(), suppress(Exception), compiled.conditions(), torch.no_grad():
                compiled.call(torch.ones(2, 2, device=device))
        return list({id(entry): entry for entry in (*entries_of(self._lists), *self._own)}.values())

    @contextmanager
    def noting(self, fired: set[str]) -> Iterator[None]:
        """A pass that raises has fired too, since it has decided what became of the case."""
        apply = PatternMatcherPass.apply

        def apply_list(patterns: PatternMatcherPass, *arguments: Any, **options: Any) -> int:
            if not _traces_a_pattern():
                self._lists[patterns] = None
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
