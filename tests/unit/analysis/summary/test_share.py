"""Whose energy the headline is, and what its range holds."""

import re

import numpy as np
import pytest

import hpcenergy
from hpcenergy.analysis.comparison.compare import compare
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.comparison.scaling import scaling
from hpcenergy.analysis.summary.efficiency import with_efficiency
from hpcenergy.analysis.summary.share import as_shown
from hpcenergy.api.open import StoredJob
from hpcenergy.render.text import compare_table, summary_table
from support.jobs import ROOT, assert_adds_up
from support.synthetic import Recording, counter, covers, cpu, estimate, gpu, one_rank, steady, visible

DATA = ROOT / "tests/data"


def on_shared_node(threads, seconds, ranks=1):
    made = Recording(work=1e6, factors={"carbon": 400})
    calls = [("solve", 0, seconds / 2)]
    return made.node(
        [made.rank(n, 0, seconds, calls) for n in range(ranks)],
        [cpu(socket, energy=counter(200, seconds)) for socket in (0, 1)],
        machine={"cpus": 128, "held_cpus": threads},
    ).summary()


def test_a_job_on_4_of_128_threads_is_charged_its_share():
    summary = with_efficiency(on_shared_node(4, 3), None, None, None)
    assert summary["energy"]["total"]["value"] == pytest.approx(1200)
    assert summary["job_share"]["total"]["value"] == pytest.approx(37.5)
    assert summary["efficiency"]["per_kilojoule"]["value"] == pytest.approx(1e6 / 0.0375)
    assert summary["efficiency"]["per_kilojoule"]["basis"] == "estimated"
    assert summary["footprint"]["co2e_grams"]["value"] == pytest.approx(37.5 / 3.6e6 * 400)
    text = " ".join(summary_table.full(summary).split())
    assert re.search(r"37\.5 J in 3\.00 s.* estimated share of shared hardware, which drew 1\.20 kJ", text)
    assert re.search(r"solve 50\.0% ~18\.[78] J", text)
    assert_adds_up(as_shown(summary))


def test_a_region_s_efficiency_goes_by_the_share_too():
    efficiency = with_efficiency(on_shared_node(4, 3), None, None, "solve")["efficiency"]
    assert efficiency["per_kilojoule"]["value"] == pytest.approx(2e6 / 0.0375)


def test_scaling_and_compare_rank_by_the_share():
    small, large = RunSummary("4.h5", on_shared_node(4, 3)), RunSummary("48.h5", on_shared_node(48, 1, 2))
    result = scaling([small, large])
    assert [point["job_share"]["total"]["value"] for point in result["points"]] == pytest.approx([37.5, 150])
    assert [point["energy"]["total"]["value"] for point in result["points"]] == pytest.approx([1200, 400])
    assert result["most_frugal"]["point"] == 0
    change = compare([("small", [small]), ("large", [large])])["groups"][1]["change"]["joules"]
    assert change["value"] == pytest.approx(3)


def test_the_first_sentence_of_a_comparison_says_if_all_energy_is_modelled():
    runs = [
        RunSummary("a", one_rank(seconds, estimate(50, 100, 150, seconds)).summary()) for seconds in (5, 9)
    ]
    assert "more estimated energy" in compare_table.verdict_sentence(
        compare([("a", runs[:1]), ("b", runs[1:])])
    )


def test_a_gpu_in_doubt_counts_with_a_range_down_to_none():
    sensors = gpu(users=[], power=steady(70, 10)), cpu(energy=counter(100, 10))
    total = one_rank(10, *sensors, gpus=visible("GPU-a")).summary()["energy"]["total"]
    assert [total[end] for end in ("value", "low", "high")] == pytest.approx([1700, 950, 1785])


def on_card(name, watts):
    noise = np.random.default_rng(watts).normal(1, 0.001, 6)
    return [
        RunSummary(name, one_rank(10, gpu(name, power=steady(watts * one, 10))).summary()) for one in noise
    ]


def test_the_tolerance_is_in_a_total_and_cancels_between_runs_on_one_card():
    old = on_card("GPU-a", 500)
    total = old[0].summary["energy"]["total"]
    assert (total["low"], total["high"]) == pytest.approx((0.95 * total["value"], 1.05 * total["value"]))
    verdicts = [
        compare([("old", old), ("new", on_card(card, 490))])["groups"][1]["change"]["joules"]["verdict"]
        for card in ("GPU-a", "GPU-b")
    ]
    assert verdicts == ["lower", "indistinguishable"]


def test_the_tolerance_cancels_in_a_region_s_share():
    summary = one_rank(10, gpu(power=steady(500, 10)), calls=[("solve", 1, 9)]).summary()
    region = summary["regions"][0]["energy"]["gpu"]
    assert covers(region, 4000)
    assert region["high"] - region["low"] < 40


@pytest.mark.parametrize(("watts", "mhz", "basis"), [(78, 345, "measured"), (123, 1980, "estimated")])
def test_idle_power_is_that_of_a_gpu_that_no_program_has_open(watts, mhz, basis):
    """For some seconds after a program has ended, an H200 keeps its high clock."""
    times, before = np.arange(-2, 11, 0.02), [-0.01]
    gauges = {"clock": (before, mhz), "utilization": (before, 0), "processes": (before, 0)}
    card = gpu(name="NVIDIA H200", power=(times, np.where(times < 0, watts, 500)), **gauges)
    [above] = one_rank(10, card).summary()["above_idle"]
    assert above["joules"]["value"] == pytest.approx(4220, abs=15)
    assert above["idle_joules"]["basis"] == basis


def test_a_real_llm_that_hardly_loads_its_gpu_is_still_above_idle():
    above = hpcenergy.load(DATA / "h200-programs/generate.h5").summary()["above_idle"][0]
    assert above["joules"]["low"] > 500


@pytest.mark.parametrize(
    "name", ["h200-programs/generate", "h200-stacks/pyfr", "h200-stacks/euler-stray-copy"]
)
def test_a_real_total_is_within_half_a_percent_of_the_driver_s_counter(name):
    job = StoredJob([DATA / f"{name}.h5"])
    energy = next(job.measured_nodes()).whole()
    traces = next(record.traces for record in energy.node.sensors if record.sensor.source == "nvml")
    (time_ns, joules), (_, end_ns) = traces["energy"], energy.spans[0]
    after_the_job = traces["power"].values[-1] * (time_ns[-1] - end_ns) / 1e9
    counted = joules[-1] - joules[0] - after_the_job
    assert job.summary()["energy"]["gpu"]["value"] == pytest.approx(counted, rel=0.005)
