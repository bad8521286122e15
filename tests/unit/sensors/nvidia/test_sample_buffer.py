import time
from itertools import pairwise

import pytest

from hpcenergy.sensors.nvidia.power import SampleBuffer

MS = 10**6


class Driver:
    """Clocks and a ring in which each sample's watts are its true time in milliseconds."""

    def __init__(self, monkeypatch, period_ms=20):
        self.now_ms, self.offset_ms, self.period_ms, self.ring = 10**6, 1_800_000_000_000, period_ms, []
        monkeypatch.setattr(time, "monotonic_ns", lambda: self.now_ms * MS)
        monkeypatch.setattr(time, "time_ns", lambda: (self.now_ms + self.offset_ms) * MS)
        self.run(2000)
        self.buffer = SampleBuffer(self.fetch, self.ring)

    def run(self, ms):
        for _ in range(ms // self.period_ms):
            self.now_ms += self.period_ms
            self.ring = [*self.ring[-118:], ((self.now_ms + self.offset_ms) * 1000, self.now_ms)]

    def fetch(self, after_us):
        return [sample for sample in reversed(self.ring) if sample[0] > after_us]

    def drain_after(self, ms):
        self.run(ms)
        return self.buffer.drain()


def spacings_ms(samples):
    assert all(time_ns == true_ms * MS for time_ns, true_ms in samples)
    return [later[1] - earlier[1] for earlier, later in pairwise(samples)]


def across_a_step(driver, step_ms, restamp=False):
    samples = driver.drain_after(0)
    driver.run(500)
    driver.offset_ms += step_ms
    if restamp:
        driver.ring = [(stamp + step_ms * 1000, watts) for stamp, watts in driver.ring]
    for ms in [500, 1000, 1000, 1000, 1000, 1000]:
        samples += driver.drain_after(ms)
    assert samples[-1][1] == driver.now_ms
    return spacings_ms(samples)


@pytest.mark.parametrize("restamp", [False, True])
@pytest.mark.parametrize("step_ms", [3_600_000, -3_600_000, 5000, -5000])
def test_a_large_wall_clock_step_loses_and_repeats_nothing(monkeypatch, step_ms, restamp):
    assert set(across_a_step(Driver(monkeypatch), step_ms, restamp)) == {20}


@pytest.mark.parametrize("restamp", [False, True])
@pytest.mark.parametrize("step_ms", [7, -7, 1000, -1000, 3500, -3500])
def test_a_small_wall_clock_step_leaves_one_gap_and_no_wrong_time(monkeypatch, step_ms, restamp):
    assert sum(spacing != 20 for spacing in across_a_step(Driver(monkeypatch), step_ms, restamp)) == 1


def test_a_drain_later_than_the_ring_reaches_reports_a_gap(monkeypatch):
    driver = Driver(monkeypatch)
    for ms, gap in [(0, False), (2000, False), (3000, True), (1000, False)]:
        driver.drain_after(ms)
        assert driver.buffer.had_gap == gap


def test_the_period_is_that_of_the_ring(monkeypatch):
    assert Driver(monkeypatch, period_ms=100).buffer.period_ns == 100 * MS
