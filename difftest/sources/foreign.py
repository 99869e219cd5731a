"""Naming a file that holds no traces, but that users may well take for some."""

import re
import shlex

from difftest.program.models import ARCHIVE, SOURCE

_HEAD = 2**20
_ARCHIVE = re.compile(rb"PK\x03\x04.*?(?:/archive_format|/data/weights/|serialized_exported_program)", re.DOTALL)
# A ModelProto's first field is its small version number, and the next is one of a few.
_ONNX = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_PROFILE = re.compile(rb'"traceEvents"\s*+:|"ph"\s*+:\s*+"\w"|Self CPU %')
_PYTHON = re.compile(rb"\A#!.*python|^(?:import|from) torch\b", re.MULTILINE)
_MODEL = re.compile(rb"^(?:def )?(?:get_inputs|get_init_inputs|get_calls|load_args) *+[(=]", re.MULTILINE)
# Traces with mistakes, whose own messages say more.
_NOTATION = re.compile(rb"[=(] *+T\([\[(]")


def what_else(data: bytes, path: str | None) -> str | None:
    """What the file is, and the command that takes it. Ask only about one that gave no case, since its name counts."""
    head, name, word = data[:_HEAD], (path or "").lower().removesuffix(".gz"), shlex.quote(path or "FILE")
    is_binary = _ARCHIVE.match(head) or _ONNX.match(head)
    if not is_binary and _NOTATION.search(head):
        return None
    if _ARCHIVE.match(head) or name.endswith(ARCHIVE):
        return f"it is a {ARCHIVE} archive of an exported model. To check it: difftest check {word}"
    if _ONNX.match(head) or name.endswith(".onnx"):
        return "it is an ONNX model, which no command of difftest takes"
    if name.endswith(SOURCE) or _PYTHON.search(head):
        if _MODEL.search(data):
            return f"it is a model's Python file, and --traces runs no code. To check it: difftest check {word}"
        return (
            f"it is a Python script, and --traces runs no code. To record its operators as traces: difftest capture "
            f"--out DIR {word}. To check what it compiles: difftest watch {word}"
        )
    if _PROFILE.search(head):
        return (
            "it is a profiler's trace, which no command of difftest takes. To record a script's operators as traces: "
            "difftest capture --out DIR SCRIPT"
        )
    return None
