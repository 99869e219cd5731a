"""What a worker prints. Only its end is kept, in memory, so a flood of it costs no disk."""

import os
import threading

# Python's own last words, which follow the cause, list every kernel that the process has loaded.
_TAIL = 2**20
_PATIENCE = 5.0


class Log:
    def __init__(self) -> None:
        """`inlet` is for the worker. Close it once the worker has it."""
        outlet, self.inlet = os.pipe()
        self._tail = b""
        self._reader = threading.Thread(target=self._drain, args=(outlet,), daemon=True)
        self._reader.start()

    def _drain(self, outlet: int) -> None:
        with open(outlet, "rb", buffering=0) as pipe:
            while chunk := pipe.read(_TAIL):
                self._tail = (self._tail + chunk)[-_TAIL:]

    def clear(self) -> None:
        self._tail = b""

    def last_words(self) -> str:
        """Call it once the worker and its children have ended."""
        self._reader.join(_PATIENCE)
        return self._tail.decode(errors="replace")
