"""Programs that were replayed on a real H100."""

import functools
from pathlib import Path

import pytest

import hpcenergy

FOLDER = Path(__file__).parents[3] / "data/h100-replays"


@functools.cache
def summary(name):
    """An undisturbed run gets the powers of its program's replays."""
    program, _, kind = name.partition("-")
    powers = FOLDER / f"{program}.h5" if kind == "kernels" else None
    return hpcenergy.load(FOLDER / f"{name}.h5").summary(kernel_power=powers)


def kernels(name):
    return {entry["name"]: entry for entry in summary(name)["kernels"] if entry["kind"] == "kernel"}


def part_within_a_tenth(name, key):
    def is_narrow(figure):
        return 0.9 * figure["value"] <= figure["low"] and figure["high"] <= 1.1 * figure["value"]

    seconds = [(one["seconds"]["value"], is_narrow(one[key])) for one in kernels(name).values()]
    return sum(time for time, holds in seconds if holds) / sum(time for time, _ in seconds)


@pytest.mark.parametrize("kernel", ["stencil", "recurrence", "waves", "histogram"])
def test_the_kernels_of_a_fixed_cycle_get_their_power_alone(kernel):
    [solo] = [region for region in summary("cycle-solo")["regions"] if region["path"] == [f"solo {kernel}"]]
    alone = solo["energy"]["gpu"]["value"] / solo["seconds"]
    [watts] = [entry["watts"] for name, entry in kernels("cycle").items() if name.startswith(kernel)]
    assert (watts["value"], watts["resolution"]) == (pytest.approx(alone, rel=0.05, abs=15), "replayed")
    assert watts["low"] < alone < watts["high"]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *((name, "joules") for name in ("flow", "euler", "euler-kernels", "poisson")),
        # It was traced in windows, so its kernels' time is less sure than their power.
        ("poisson-kernels", "watts"),
    ],
)
def test_nine_tenths_of_the_kernel_time_are_within_a_tenth_and_the_loop_is_predicted(name, key):
    result = summary(name)
    assert part_within_a_tenth(name, key) > 0.9
    assert result["replay"]["predicted_watts"] == pytest.approx(result["replay"]["measured_watts"], rel=0.06)
    whole = pytest.approx(result["energy"]["gpu"]["value"])
    assert sum(entry["joules"]["value"] for entry in result["kernels"]) == whole
    own = [result["outside_regions"], *(region["self_energy"] for region in result["regions"])]
    assert sum(one["gpu"]["value"] for one in own) == whole


def test_a_solver_s_kernels_differ_twofold():
    watts = [one["watts"]["value"] for one in kernels("flow").values() if one["share"] > 0.004]
    assert min(watts) < 320 < 620 < max(watts)


def test_the_regions_of_two_ranks_on_one_gpu_get_the_same_with_and_without_pauses():
    def joules(name):
        found = {region["path"][-1]: region["energy"]["gpu"] for region in summary(name)["regions"]}
        return [found[region]["value"] for region in ("timestep", "flux", "update")]

    assert joules("euler") == pytest.approx(joules("euler-kernels"), rel=0.05)


def test_a_kernel_whose_repeats_stay_in_the_cache_is_rejected_and_not_given_idle_power():
    [entry] = [one for name, one in kernels("poisson").items() if "csr_partition_kernel" in name]
    assert "stays in the cache" in entry["advice"]
    assert (entry["watts"]["resolution"], entry["watts"]["value"] > 300) == ("unresolved", True)


def test_three_quarters_of_a_transformer_s_kernel_time_are_resolved():
    times = [(one["seconds"]["value"], one["joules"]["resolution"]) for one in kernels("train").values()]
    assert sum(time for time, how in times if how != "unresolved") > 0.75 * sum(time for time, _ in times)


def test_attention_kernels_that_find_no_work_on_a_repeat_are_not_given_idle_power():
    [idle] = [one for one in summary("train")["kernels"] if one["name"] == "(idle between kernels)"]
    [attention] = [one for name, one in kernels("train").items() if "flash_bprop" in name]
    assert "it found no work to do" in attention["advice"]
    assert attention["watts"]["resolution"] == "unresolved"
    assert attention["watts"]["value"] > 3 * idle["watts"]["value"]
