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
    device: "Times | None" = None
    """The same by a GPU's own clock."""

    def fill(self, result: Result, floor: "Times") -> None:
        """Set the result's timing fields. `floor` is the timing of a trivial op."""
        result.time_us, result.eager_time_us, result.gb_per_s = self.time, self.eager, self.gb_per_s
        result.speedup, result.speedup_low, result.speedup_high = self.speedup, self.low, self.high
        result.floor_us, result.eager_floor_us = floor.time, floor.eager
        result.overhead_only = self._is_near(floor)
        device, device_floor = self.device or Times(), floor.device or Times()
        # A profiler that missed a backend's trivial op may see only some of its other work.
        if device.time and (device_floor.time or not floor.time):
            result.device_time_us, result.eager_device_time_us = device.time, device.eager
            result.kernel_speedup = device.speedup
            result.kernel_speedup_low, result.kernel_speedup_high = device.low, device.high
            result.overhead_only = device._is_near(device_floor)

    def eager_alone(self) -> "Times":
        return Times(eager=self.eager, device=self.device and self.device.eager_alone())

    def _is_near(self, floor: "Times") -> bool:
        """The slower side decides: a backend that brings real work down to its floor has earned its speedup."""
        return self._slower() < _FLOORS * floor._slower()

    def _slower(self) -> float:
        return max(self.time or 0, self.eager or 0)
