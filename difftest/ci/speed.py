"""Whether a backend's speed differs between two runs by more than their noise.

A result's interval knows only the noise of its own fraction of a second. What varies between runs, such as load, clock
rate and memory placement, is estimated here from all the cases together.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from difftest.results import PASSED, Result

_LEAST_MARGIN = 1.5
# With fewer cases than this, their spread says little.
_ENOUGH = 10
_FEWEST = 3
_MARGIN_OF_FEW = 2.0
# Smaller differences are those of dispatch and of waking a thread.
_LEAST_US = 100.0
# A GPU's own clock has neither.
_LEAST_DEVICE_US = 5.0
_SHORT_US = 1000.0
# A wider interval shows that the measurement itself was disturbed.
_WIDEST_INTERVAL = 2.0
_FALSE_ALARM = 0.001
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class Timing:
    time: float
    eager: float
    speedup: float
    low: float
    high: float
    on_device: bool = False

    @classmethod
    def of(cls, result: Result, on_device: bool = False) -> "Timing | None":
        """None unless the result was timed by that clock, is right, and did some work, all of it on its device."""
        r = result
        figures = (
            (r.device_time_us, r.eager_device_time_us, r.kernel_speedup, r.kernel_speedup_low, r.kernel_speedup_high)
            if on_device
            else (r.time_us, r.eager_time_us, r.speedup, r.speedup_low, r.speedup_high)
        )
        if not all(figures) or r.verdict not in PASSED or r.executed_as == "view" or r.cpu_nodes:
            return None
        time, eager, speedup, low, high = filter(None, figures)
        return cls(time, eager, speedup, low, high, on_device)


def timings(old: Result, new: Result, on_device: bool) -> tuple[Timing, Timing] | None:
    """If they can be compared. A cached one was measured at another time, so it says nothing about its run."""
    then, now = Timing.of(old, on_device), Timing.of(new, on_device)
    return (then, now) if then and now and not new.cached and old.elements == new.elements else None


def margin(pairs: Sequence[tuple[Timing, Timing]]) -> float:
    """The factor by which one of these cases' speed must change to count."""
    # Eager is the control. Noise has heavy tails, so this takes a high quantile of its drift, and triples it.
    drifts = sorted(abs(math.log(new.eager / old.eager)) for old, new in pairs)
    drift = 3 * drifts[int(0.9 * len(drifts))]
    if len(pairs) < _ENOUGH:
        return max(_MARGIN_OF_FEW, math.exp(drift))
    shifts = [math.log(new.speedup / old.speedup) for old, new in pairs]
    centre = statistics.median(shifts)
    deviation = _MAD_TO_DEVIATION * statistics.median(abs(shift - centre) for shift in shifts)
    # Bonferroni's correction: the chance of a false alarm is for all the cases together.
    spread = -statistics.NormalDist().inv_cdf(_FALSE_ALARM / len(pairs)) * deviation
    return max(_LEAST_MARGIN, math.exp(drift), math.exp(spread))


def stall(pairs: Sequence[tuple[Timing, Timing]]) -> float:
    """The microseconds by which one of these cases' time must change to count.

    On a busy machine a thread may wait a whole time slice in every call, which no factor describes. Eager's short calls
    show how long that is.
    """
    waits = sorted(abs(new.eager - old.eager) for old, new in pairs if min(old.eager, new.eager) < _SHORT_US)
    least = _LEAST_DEVICE_US if pairs[0][0].on_device else _LEAST_US
    return max(least, 2 * waits[int(0.99 * len(waits))] if waits else 0.0)


def interval(ratios: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """Student's 95% interval for their geometric mean. It is from their spread, so it counts the noise between runs."""
    if len(ratios) < _FEWEST:
        return None, None
    from scipy.special import stdtrit

    logs = list(map(math.log, ratios))
    half = float(stdtrit(len(logs) - 1, 0.975)) * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(statistics.fmean(logs) - half), math.exp(statistics.fmean(logs) + half)


def is_slower(first: Timing, second: Timing, factor: float, least_us: float) -> bool:
    """Both against eager, which a busy machine slows too, and on the clock, which a faster eager does not move."""
    return (
        all(timing.high <= _WIDEST_INTERVAL * timing.low for timing in (first, second))
        and first.speedup > factor * second.speedup
        and first.low > _LEAST_MARGIN * second.high
        and second.time > max(factor * first.time, first.time + least_us)
    )
