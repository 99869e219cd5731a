"""Real tensor values, in a safetensors file beside a trace.

A trace names values only by their digest, and the file's name follows from the trace's own. So a trace cannot point
at another file, and a case's id covers its values.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from difftest.program import DTYPES, Program, TensorSpec
from difftest.sources.entries import Unreadable

_FORMAT = {"difftest": "1"}


def digest_of(dtype: str, content: bytes) -> str:
    return hashlib.sha256(dtype.encode() + b" " + content).hexdigest()[:32]


def values_beside(trace: Path) -> Path:
    return trace.with_name(trace.name.partition(".")[0] + ".safetensors")


def serialise_values(contents: Mapping[str, bytes]) -> bytes:
    """Each tensor is kept as its bytes in row-major order, since safetensors lacks some of our dtypes."""
    import numpy as np
    from safetensors.numpy import save

    return save({digest: np.frombuffer(content, np.uint8) for digest, content in contents.items()}, _FORMAT)


def read_values(spec: TensorSpec) -> tuple[str, bytes]:
    """The dtype in which an input's values were kept, and their bytes."""
    from safetensors import SafetensorError, safe_open

    assert spec.data is not None
    digest, file = spec.data.digest, spec.data.file
    if file is None:
        raise Unreadable("stored values are found only beside a trace file: give the file's path")
    if not os.path.isfile(file):
        raise Unreadable(f"its values are in {file}, which is missing")
    try:
        with safe_open(file, "numpy") as stored:
            if (stored.metadata() or {}).get("difftest") != _FORMAT["difftest"]:
                raise Unreadable(f"{file} does not hold values in format {_FORMAT['difftest']} of difftest capture")
            content = stored.get_tensor(digest).tobytes()
    except (SafetensorError, OSError, TypeError) as error:
        raise Unreadable(f"{file} is damaged or has changed since the capture: {error}") from None
    # The dtype may no longer be the input's, as under --dtype.
    for dtype in sorted(DTYPES, key=lambda dtype: dtype != spec.dtype):
        if len(content) == spec.numel * DTYPES[dtype].size and digest_of(dtype, content) == digest:
            return dtype, content
    raise Unreadable(f"the values {digest} in {file} have changed since the capture, or do not fit their tensor")


class ValueFile:
    """The values that one trace file may use."""

    def __init__(self, trace: Path) -> None:
        self._trace = trace
        self._checked: set[TensorSpec] = set()

    def attach(self, program: Program) -> Program:
        """The program with this file as the home of its values, all of which are there and intact."""
        if any(spec.data and spec.data.file is not None for _, spec in program.inputs):
            raise Unreadable("a trace cannot name a file: its values are read from the .safetensors file beside it")
        file = values_beside(self._trace.parent.resolve() / self._trace.name)
        if Path(os.path.realpath(file)).parent != file.parent:
            raise Unreadable(f"{file} is a link that leaves the trace's folder: put the file itself there")
        program = program.with_data_in(str(file))
        for _, spec in program.inputs:
            if spec.data is not None and spec not in self._checked:
                if read_values(spec)[0] != spec.dtype:
                    raise Unreadable(f"the values {spec.data.digest} in {file} are not of the dtype {spec.dtype}")
                self._checked.add(spec)
        return program
