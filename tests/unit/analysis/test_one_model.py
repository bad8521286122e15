"""What holds for any mix of regions, traces, replays, phases, files and windows."""

import itertools
import random

import numpy as np
import pytest

import hpcenergy
from support.jobs import ROOT, assert_adds_up, codes, regions, slow
from support.replayed_jobs import CYCLE, replayed, undisturbed
from support.simulation import IDLE_WATTS
from support.synthetic import Recording, counter, cpu, gpu, joules, ns, one_rank, steady
from support.traced_jobs import UNTRACED, Job, launches, loop

DATA = ROOT / "tests/data"
#: No kernel of a made-up job draws more, and a reading may be off by a little.
MOST_WATTS = 600 * 1.03


def later(job, seconds):
    """Move a recording in time."""
    shift = int(ns(seconds) - ns(0))
    job.job["run"] = f"at {seconds}"
    for one in job.job.get("phase_starts", []):
        one["time_ns"] = one["earliest_ns"] = one["time_ns"] + shift
    job.job |= {key: job.job[key] + shift for key in ("begin_epoch_ns", "end_epoch_ns") if key in job.job}
    for record in job.nodes[0].sensors:
        record.traces = {key: one._replace(time_ns=one.time_ns + shift) for key, one in record.traces.items()}
    for rank in job.nodes[0].ranks:
        for one in (rank, *rank.replays):
            one.begin_ns, one.end_ns = one.begin_ns + shift, one.end_ns + shift
        for times in (
            rank.events["time_ns"],
            rank.totals["time_ns"],
            *(rank.gpu_calls[key] for key in ("time_ns", "end_ns")),
        ):
            times += shift
        for one in rank.replays:
            one.stretches = [
                each._replace(begin_ns=each[0] + shift, end_ns=each[1] + shift) for each in one.stretches
            ]
        for track in rank.gpu_traces:
            track.life, *track.windows = (
                (begin + shift, end + shift) for begin, end in (track.life, *track.windows)
            )
    return job


def any_recording(rng):
    kind = rng.choice(["plain", "traced", "windows", "replay"])
    if kind == "replay":
        job = replayed({path: (ms * 10, watts) for path, (ms, watts) in CYCLE.items()})
    else:
        names = rng.sample(["solve/a/x", "solve/a/y", "solve/b/z"], rng.randint(1, 3))
        kernels = {name: (rng.choice([2, 7, 150]), rng.randint(200, 600)) for name in names}
        work = loop(kernels, 0.5, 5.5, rng.choice([1e-5, 1e-3]), rng.choice([None, 1]))
        calls = [("solve", 0.4, 5.6), *launches(work), *rng.choice([[], [("io", 1, 4, 1)]])]
        job = Job(6, kernels=kind != "plain")
        if kind == "plain":
            job.untraced(work, calls)
        else:
            job.process(work, calls, windows=[(0, 1.5), (3.5, 4.2)] if kind == "windows" else None)
        job.finish(more=[cpu(energy=counter(100, 6))])
    job.job["end_epoch_ns"] = int(ns(job.seconds))
    if rng.random() < 0.5:
        starts = [("early", int(ns(0))), ("late", int(ns(rng.uniform(1, 5))))]
        job.job["phase_starts"] = [{"name": name, "time_ns": at, "earliest_ns": at} for name, at in starts]
    return job


def energies(summary):
    """Every view's joules, by the view and the row's name."""
    rows = {("part", key): one for key, one in summary["energy"].items()}
    rows["kernel", UNTRACED] = None if summary["kernels"] else summary["energy"]["gpu"]
    rows |= {("kernel", one["display_name"]): one["joules"] for one in summary["kernels"]}
    rows |= {("step", one["begin_epoch_seconds"] // 15): one["joules"] for one in summary["steps"]}
    rows |= {(one["kind"], path): one["energy"]["total"] for path, one in regions(summary).items()}
    return {key: one["value"] for key, one in rows.items() if one}


def assert_views_hold(summary):
    assert_adds_up(summary)
    total, of_gpu = joules(summary), joules(summary, "gpu")
    assert sum(one["joules"]["value"] for one in summary["ranks"]) == pytest.approx(total)
    assert sum(one["joules"]["value"] for one in summary["steps"]) == pytest.approx(total)
    if summary["kernels"]:
        assert sum(one["joules"]["value"] for one in summary["kernels"]) == pytest.approx(of_gpu, rel=1e-5)
    rows = [(one["name"], one["joules"], one["seconds"]["value"]) for one in summary["kernels"]]
    rows += [(one["path"], one["energy"]["gpu"], one["seconds"]) for one in summary["regions"]]
    for name, figure, seconds in rows:
        assert figure["value"] <= of_gpu * (1 + 1e-6)
        assert seconds <= summary["job"]["seconds"] * 1.001
        if figure["resolution"] not in ("fitted", "replayed"):
            assert figure["value"] <= MOST_WATTS * seconds + 1e-3, name


@pytest.mark.parametrize("seed", [*range(10), *slow(range(10, 40))])
def test_every_view_sums_to_the_total_and_windows_sum_to_the_whole(seed, tmp_path):
    rng = random.Random(seed)
    jobs = [later(any_recording(rng), 15 * number) for number in range(rng.randint(1, 3))]
    job = hpcenergy.load(*(one.write(tmp_path / f"{number}.h5") for number, one in enumerate(jobs)))
    whole = job.summary()
    cuts = sorted(15 * rng.randrange(len(jobs)) + rng.uniform(0, 6) for _ in range(rng.randint(1, 2)))
    parts = [job.summary(begin=begin, end=end) for begin, end in itertools.pairwise([None, *cuts, None])]
    for summary in (whole, *parts):
        assert_views_hold(summary)
    for (view, name), expected in energies(whole).items():
        # The regions of a GPU that was not traced are fitted in each window anew.
        is_refitted = view == "region" and not all(one.job["kernels"] for one in jobs)
        found = sum(energies(part).get((view, name), 0) for part in parts)
        assert found == pytest.approx(expected, abs=joules(whole) * (0.01 if is_refitted else 0.002)), name


def test_eighths_of_a_real_trace_sum_to_each_kernel():
    job = hpcenergy.load(DATA / "h100-kernels/graph.h5")
    whole = job.summary()
    edges = [None, *np.linspace(0, whole["job"]["seconds"], 9)[1:-1], None]
    parts = [job.summary(begin=begin, end=end) for begin, end in itertools.pairwise(edges)]
    assert energies(whole)["kernel", "stencil"] == pytest.approx(1567, abs=1)
    for key, expected in energies(whole).items():
        if key[0] == "kernel":
            assert sum(energies(part).get(key, 0) for part in parts) == pytest.approx(expected, abs=0.5)
    assert {part["job"]["kernel_timing"] for part in parts} == {"cupti"}
    assert not any("not_traced" in codes(part) for part in parts)


def test_half_of_a_job_does_not_claim_all_of_its_flops_and_kernels(tmp_path):
    job = one_rank(10, gpu(power=steady(300, 10)), calls=[("solve", 0, 10)], counts={"kernels": 50})
    job.nodes[0].ranks[0].declared = np.array(
        [(job.region("solve"), 1e9, 1e6, 0)], job.nodes[0].ranks[0].declared.dtype
    )
    job = hpcenergy.load(job.write(tmp_path / "job.h5"))
    found = [
        (one["job"]["kernels"], one["regions"][0]["flops"]) for one in (job.summary(), job.summary(end=5))
    ]
    assert found == [(50, 1e9), (None, None)]


def test_a_traced_file_s_region_keeps_its_power_beside_an_untraced_file(tmp_path):
    plain = Job(5, kernels=False)
    plain.untraced(loop({"other": (1, 300)}, 0, 5))
    files = undisturbed().write(tmp_path / "a.h5"), later(plain.finish(), 15).write(tmp_path / "b.h5")
    alone, both = (regions(hpcenergy.load(*some).summary())["solve"] for some in (files[:1], files))
    assert both["seconds"] == pytest.approx(alone["seconds"])
    assert both["energy"]["gpu"]["value"] == pytest.approx(alone["energy"]["gpu"]["value"], rel=1e-3)
    assert IDLE_WATTS < both["energy"]["gpu"]["value"] / both["seconds"] < 600


def test_a_replay_s_powers_go_to_another_file_only_when_asked(tmp_path):
    plain = later(undisturbed(), 15)
    files = replayed().write(tmp_path / "a.h5"), plain.write(tmp_path / "b.h5")

    def hot(*some, **options):
        return energies(hpcenergy.load(*some).summary(**options))["kernel", "hot"]

    assert hot(files[1], kernel_power=files[0]) > 1.1 * hot(files[1])
    assert hot(*files) == pytest.approx(hot(files[0]) + hot(files[1]), rel=1e-3)
    expected = hot(files[0]) + hot(files[1], kernel_power=files[0])
    assert hot(*files, kernel_power=files[0]) == pytest.approx(expected, rel=1e-3)


def test_threads_in_one_region_have_the_time_that_passed():
    job = one_rank(3, gpu(power=steady(200, 3)), calls=[("solve", 0.5, 2.5, lane) for lane in range(4)])
    solve = regions(job.summary())["solve"]
    assert (solve["calls"], solve["seconds"], solve["energy"]["gpu"]["value"]) == pytest.approx((4, 2, 400))


@pytest.mark.parametrize(("second", "seconds"), [(0, 2), (1, 3), (4, 4)])
def test_two_launches_in_one_region_have_the_time_that_passed(second, seconds):
    job = Recording(launcher="none", end_epoch_ns=int(ns(7)))
    ranks = [job.rank(0, 0, 7, facts={"has_steps": True})]
    for number, begin in enumerate([0, second]):
        facts = {"role": "launcher", "starts": str(number), "command": "srun a", "launcher": "srun"}
        ranks.append(job.rank(-1, begin, begin + 2, facts=facts))
        ranks.append(
            job.rank(
                0, begin, begin + 2, [("solve", begin, begin + 2)], facts={"step": str(number), "size": 1}
            )
        )
    solve = regions(job.node(ranks, [cpu(energy=counter(100, 7))]).summary())["solve"]
    assert solve["seconds"] == pytest.approx(seconds)
    assert solve["energy"]["cpu"]["value"] == pytest.approx(100 * seconds)
