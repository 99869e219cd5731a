import random

from difftest.results.times import Times
from difftest.worker.timing import measure, median_interval


def test_the_interval_holds_the_true_median_95_times_in_100():
    source = random.Random(0)
    for count in (6, 20, 101):
        intervals = [median_interval([source.lognormvariate(0, 1) for _ in range(count)]) for _ in range(2000)]
        assert 0.94 <= sum(low <= 1 <= high for low, high in intervals) / 2000 <= 0.985


def test_speedup_is_eagers_time_over_the_backends():
    assert measure(lambda: 50.0, lambda: 100.0) == Times(time=50, eager=100, speedup=2, low=2, high=2)
