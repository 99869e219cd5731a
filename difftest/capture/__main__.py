"""The process of `difftest capture`: it runs a script as `python SCRIPT` would, under a capture."""

import atexit
import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import signal
import sys
import types
from collections.abc import Callable
from typing import Any

from difftest.capture.context import Capture


class _AfterTorch(importlib.abc.MetaPathFinder):
    """Waits for the script to import torch, since it may first set variables such as OMP_NUM_THREADS."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then
        self._searching = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_then(module: types.ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._then()

        spec.loader.exec_module = execute_then
        return spec


class _Reported(Capture):
    """Says on standard error what it wrote."""

    interrupted = False

    def _save(self, recorder: Any) -> None:
        try:
            super()._save(recorder)
        except OSError as error:
            _say(f"cannot write to {self.files.folder}: {error.strerror or error}")
            sys.stdout.flush()
            os._exit(2)
        for note in self.notes:
            _say(note)
        if self.rows:
            values = f", {self.with_values:,} of them with real values," if self.with_values else ""
            _say(
                f"{self.calls:,} calls as {self.rows:,} rows and {self.chains:,} chains{values} in {self.files.folder}"
            )

    def end(self, process: int) -> None:
        self.finish()
        if not self.rows and os.getpid() == process:
            _say("no traces were written: this process made no ATen call that a trace can hold")
        if self.interrupted:  # Python ends by the signal, so that the shell knows
            sys.stdout.flush()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


def _say(text: str) -> None:
    os.write(2, f"difftest: {text}\n".encode(errors="backslashreplace"))


def main() -> None:
    capture = _Reported(**json.loads(sys.argv[1]))
    sys.argv = sys.argv[2:]
    path = os.path.abspath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__, script.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
    sys.meta_path.insert(0, _AfterTorch(capture.start))
    # Registered first, so it runs last: after the script's threads and its own exit handlers.
    atexit.register(capture.end, os.getpid())
    try:
        with open(path, "rb") as source:
            code = compile(source.read(), path, "exec")
        exec(code, vars(script))
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        capture.interrupted = isinstance(error, KeyboardInterrupt)
        sys.exit(1)


if __name__ == "__main__":
    main()
