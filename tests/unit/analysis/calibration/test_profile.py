import numpy as np
import pytest

from hpcenergy.analysis.calibration import fresh_values, update_period
from hpcenergy.errors import Error
from hpcenergy.experiments.calibration.gpu import profile_of
from support.calibration_runs import simulated_readings


def only(quantity, **sensor):
    readings = simulated_readings(**sensor)
    return readings | {"series": {name: readings["series"][name] for name in (quantity, "energy")}}


@pytest.mark.parametrize(("seed", "delay_ms", "tau_ms"), [(1, 3.8, 13.5), (2, 0.5, 5), (3, 25, 40)])
def test_every_quantity_gives_its_period_and_a_response_that_covers_the_truth(seed, delay_ms, tau_ms):
    profile = profile_of(simulated_readings(seed, delay_ms / 1000, tau_ms / 1000))
    found = profile["quantities"]
    assert [figures["period_ms"] for figures in found.values()] == pytest.approx([20, 100, 100], rel=0.01)
    for figures in (found["power"], found["power_instant"]):
        assert abs(figures["delay_ms"] - delay_ms) <= figures["delay_error_ms"] < 1 + tau_ms / 10
        assert abs(figures["tau_ms"] - tau_ms) <= figures["tau_error_ms"] < 2 + tau_ms / 5
    assert found["power_average"]["window_ms"] == pytest.approx(1000, rel=0.04)
    assert profile["idle_watts"] == pytest.approx(110, abs=1)
    assert profile["buffer_over_counter"] == pytest.approx(1, abs=0.01)
    assert profile["warnings"] == []


def test_a_clean_run_claims_no_more_than_the_least_errors():
    figures = profile_of(only("power"))["quantities"]["power"]
    assert (figures["delay_error_ms"], figures["tau_error_ms"]) == (0.4, 1.0)
    assert figures["shortest_once_ms"] == pytest.approx(4 + 3 * 14 + 2 * 20, abs=1)
    assert figures["shortest_repeated_ms"] == pytest.approx(7.2, abs=0.1)


def test_a_delay_that_moves_during_the_run_widens_its_range():
    figures = profile_of(only("power", later_delay=0.003))["quantities"]["power"]
    assert figures["delay_ms"] - figures["delay_error_ms"] < 4
    assert figures["delay_ms"] + figures["delay_error_ms"] > 7


@pytest.mark.parametrize("window_ms", [25, 1000])
def test_a_plain_mean_gives_its_window_and_a_wide_response(window_ms):
    figures = profile_of(only("power", window=window_ms / 1000))["quantities"]["power"]
    assert figures["window_ms"] == pytest.approx(window_ms, rel=0.03)
    assert figures["tau_error_ms"] >= 0.49 * figures["tau_ms"]


def test_a_gpu_with_no_buffer_is_calibrated_from_its_field():
    profile = profile_of(only("power_instant"))
    assert list(profile["quantities"]) == ["power_instant"]
    assert profile["idle_watts"] == pytest.approx(110, abs=2)


def test_noise_alone_gives_no_profile():
    readings = only("power")
    noise = np.random.default_rng(0)
    readings["series"]["power"] = [(ns, noise.normal(300, 5)) for ns, _ in readings["series"]["power"]]
    with pytest.raises(Error, match="did not follow the load"):
        profile_of(readings)


def test_strangers_throttling_and_a_counter_that_disagrees_are_reported():
    readings = only("power") | {"processes": 2, "throttle_reasons": 4}
    readings["series"]["energy"] = [(ns, 2 * joules) for ns, joules in readings["series"]["energy"]]
    counter, stranger, throttled = profile_of(readings)["warnings"]
    assert "50% of the energy" in counter
    assert "Another process" in stranger
    assert "throttled" in throttled


def test_a_change_across_a_pause_in_the_polling_is_left_out():
    polls = np.array([(0, 5), (1, 5), (2, 6), (3, 6), (50, 7), (51, 8)], float)
    assert fresh_values(polls).tolist() == [[1.5, 6], [50.5, 8]]


def test_values_that_repeat_do_not_lengthen_the_period():
    assert update_period(np.delete(np.arange(100) / 10, slice(0, None, 4))) == pytest.approx(0.1)
