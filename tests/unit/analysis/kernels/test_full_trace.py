"""One process on one GPU, with every kernel traced."""

import tracemalloc

import numpy as np
import pytest

from hpcenergy.analysis.summary.build import Summarizer
from support.simulation import IDLE_WATTS
from support.synthetic import covers
from support.traced_jobs import IDLE, OUTSIDE, UNTRACED, Job, Work, is_sure, launches, loop, warning

KERNELS = {"a": (0.7, 600), "b": (0.4, 250), "c": (0.5, 430)}


def alone(seconds, work, regions=()):
    job = Job(seconds)
    job.process(work, regions)
    return job.finish()


def test_kernels_in_random_order_get_their_own_power():
    job = alone(12, loop(KERNELS, 1, 11, seed=1))
    summary, kernels, _ = job.tables()
    for name, (_, watts) in KERNELS.items():
        (calls, seconds, joules), row = job.truth(name), kernels[name]
        assert (row["calls"], row["calls_estimated"]) == (calls, False)
        assert row["seconds"]["low"] == row["seconds"]["high"] == pytest.approx(seconds)
        assert row["watts"]["value"] == pytest.approx(watts, rel=0.05, abs=15)
        assert row["joules"]["resolution"] == "fitted"
        assert covers(row["joules"], joules)
    assert list(kernels) == ["a", "c", "b", OUTSIDE, IDLE]
    assert summary["job"]["traced_fraction"] == pytest.approx(1)


def test_a_fixed_cycle_stays_unresolved_and_its_ranges_hold_the_truth():
    job = alone(5, loop(KERNELS, 1, 4))
    _, kernels, _ = job.tables()
    for name, (_, watts) in KERNELS.items():
        assert kernels[name]["joules"]["resolution"] == "unresolved"
        assert covers(kernels[name]["joules"], job.truth(name)[2])
        assert covers(kernels[name]["watts"], watts)


def test_a_region_that_the_host_leaves_at_once_gets_the_time_and_energy_of_its_kernels():
    work = loop({"hot/a": (100, 600)}, 1, 3.05) + loop({"cool/b": (100, 250)}, 3.05, 4.1)
    job = alone(5, work, [("hot", 0.9, 0.90001), ("cool", 0.90002, 0.90003), ("wait", 0.91, 4.1)])
    _, kernels, regions = job.tables()
    for path in ("hot", "cool"):
        (_, seconds, joules), region = job.truth(path), regions[path]
        assert [region["seconds"], region["gpu_seconds"]] == pytest.approx([seconds] * 2, rel=0.001)
        assert region["energy"]["gpu"]["value"] == pytest.approx(joules, rel=0.02)
        assert is_sure(region["energy"]["gpu"])
    assert regions["wait"]["gpu_seconds"] == 0
    assert regions["wait"]["energy"]["gpu"]["value"] < 40
    assert kernels["a"]["region"] == ["hot"]


@pytest.mark.parametrize(
    ("milliseconds", "rest", "advice"),
    [
        (0.2, 0.0006, "gpu_waits_for_launches"),
        (100, 0.3, "gpu_waits_for_host"),
        (2, 0.0006, "gpu_waits_for_launches"),
        (2, 0.0002, None),
    ],
)
def test_idle_time_gets_idle_power_and_a_finding_if_it_is_large(milliseconds, rest, advice):
    job = alone(7, loop({"a": (milliseconds, 500)}, 0.5, 6.5, rest))
    summary, kernels, _ = job.tables()
    assert kernels[IDLE]["seconds"]["value"] == pytest.approx(rest * (len(job.work) - 1))
    assert kernels[IDLE]["watts"]["value"] == pytest.approx(IDLE_WATTS, abs=15)
    assert kernels["a"]["watts"]["value"] == pytest.approx(500, rel=0.05)
    assert [one["code"] for one in summary["findings"]] == [advice] * bool(advice)


def test_kernels_on_two_streams_halve_their_common_time_and_a_copy_gets_only_its_time_alone():
    work = [Work("a", 400, 1, 3), Work("b", 400, 2, 4), Work("copy in", 400, 3.5, 5)]
    _, kernels, _ = alone(6, work).tables()
    rows = [kernels[one.name] for one in work]
    assert [row["seconds"]["value"] for row in rows] == pytest.approx([2, 2, 1.5])
    assert [row["joules"]["value"] for row in rows] == pytest.approx([600, 600, 400], rel=0.02)
    assert [row["watts"]["value"] for row in rows] == pytest.approx([400] * 3, rel=0.02)
    assert [row["kind"] for row in rows] == ["kernel", "kernel", "copy"]
    # Either may have drawn nearly all of the second that they shared.
    assert all(covers(kernels["a"]["joules"], joules) for joules in (420, 780))


def test_a_copy_that_is_always_hidden_by_a_kernel_is_not_a_sure_zero():
    _, kernels, _ = alone(5, [Work("a", 400, 1, 4), Work("copy in", 400, 2, 3)]).tables()
    assert kernels["copy in"]["joules"]["value"] == 0
    assert kernels["copy in"]["joules"]["high"] > 50
    assert not is_sure(kernels["copy in"]["joules"])


def test_a_kernel_of_two_regions_has_one_row_in_the_region_around_both():
    work = [Work("_Z4axpyPfi", 400, 1, 2, "step/x"), Work("_Z4axpyPfi", 400, 2, 3, "step/y")]
    _, kernels, _ = alone(4, work, [("step", 0.5, 3), *launches(work)]).tables()
    assert (kernels["axpy(float*, int)"]["calls"], kernels["axpy(float*, int)"]["region"]) == (2, ["step"])
    assert UNTRACED not in kernels


def test_a_kernel_that_takes_no_time_is_still_counted():
    job = Job(3)
    job.process([Work("a", 400, 1, 2), Work("empty", 400, 2.5, 2.5), Work("a", 400, 2.6, 2.7)])
    _, kernels, _ = job.finish().tables()
    assert (kernels["empty"]["calls"], kernels["empty"]["watts"]) == (1, None)


def test_thousands_of_numbered_ranges_need_little_memory():
    work = loop({f"step {n}/k{n % 7}": (1, 400) for n in range(2000)}, 0.5, 2.5)
    job = alone(3, work, launches(work))
    tracemalloc.start()
    Summarizer(job.files, job.regions).add(job.nodes[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6  # It needs 44 MB, and a number for each pair of ranges would add 32.
    _, kernels, regions = job.tables()
    assert (len(kernels), len(regions)) == (9, len(work))
    assert regions["step 1000"]["energy"]["gpu"]["value"] == pytest.approx(0.4, rel=0.05)


@pytest.mark.parametrize(("milliseconds", "blocks"), [(0.5, 400), (2, 100), (0.1, 100)])
def test_a_name_that_hides_other_work_in_another_phase_is_not_given_the_power_of_that(milliseconds, blocks):
    job = Job(5)
    cycle = loop({"a": (0.5, 600), "b": (0.3, 280), "c": (0.2, 420)}, 0.5, 2.5)
    job.process(cycle + loop({"a": (milliseconds, 250)}, 2.5, 4.5, blocks=blocks))
    _, kernels, _ = job.finish().tables()
    for name in "abc":
        assert covers(kernels[name]["joules"], job.truth(name)[2])


@pytest.mark.parametrize("place", ["between kernels", "at the end", "in every step"])
def test_work_that_cupti_does_not_report_is_not_idle_time(place):
    job, work, hidden = Job(8), loop({"a": (2, 400)}, 0.5, 2), [Work("while", 500, 2, 6)]
    if place == "between kernels":
        work += loop({"a": (2, 400)}, 6, 7)
    elif place == "in every step":
        steps = loop({"a": (1, 400), "while": (9, 500)}, 2, 6.45)
        work, hidden = work + steps[::2], steps[1::2]
    job.process(work)
    job.draw(hidden)
    summary, kernels, _ = job.finish().tables()
    assert kernels[UNTRACED]["joules"]["value"] == pytest.approx(2000, rel=0.05)
    assert kernels["a"]["joules"]["value"] == pytest.approx(job.truth("a")[2], rel=0.1)
    assert kernels[IDLE]["seconds"]["value"] < 0.2
    assert summary["findings"] == []
    assert "CUPTI reported no kernel" in warning(summary, "unseen_work")


@pytest.mark.parametrize(("milliseconds", "rest"), [(30, 0.03), (100, 0.12), (300, 1)])
def test_the_sensor_s_lag_after_a_burst_is_not_taken_for_work(milliseconds, rest):
    assert UNTRACED not in alone(7, loop({"a": (milliseconds, 700)}, 0.5, 6.5, rest)).tables()[1]


def test_a_few_calls_long_before_and_after_the_work_do_not_make_start_up_and_the_end_idle_time():
    few = [Work("copy", 130, 0.5, 0.52), Work("fill", 300, 2, 2.001), Work("copy", 130, 9, 9.02)]
    summary, kernels, _ = alone(10, few + loop({"a": (2, 500)}, 5, 7)).tables()
    assert kernels[IDLE]["seconds"]["value"] < 0.01
    assert kernels[OUTSIDE]["seconds"]["value"] == pytest.approx(7.96, abs=0.01)
    assert summary["findings"] == []


@pytest.mark.parametrize("name", ["copy out", "wait for a message"])
def test_a_call_of_little_power_in_a_fixed_cycle_gets_the_power_that_is_read_during_it(name):
    work = []
    for step in np.arange(0.5, 3, 0.143):
        work += [*loop({"a": (0.2, 600), "b": (0.3, 600)}, step, step + 0.09)]
        work.append(Work(name, 130, work[-1].end, work[-1].end + 0.03))
    _, kernels, _ = alone(4, work).tables()
    assert kernels[name]["watts"]["value"] == pytest.approx(130, abs=20)
    assert kernels["a"]["watts"]["value"] == pytest.approx(600, rel=0.03)
