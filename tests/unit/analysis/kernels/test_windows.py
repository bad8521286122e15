"""Extrapolating from the windows in which kernels were traced."""

import numpy as np
import pytest

import hpcenergy
from hpcenergy.model.recording import EVENT, ROOT, TOTAL, Edge
from hpcenergy.render.text.kernel_table import timing_sentence
from support.synthetic import covers, ns
from support.traced_jobs import IDLE, OUTSIDE, UNTRACED, Job, Work, is_sure, launches, loop, warning

KERNELS = {"a": (3, 600), "b": (1, 250), "c": (2, 430)}
WINDOWS = [(0, 2), (6, 7), (11, 12)]


def windowed(work, regions=(), windows=WINDOWS, seconds=12, **options):
    job = Job(seconds)
    job.process(work, regions, windows, **options)
    return job.finish()


def assert_in_range(job, kernels, names):
    for name in names:
        _, seconds, joules = job.truth(name)
        assert covers(kernels[name]["seconds"], seconds), (name, kernels[name]["seconds"], seconds)
        assert covers(kernels[name]["joules"], joules), (name, kernels[name]["joules"], joules)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("rest", [2e-6, 8e-4])
@pytest.mark.parametrize(
    "how",
    [
        pytest.param({}, id="launch numbers"),
        pytest.param({"first_launch": 2**32 - 1500}, id="numbers that wrap"),
        pytest.param({"first_launch": None}, id="graphs"),
        pytest.param({"windows": WINDOWS[:2]}, id="last gap"),
    ],
)
def test_steady_work_is_extrapolated_and_marked(how, rest, seed):
    job = windowed(loop(KERNELS, 0.5, 11.5, rest, seed), **how)
    summary, kernels, _ = job.tables()
    assert_in_range(job, kernels, KERNELS)
    for name in KERNELS:
        (calls, seconds, _), row = job.truth(name), kernels[name]
        assert [row["calls"], row["seconds"]["value"]] == pytest.approx(
            [calls, seconds], rel=0.1 if seed else 0.02
        )
        assert row["calls_estimated"]
        assert "measured" not in (row["seconds"]["basis"], row["joules"]["basis"])
    assert 0.2 < summary["job"]["traced_fraction"] < 0.3


@pytest.mark.parametrize("first_launch", [1, 2**32 - 2500])
def test_launch_numbers_count_the_calls_of_a_gap_in_which_the_program_ran_faster(first_launch):
    slow, quick = {"rest": 0.003}, {"rest": 0.001}
    parts = [(0.5, 2, slow), (2, 6, quick), (6, 7, slow)]
    work = [one for begin, end, pace in parts for one in loop({"a": (0.5, 120)}, begin, end, **pace)]
    job = windowed(work, windows=WINDOWS[:2], seconds=7, first_launch=first_launch)
    assert job.tables()[1]["a"]["calls"] == pytest.approx(len(work), abs=2)


def test_kokkos_s_counts_correct_a_mix_that_changes_in_a_gap():
    work = loop(KERNELS, 0.5, 3, is_kokkos=True) + loop({"b": KERNELS["b"]}, 3, 5, is_kokkos=True)
    job = windowed(work + loop(KERNELS, 5, 11.5, is_kokkos=True))
    _, kernels, regions = job.tables()
    assert_in_range(job, kernels, KERNELS)
    for name in KERNELS:
        (calls, seconds, _), row = job.truth(name), kernels[name]
        assert (row["calls"], row["calls_estimated"]) == (calls, False)
        assert [row["seconds"]["value"], regions[name]["seconds"]] == pytest.approx([seconds] * 2, rel=0.01)


@pytest.mark.parametrize("change", [2.2, 4, 5.8])
@pytest.mark.parametrize("first_launch", [1, None])
@pytest.mark.parametrize("later", [(2, 300), (0.5, 300), (10, 650)])
def test_ranges_allow_for_a_change_of_phase_anywhere_in_a_gap(change, first_launch, later):
    work = loop({"a": (2, 600)}, 0.5, change) + loop({"b": later}, change, 6.9)
    job = windowed(work, windows=WINDOWS[:2], seconds=7, first_launch=first_launch)
    assert_in_range(job, job.tables()[1], "ab")


def assert_right(job, row, name, within=0.03):
    """A row has the seconds and the joules of the kernel of this name."""
    assert [row[key]["value"] for key in ("seconds", "joules")] == pytest.approx(
        job.truth(name)[1:], rel=within
    )


@pytest.mark.parametrize("first_launch", [1, None])
@pytest.mark.parametrize("windows", [WINDOWS[:2], WINDOWS[:1]], ids=["two windows", "last gap"])
@pytest.mark.parametrize("unseen", [(2, 650), (3000, 650), (0.2, 180)])
def test_work_of_another_power_than_any_window_s_is_not_traced(unseen, windows, first_launch):
    work = loop({"a": (2, 300)}, 0.5, 2.4) + loop({"unseen": unseen}, 2.4, 5.41)
    job = windowed(work + loop({"a": (2, 300)}, 5.41, 6.9), (), windows, 7, first_launch=first_launch)
    summary, kernels, _ = job.tables()
    assert_right(job, kernels["a"], "a")
    assert_right(job, kernels[UNTRACED], "unseen")
    assert covers(kernels["a"]["watts"], 300)
    assert kernels[IDLE]["seconds"]["value"] < 0.15
    assert "unlike any traced work" in warning(summary, "unseen_work")


@pytest.mark.parametrize("milliseconds", [100, 3000])
def test_a_gap_of_the_same_power_and_too_few_launches_is_not_traced(milliseconds):
    work = loop({"a": (1, 500)}, 0.5, 2.5) + loop({"unseen": (milliseconds, 500)}, 2.5, 5.51)
    job = windowed(work + loop({"a": (1, 500)}, 5.51, 6.9), windows=WINDOWS[:2], seconds=7)
    summary, kernels, _ = job.tables()
    assert_right(job, kernels["a"], "a")
    assert_right(job, kernels[UNTRACED], "unseen")
    assert kernels[IDLE]["seconds"]["value"] < 0.05
    assert "idle_between_kernels" not in [one["code"] for one in summary["findings"]]


def test_a_gap_of_the_same_power_and_too_many_launches_is_not_traced():
    work = loop({"a": (4, 500)}, 0.5, 2) + loop({"unseen": (0.5, 500)}, 2, 6)
    job = windowed(work + loop({"a": (4, 500)}, 6, 7), windows=WINDOWS[:2], seconds=7)
    _, kernels, _ = job.tables()
    assert_right(job, kernels["a"], "a")
    assert_right(job, kernels[UNTRACED], "unseen")


@pytest.mark.parametrize(
    ("first", "first_launch"),
    [pytest.param((2, 600), None, id="by power"), pytest.param((0.25, 300), 1, id="by launch rate")],
)
def test_a_gap_matches_a_window_that_is_not_its_neighbour(first, first_launch):
    parts = [(0.5, 2, "a"), (2.6, 4, "b"), (4, 8, "a"), (8, 9, "b")]
    each = {"a": first, "b": (2, 300)}
    work = [one for begin, end, name in parts for one in loop({name: each[name]}, begin, end)]
    job = windowed(work, windows=[(0, 4), (8, 9)], seconds=9, first_launch=first_launch)
    _, kernels, _ = job.tables()
    for name in "ab":
        assert_right(job, kernels[name], name)


def test_a_rest_in_a_gap_is_idle_time_and_the_rest_after_all_work_is_not():
    job = windowed(loop({"a": (2, 500)}, 0.5, 3.1) + loop({"a": (2, 500)}, 6.2, 9.1), windows=WINDOWS[:1])
    _, kernels, _ = job.tables()
    assert_right(job, kernels["a"], "a")
    assert [kernels[row]["seconds"]["value"] for row in (IDLE, OUTSIDE)] == pytest.approx([3.1, 3.4], abs=0.2)


def test_windows_that_see_only_the_bursts_of_a_program_that_waits_stand_for_it():
    work = [one for n in range(50) for one in loop({"a": (0.2, 600)}, 0.5 + n * 0.22, 0.6 + n * 0.22)]
    job = windowed(work, windows=[(0, 0.6), (6, 6.1), (11.28, 12)])
    _, kernels, _ = job.tables()
    assert kernels["a"]["calls"] == len(work)
    assert_right(job, kernels["a"], "a", within=0.05)


def test_a_long_region_keeps_its_measured_energy():
    work = loop({"first/a": (2, 600)}, 0.5, 4) + loop({"second/a": (2, 300)}, 4, 11.5)
    job = windowed(work, [("first", 0.499, 4), ("second", 4, 11.5)])
    _, _, regions = job.tables()
    for path in ("first", "second"):
        energy = regions[path]["energy"]["gpu"]
        assert energy["value"] == pytest.approx(job.truth(path)[2], rel=0.01)
        assert is_sure(energy)


def test_kernels_that_another_thread_launches_during_a_long_region_keep_their_part_of_the_gaps():
    work = loop({"epoch/forward": (2, 500), "backward": (4, 500)}, 0.5, 11.5)
    job = windowed(work, [("epoch", 0.4, 11.5)])
    _, kernels, regions = job.tables()
    for name in ("forward", "backward"):
        figures = [kernels[name][key]["value"] for key in ("seconds", "joules")]
        assert figures == pytest.approx(job.truth(name)[1:], rel=0.02)
    assert covers(regions["epoch"]["energy"]["gpu"], job.truth("epoch")[2])


def test_counted_kernels_never_get_more_time_than_their_gap_had():
    parts = [(4, 0.5, 2.5), (0.5, 2.5, 5.5), (4, 5.5, 7)]
    work = [one for ms, begin, end in parts for one in loop({"a": (ms, 500)}, begin, end, is_kokkos=True)]
    job = windowed(work, windows=WINDOWS[:2], seconds=7)
    row = job.tables()[1]["a"]
    assert [row["calls"], row["seconds"]["value"]] == pytest.approx(job.truth("a")[:2], rel=0.01)


def test_short_regions_are_extrapolated_with_their_kernels():
    work = loop({"step/x/a": (3, 600), "step/y/b": (1, 250)}, 0.5, 11.5, seed=2)
    job = windowed(work, [("step", 0.4, 11.5), *launches(work)])
    _, _, regions = job.tables()
    for path in ("step/x", "step/y"):
        assert covers(regions[path]["energy"]["gpu"], job.truth(path)[2])
        assert regions[path]["gpu_seconds"] == pytest.approx(job.truth(path)[1], rel=0.1)
        assert not is_sure(regions[path]["energy"]["gpu"])
    assert is_sure(regions["step"]["energy"]["gpu"])


def around(rare, **fields):
    """Steady work, but for one call from 4 s to 4.2 s."""
    steady = {"a": (2, 400)}
    return [*loop(steady, 0.5, 4, **fields), rare, *loop(steady, 4.2, 11.5, **fields)]


@pytest.mark.parametrize("host_end", [4.00001, 4.2])
def test_a_region_that_no_window_saw_has_no_sure_zero(host_end):
    job = windowed(around(Work("b", 600, 4, 4.2, "rare")), [("rare", 4, host_end)])
    summary, _, regions = job.tables()
    assert regions["rare"]["gpu_seconds"] is None
    assert regions["rare"]["energy"]["gpu"]["high"] > 0.95 * 120
    assert not warning(summary, "never_traced")


def test_a_kokkos_kernel_that_no_window_saw_is_named_and_has_no_sure_zero():
    job = windowed(around(Work("rare", 600, 4, 4.2, is_kokkos=True), is_kokkos=True))
    summary, kernels, regions = job.tables()
    assert "rare" not in kernels
    assert "1 call of 'rare'" in warning(summary, "never_traced")
    assert regions["rare"]["gpu_seconds"] is None
    assert not is_sure(regions["rare"]["energy"]["gpu"])
    assert covers(regions["rare"]["energy"]["gpu"], 120)


@pytest.mark.parametrize("resumes", [True, False])
def test_a_last_window_that_closes_in_a_quiet_moment_does_not_end_the_work(resumes):
    work = loop({"a": (2, 500)}, 0.5, 1.5) + loop({"a": (2, 500)}, 3, 11.5) * resumes
    job = windowed(work, windows=WINDOWS[:1])
    _, kernels, _ = job.tables()
    assert kernels["a"]["joules"]["value"] == pytest.approx(job.truth("a")[2], rel=0.05)
    assert kernels["a"]["calls"] == pytest.approx(len(work), rel=0.05)


def test_work_that_ends_before_a_last_and_empty_window_is_not_taken_for_time_after_the_kernels():
    work = loop({"a": (2, 500)}, 0.5, 9)
    job = windowed(work, windows=[WINDOWS[0], (10, 12)])
    _, kernels, _ = job.tables()
    assert kernels["a"]["joules"]["value"] == pytest.approx(job.truth("a")[2], rel=0.05)
    assert kernels["a"]["calls"] == pytest.approx(len(work), rel=0.05)


def test_a_brief_gap_is_not_called_a_full_trace():
    job = windowed(loop({"a": (1, 400)}, 0.5, 11.5), windows=[(0, 6), (6.003, 12)])
    assert "every" not in timing_sentence(job.summary()["job"])


def test_regions_that_are_only_in_totals_get_the_energy_of_their_kernels():
    job = Job(12)
    rank = job.process(loop({"step/x/a": (3, 600), "step/y/b": (1, 250)}, 0.5, 11.5), [], WINDOWS)
    step, x, y = map(job.region, ["step", "step/x", "step/y"])
    edges = [(0.4, Edge.BEGIN), (0.45, Edge.PAUSE), (11.5, Edge.RESUME), (11.5, Edge.END)]
    rank.events = np.array([(ns(at), step, 0, edge, 0) for at, edge in edges], EVENT)
    bins = [(ns(end + 0.5), part, 250, 5 * 10**8, 250, 0) for end in range(1, 12) for part in (x, y)]
    rank.totals = np.array([(ns(0.45), ROOT, 0, 0, 0, 0), *bins], TOTAL)
    _, _, regions = job.finish().tables()
    for path in ("step/x", "step/y"):
        assert regions[path]["seconds"] == pytest.approx(job.truth(path)[1], rel=0.02)
        assert covers(regions[path]["energy"]["gpu"], job.truth(path)[2])
    assert is_sure(regions["step"]["energy"]["gpu"])


def test_a_part_of_a_gap_has_the_kernels_that_its_power_matches(tmp_path):
    work = loop({"a": (2, 600)}, 0.5, 4) + loop({"b": (2, 300)}, 4, 6.9)
    job = hpcenergy.load(windowed(work, windows=WINDOWS[:2], seconds=7).write(tmp_path / "job.h5"))
    for begin, name, joules in ((2.5, "a", 600), (4.5, "b", 300)):
        largest = job.summary(begin=begin, end=begin + 1)["kernels"][0]
        assert (largest["name"], largest["joules"]["value"]) == (name, pytest.approx(joules, rel=0.03))


def test_a_rest_in_a_region_that_launches_nothing_is_idle_time():
    work = loop({"a": (2, 500)}, 0.5, 3) + loop({"a": (2, 500)}, 5, 7)
    _, kernels, _ = windowed(work, [("read", 3, 5)], WINDOWS[:2], 7).tables()
    assert kernels[IDLE]["seconds"]["value"] == pytest.approx(2, abs=0.05)


def test_the_first_calls_of_a_short_first_window_are_not_extrapolated():
    work = loop({"fill": (2, 500)}, 0.5, 0.6) + loop({"a": (2, 500)}, 0.6, 7)
    job = windowed(work, windows=[(0, 1), (3, 3.02), (5, 5.02)], seconds=7)
    _, kernels, _ = job.tables()
    assert kernels["fill"]["calls"] == job.truth("fill")[0]
    assert_right(job, kernels["a"], "a")
