"""A node that is worked through in stretches of time gives what it gives as a whole."""

import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import hpcenergy
from hpcenergy.analysis.node import stretches
from hpcenergy.analysis.node.stretches import cuts
from hpcenergy.api.open import StoredJob
from hpcenergy.api.series import job_timeline
from hpcenergy.cli.main import run
from hpcenergy.model.recording import EVENT, TOTAL, Edge
from hpcenergy.store.job_file.reader import JobFile
from support.jobs import assert_adds_up, codes, regions, slow
from support.long_jobs import assert_same_totals, long_from, values
from support.synthetic import (
    Recording,
    counter,
    covers,
    cpu,
    estimate,
    gpu,
    joules,
    ns,
    one_rank,
    sensor,
    steady,
    visible,
)
from support.traced_jobs import Job, loop

DATA = Path(__file__).parents[3] / "data"


def both(path, rows, **options):
    """--gpus auto changes nothing, but keeps the stored summary from being used."""
    whole = hpcenergy.load(path).summary(gpus="auto", **options)
    with long_from(rows):
        assert len(cuts(next(JobFile(str(path)).stored_nodes()))) > 2
        return hpcenergy.load(path).summary(gpus="auto", **options), whole


def paused(rank, recording, pauses, bin_ends):
    """In its pauses, a rank is in two regions by turns, for 3 and 1 ms."""
    solve, edges = recording.region("solve"), np.ravel(pauses)
    marks = np.array([(ns(t), solve, 0, Edge.PAUSE + n % 2, 0) for n, t in enumerate(edges)], EVENT)
    rank.events = np.sort(np.append(rank.events, marks), order="time_ns", kind="stable")
    so_far = np.interp(
        [0, *bin_ends], edges, np.cumsum(np.diff(edges, prepend=0) * (np.arange(len(edges)) % 2))
    )
    rank.totals = np.array(
        [
            (ns(end), recording.region(f"solve/{name}"), seconds * 250, seconds * part * 1e9, 7, 11)
            for end, seconds in zip(bin_ends, np.diff(so_far), strict=True)
            for name, part in (("much", 0.75), ("little", 0.25))
            if seconds
        ],
        TOTAL,
    )
    return rank


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Ranks that come and go, threads, pauses, a gap in the readings, an unused GPU and a node's meter."""
    recording, times = Recording(), np.arange(-1, 101, 0.02)
    steps = [(f"solve/{'ab'[n % 2]}", 5 + n * 0.9, 5.8 + n * 0.9) for n in range(100)]
    cards = {"gpus": visible("GPU-a", "GPU-b", "GPU-c")}
    binned = recording.rank(2, 0, 100, [("solve", 1, 99), ("solve/window", 41, 49)], **cards)
    ranks = [
        recording.rank(0, 0, 100, [("solve", 1, 99), *steps, ("io", 20, 70, 1)], **cards),
        recording.rank(1, 30, 60, [("solve", 31, None)], **cards),
        paused(binned, recording, [(2, 40), (50, 98)], [3, 10, 45, 46, 80, 100]),
    ]
    read = times[(times < 22) | (times > 26)]
    state = {"utilization": steady(90, 100, 1), "processes": steady(1, 100, 1)}
    sensors = [
        gpu("GPU-a", (0, 1), power=(read, 300 + 100 * np.sin(read)), energy=counter(300, 130, 30), **state),
        gpu("GPU-b", (2,), power=(times, 200 + times), **state),
        gpu("GPU-c", (), power=steady(60, 100), utilization=steady(0, 100, 1), processes=steady(0, 100, 1)),
        cpu(energy=counter(100, 100)),
        estimate(20, 50, 90, 100, socket=1),
        sensor(
            "n1:node",
            "node",
            ["cpu:0", "cpu:1", "gpu:GPU-a", "gpu:GPU-b", "gpu:GPU-c", "rest"],
            power=steady(1200, 100, 0.1),
        ),
    ]
    return recording.node(ranks, sensors).write(tmp_path_factory.mktemp("long") / "job.h5")


@pytest.mark.parametrize("rows", [*slow([700]), 3000, 9000])
@pytest.mark.parametrize("scope", ["job", "node"])
def test_totals_calls_and_times_are_exact_however_a_node_is_cut(varied, rows, scope):
    cut, whole = both(varied, rows, scope=scope)
    assert_same_totals(cut, whole)
    assert_adds_up(cut)
    assert codes(cut) == codes(whole)
    assert [one["code"] for one in cut["findings"]] == [one["code"] for one in whole["findings"]]
    total = cut["energy"]["total"]
    assert total["low"] <= total["value"] <= total["high"]
    for one, other in zip(cut["regions"], whole["regions"], strict=True):
        assert values(one["self_energy"]) == pytest.approx(values(other["self_energy"]), rel=1e-4, abs=1e-3)


def test_thinned_telemetry_still_shows_that_a_brief_rank_left_a_gpu_alone(tmp_path, monkeypatch):
    recording, idle = Recording(), steady(0, 400, 1)
    ranks = [
        recording.rank(0, 0, 400, gpus=visible("GPU-a")),
        recording.rank(1, 200.5, 204, gpus=visible("GPU-b")),
    ]
    cards = [
        gpu(power=steady(300, 400)),
        gpu("GPU-b", (), power=steady(60, 400), utilization=idle, processes=idle),
    ]
    monkeypatch.setattr(stretches, "MOST_READINGS", 10)
    cut, _ = both(recording.node(ranks, cards).write(tmp_path / "job.h5"), 9000)
    assert cut["energy"]["gpu"]["value"] == pytest.approx(300 * 400)


def test_a_sensor_that_dies_on_the_way_is_not_taken_for_zero(tmp_path):
    sensors = gpu(power=steady(300, 50)), cpu(energy=counter(100, 400, 0.02))
    cut, _ = both(one_rank(400, *sensors).write(tmp_path / "job.h5"), 4000)
    assert (cut["energy"]["gpu"]["value"], cut["energy"]["gpu"]["basis"]) == (
        pytest.approx(300 * 400),
        "mixed",
    )
    assert "gap" in codes(cut)


@pytest.mark.parametrize(("name", "rows"), [("h200-mix", 3000), ("euler-h100/cells4096-calibrated", 2000)])
def test_fits_of_real_recordings_agree_with_those_of_the_whole(name, rows):
    cut, whole = both(DATA / f"{name}.h5", rows)
    assert_same_totals(cut, whole)
    fitted = {path: one["energy"]["gpu"] for path, one in regions(whole).items()}
    fitted = {path: figure for path, figure in fitted.items() if figure["resolution"] == "fitted"}
    assert fitted
    for path, figure in fitted.items():
        assert covers(regions(cut)[path]["energy"]["gpu"], figure["value"]), path


@pytest.mark.parametrize("name", [*slow(["h100-kernels/flow-windows"]), "h100-replays/flow"])
def test_traced_and_replayed_kernels_keep_their_energy(name):
    cut, whole = both(DATA / f"{name}.h5", 8000)
    assert_same_totals(cut, whole)
    for one, other in zip(cut["kernels"][:8], whole["kernels"], strict=False):
        assert (one["name"], one["joules"]["resolution"]) == (other["name"], other["joules"]["resolution"])
        assert one["joules"]["value"] == pytest.approx(other["joules"]["value"], rel=0.01)


def test_the_report_s_power_is_the_same(varied):
    def power():
        job = StoredJob([varied])
        return job_timeline(job, job.summary()).power.domains["gpu"]

    with long_from(3000):
        cut = power()
    for name in ("mean", "least", "most"):
        assert getattr(cut, name) == pytest.approx(getattr(power(), name), rel=0.02)


def test_exports_hold_every_call_and_joule(varied, tmp_path):
    total = hpcenergy.load(varied).summary()["energy"]["total"]["value"]
    assert run(["export", str(varied), "--format", "csv", "-o", str(tmp_path / "whole")]) == 0
    with long_from(3000):
        for form in ("csv", "trace-v1", "perfetto"):
            assert run(["export", str(varied), "--format", form, "-o", str(tmp_path / form)]) == 0
    for name in ("calls.csv", "binned_calls.csv", "samples.csv"):
        assert (tmp_path / "csv" / name).read_text() == (tmp_path / "whole" / name).read_text()
    rows = [
        row
        for row in csv.DictReader((tmp_path / "csv/power.csv").read_text().splitlines())
        if row["counted"] == "True"
    ]
    each = (float(row["watts"]) * (float(row["end_seconds"]) - float(row["begin_seconds"])) for row in rows)
    assert sum(each) == pytest.approx(total, rel=1e-6)
    assert run(["import", str(tmp_path / "trace-v1"), "-o", str(tmp_path / "back.h5")]) == 0
    assert hpcenergy.load(tmp_path / "back.h5").summary()["energy"]["total"]["value"] == pytest.approx(total)
    events = json.loads((tmp_path / "perfetto").read_text())["traceEvents"]
    assert sum(event.get("name") in ("a", "b") for event in events) == 100


def test_memory_does_not_grow_with_a_job_s_length(tmp_path):
    def peak(seconds):
        calls = [("step", n, n + 0.9) for n in range(seconds)]
        path = one_rank(seconds, gpu(power=steady(300, seconds)), calls=calls).write(
            tmp_path / f"{seconds}.h5"
        )
        with long_from(100_000):
            tracemalloc.start()
            summary = hpcenergy.load(path).summary(gpus="auto")
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert summary["energy"]["gpu"]["value"] == pytest.approx(300 * seconds)
        return most

    assert peak(32_000) < 1.3 * peak(4000)


def traced_for(seconds, windows=None):
    job = Job(seconds)
    work = loop({"solve/hot": (7, 600), "solve/cool": (3, 280)}, 0.5, seconds - 0.5, 1e-4, seed=1)
    job.process(work, [("solve", 0.4, seconds - 0.4)], windows)
    return job.finish()


@pytest.mark.parametrize("windows", [None, [(at, at + 5) for at in range(0, 120, 12)]])
@pytest.mark.parametrize("window", [{}, {"begin": 31, "end": 77}])
def test_a_long_trace_in_parts_gives_each_kernel_what_the_whole_does(windows, window, tmp_path, monkeypatch):
    monkeypatch.setattr(stretches, "TRACED_ROWS", 3000)
    path = traced_for(120, windows).write(tmp_path / "job.h5")
    with long_from(9000):
        assert len(stretches.traced_cuts(next(JobFile(str(path)).stored_nodes()))) > 3
    cut, whole = both(path, 9000, **window)
    assert_adds_up(cut)
    assert sum(one["joules"]["value"] for one in cut["kernels"]) == pytest.approx(joules(whole, "gpu"))
    for one, other in zip(cut["kernels"][:2], whole["kernels"], strict=False):
        assert one["calls"] == pytest.approx(other["calls"], rel=0.01 if windows else 0)
        assert one["seconds"]["value"] == pytest.approx(
            other["seconds"]["value"], rel=0.01 if windows else 1e-9
        )
        assert one["joules"]["value"] == pytest.approx(other["joules"]["value"], rel=0.01)


@pytest.mark.slow
def test_memory_does_not_grow_with_a_trace_s_length(tmp_path, monkeypatch):
    monkeypatch.setattr(stretches, "TRACED_ROWS", 5000)

    def peak(seconds):
        path = traced_for(seconds).write(tmp_path / f"{seconds}.h5")
        with long_from(15_000):
            tracemalloc.start()
            hpcenergy.load(path).summary(gpus="auto")
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return most

    assert peak(800) < 1.3 * peak(100)
