"""When the sampler asks for a window of tracing."""

from dataclasses import dataclass, field

from hpcenergy.model.sensor import Sensor
from hpcenergy.sampler.changes import ChangeWatch
from hpcenergy.sensors.base import Reading

GPU = Sensor("GPU-0", "gpu", "nvml", ["gpu:GPU-0"])


@dataclass(eq=False)
class Rank:
    is_traced: bool = True
    is_between_windows: bool = False
    launches: int = 0
    requests: list = field(default_factory=list)

    def request_trace(self, change_ns):
        self.requests.append(round(change_ns / 1e9 + 0.5))


def requests(seconds, traced_seconds=3):
    """Return the seconds at whose end a window is asked for, given each one's watts and launches."""
    watch, rank = ChangeWatch(0), Rank()
    for number, (watts, launches) in enumerate(seconds, 1):
        rank.is_between_windows = number > traced_seconds
        rank.launches += launches
        watch.add(Reading(GPU, "power", number * 10**9 - n * 20_000_000, watts) for n in range(49, -1, -1))
        watch.check([rank], number * 10**9)
    return rank.requests


def test_steady_work_with_some_noise_gets_no_window():
    assert requests([(400 + 15 * (n % 3), 50_000 + 9000 * (n % 4)) for n in range(200)]) == []


def test_a_new_power_and_a_new_rate_each_get_one_window():
    assert requests([(125, 50_000)] * 5 + [(500, 50_000)] * 5 + [(500, 5000)] * 5) == [6, 11]


def test_a_phase_that_comes_back_gets_a_window_only_after_a_minute_without_it():
    low, high = [(125, 1000)] * 5, [(500, 1000)] * 5
    assert requests((low + high) * 3 + low * 13 + high) == [6, 96]


def test_work_that_never_settles_gets_few_windows():
    assert len(requests([(100 * 1.2 ** (n % 70), 1000) for n in range(3600)])) == 32
