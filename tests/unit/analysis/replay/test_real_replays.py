"""Programs that were replayed on real GPUs."""

import functools
from pathlib import Path

import pytest

import hpcenergy
from hpcenergy.analysis.intervals import NEVER
from hpcenergy.analysis.node.measured import MeasuredNode
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.replay import GpuReadings, KernelPowers, add_replays
from hpcenergy.model.recording import Replay, Stretch
from hpcenergy.store.job_file.reader import JobFile

DATA = Path(__file__).parents[3] / "data"


@functools.cache
def summary(name):
    """A name may follow that of its GPU. An undisturbed run gets the powers of its program's replays."""
    gpu, _, name = name.rpartition(" ")
    folder, (program, _, kind) = DATA / f"{gpu or 'h100'}-replays", name.partition("-")
    powers = folder / f"{program}.h5" if kind == "kernels" else None
    return hpcenergy.load(folder / f"{name}.h5").summary(kernel_power=powers)


def kernels(name):
    return {entry["name"]: entry for entry in summary(name)["kernels"] if entry["kind"] == "kernel"}


def part_within_a_tenth(name, key):
    def is_narrow(figure):
        return 0.9 * figure["value"] <= figure["low"] and figure["high"] <= 1.1 * figure["value"]

    seconds = [(one["seconds"]["value"], is_narrow(one[key])) for one in kernels(name).values()]
    return sum(time for time, holds in seconds if holds) / sum(time for time, _ in seconds)


@pytest.mark.parametrize("kernel", ["stencil", "recurrence", "waves", "histogram"])
@pytest.mark.parametrize("job", ["cycle", "h200 graph", "h200 full"])
def test_the_kernels_of_a_fixed_cycle_get_their_power_alone(job, kernel):
    [solo] = [region for region in summary(f"{job}-solo")["regions"] if region["path"] == [f"solo {kernel}"]]
    alone = solo["energy"]["gpu"]["value"] / solo["seconds"]
    [watts] = [entry["watts"] for name, entry in kernels(job).items() if name.startswith(kernel)]
    assert (watts["value"], watts["resolution"]) == (pytest.approx(alone, rel=0.05, abs=15), "replayed")
    assert watts["low"] < alone < watts["high"]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *((name, "joules") for name in ("flow", "poisson", "h200 euler", "h200 euler-kernels", "h200 pyfr")),
        # It was traced in windows, so its kernels' time is less sure than their power.
        ("poisson-kernels", "watts"),
    ],
)
def test_nine_tenths_of_the_kernel_time_are_within_a_tenth(name, key):
    assert part_within_a_tenth(name, key) > 0.9


@pytest.mark.parametrize(
    "name",
    [
        *("flow", "euler", "euler-kernels", "poisson", "poisson-kernels"),
        *("h200 euler", "h200 euler-kernels", "h200 pyfr"),
    ],
)
def test_the_loop_is_predicted_and_its_rows_sum_to_the_whole(name):
    result = summary(name)
    assert result["replay"]["predicted_watts"] == pytest.approx(result["replay"]["measured_watts"], rel=0.06)
    whole = pytest.approx(result["energy"]["gpu"]["value"])
    assert sum(entry["joules"]["value"] for entry in result["kernels"]) == whole
    own = [result["outside_regions"], *(region["self_energy"] for region in result["regions"])]
    assert sum(one["gpu"]["value"] for one in own) == whole


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pyfr", "jax", "graphed", "fading", "cached"])
def test_graphs_full_gpus_and_renewed_data_are_replayed_and_predict_the_loop(name):
    facts = summary(f"h200 {name}")["replay"]
    assert facts["replayed_fraction"] > 0.85
    assert facts["predicted_watts"] == pytest.approx(facts["measured_watts"], rel=0.06)
    assert facts["paused_seconds"] < 120


def test_a_kernel_that_works_in_place_draws_as_much_as_others_that_stream_memory():
    """With no renewal, negdivconf turns its data into infinities, and reads a quarter less."""
    watts = {name: entry["watts"]["value"] for name, entry in kernels("h200 pyfr").items()}
    assert watts["negdivconf"] == pytest.approx(watts["axnpby"], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "name", "watts"), [("pyfr", "(copy from GPU)", 121), ("jax", "(copy within GPU)", 501)]
)
def test_a_copy_has_its_own_power(job, name, watts):
    [found] = [entry["watts"] for entry in summary(f"h200 {job}")["kernels"] if entry["name"] == name]
    assert (found["value"], found["resolution"]) == (pytest.approx(watts, rel=0.05), "replayed")


@functools.cache
def by_duty_cycle():
    """What a replay makes of each region of benchmarks/duty_cycles.py."""
    file = JobFile(str(DATA / "h100-replays/duty-cycles.h5"))
    [node] = file.nodes()
    energy = MeasuredNode(node, AnalysisSettings.of([file.metadata], "node")).whole(with_rows=True)
    [rank], [gpu] = node.ranks, [one for one in energy.contributions if one.domain == "gpu"]
    calls, replays = rank.gpu_calls, []
    for begin, end in rank.events.reshape(-1, 2):
        span = int(begin["time_ns"]), int(end["time_ns"])
        own = calls[(calls["time_ns"] >= span[0]) & (calls["time_ns"] < span[1])]
        call_ns = int((own["end_ns"] - own["time_ns"]).sum() / max(len(own), 1))
        name = file.regions.names[begin["region"]]
        replays.append(
            Replay("", name, "", 1, call_ns, *span, "repeated", [Stretch(*span, len(own), call_ns)])
        )
    add_replays(
        powers := KernelPowers(), replays, GpuReadings(gpu.meter.sensor, gpu.curve, energy.origin_ns, NEVER)
    )
    return {one.replay.symbol: one for one in powers.accepted}


@pytest.mark.parametrize("rest", [0.6, 1.5, 4, 9])
def test_rests_give_a_kernel_the_power_that_it_has_without_them(rest):
    paced, steady = by_duty_cycle()[f"sum, rest {rest}"], by_duty_cycle()["sum, rest 0"]
    assert paced.watts == pytest.approx(steady.watts, rel=0.02)


@pytest.mark.parametrize("kernel", ["product", "thin product"])
def test_a_power_above_the_cap_is_the_same_at_every_duty_cycle(kernel):
    capped, usual, *others = (by_duty_cycle()[f"{kernel}, rest {rest}"] for rest in (0, 0.6, 1.5, 4, 9))
    assert (capped.is_capped, usual.is_capped, usual.watts > 850) == (True, False, True)
    for other in others:
        assert abs(other.watts - usual.watts) < other.up_watts
    assert usual.watts - usual.down_watts < capped.watts + capped.up_watts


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
