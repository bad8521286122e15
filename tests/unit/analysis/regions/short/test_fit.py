"""The energy of kernels that are shorter than the sensor can see."""

import numpy as np
import pytest

import hpcenergy
from support import known_loads
from support.jobs import ROOT, assert_adds_up, regions, slow
from support.simulation import kernel_calls, readings, simulate, varied
from support.synthetic import covers, gpu, one_rank


def in_watts(region):
    figure = region["energy"]["gpu"]
    return figure | {key: figure[key] / region["seconds"] for key in ("value", "low", "high")}


def members(name, scenario, with_response=True):
    """Each kernel's figure in watts, with its reference."""
    found = [r for r in known_loads.summary(name, with_response)["regions"] if r["path"][:-1] == [scenario]]
    assert len(found) >= 4
    for region in found:
        yield in_watts(region), known_loads.SOLO_WATTS[name][region["path"][-1]]


@pytest.mark.parametrize(
    ("name", "scenario", "part", "watts"),
    [
        ("h100", "short", 0.05, 15),
        ("h100", "loop35", 0.05, 15),
        ("h200", "short", 0.05, 20),
        ("h100", "spaced11", 0.1, 25),
    ],
)
def test_recorded_kernels_come_out_at_their_solo_power(name, scenario, part, watts):
    for figure, reference in members(name, scenario):
        assert figure["value"] == pytest.approx(reference, abs=max(part * reference, watts))


@pytest.mark.parametrize(("name", "scenario"), [("h100", "loop1"), ("h100", "loop11"), ("h200", "step")])
def test_in_a_quick_fixed_cycle_every_range_covers_its_reference(name, scenario):
    assert all(covers(figure, reference) for figure, reference in members(name, scenario))


def real_watts(name):
    """From a job file of a real H200: each kernel's figure, in watts."""
    summary = hpcenergy.load(ROOT / f"tests/data/h200-{name}.h5").summary()
    return {region["path"][-1]: in_watts(region) for region in summary["regions"]}


@pytest.mark.parametrize("run", ["mix", "spaced"])
def test_kernels_recorded_through_the_hook_are_resolved_at_their_solo_power(run):
    alone, found = real_watts("solo"), real_watts(run)
    for kernel in ("stencil", "recurrence", "waves", "histogram"):
        reference = alone[f"solo {kernel}"]["value"]
        assert found[kernel]["resolution"] == "fitted"
        assert found[kernel]["value"] == pytest.approx(reference, rel=0.05)
        assert covers(found[kernel], reference)


def test_members_of_a_millisecond_loop_are_unresolved_while_the_loop_matches_the_counter():
    summary = known_loads.summary("h100")
    loop = regions(summary)["loop1"]
    for figure, _ in members("h100", "loop1"):
        assert figure["resolution"] == "unresolved"
        assert figure["value"] == pytest.approx(loop["energy"]["gpu"]["value"] / loop["seconds"], rel=0.01)
    (span,) = [call[1:] for call in known_loads.calls("h100") if call[0] == "loop1"]
    seconds, joules = known_loads.counter("h100")
    inside = (seconds > span[0]) & (seconds < span[1])
    counter_watts = np.ptp(joules[inside]) / np.ptp(seconds[inside])
    assert loop["energy"]["gpu"]["value"] / loop["seconds"] == pytest.approx(counter_watts, rel=0.02)
    assert loop["energy"]["gpu"]["resolution"] == "measured"
    assert "--replay" in regions(summary)["loop1/fma"]["advice"]
    assert_adds_up(summary)


def test_with_no_response_short_kernels_are_unresolved():
    for figure, reference in members("h100", "short", with_response=False):
        assert figure["resolution"] == "unresolved"
        assert covers(figure, reference)


def figures(summary):
    return {region["path"][-1]: region["energy"]["gpu"] for region in summary["regions"][1:]}


@pytest.mark.slow
def test_ranges_cover_the_truth_about_as_often_as_they_claim():
    hits = [
        covers(figures(summary)[k], joules)
        for summary, truth in map(varied, range(120))
        for k, joules in truth.items()
    ]
    assert 0.90 <= np.mean(hits) <= 0.99


def assert_fitted(summary, truth, tolerance):
    assert {k: figure["value"] for k, figure in figures(summary).items()} == pytest.approx(
        truth, rel=tolerance
    )
    assert {figure["resolution"] for figure in figures(summary).values()} == {"fitted"}
    assert_adds_up(summary)


WATTS = [620, 250, 480, 340]


def test_drift_does_not_disturb_the_fit():
    rng = np.random.default_rng(1)
    assert_fitted(
        *simulate(rng, [kernel_calls(rng, "random", 4, 20)], lambda k, _: WATTS[k], drift=0.15), 0.03
    )


def test_a_kernel_whose_power_differs_between_phases_gets_its_true_energy():
    rng = np.random.default_rng(2)
    calls = [kernel_calls(rng, "random", 4, 30)]
    assert_fitted(*simulate(rng, calls, lambda k, at: 300 if k == 0 and at > 20 else WATTS[k]), 0.03)


def test_ranks_on_one_gpu_get_their_shares():
    rng = np.random.default_rng(3)
    calls = [kernel_calls(rng, "random", 4, 20, (2, 12)) for _ in range(3)]
    assert_fitted(*simulate(rng, calls, lambda k, _: WATTS[k]), 0.03)


@pytest.mark.parametrize("kernels", [300, *slow([600])])
def test_hundreds_of_paths(kernels):
    rng = np.random.default_rng(4)
    watts = rng.uniform(250, 650, kernels)
    summary, truth = simulate(rng, [kernel_calls(rng, "random", kernels, 120, (2, 8))], lambda k, _: watts[k])
    found = figures(summary)
    assert np.mean([covers(found[k], joules) for k, joules in truth.items()]) >= 0.9
    assert np.mean([figure["resolution"] == "fitted" for figure in found.values()]) > (
        0.95 if kernels == 300 else 0.3
    )
    assert_adds_up(summary)


def test_a_kernel_that_runs_only_briefly_in_a_long_job_is_seen():
    rng = np.random.default_rng(5)
    calls = kernel_calls(rng, "random", 3, 200)
    calls = [(3 if 77.2 < begin < 79.9 and k == 0 else k, begin, end) for k, begin, end in calls]
    assert_fitted(*simulate(rng, [calls], lambda k, _: WATTS[k]), 0.05)


def test_a_kernel_that_seems_to_draw_less_than_nothing_gets_the_least_that_a_gpu_can():
    rng = np.random.default_rng(6)
    summary, _ = simulate(
        rng, [kernel_calls(rng, "random", 3, 5)], lambda k, _: [-40, 600, 500][k], noise=0.03
    )
    assert 0 < figures(summary)["k0"]["value"] < 0.03 * figures(summary)["k1"]["value"]
    assert figures(summary)["k0"]["resolution"] == "unresolved"
    assert_adds_up(summary)


def test_a_range_reaches_past_the_power_limit_which_holds_only_on_average():
    rng = np.random.default_rng(8)
    calls = [(n % 2, 1 + n / 2000, 1 + (n + 0.99) / 2000) for n in range(8000)]
    summary, truth = simulate(rng, [calls], lambda k, _: [760, 180][k])
    assert figures(summary)["k0"]["resolution"] == "unresolved"
    assert covers(figures(summary)["k0"], truth["k0"])


def test_energy_is_conserved_when_a_rank_ends_in_the_middle_of_short_calls():
    rng = np.random.default_rng(9)
    samples = readings(rng, np.array([0, 1.97, 3]), np.array([100, 600, 600]), 0.0038, 0.0135, 0)
    sensor = gpu(power=samples, details={"response": known_loads.RESPONSE})
    calls = [("all", 0, 2), *((f"all/k{n % 2}", 2 - (n + 1) / 200, 2 - n / 200) for n in range(5))]
    assert_adds_up(one_rank(2, sensor, calls=calls).summary())


def test_a_long_region_is_corrected_for_the_lag():
    samples = readings(
        np.random.default_rng(7), np.array([0, 1, 1.25, 2]), np.array([100, 600, 100, 100]), 0.0038, 0.0135, 0
    )
    sensor = gpu(power=samples, details={"response": known_loads.RESPONSE})
    figure = one_rank(2, sensor, calls=[("burst", 1, 1.25)]).summary()["regions"][0]["energy"]["gpu"]
    assert (figure["value"], figure["resolution"]) == (pytest.approx(150, rel=0.03), "measured")
    assert covers(figure, 150)
