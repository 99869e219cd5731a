"""A capture, from its start to its files."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from difftest.capture.files import Files
from difftest.errors import UsageError
from difftest.program.literals import MAX_NAME

if TYPE_CHECKING:
    from difftest.capture.recorder import Recorder

DEFAULT_CHAINS = 50


class Capture:
    """Records while it is entered, and writes its files on leaving, however that happens."""

    def __init__(self, out: str | os.PathLike[str], model: str, chains: int, values_mb: float) -> None:
        if not model.strip() or not model.isprintable():
            raise UsageError(f"a model's name must be printable text, not {model!r}")
        if len(model.strip()) > MAX_NAME:
            raise UsageError(f"the model's name has {len(model.strip()):,} characters; the limit is {MAX_NAME}")
        if chains < 0 or not 0 <= values_mb < float("inf"):
            raise UsageError("the number of chains and the size of the values must be 0 or more")
        self.model = model.strip()
        self.calls = self.rows = self.chains = self.with_values = 0
        """Once it has ended: the calls in rows, the distinct rows, the chains, and how many have real values."""
        self.lost: dict[tuple[str, str], int] = {}
        """The calls that could not be written, by operator and reason."""
        self.notes: list[str] = []
        self.files = Files(Path(out), self.model)
        self._limit, self._value_bytes = chains, int(values_mb * 2**20)
        self._running: tuple[Recorder, Callable[[], None]] | None = None
        self._process = os.getpid()
        self._graphs = 0

    def __enter__(self) -> Self:
        self.files.check()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()
        if self.notes:
            warnings.warn("\n".join(["the capture is incomplete:", *self.notes]), stacklevel=2)

    def start(self) -> None:
        from difftest.capture.recorder import Recorder
        from difftest.capture.tap import listen

        recorder = Recorder(self._limit > 0, self._value_bytes)
        self._running = recorder, listen(recorder)
        self._process, self._graphs = os.getpid(), _compiled_graphs()
        if _can_handle() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminated)

    def _terminated(self, number: int, _: object) -> None:
        try:
            self.finish()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def finish(self) -> None:
        """Stop and write the files. A signal that comes meanwhile takes effect afterwards."""
        if self._running is None or os.getpid() != self._process:
            return
        pending: list[int] = []
        numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if _can_handle() and signal.getsignal(n) is not None]
        handlers = {number: signal.signal(number, lambda number, _: pending.append(number)) for number in numbers}
        (recorder, stop), self._running = self._running, None
        try:
            stop()
            with recorder.lock:
                self._save(recorder)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler == self._terminated else handler)
            for received in pending:
                signal.raise_signal(received)

    def _save(self, recorder: "Recorder") -> None:
        from difftest.capture import harvest

        rows, lost = harvest.rows(recorder, self.model)
        chains = harvest.chains(recorder, self.model, self.files.stem, self._limit)
        self.calls, self.rows, self.chains = sum(case.count for case in rows), len(rows), len(chains)
        self.with_values = sum(any(spec.data for _, spec in case.program.inputs) for case in rows + chains)
        self.lost = dict(lost.most_common())
        self.notes = [f"left out {count:,} of {op}: {cause}" for (op, cause), count in self.lost.items()]
        if _compiled_graphs() > self._graphs:
            self.notes.append(
                "torch.compile ran, and generated kernels make no ATen calls: "
                "set TORCH_COMPILE_DISABLE=1 to record that code as well"
            )
        self.files.write(rows, chains, self.notes, recorder.values)


def capture(
    out: str | os.PathLike[str], model: str = "model", *, chains: int = DEFAULT_CHAINS, values_mb: float = 0
) -> Capture:
    """A context manager that records the ATen calls made inside it, as traces in the folder `out`.

    It keeps at most `chains` chains, and up to `values_mb` MiB of real tensor values.
    """
    return Capture(out, model, chains, values_mb)


def _can_handle() -> bool:
    return threading.current_thread() is threading.main_thread()


def _compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters.get("stats", {}).get("unique_graphs", 0) if dynamo else 0
