"""Speed relative to eager: one host clock, the two sides interleaved, and an interval for the ratio."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from difftest.aten.interpret import tensors_in
from difftest.aten.shapes import Shapes
from difftest.backend.protocol import Executable
from difftest.program import Program
from difftest.results.times import Times
from difftest.results.verdicts import Phase

# Six pairs are the fewest that give the median a 95% interval.
FEWEST, _MOST = 6, 200
_TIGHT = 1.05
_TIME_CAP = 0.05
# An interval this wide shows that something got in the way, so more time is worth its cost.
_DISTURBED, _LONGER_CAP = 1.5, 0.25
_SHORT_US = 1000
_HEARTBEAT = 0.25
# For a torch that does not report the size of a GPU's L2 cache.
_L2_BYTES = 2**27


def cache_flusher(device: str) -> Callable[[], object]:
    """What evicts a GPU's L2 cache. A CPU's caches are flushed for no backend."""
    if device != "cuda":
        return lambda: None
    size = getattr(torch.cuda.get_device_properties(torch.cuda.current_device()), "L2_cache_size", _L2_BYTES)
    return torch.empty(2 * size, dtype=torch.uint8, device=device).zero_


def traffic(program: Program, shapes: Shapes) -> int | None:
    """The bytes of the inputs and outputs, with a broadcast counted once. None if the outputs' sizes are unknown."""
    tensors = tensors_in([shapes.names[name] for name in (*dict(program.inputs), *program.outputs)])
    if not shapes.complete or any(tensor.layout != torch.strided for tensor in tensors):
        return None
    return sum(
        tensor.element_size()
        * math.prod(n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        for tensor in tensors
    )


class Clock:
    """Times one call at a time, from inputs that are already on the device to the end of all device work."""

    def __init__(
        self,
        executable: Executable,
        arguments: Callable[[], Sequence[Any]],
        writes: bool,
        synchronise: Callable[[], None],
        announce: Callable[[Phase], None],
        flush: Callable[[], object],
    ) -> None:
        self._executable, self._arguments, self._writes = executable, arguments, writes
        self._synchronise, self._announce, self._flush = synchronise, announce, flush
        self._announced = time.perf_counter()
        self._load()

    def _load(self) -> None:
        self._loaded = None
        self._tensors = self._arguments()
        self._loaded = self._executable.load(self._tensors)

    def __call__(self, mark: Callable[[], object] = lambda: None) -> float:
        """In microseconds. `mark` is called just before the clock starts and just after it stops."""
        if self._writes:  # repeating an in-place op would drift toward zeros, subnormals or infinities
            self._load()
        if time.perf_counter() - self._announced > _HEARTBEAT:  # --timeout is for one call, not for all of them
            self._announce("being timed")
            self._announced = time.perf_counter()
        self._flush()
        mark()
        self._synchronise()
        start = time.perf_counter_ns()
        result = self._executable.run(self._loaded)
        self._synchronise()
        elapsed = time.perf_counter_ns() - start
        mark()
        del result
        return max(elapsed, 1) / 1000


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """Two order statistics that hold the true median between them with a chance of at least 95%."""
    ordered, count = sorted(values), len(values)
    skip, tail = 0, 1
    while (tail := tail + math.comb(count, skip + 1)) / 2**count <= 0.025:
        skip += 1
    return ordered[skip], ordered[-1 - skip]


def measure(backend: Callable[[], float], eager: Callable[[], float] | None = None) -> Times:
    """Pairs are taken until the interval is tight, or the time cap is reached."""
    clocks = [backend] if eager is None else [backend, eager]
    # A short call that follows the other side's would mostly measure cold caches. Both sides get the same remedy.
    is_short = min(clock() for clock in clocks * 2) < _SHORT_US
    samples: dict[object, list[float]] = {clock: [] for clock in clocks}
    start = time.perf_counter()
    while True:
        # Whichever goes first finds colder caches, so they take turns.
        clocks.reverse()
        for clock in [*clocks, *reversed(clocks)]:
            if is_short:
                clock()
            samples[clock].append(clock())
        ratios = [theirs / ours for theirs, ours in zip(samples[eager or backend], samples[backend], strict=True)]
        low, high = median_interval(ratios)
        is_tight = len(ratios) >= 2 * FEWEST and high <= low * _TIGHT
        is_late = time.perf_counter() - start > (_LONGER_CAP if high > low * _DISTURBED else _TIME_CAP)
        if len(ratios) >= FEWEST and (is_tight or len(ratios) >= _MOST or is_late):
            break
    return compared(samples[backend], samples[eager] if eager else None)


def compared(backend: Sequence[float], eager: Sequence[float] | None = None) -> Times:
    """From pairs of times."""
    own = statistics.median(backend)
    if eager is None:
        return Times(own)
    theirs = statistics.median(eager)
    low, high = median_interval([slow / fast for slow, fast in zip(eager, backend, strict=True)])
    return Times(own, theirs, theirs / own, min(low, theirs / own), max(high, theirs / own))
