"""The names that `disabled_optimizers` takes. ONNX Runtime has no call that lists them, and ignores a wrong one."""

import contextlib
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx import ModelProto

from difftest.backend import Unsupported

from .errors import SessionError
from .session import Settings, open_session, trivial_model

RULE_BASED = "RuleBasedTransformer"
# The log names the transformers that apply these rules, but not the rules. One counts only if disabling it shows,
# so a name that a release lacks is harmless.
RULES = (
    "EliminateIdentity",
    "EliminateSlice",
    "UnsqueezeElimination",
    "EliminateDropout",
    "ExpandElimination",
    "CastElimination",
    "CastChainElimination",
    "PreShapeNodeElimination",
    "NoopElimination",
    "DivMulFusion",
    "FuseReluClip",
    "GemmSumFusion",
    "GemmTransposeFusion",
    "NotWhereFusion",
    "ConvAddFusion",
    "ConvMulFusion",
    "ConvBNFusion",
    "Pad_Fusion",
    "MatMul_BatchNormalization_Fusion",
)

_VERBOSE = 0
_STDERR = 2
_EVENT = re.compile(r"Applying graph transformer (\S+) on|GraphTransformer (\S+) modified: (\d) with status: (\S+)")


class _Loading(NamedTuple):
    """What can be seen of a session's work on a model."""

    events: list[tuple[str, str, str, str]]
    nodes: list[tuple[str, str]]
    """The name and operator of each, as the first level of optimisers left them."""

    def transformers(self, acting: bool) -> list[str]:
        names: list[str] = []
        for started, finished, modified, status in self.events:
            if started or names[-1:] != [finished]:
                names.append(started or finished)
            if acting and (modified, status) == ("0", "OK"):
                names.pop()
        return list(dict.fromkeys(names))


def transformers(model: ModelProto, settings: Settings, *, acting: bool) -> list[str]:
    """Those that a session applies, in order. With `acting`, only those that change the model or fail on it."""
    return _load(model, settings).transformers(acting)


def all_optimizers(settings: Settings) -> list[str]:
    names = transformers(trivial_model(), settings, acting=False)
    rules = RULES if any(RULE_BASED in name for name in names) else ()
    return [*names, *(rule for rule in rules if rule not in settings.disabled_optimizers)]


def fired(model: ModelProto, settings: Settings) -> list[str]:
    """The transformers and rules that change the model. A rule does if the session does something else without it."""
    usual = _load(model, settings)

    def acting(rules: Sequence[str]) -> list[str]:
        if _load(model, settings.without(rules)) == usual:
            return []
        half = len(rules) // 2
        return acting(rules[:half]) + acting(rules[half:]) if half else list(rules)

    names = usual.transformers(acting=True)
    return names + acting(RULES) if any(RULE_BASED in name for name in names) else names


def _load(model: ModelProto, settings: Settings) -> _Loading:
    """In a session of its own, since one that logs would go on doing so while it is timed."""
    settings = replace(settings, entries={**settings.entries, "session.disable_prepacking": "1"})
    nodes: list[tuple[str, str]] = []
    with tempfile.TemporaryFile() as file:
        saved = os.dup(_STDERR)
        try:
            os.dup2(file.fileno(), _STDERR)
            with contextlib.suppress(SessionError, Unsupported):
                session = open_session(model, settings.having(log_severity_level=_VERBOSE))
                parts = session.get_provider_graph_assignment_info()
                nodes = sorted((node.name, node.op_type) for part in parts for node in part.get_nodes())
                del parts, session
        finally:
            os.dup2(saved, _STDERR)
            os.close(saved)
        file.seek(0)
        return _Loading(_EVENT.findall(file.read().decode(errors="replace")), nodes)
