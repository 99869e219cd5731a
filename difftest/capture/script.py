"""Running a user's script in this process, as `python SCRIPT` would."""

import atexit
import importlib.abc
import importlib.machinery
import importlib.util
import os
import signal
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any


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


def say(text: str) -> None:
    os.write(2, f"difftest: {text}\n".encode(errors="backslashreplace"))


def run_script(arguments: Sequence[str], after_torch: Callable[[], None], at_end: Callable[[], None]) -> None:
    """`arguments` start with the script. `at_end` also runs in any process that the script forks."""
    sys.argv = list(arguments)
    path, interrupted = os.path.abspath(sys.argv[0]), False
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    script.__file__, script.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
    sys.meta_path.insert(0, _AfterTorch(after_torch))

    # Registered first, so it runs last: after the script's threads and its own exit handlers.
    @atexit.register
    def end() -> None:
        at_end()
        if interrupted:  # Python ends by the signal, so that the shell knows
            sys.stdout.flush()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)

    try:
        with open(path, "rb") as source:
            code = compile(source.read(), path, "exec")
        exec(code, vars(script))
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        interrupted = isinstance(error, KeyboardInterrupt)
        sys.exit(1)
