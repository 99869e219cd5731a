"""A GPU's own time for a call: how long any kernel or copy of the process was running, on any stream.

CUDA events mark one stream, so they would miss XLA's and ONNX Runtime's work. torch's profiler hears of all streams.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile

from difftest.results.times import Times
from difftest.worker.timing import FEWEST, Clock, compared

_LONG_US = 5000
# The profiler drops what its clock puts outside the session.
_MARGIN_S = 0.002
_LEAD = 32


class Event(NamedTuple):
    """In nanoseconds."""

    start: int
    end: int
    is_mark: bool = False


@dataclass
class Profiler:
    """The calls are told apart by marks on the device's own timeline, since the host's clock is not in step with it."""

    device: str = "cuda"
    mark: Callable[[], object] = lambda: torch.cuda._sleep(1)
    mark_name: str = "spin_kernel"
    lead: int = _LEAD
    """How many marks come first. CUPTI loses a session's first records, and more of them as a process ages."""

    def _events(self, session: profile) -> list[Event]:
        assert session.kineto_results is not None
        kind = getattr(DeviceType, self.device.upper())
        return sorted(
            Event(each.start_ns(), each.start_ns() + each.duration_ns(), self.mark_name in each.name())
            for each in session.kineto_results.events()
            if each.device_type() == kind and not each.is_user_annotation()
        )

    def measure(self, *clocks: Clock) -> Times:
        """The backend's clock, then any of eager's. There are no times unless the profiler saw all of each call."""
        is_long = max(clock() for clock in clocks) > _LONG_US
        order = [*clocks, *reversed(clocks)] * (FEWEST // 2 if is_long else FEWEST)
        on_host, is_cpu = [], self.device == "cpu"
        with profile(use_device=None if is_cpu else self.device, use_cpu=is_cpu, use_kineto=True) as session:
            time.sleep(_MARGIN_S)
            for _ in range(self.lead):
                self.mark()
            for clock in order:
                on_host.append(clock(self.mark))
                self.mark()
            time.sleep(_MARGIN_S)
        events = self._events(session)
        if marks := sum(event.is_mark for event in events):
            self.lead = _LEAD + 2 * max(0, self.lead + 3 * len(order) - marks)
        calls = calls_in(events, len(order))
        if calls is None or any(busy(call) > limit for call, limit in zip(calls, on_host, strict=True)):
            return Times()
        sides = [[call for call, own in zip(calls, order, strict=True) if own is clock] for clock in clocks]
        if any(len({len(call) for call in side}) > 1 for side in sides):  # records were lost
            return Times()
        return compared(*([busy(call) for call in side] for side in sides))


def calls_in(events: Sequence[Event], count: int) -> list[list[Event]] | None:
    """The work of the last `count` calls, or None if one shows none.

    Each is a flush of the cache, a mark, the work and two marks. With only one, a lost mark would swap work and flush.
    """
    stretches: list[list[Event]] = []
    for event in events:
        if event.is_mark:
            stretches.append([])
        elif stretches:
            stretches[-1].append(event)
    last = stretches[-3 * count - 1 : -1]
    flushes, calls, between_marks = last[::3], last[1::3], last[2::3]
    is_whole = len(last) == 3 * count and all(flushes) and all(map(busy, calls)) and not any(between_marks)
    return calls if is_whole else None


def busy(events: Sequence[Event]) -> float:
    """The microseconds in which any of them ran. They are in order of their starts."""
    total = reached = 0
    for event in events:
        total += max(0, event.end - max(event.start, reached))
        reached = max(reached, event.end)
    return total / 1000


GPU = Profiler()
