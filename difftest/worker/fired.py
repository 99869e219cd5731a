"""Collecting the passes that fire in one compilation."""

from contextlib import AbstractContextManager, nullcontext

from difftest.backend.passes import HasPasses, Watch


class Fired:
    def __init__(self, backend: object = None) -> None:
        self._backend = backend if isinstance(backend, HasPasses) else None
        self._names: set[str] | None = None

    def watching(self, is_all: bool = False) -> AbstractContextManager[None]:
        if self._backend is None:
            return nullcontext()
        self._names = set() if self._names is None else self._names
        return self._backend.watching(Watch(self._names, is_all))

    @property
    def names(self) -> list[str] | None:
        """None if the backend cannot tell, or was never asked to compile."""
        return None if self._names is None else sorted(self._names)
