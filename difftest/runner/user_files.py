"""The user's Python files that a backend consists of, found by reading their imports. None is run."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path

from difftest.errors import UsageError
from difftest.settings import BackendSpec

# A node must use its own install of these, even if the user works in their checkout.
_INSTALLED = ("difftest", "torch", "triton", "jax", "onnxruntime", "openvino", "iree", "tvm")


def setup_files(path: str) -> dict[str, bytes]:
    """A setup file and what it imports, by their paths within its folder."""
    return _with_imports(Path(path).parent, [Path(path)])


def backend_files(spec: BackendSpec) -> dict[str, bytes]:
    """By their paths within one folder."""
    if spec.name == "kernels":
        path = Path(str(spec.argument))
        if not path.is_file():
            raise UsageError(f"the backend {spec.label} cannot run: {path} is not a Python file")
        return _with_imports(path.parent, [path])
    module, _, function = (spec.argument or "").partition(":")
    if spec.name == "compile" and function:
        for folder in map(Path, [*os.environ.get("PYTHONPATH", "").split(os.pathsep), "."]):
            if files := _files_of(module, folder):
                return _with_imports(folder, files)
    return {}


def _files_of(module: str, folder: Path) -> list[Path]:
    """The module's file, or all those of its package, if the folder has it."""
    top = module.partition(".")[0]
    if top in _INSTALLED:
        return []
    single = folder / f"{top}.py"
    return [single] if single.is_file() else sorted((folder / top).rglob("*.py"))


def _imports(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # the worker that loads the file will say what is wrong with it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _with_imports(folder: Path, pending: list[Path]) -> dict[str, bytes]:
    """These files, and all that they import from the folder."""
    files: dict[str, bytes] = {}
    while pending:
        path = pending.pop()
        if (name := str(path.relative_to(folder))) not in files:
            try:
                files[name] = path.read_bytes()
            except OSError as error:
                raise UsageError(f"cannot read {path}: {error.strerror}") from None
            pending += [file for module in set(_imports(files[name])) for file in _files_of(module, folder)]
    return files
