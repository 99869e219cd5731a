"""The user's files that a node needs. No filesystem is taken to be shared."""

from dataclasses import dataclass, replace
from pathlib import Path

from difftest.errors import UsageError
from difftest.program import Program
from difftest.runner.user_files import backend_files, setup_files
from difftest.settings import BackendSpec
from difftest.sources.entries import Unreadable
from difftest.sources.values import read_values, serialise_values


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
    return Upload(spec, backend_files(spec), tuple(map(setup_files, spec.setup)))


def values_of(program: Program) -> bytes | None:
    """A file with the captured values that this program uses, if it uses any."""
    try:
        contents = {spec.data.digest: read_values(spec)[1] for _, spec in program.inputs if spec.data}
    except Unreadable as error:
        raise UsageError(f"a case cannot be sent to a node: {error}") from None
    return serialise_values(contents) if contents else None
