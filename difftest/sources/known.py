"""A quick check of operator names that does not import torch."""

import functools
import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path

# The dataset records these overloads, torch has since dropped them, and difftest migrates them.
RETIRED = frozenset(
    {
        "aten.sum.SymInt",
        "aten.im2col_backward.default",
        "aten.col2im_backward.default",
        "aten.upsample_nearest2d_backward.vec",
        "aten.upsample_bilinear2d_backward.vec",
    }
)
_DECLARATION = re.compile(r"^(?:- func|  autogen): *([\w., ]+)", re.MULTILINE)


def unknown_operators(ops: Iterable[str]) -> set[str]:
    """The full names that the installed torch's table of native functions lacks, and that are not migrated.

    This is a screen: torch may register more operators when it loads, and without the table every name is returned.
    """
    return set(ops) - _declared() - RETIRED


def with_namespace(op: str) -> str:
    """BackendBench writes `add.Tensor`. Only torch's table can tell that from `prims.add`."""
    if op.count(".") > 1 or op.startswith(("aten.", "aten::")):
        return op
    return op if unknown_operators([f"aten.{op}" if "." in op else f"aten.{op}.default"]) else f"aten.{op}"


@functools.cache
def _declared() -> frozenset[str]:
    spec = importlib.util.find_spec("torchgen")
    if spec is None or spec.origin is None:
        return frozenset()
    try:
        text = (Path(spec.origin).parent / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    except OSError:
        return frozenset()
    names = (name.strip() for listed in _DECLARATION.findall(text) for name in listed.split(","))
    return frozenset(f"aten.{name}" if "." in name else f"aten.{name}.default" for name in names)
