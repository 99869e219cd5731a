"""How long a case took."""

from dataclasses import dataclass

from difftest.results.records import Result

_FLOORS = 3


@dataclass(frozen=True)
class Times:
    """In microseconds. Eager's side is None where eager was not timed."""

    time: float | None = None
    eager: float | None = None
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    gb_per_s: float | None = None

    def fill(self, result: Result, floor: "Times") -> None:
        """Set the result's timing fields. `floor` is the timing of a trivial op."""
        result.time_us, result.eager_time_us, result.gb_per_s = self.time, self.eager, self.gb_per_s
        result.speedup, result.speedup_low, result.speedup_high = self.speedup, self.low, self.high
        result.floor_us, result.eager_floor_us = floor.time, floor.eager
        # The slower side decides: a backend that brings real work down to its floor has earned its speedup.
        result.overhead_only = self._slower() < _FLOORS * floor._slower()

    def _slower(self) -> float:
        return max(self.time or 0, self.eager or 0)
