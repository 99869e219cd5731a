"""Which operator names a trace may call. Whether torch has the operator is checked later, where torch is loaded."""

import functools
import re

from difftest.program.literals import ParseError, quote

_NAME = re.compile(r"(?:torch\.ops\.)?(\w+)(?:\.|::)(\w+)(?:\.(\w+))?", re.ASCII)

# ATen operators that act on something other than tensors, by pattern.
_REFUSED = {
    "from_file|save|load": "it touches files",
    "_print|warn": "it writes to the process's output",
    "manual_seed|seed|set_grad_enabled|_cufft_(set|clear)_.*": "it changes the process's global state",
    "fork|wait|record_stream|_?backward|_remote_.*|.*_callback": "it schedules work outside the program",
}


@functools.lru_cache(maxsize=4096)
def operator_name(text: str) -> str:
    """The full name of an overload: `aten.relu` and `torch.ops.aten.relu.default` are `aten.relu.default`."""
    match = _NAME.fullmatch(text)
    if match is None:
        raise ParseError(f"{quote(text)} is not an operator name such as aten.add.Tensor")
    namespace, name, overload = match.groups()
    if namespace != "aten":
        raise ParseError(f"{quote(text)} is not an ATen operator: a trace can call only aten.*")
    for pattern, reason in _REFUSED.items():
        if re.fullmatch(pattern, name):
            raise ParseError(f"aten.{name} is refused because {reason}: a trace can call only tensor operators")
    return f"aten.{name}.{overload or 'default'}"
