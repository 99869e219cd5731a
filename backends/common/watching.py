"""The half of `HasPasses` that the adapters share."""

from collections.abc import Iterator
from contextlib import contextmanager

from difftest.backend import Watch


class Watched:
    watch: Watch | None = None
    """Unless there is one, nobody wants to know what fires."""

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        outer, self.watch = self.watch, watch
        try:
            yield
        finally:
            self.watch = outer
