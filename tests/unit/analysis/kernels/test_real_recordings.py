"""Programs that CUPTI traced on real GPUs, against what is known of them by other means."""

import csv
import functools
from pathlib import Path

import pytest

import hpcenergy
from hpcenergy.render.text.answer import largest_sentence
from hpcenergy.render.text.grids import as_text
from hpcenergy.render.text.kernel_table import kernel_table
from hpcenergy.render.text.region_table import View
from support.synthetic import covers
from support.traced_jobs import IDLE, OUTSIDE, UNTRACED, warning

DATA = Path(__file__).parents[3] / "data"
FOLDER = DATA / "h100-kernels"
PYFR, TWO_PHASES, GENERATE = (f"../h200-programs/{name}" for name in ("pyfr", "two-phases", "generate"))


@functools.cache
def summary(name):
    return hpcenergy.load(FOLDER / f"{name}.h5").summary()


def kernels(name):
    return {entry["name"]: entry for entry in summary(name)["kernels"]}


def named(name, part):
    return [entry for full, entry in kernels(name).items() if part in full]


@pytest.mark.parametrize("name", ["brief-mix", "train", "euler", "graph", "flow-windows", PYFR, TWO_PHASES])
def test_rows_are_ranked_and_both_tables_sum_to_the_gpus_energy(name):
    result = summary(name)
    whole = result["energy"]["gpu"]["value"]
    joules = [entry["joules"]["value"] for entry in result["kernels"]]
    assert joules == sorted(joules, reverse=True)
    assert sum(joules) == pytest.approx(whole)
    own = [result["outside_regions"], *(region["self_energy"] for region in result["regions"])]
    assert sum(one["gpu"]["value"] for one in own) == pytest.approx(whole)
    assert result["job"]["kernel_timing"] == "cupti"


@pytest.mark.parametrize("kernel", ["stencil", "recurrence", "waves", "histogram"])
def test_unfenced_kernels_under_a_millisecond_get_their_power_alone(kernel):
    [solo] = [region for region in summary("brief-solo")["regions"] if region["path"] == [f"solo {kernel}"]]
    alone = solo["energy"]["gpu"]["value"] / solo["seconds"]
    [entry] = named("brief-mix", kernel)
    assert entry["watts"]["value"] == pytest.approx(alone, rel=0.05, abs=15)
    assert entry["watts"]["low"] < alone < entry["watts"]["high"]
    assert (entry["watts"]["resolution"], summary("brief-mix")["job"]["fences"]) == ("fitted", 0)


def test_windows_give_the_times_and_the_calls_of_a_full_trace():
    assert summary("flow-windows")["job"]["traced_fraction"] < 0.03
    with open(FOLDER / "flow-all.csv") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 10
    for row in rows:
        entry = kernels("flow-windows")[row["name"]]
        assert (entry["calls"], entry["calls_estimated"]) == (int(row["calls"]), False)
        assert entry["seconds"]["value"] == pytest.approx(float(row["seconds"]), rel=0.01)
        assert (entry["joules"]["basis"], entry["joules"]["resolution"]) == ("mixed", "unresolved")


def test_a_launch_bound_solver_is_told_so():
    [finding] = summary("flow-windows")["findings"]
    assert finding["code"] == "gpu_waits_for_launches"
    assert covers(finding["evidence"]["seconds_saved"], kernels("flow-windows")[IDLE]["seconds"]["value"])


@pytest.mark.parametrize(
    ("name", "part", "calls"),
    [
        # The program printed its number of replays.
        ("graph", "stencil", 58657),
        # Twice in each of 6 layers, in 402 steps. The loop ends in a gap, and the last window is empty.
        ("train", "vectorized_layer_norm_kernel", 2 * 6 * 402),
    ],
)
def test_calls_that_nothing_counted_are_extrapolated_and_marked(name, part, calls):
    [entry] = named(name, part)
    assert entry["calls_estimated"]
    assert entry["calls"] == pytest.approx(calls, rel=0.1)
    each = entry["seconds"]["value"] / entry["calls"]
    assert entry["seconds"]["low"] < calls * each < entry["seconds"]["high"]


def test_regions_of_two_ranks_on_one_gpu_get_their_kernels_without_fences():
    regions = {region["path"][-1]: region for region in summary("euler")["regions"]}
    assert regions["flux"]["energy"]["gpu"]["resolution"] == "fitted"
    assert regions["flux"]["gpu_seconds"] > 0.7 * regions["solve"]["gpu_seconds"]
    assert kernels("euler")["cupy_sqrt__float64_float64"]["region"] == ["solve"]
    assert summary("euler")["job"]["fences"] <= 2


@pytest.mark.parametrize("name", ["train", "euler", "flow-windows", PYFR, GENERATE])
def test_a_steady_loop_has_no_work_that_was_not_seen(name):
    assert kernels(name).get(UNTRACED, {"share": 0})["share"] < 0.001
    assert not warning(summary(name), "unseen_work")


def test_a_loop_that_no_window_saw_is_not_given_to_the_kernel_before_it():
    """The program launched "prepare" 150,000 times on 32 numbers, and then ran another kernel for 12 s."""
    prepare = kernels(TWO_PHASES)["prepare"]
    assert prepare["calls"] == pytest.approx(150_000, rel=0.1)
    assert prepare["watts"]["value"] == pytest.approx(125, abs=15)
    assert covers(prepare["joules"], 125 * prepare["seconds"]["value"])
    assert kernels(TWO_PHASES)[UNTRACED]["seconds"]["value"] == pytest.approx(12, abs=0.2)
    assert summary(TWO_PHASES)["findings"] == []
    assert largest_sentence(summary(TWO_PHASES)) == (
        "The largest kernel is not known, as 95% of the GPU energy was not traced."
    )


def test_copies_to_the_host_get_the_power_that_was_read_during_them():
    """On the same card, 2 s of such copies alone drew 126 to 134 W."""
    assert kernels(PYFR)["(copy from GPU)"]["watts"]["value"] == pytest.approx(130, abs=8)
    assert kernels(PYFR)["tflux"]["watts"]["value"] == pytest.approx(600, rel=0.03)
    assert next(one["display_name"] for one in summary(PYFR)["kernels"] if one["calls"]) == "gimmik_mm_16x16"
    # Its range reaches below the next kernel.
    assert largest_sentence(summary(PYFR)) == ""


def test_an_early_memset_does_not_make_start_up_idle_time():
    """The first memset comes after 1.1 s, and the first time step after 6.3 s."""
    assert kernels(PYFR)[OUTSIDE]["seconds"]["value"] > 5.5
    assert kernels(PYFR)[IDLE]["seconds"]["value"] < 3.5
    [finding] = summary(PYFR)["findings"]
    assert finding["begin_seconds"] == pytest.approx(6.3, abs=0.1)
    assert covers(finding["evidence"]["seconds_saved"], kernels(PYFR)[IDLE]["seconds"]["value"])


@pytest.mark.parametrize("name", ["train", GENERATE, PYFR])
@pytest.mark.parametrize("show_all", [False, True])
def test_no_two_rows_read_alike(name, show_all):
    lines = as_text(kernel_table(summary(name), View(show_all))).splitlines()
    names = [line.split("  ")[0] for line in lines]
    assert len(set(names)) == len(names) > 8


@pytest.mark.parametrize(
    ("name", "part", "seconds"),
    [
        # Under --all-kernels, 92 steps took so long. This run made 297.
        ("resnet", "batch_norm_collect_statistics", 0.434 * 297 / 92),
        ("resnet", "batch_norm_backward_elemt", 0.321 * 297 / 92),
        ("resnet", "batch_norm_backward_reduce", 0.290 * 297 / 92),
        # Under --all-kernels, the same first phase, and 2 s of the second phase's 8.
        ("two-phases", "prepare", 0.167),
        ("two-phases", "solve", 1.961 * 4),
    ],
)
def test_a_few_short_windows_give_the_times_of_a_full_trace(name, part, seconds):
    assert named(name, part)[0]["seconds"]["value"] == pytest.approx(seconds, rel=0.03)
    assert UNTRACED not in kernels(name)


def test_the_last_gap_of_a_program_that_tracing_slows_has_the_pace_of_the_gap_before():
    """The program counted its launches."""
    assert named("launches", "nothing")[0]["calls"] == pytest.approx(5_338_400, rel=0.02)


def test_cutlass_s_long_symbols_are_readable():
    assert not any(name.startswith("_Z") for name in kernels("resnet"))
    [entry] = named("resnet", "Conv2dWgradOutputGradientTileAccessIteratorOptimized")
    assert entry["display_name"].startswith("Kernel<ImplicitGemmConvolution, ")
