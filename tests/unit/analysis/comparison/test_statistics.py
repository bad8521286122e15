import numpy as np
import pytest

from hpcenergy.analysis.comparison import statistics
from hpcenergy.analysis.comparison.statistics import Repeats

NOISES = {
    "normal": lambda rng, shape: rng.normal(1, 0.02, shape),
    "skewed": lambda rng, shape: 1 + 0.05 * rng.lognormal(0, 1, shape),
    "two states": lambda rng, shape: rng.normal(1, 0.01, shape) * rng.choice([1, 1.5], shape, p=[0.7, 0.3]),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("n", "m"), [(3, 3), (3, 4), (4, 4), (3, 12), (5, 5), (7, 7), (10, 10), (32, 32)])
def test_identical_groups_are_told_apart_about_one_time_in_twenty_at_most(noise, n, m):
    trials = NOISES[noise](np.random.default_rng([n, m]), (400, n + m))
    verdicts = [
        statistics.verdict(statistics.ratio(Repeats(one[:n]), Repeats(one[n:])), min(n, m)) for one in trials
    ]
    assert 1 - verdicts.count("indistinguishable") / len(trials) <= 0.06


@pytest.mark.parametrize("count", [3, 5, 10])
def test_a_change_well_above_the_noise_is_found(count):
    trials = NOISES["normal"](np.random.default_rng(count), (100, 2, count))
    verdicts = [statistics.verdict(statistics.ratio(Repeats(1.15 * a), Repeats(b)), count) for a, b in trials]
    assert verdicts.count("higher") >= 95


@pytest.mark.parametrize("count", [2, 3, 5, 6, 20])
def test_the_range_of_a_median_covers_the_truth(count):
    trials = NOISES["normal"](np.random.default_rng(count), (400, count))
    figures = [statistics.median(Repeats(one)) for one in trials]
    assert np.mean([one["low"] <= 1 <= one["high"] for one in figures]) >= 0.92


@pytest.mark.parametrize("noise", ["normal", "skewed"])
@pytest.mark.parametrize("count", [8, 16, 64])
def test_plain_noise_is_seldom_taken_for_another_machine_state(noise, count):
    trials = NOISES[noise](np.random.default_rng(count), (300, count))
    assert np.mean([bool(statistics.outlying_blocks(one)) for one in trials]) <= 0.05
