"""Ways in which energy tools have misread a sensor."""

import json

import numpy as np
import pytest

from hpcenergy.render.text.grids import as_json
from support.jobs import codes, regions
from support.synthetic import counter, covers, cpu, estimate, gpu, joules, one_rank, steady

WRAP = 262143.999938


def total(summary):
    return summary["energy"]["total"]


def test_a_counter_that_wraps_uses_its_own_range():
    package = cpu(0, energy=([0, 1], [262143.0, 1.0]), wrap_joules=WRAP)
    other = cpu(1, energy=([0, 1], [65535.0, 2.0]), wrap_joules=65536.0)
    summary = one_rank(1, package, other).summary()
    assert [sensor["joules"]["value"] for sensor in summary["sensors"]] == pytest.approx([2, 3], abs=1e-3)


def test_many_wraps_add_up():
    times = np.arange(0, 3000.05, 0.1)
    summary = one_rank(3000, cpu(energy=(times, 250 * times % WRAP), wrap_joules=WRAP)).summary()
    assert joules(summary) == pytest.approx(750e3)
    assert codes(summary) == {"no_events"}


def test_a_gap_long_enough_to_hide_a_wrap_is_flagged():
    times = np.arange(0, 3000.05, 0.1)
    times = times[(times < 500) | (times > 2000)]
    summary = one_rank(3000, cpu(energy=(times, 250 * times % WRAP), wrap_joules=WRAP)).summary()
    assert joules(summary) == pytest.approx(750e3)
    assert total(summary)["high"] - total(summary)["low"] > WRAP
    assert total(summary)["basis"] == "mixed"
    assert "hidden_wrap" in codes(summary)


def test_a_counter_that_is_reset_is_not_taken_for_a_wrap():
    times = np.arange(0, 10.05, 0.1)
    values = np.where(times < 5, 9000 + 100 * times, 100 * (times - 5))
    assert joules(one_rank(10, cpu(energy=(times, values), wrap_joules=WRAP)).summary()) == pytest.approx(
        1000
    )


def test_a_failed_read_is_missing_and_not_zero():
    summary = one_rank(2, cpu(energy=([0, 1, 2], [5, np.nan, 7]), wrap_joules=WRAP)).summary()
    assert joules(summary) == pytest.approx(2)
    assert "missing_samples" in codes(summary)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_a_power_that_is_no_number_is_a_noted_gap_in_strict_json(bad):
    summary = json.loads(as_json(one_rank(2, gpu(power=([0, 1, 2], [100, bad, 100]))).summary()))
    assert joules(summary) == pytest.approx(200)
    assert total(summary)["low"] < 190 < 210 < total(summary)["high"]
    assert "gap" in codes(summary)


@pytest.mark.parametrize("dead", [{"energy": counter(0, 10)}, {"power": steady(0, 10)}])
def test_a_dead_sensor_is_treated_as_absent(dead):
    summary = one_rank(10, cpu(**dead), estimate(50, 100, 200, 10)).summary()
    assert (joules(summary), total(summary)["basis"]) == (pytest.approx(1000), "estimated")
    assert "dead_sensor" in codes(summary)


def test_a_dead_gpu_is_unknown_and_not_zero():
    summary = one_rank(10, gpu(power=steady(0, 10)), cpu(energy=counter(100, 10))).summary()
    assert summary["energy"]["gpu"] is None
    assert "unmeasured" in codes(summary)


def frozen_after(seconds, watts=100):
    times, values = counter(watts, 20)
    return times, np.minimum(values, 1000 + watts * seconds)


def test_a_counter_that_freezes_is_replaced_by_another_source_from_there():
    summary = one_rank(
        20, cpu(energy=frozen_after(8)), cpu(source="perf", energy=counter(100, 20, 0.5))
    ).summary()
    assert joules(summary) == pytest.approx(2000)
    assert total(summary)["basis"] == "measured"
    assert {"frozen_sensor", "sensor_replaced"} <= codes(summary)


def test_a_counter_frozen_for_most_of_the_job_is_replaced_by_the_estimate():
    summary = one_rank(20, cpu(energy=frozen_after(4)), estimate(50, 150, 200, 20)).summary()
    assert joules(summary) == pytest.approx(400 + 16 * 150, rel=0.01)
    assert total(summary)["basis"] == "mixed"


def test_a_counter_that_stalls_and_catches_up_loses_nothing():
    times, values = counter(100, 20)
    values = np.where((times > 5) & (times < 10), 1500, values)
    summary = one_rank(20, cpu(energy=(times, values))).summary()
    assert (joules(summary), total(summary)["basis"]) == (pytest.approx(2000), "measured")


def test_a_frozen_gpu_counter_leaves_the_power():
    summary = one_rank(60, gpu(power=steady(65, 60), energy=counter(0, 60, 30))).summary()
    assert joules(summary) == pytest.approx(3900)
    assert "dead_sensor" in codes(summary)


@pytest.mark.parametrize(
    ("quantity", "used", "watts"), [("power", "power", 65), ("power_instant", "counter", 37)]
)
def test_a_counter_far_from_the_power_is_reported_with_the_choice(quantity, used, watts):
    summary = one_rank(60, gpu(energy=counter(37, 60, 1), **{quantity: steady(65, 60, 0.1)})).summary()
    assert joules(summary) == pytest.approx(60 * watts)
    assert covers(total(summary), 60 * 37)
    assert covers(total(summary), 60 * 65)
    (warning,) = [warning for warning in summary["warnings"] if warning["code"] == "sensors_disagree"]
    assert f"The {used} is used" in warning["message"]


def buffer_with_a_gap():
    """300 W, but 600 W during the ten seconds that the buffer lacks."""
    times = np.arange(-1, 31, 0.02)
    return times[(times <= 10) | (times >= 20)], 300


def test_a_gap_in_the_power_is_bridged_by_the_counter():
    summary = one_rank(30, gpu(power=buffer_with_a_gap(), energy=([0, 30], [0, 12000]))).summary()
    assert joules(summary) == pytest.approx(12000)
    assert summary["energy_as_read"]["total"]["high"] - summary["energy_as_read"]["total"]["low"] < 100
    assert "gap" not in codes(summary)


def test_a_gap_with_no_counter_widens_the_range():
    summary = one_rank(30, gpu(power=buffer_with_a_gap(), limit_watts=700)).summary()
    assert covers(total(summary), 12000)
    assert "gap" in codes(summary)


def test_polled_power_fills_in_where_the_buffer_stopped():
    polled = np.arange(10.1, 20, 0.1), 600
    assert joules(
        one_rank(30, gpu(power=buffer_with_a_gap(), power_instant=polled)).summary()
    ) == pytest.approx(12000, rel=0.01)


def test_a_short_region_under_a_moving_average_is_unresolved_and_its_range_holds_the_truth():
    times = np.arange(-1, 7, 0.1)
    burst = np.clip(np.minimum(times, 2.2) - np.maximum(times - 1, 2), 0, None)
    sensor = gpu(power_average=(times, 100 + 300 * burst), average_seconds=1.0, limit_watts=700)
    figure = regions(one_rank(5, sensor, calls=[("burst", 2, 2.2)]).summary())["burst"]["energy"]["gpu"]
    assert figure["resolution"] == "unresolved"
    assert covers(figure, 80)


def dies(*watts):
    sensors = [cpu(energy=counter(each, 10), details={"sum_with": "n1:cpu0"}) for each in watts]
    for number, record in enumerate(sensors):
        record.sensor.id += f".die{number}"
    return one_rank(10, *sensors).summary()


def test_dies_that_mirror_one_counter_count_once_and_dies_that_differ_are_summed():
    assert (joules(dies(68, 68)), joules(dies(68, 60))) == pytest.approx((680, 1280))
