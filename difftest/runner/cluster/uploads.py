"""The user's files that a node needs. No filesystem is taken to be shared."""

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from difftest.errors import UsageError
from difftest.program import Program
from difftest.settings import BackendSpec
from difftest.sources.entries import Unreadable
from difftest.sources.values import read_values, serialise_values

# A node must use its own install of these, even if the user works in their checkout.
_INSTALLED = ("difftest", "torch", "triton", "jax", "onnxruntime")


@dataclass(frozen=True)
class Upload:
    """A backend, with the user's Python files that it consists of."""

    spec: BackendSpec
    files: dict[str, bytes]
    """By their paths within one folder."""
    setup: tuple[dict[str, bytes], ...] = ()
    """The same for each of its setup files."""

    def unpack(self, folder: Path) -> BackendSpec:
        homes = [folder / f".setup-{n}" for n in range(len(self.setup))]
        for home, files in zip([folder, *homes], [self.files, *self.setup], strict=True):
            for name, content in files.items():
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                (home / name).write_bytes(content)
        setup = tuple(str(home / Path(path).name) for home, path in zip(homes, self.spec.setup, strict=True))
        located = str(folder / Path(str(self.spec.argument)).name) if self.spec.name == "kernels" else None
        return replace(self.spec, setup=setup, located=located)


def pack(spec: BackendSpec) -> Upload:
    return Upload(spec, _own_files(spec), tuple(_with_imports(Path(path).parent, [Path(path)]) for path in spec.setup))


def _own_files(spec: BackendSpec) -> dict[str, bytes]:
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
                raise UsageError(f"cannot send {path} to the nodes: {error.strerror}") from None
            pending += [file for module in set(_imports(files[name])) for file in _files_of(module, folder)]
    return files


def values_of(program: Program) -> bytes | None:
    """A file with the captured values that this program uses, if it uses any."""
    try:
        contents = {spec.data.digest: read_values(spec)[1] for _, spec in program.inputs if spec.data}
    except Unreadable as error:
        raise UsageError(f"a case cannot be sent to a node: {error}") from None
    return serialise_values(contents) if contents else None
