"""The names that `disabled_optimizers` takes. ONNX Runtime has no call that lists them, and ignores a wrong one."""

import contextlib
import os
import re
import tempfile

from onnx import ModelProto

from difftest.backend import Unsupported

from .errors import SessionError
from .session import Settings, open_session

RULE_BASED = "RuleBasedTransformer"
# The log names the transformers that apply these rules, but not the rules. One is blamed only if disabling it helps,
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


def transformers(model: ModelProto, settings: Settings, *, acting: bool) -> list[str]:
    """Those that a session applies, in order. With `acting`, only those that change the model or fail on it."""
    names: list[str] = []
    for started, finished, modified, status in _EVENT.findall(_log(model, settings)):
        if started or names[-1:] != [finished]:
            names.append(started or finished)
        if acting and (modified, status) == ("0", "OK"):
            names.pop()
    return list(dict.fromkeys(names))


def _log(model: ModelProto, settings: Settings) -> str:
    """What the C++ library writes while it loads the model."""
    with tempfile.TemporaryFile() as file:
        saved = os.dup(_STDERR)
        try:
            os.dup2(file.fileno(), _STDERR)
            with contextlib.suppress(SessionError, Unsupported):
                open_session(model, settings.having(log_severity_level=_VERBOSE))
        finally:
            os.dup2(saved, _STDERR)
            os.close(saved)
        file.seek(0)
        return file.read().decode(errors="replace")
