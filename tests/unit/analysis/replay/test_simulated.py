"""Replays of a simulated GPU, whose kernels' true powers are known."""

import pytest

from support.replayed_jobs import CYCLE, replayed, undisturbed
from support.synthetic import covers
from support.traced_jobs import Job, loop, warning

NAMES = {path.rpartition("/")[2]: watts for path, (_, watts) in CYCLE.items()}
PAUSED = "(paused for replays)"


def width(figure):
    return (figure["high"] - figure["low"]) / figure["value"]


def test_a_fixed_cycle_is_unresolved_without_replays_and_the_advice_names_them():
    _, kernels, _ = undisturbed().tables()
    assert {kernels[name]["watts"]["resolution"] for name in NAMES} == {"unresolved"}
    assert "--replay" in kernels["hot"]["advice"]


@pytest.mark.parametrize("is_own_run", [True, False])
def test_each_kernel_gets_its_true_power(is_own_run):
    job = replayed() if is_own_run else undisturbed()
    summary, kernels, _ = job.tables(powers_of=None if is_own_run else replayed())
    for name, watts in NAMES.items():
        calls, _, joules = job.truth(name)
        entry = kernels[name]
        assert entry["watts"]["value"] == pytest.approx(watts, rel=0.01)
        assert entry["joules_per_call"]["value"] == pytest.approx(joules / calls, rel=0.01)
        assert (covers(entry["joules"], joules), entry["joules"]["resolution"]) == (True, "replayed")
        assert width(entry["joules"]) < 0.1
    facts = summary["replay"]
    assert facts["predicted_watts"] == pytest.approx(facts["measured_watts"], rel=0.01)
    assert summary["job"]["perturbed"] == is_own_run == bool(warning(summary, "perturbed"))


def test_the_pauses_belong_to_no_kernel_and_no_region():
    job = replayed()
    summary, kernels, regions = job.tables()
    assert (kernels[PAUSED]["seconds"]["value"], kernels[PAUSED]["share"]) == (pytest.approx(3), None)
    assert sum(entry["share"] or 0 for entry in kernels.values()) == pytest.approx(1)
    assert regions["solve"]["seconds"] == pytest.approx(6.2, abs=0.05)
    assert regions["solve"]["energy"]["gpu"]["value"] == pytest.approx(job.truth("solve")[2] + 22, rel=0.01)
    assert summary["replay"]["paused_seconds"] == pytest.approx(3)


def test_the_powers_roll_up_into_regions():
    job = replayed({"solve/flux/hot": (0.5, 600), "solve/update/cool": (0.5, 280)})
    _, _, regions = job.tables()
    for path in ("solve/flux", "solve/update"):
        joules = regions[path]["energy"]["gpu"]
        assert joules["value"] == pytest.approx(job.truth(path)[2], rel=0.01)
        assert joules["resolution"] == "replayed"


@pytest.mark.parametrize("factor", [0.85, 1.13])
def test_a_miss_is_printed_and_widens_the_ranges_and_the_measured_energy_is_kept(factor):
    job = replayed(repeats={path: (length, factor * watts) for path, (length, watts) in CYCLE.items()})
    summary, kernels, _ = job.tables()
    facts = summary["replay"]
    assert facts["predicted_watts"] / facts["measured_watts"] == pytest.approx(factor, abs=0.01)
    assert f"{facts['predicted_watts']:.0f} W" in warning(summary, "replay_miss")
    for name, watts in NAMES.items():
        assert covers(kernels[name]["watts"], watts)
        assert width(kernels[name]["watts"]) > 2 * abs(factor - 1)


@pytest.mark.parametrize(
    ("repeat", "outcome", "reason"),
    [
        ((0.01, 130), "repeated", "found no work to do"),
        ((0.15, 500), "repeated", "stays in the cache"),
        ((0.26, 300), "repeated", "changes its data"),
        ((0.2, 420), "disturbed", "other work ran on the GPU"),
    ],
)
def test_a_rejected_kernel_has_the_remainder_and_stays_unresolved(repeat, outcome, reason):
    summary, kernels, _ = replayed(repeats=CYCLE | {"solve/warm": repeat}, outcome=outcome).tables()
    [rejected] = summary["replay"]["rejected"]
    assert (rejected["name"], reason in rejected["reason"]) == ("warm", True)
    assert reason in kernels["warm"]["advice"]
    assert kernels["warm"]["watts"]["resolution"] == "unresolved"
    assert kernels["warm"]["watts"]["value"] == pytest.approx(420, rel=0.05)
    assert kernels["hot"]["watts"]["value"] == pytest.approx(600, rel=0.02)
    assert summary["replay"]["replayed_fraction"] == pytest.approx(0.8, abs=0.01)


def test_a_replay_at_the_power_cap_is_marked_and_its_range_reaches_above_it():
    cycle = CYCLE | {"solve/hot": (0.5, 780)}
    _, kernels, _ = replayed(cycle, cycle | {"solve/hot": (0.52, 697)}).tables()
    assert [kernels[name]["power_capped"] for name in NAMES] == [True, False, False]
    assert covers(kernels["hot"]["watts"], 780)


def test_repeats_with_rests_give_a_power_above_the_cap():
    cycle = CYCLE | {"solve/hot": (0.5, 900)}
    _, kernels, _ = replayed(cycle, cycle | {"solve/hot": (0.5, 900, 0.6)}).tables()
    assert not kernels["hot"]["power_capped"]
    assert kernels["hot"]["watts"]["value"] == pytest.approx(900, rel=0.02)


@pytest.mark.parametrize(("milliseconds", "blocks"), [(0.5, 400), (2, 100), (0.35, 100), (0.5, 70)])
def test_a_call_with_another_grid_or_time_is_other_work(milliseconds, blocks):
    job = Job(5)
    other = loop({"solve/hot": (milliseconds, 250)}, 2.5, 4.5, blocks=blocks)
    job.process(loop(CYCLE, 0.5, 2.5) + other, [("solve", 0.4, 4.6)])
    summary, kernels, _ = job.finish().tables(powers_of=replayed())
    assert summary["replay"]["replayed_fraction"] == pytest.approx(0.5, abs=0.01)
    assert "only 50%" in warning(summary, "few_replays")
    assert covers(kernels["hot"]["joules"], job.truth("hot")[2])


def test_the_powers_of_another_gpu_model_are_not_used():
    job, source = undisturbed(), replayed()
    job.nodes[0].sensors[0].sensor.name, source.nodes[0].sensors[0].sensor.name = "H200", "H100"
    summary, kernels, _ = job.tables(powers_of=source)
    assert "made on H100, and are not used for H200" in warning(summary, "other_gpu")
    assert kernels["hot"]["watts"]["resolution"] == "unresolved"


def test_a_sensor_that_is_too_slow_gives_no_power():
    job = replayed()
    record = job.nodes[0].sensors[0]
    record.traces["power"] = type(record.traces["power"])(*(one[::25] for one in record.traces["power"]))
    record.sensor.period_seconds["power"] = 0.5
    facts = job.tables()[0]["replay"]
    assert facts["accepted"] == 0
    assert ["too slow" in one["reason"] for one in facts["rejected"]] == [True] * 3


def test_the_time_of_a_windowed_trace_widens_the_joules_and_not_the_watts():
    job = undisturbed(seconds=20, windows=[(0, 2)], first_launch=None)
    _, kernels, _ = job.tables(powers_of=replayed())
    hot = kernels["hot"]
    assert (hot["watts"]["resolution"], covers(hot["watts"], 600)) == ("replayed", True)
    assert width(hot["watts"]) < 0.1 < 0.2 < width(hot["joules"])
    assert covers(hot["joules"], job.truth("hot")[2])
