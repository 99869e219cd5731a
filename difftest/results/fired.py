"""The names of passes that have fired."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase


def united(lists: Iterable[Sequence[str] | None]) -> list[str] | None:
    """None if none of them can tell."""
    known = [names for names in lists if names is not None]
    return sorted({name for names in known for name in names}) if known else None


def matching(globs: Sequence[str], names: Iterable[str] | None) -> list[str]:
    """The names that some glob matches, whole or after their last dot, in any letter case."""

    def fits(name: str) -> bool:
        return any(fnmatchcase(text, glob.lower()) for glob in globs for text in (name, name.rpartition(".")[2]))

    return [name for name in names or () if fits(name.lower())]
