"""From what `difftest check` is given to cases. No file is run here."""

import fnmatch
import hashlib
import importlib.util
import os
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from difftest.errors import UsageError
from difftest.program import Mode
from difftest.program.models import ARCHIVE, SOURCE, ModelFile

_MODEL_NAMES = re.compile(rb"\b(get_inputs|get_init_inputs|load_args)\b")


@dataclass(frozen=True)
class ModelCase:
    id: str
    file: ModelFile
    name: str
    text: str
    """What a reader is shown of it."""


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {(error.strerror or str(error)).lower()}") from None


def _is_helper(path: Path, others: Sequence[Path]) -> bool:
    """A file that is no model, and that a neighbour imports."""
    imports = re.compile(rb"(?m)^\s*(from|import)\b.*\b" + re.escape(os.fsencode(path.stem)) + rb"\b")
    neighbours = (other for other in others if other.parent == path.parent and other.suffix == SOURCE and other != path)
    is_model = path.suffix != SOURCE or _MODEL_NAMES.search(_read(path))
    return not is_model and any(imports.search(_read(other)) for other in neighbours)


def _files(given: str) -> Iterator[Path]:
    path = Path(os.path.expanduser(given))
    if not path.is_dir():
        if path.exists() and path.suffix not in (SOURCE, ARCHIVE):
            advice = "difftest takes no ONNX file" if path.suffix == ".onnx" else "give traces to difftest run --traces"
            raise UsageError(f"{given} is neither a {SOURCE} file, a {ARCHIVE} archive nor a folder: {advice}")
        yield path
        return
    found = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix in (SOURCE, ARCHIVE)
        and not file.is_dir()
        and not any(part.startswith((".", "__")) for part in file.relative_to(path).parts)
    ]
    if not found:
        raise UsageError(f"{given} holds no {SOURCE} or {ARCHIVE} file")
    yield from (file for file in found if not _is_helper(file, found))


def source_text(path: Path) -> str:
    """As Python reads it. It is empty for an archive, and for a file whose worker will say what is wrong with it."""
    try:
        return importlib.util.decode_source(_read(path)) if path.suffix == SOURCE else ""
    except (SyntaxError, ValueError):
        return ""


def model_case(path: Path, mode: Mode, content: bytes, name: str | None = None, salt: str = "") -> ModelCase:
    """Its id is that of the file's name and content, wherever it lies."""
    name = (name or path.stem).encode(errors="backslashreplace").decode()
    key = hashlib.sha256(f"{name} {mode} {salt}\n".encode(errors="backslashreplace") + content).hexdigest()[:16]
    return ModelCase(key, ModelFile(os.path.abspath(path), mode), name, source_text(path) or f"# {name}{path.suffix}\n")


def model_cases(
    given: Sequence[str],
    modes: Sequence[Mode],
    names: Sequence[str] = (),
    ids: Sequence[str] = (),
    limit: int | None = None,
    seed: int = 0,
) -> list[ModelCase]:
    """Each file in each mode. `names` are globs, and a limit takes a seeded sample of the files."""
    paths = {os.path.abspath(path): path for each in given for path in _files(each)}
    cases: dict[str, ModelCase] = {}
    for path, content in ((path, _read(path)) for path in paths.values()):
        for mode in modes:
            case = model_case(path, mode, content)
            # Two files that are alike may import different neighbours.
            case = model_case(path, mode, content, salt=str(path)) if case.id in cases else case
            cases[case.id] = case
    chosen = list(cases.values())
    for flag, texts, fits in (
        ("--model", names, lambda case, text: fnmatch.fnmatchcase(case.name.lower(), text.lower())),
        ("--case", ids, lambda case, text: text == case.name or (len(text) > 3 and case.id.startswith(text))),
    ):
        if missing := [text for text in texts if not any(fits(case, text) for case in chosen)]:
            raise UsageError(f"{flag} {missing[0]!r} matches none of these models")
        chosen = [case for case in chosen if not texts or any(fits(case, text) for text in texts)]
    files = list(dict.fromkeys(case.file.path for case in chosen))
    random.Random(seed).shuffle(files)
    return [case for case in chosen if case.file.path in files[:limit]]
