"""Telling a refusal from a fault, and cutting either down to its cause."""

import contextlib
import re
from collections.abc import Iterator

import torch

from difftest.backend import Failed, Unsupported, is_slip


class ExportError(Exception):
    """torch's exporter failed on a program that it should take."""


class SessionError(Exception):
    """ONNX Runtime rejected the exported model, or failed while running it."""


# These take any data but float8, so another type that they reject is that of an index or size that the exporter made.
_MOVES_DATA = "Gather|Scatter|Slice|Reshape|Expand|Tile|Pad|Where|Concat|Split|Squeeze|Unsqueeze"
_REFUSALS = re.compile(
    "|".join(
        [
            r"No ONNX function found",
            r"No decompositions registered",
            r"this is banned",
            r"\bNOT_IMPLEMENTED\b",
            r"\bNotImplementedError\b",
            # ONNX's own definition of the operator lacks the dtype.
            rf"Type 'tensor\(\w+\)' of input parameter \S+ of operator \((?!{_MOVES_DATA})\w+\) in node \S+ is invalid",
            r"Type 'tensor\(float8\w+\)' of input parameter",
            r"(?i:\b(not (yet |currently )?(supported|implemented)|unsupported (\w+ )?(data ?)?d?type)\b)",
        ]
    )
)
_NOISE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\x1b\[[0-9;]*m", ""),
        # A kernel's failure has a status code from `session.run`, and none from a run with I/O binding.
        (r"\[ONNXRuntimeError\] : \d+ : (?:\w+ : (?=Non-zero status code))?", ""),
        (r"<OpOverload\(op='([\w.]+)', overload='(\w+)'\)>", r"\1.\2"),
        # A C++ source position, with the signature of its function.
        (r"/\S+\.(?:cc|h|cu|cpp):\d+ (?:.*?\)(?: const)?(?: \[with .*?\])? )?", ""),
        (r" at 0x[0-9a-f]+", ""),
        (r"Error in execution: |Non-zero status code returned while |This is an invalid model\. ", ""),
        (r" Name:'[^']*' Status Message:", ""),
        (r"\s+", " "),
    ]
]
_LONGEST = 400


def root_cause(error: BaseException) -> str:
    """The innermost exception's words, on one line."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(error).strip().splitlines()[:2])
    if "[ONNXRuntimeError]" not in text and type(error) not in (RuntimeError, Failed):
        text = f"{type(error).__name__}: {text}"
    for pattern, replacement in _NOISE:
        text = pattern.sub(replacement, text)
    return text.strip() if len(text) <= _LONGEST else text[:_LONGEST] + "..."


@contextlib.contextmanager
def blamed_on(who: str, fault: type[Exception]) -> Iterator[None]:
    """Raise what goes wrong inside as `Unsupported` if it says that something is lacking, else as `fault`."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if is_slip(error):
            raise
        cause = root_cause(error)
        raise (Unsupported if _REFUSALS.search(cause) else fault)(f"{who}: {cause}") from error
