"""A host that runs ahead of its GPU, in made-up recordings and in real ones."""

import itertools

import numpy as np
import pytest

import hpcenergy
from hpcenergy.model.recording import GPU_EDGE, TOTAL, Edge, Fencing
from hpcenergy.render.text.answer import largest_sentence
from hpcenergy.store.job_file.reader import JobFile
from support.jobs import ROOT, assert_adds_up, regions
from support.long_jobs import long_from
from support.synthetic import Recording, covers, gpu, ns, steady

DATA = ROOT / "tests/data/h100-edges"
GPU, NUMBER = "GPU-0000abcd-0", 0xABCD


def solver(steps, is_timed, seed=0, seconds=None):
    """In each step of 10 ms, flux launches about 7 ms of work and update 2, and log waits. It draws 300 W."""
    rng, calls, reached = np.random.default_rng(seed), [], []
    for begin in 1 + np.arange(steps) * 0.01:
        flux = rng.uniform(0.0065, 0.0075)
        calls += [
            ("flux", begin, begin + 1e-4),
            ("update", begin + 2e-4, begin + 3e-4),
            ("log", begin + 4e-4, begin + 0.0099),
        ]
        reached += [
            begin,
            begin + flux,
            begin + flux,
            begin + flux + 0.002,
            begin + flux + 0.002,
            begin + 0.0099,
        ]
    job, seconds = Recording(), seconds or steps / 100 + 2
    rank = job.rank(0, 0, seconds, calls, Fencing.HOST_TIME)
    edges = np.array(
        [(*times, NUMBER, 0) for times in zip(rank.events["time_ns"], ns(reached), strict=True)], GPU_EDGE
    )
    rank.gpu_edges = edges[is_timed(np.arange(len(edges)), rng)]
    truth = dict(
        zip(
            ["flux", "update", "log"],
            300 * np.diff(np.reshape(reached, (-1, 3, 2))).sum(axis=0)[:, 0],
            strict=True,
        )
    )
    return job.node([rank], [gpu(GPU, power=steady(300, seconds))]), truth


def every(places, rng):
    return places >= 0


def in_runs(places, rng):
    return (rng.random(len(places)) < 0.1)[places // 25]


def on_gpu(summary):
    return {path: one["energy"]["gpu"] for path, one in regions(summary).items()}


@pytest.mark.parametrize(("is_timed", "tolerance"), [(every, 1e-6), (in_runs, 0.04)])
@pytest.mark.parametrize("seed", range(4))
def test_each_region_gets_the_time_in_which_its_work_ran(is_timed, tolerance, seed):
    job, truth = solver(1000, is_timed, seed)
    summary = job.summary()
    assert_adds_up(summary)
    for name, figure in on_gpu(summary).items():
        assert figure["value"] == pytest.approx(truth[name], abs=tolerance * truth["flux"])
        assert covers(figure, truth[name])
    assert largest_sentence(summary).startswith("Largest region: flux")
    assert regions(summary)["flux"]["seconds"] == pytest.approx(truth["flux"] / 300, rel=tolerance)
    assert regions(summary)["log"]["seconds"] == pytest.approx(9.5)


@pytest.mark.parametrize("timed", [0, 3])
def test_with_too_few_edges_the_ranges_hold_and_no_region_leads(timed):
    job, truth = solver(1000, lambda places, _: places < timed)
    summary = job.summary()
    assert all(covers(figure, truth[name]) for name, figure in on_gpu(summary).items())
    assert "Largest" not in largest_sentence(summary)


def test_totals_are_scaled_as_the_events_before_them():
    job, truth = solver(200, every, seconds=23)
    rank = job.nodes[0].ranks[0]
    rank.events = np.append(rank.events, np.array([(ns(3), 0, 0, Edge.PAUSE, 0)], rank.events.dtype))
    own_ns = {"flux": 1e5, "update": 1e5, "log": 95e5}
    bins = [(ns(23), job.region(name), 2000, 2000 * each, 0, 0) for name, each in own_ns.items()]
    rank.totals = np.array([(ns(3), 0, 0, 0, 0, 0), *bins], TOTAL)
    for name, figure in on_gpu(job.summary()).items():
        assert figure["value"] == pytest.approx(11 * truth[name], rel=0.01)
        assert covers(figure, 11 * truth[name])


def test_windows_and_stretches_add_up_where_the_gpu_is_far_behind():
    job = hpcenergy.load(DATA / "ranges.h5")
    whole = on_gpu(job.summary())
    edges = [None, *np.linspace(0, job.summary()["job"]["seconds"], 8)[1:-1], None]
    parts = [on_gpu(job.summary(begin=begin, end=end)) for begin, end in itertools.pairwise(edges)]
    with long_from(300):
        cut = on_gpu(hpcenergy.load(DATA / "ranges.h5").summary(gpus="auto"))
    for name, figure in whole.items():
        assert sum(part[name]["value"] for part in parts if name in part) == pytest.approx(
            figure["value"], abs=5
        )
        assert cut[name]["value"] == pytest.approx(figure["value"], abs=5)
    assert whole["heavy"]["value"] > 0.99 * (whole["heavy"]["value"] + whole["log"]["value"])


def test_a_real_recording_with_no_edges_does_not_name_the_region_that_waits():
    summary = hpcenergy.load(DATA / "ranges-no-edges.h5").summary()
    found = on_gpu(summary)
    assert "Largest" not in largest_sentence(summary)
    assert found["log"]["value"] > 5000
    assert (covers(found["log"], 0), covers(found["heavy"], 5250)) == (True, True)


@pytest.mark.parametrize("part", [1, 0.2])
def test_a_real_resnet_s_regions_are_those_of_its_full_trace(part):
    """With --all-kernels they had these shares of the GPU's energy in the loop."""
    traced = {"forward": 0.410, "backward": 0.579, "update": 0.011}
    file = JobFile(str(DATA / "resnet.h5"))
    job = Recording(**file.metadata)
    job.regions, job.nodes = file.regions, list(file.nodes())
    [rank] = job.nodes[0].ranks
    places = np.arange(len(rank.gpu_edges))
    rank.gpu_edges = rank.gpu_edges[(np.random.default_rng(0).random(len(places)) < part)[places // 24]]
    found = on_gpu(job.summary())
    loop = sum(figure["value"] for figure in found.values())
    for name, share in traced.items():
        assert found[name]["value"] / loop == pytest.approx(share, abs=0.02)
    assert found["update"]["low"] < 0.011 * loop < 1.1 * found["update"]["high"]
