"""Regions whose power varies inside a call, or from one call to another."""

import csv

import numpy as np
import pytest

import hpcenergy
from support.jobs import ROOT, assert_adds_up, regions, slow
from support.simulation import IDLE_WATTS, INSIDES, kernel_calls, program, simulate
from support.synthetic import covers

EULER = ROOT / "tests/data/euler-h100"
with open(EULER / "reference.csv") as file:
    REFERENCES = [(row["file"], row["region"], float(row["gpu_watts"])) for row in csv.DictReader(file)]


@pytest.mark.parametrize(("name", "region", "watts"), REFERENCES)
def test_the_ranges_of_a_real_solver_hold_its_reference(name, region, watts):
    found = regions(hpcenergy.load(EULER / name).summary())[f"solve/{region}"]
    figure, joules = found["energy"]["gpu"], watts * found["seconds"]
    assert figure["low"] <= 1.05 * joules
    assert figure["high"] >= 0.95 * joules
    if region == "flux":
        assert figure["resolution"] == "fitted"
    if figure["resolution"] == "fitted":
        assert figure["value"] == pytest.approx(joules, rel=0.05)


def outcomes(summary, truth):
    """For each region: how far the truth lies outside its range, as a part of it, and if it is resolved."""
    for kernel, joules in truth.items():
        figure = regions(summary)[f"loop/{kernel}"]["energy"]["gpu"]
        outside = max(figure["low"] - joules, joules - figure["high"], 0) / joules
        yield outside, figure["resolution"] != "unresolved"


@pytest.mark.parametrize("inside", INSIDES)
@pytest.mark.parametrize("order", ["cycle", *slow(["beat"])])
def test_ranges_in_a_fixed_cycle_cover_the_truth_without_giving_up(order, inside):
    cases = [outcome for seed in range(20) for outcome in outcomes(*program(seed, order, inside))]
    outside, resolved = np.array(cases).T
    assert np.mean(outside == 0) >= 0.9
    assert np.sum(resolved * outside > 0.05) <= 1
    assert np.mean(resolved) >= 0.4


@pytest.mark.parametrize("inside", ["steps", "warm-up", "waits"])
def test_regions_in_random_order_stay_resolved(inside):
    cases = [outcome for seed in range(20) for outcome in outcomes(*program(seed, "random", inside))]
    outside, resolved = np.array(cases).T
    assert np.mean(outside == 0) >= 0.9
    assert np.max(resolved * outside) <= 0.05
    assert np.mean(resolved) >= 0.9


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_slow_first_call_does_not_set_the_power_of_a_cycle(ranks):
    rng, calls, now = np.random.default_rng(1), [(0, 1.0, 1.032)], 1.032
    for number in range(1, 1200):
        calls.append((number % 3, now, now + [0.0019, 0.0129, 0.001][number % 3]))
        now = calls[-1][2]
    summary, truth = simulate(rng, [calls] * ranks, lambda _, begin: IDLE_WATTS if begin == 1 else 460)
    assert [outside for outside, _ in outcomes(summary, truth)] == [0, 0, 0]
    assert regions(summary)["loop/k1"]["energy"]["gpu"]["resolution"] == "fitted"
    assert_adds_up(summary)


def test_kernels_far_under_a_millisecond_in_random_order_are_resolved():
    rng, watts = np.random.default_rng(2), [620, 340, 500, 420]
    summary, truth = simulate(
        rng, [kernel_calls(rng, "random", 4, 10, (0.05, 0.7))], lambda k, _: watts[k], noise=0.003
    )
    for kernel, joules in truth.items():
        figure = regions(summary)[f"loop/{kernel}"]["energy"]["gpu"]
        assert (figure["value"], figure["resolution"]) == (pytest.approx(joules, rel=0.05), "fitted")
        assert covers(figure, joules)


def test_long_regions_that_are_unresolved_do_not_share_their_energy_by_time(monkeypatch):
    monkeypatch.setattr("hpcenergy.analysis.fit.attribute.RESOLVED", 0.001)
    calls = [(n % 2, 1 + 0.45 * n, 1.3 + 0.45 * n) for n in range(4)]
    summary, truth = simulate(np.random.default_rng(0), [calls], lambda kernel, _: [500, 150][kernel])
    joules = {region["path"][-1]: region["energy"]["gpu"]["value"] for region in summary["regions"]}
    assert {name: joules[name] for name in truth} == pytest.approx(truth, rel=0.05)
