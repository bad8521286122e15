"""What hardware cannot give is a gap, whichever source reads it."""

import numpy as np
import pytest

from hpcenergy.model.option_values import SOURCES
from support.jobs import codes
from support.synthetic import counter, covers, joules, one_rank, sensor, steady

MEASURING = [source for source in SOURCES if source != "estimate"]


def summary_of(source, **series):
    return one_rank(10, sensor("n1:cpu0", "cpu", ["cpu:0"], source, **series)).summary()


@pytest.mark.parametrize("source", MEASURING)
@pytest.mark.parametrize("quantity", ["power", "power_instant", "power_average"])
@pytest.mark.parametrize("wrong", [4294967.295, 65535, -40, 0, np.inf])
def test_an_impossible_power_is_a_gap(source, quantity, wrong):
    times, watts = steady(200, 10, 0.1)
    summary = summary_of(source, **{quantity: (times, np.where(abs(times - 5) < 0.15, wrong, watts))})
    assert joules(summary) == pytest.approx(2000)
    assert summary["energy"]["total"]["high"] > 2010
    assert "impossible_reading" in codes(summary)


@pytest.mark.parametrize("source", MEASURING)
@pytest.mark.parametrize(
    "fault",
    [lambda t: 1e6 * (t > 5), lambda t: -1500 * (t > 5), lambda t: 1e9 * (abs(t - 5) < 0.05)],
    ids=["jumps", "starts anew", "one wild reading"],
)
def test_an_impossible_step_of_a_counter_is_a_gap(source, fault):
    times, values = counter(200, 10)
    summary = summary_of(source, energy=(times, values + fault(times)))
    assert joules(summary) == pytest.approx(2000)
    assert covers(summary["energy"]["total"], 2000)
    assert "impossible_reading" in codes(summary)


@pytest.mark.parametrize("source", MEASURING)
def test_a_counter_is_checked_against_the_power_beside_it(source):
    summary = summary_of(source, energy=counter(60, 10), power_instant=steady(250, 10, 0.1))
    assert joules(summary) == pytest.approx(2500)
    assert "sensors_disagree" in codes(summary)


def test_a_sensor_with_only_impossible_readings_gives_no_energy():
    summary = summary_of("hsmp", power_instant=steady(4294967.295, 10, 0.1))
    assert summary["energy"]["total"] is None
    assert {"impossible_reading", "unmeasured"} <= codes(summary)
