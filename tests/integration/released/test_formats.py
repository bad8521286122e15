"""What a release stored opens whole in every later one."""

import shutil
import tracemalloc

import numpy as np
import pytest

import hpcenergy
from hpcenergy.analysis.node import stretches
from hpcenergy.cli import main
from hpcenergy.store.spool.format import Frame
from hpcenergy.store.spool.parser import DTYPES
from support.cuda import Traced
from support.jobs import ROOT, assert_adds_up, calls, regions, watts
from support.long_jobs import assert_same_totals, long_from
from support.spools import file_of, frames_of

DATA = ROOT / "tests/data"


@pytest.mark.parametrize("scope", ["job", "node"])
def test_a_version_1_job_file_gives_the_energy_that_the_drivers_counter_gave(scope):
    job = hpcenergy.load(DATA / "job-v1.h5")
    summary = job.summary(scope=scope)
    assert summary["energy"]["gpu"]["value"] == pytest.approx(15330.0, rel=0.005)
    assert [summary["job"][key] for key in ("complete", "nodes", "ranks", "gpus")] == [True, 1, 2, 1]
    assert summary["efficiency"]["work"] == 8192**2 * 540
    assert calls(summary)["solve/flux"] == 2 * 540
    assert len(job.calls()["path"]) == sum(calls(summary).values())
    assert {"power", "energy", "load", "utilization", "pcie_rx"} <= {key[2] for key in job.traces()}
    assert_adds_up(summary)


def test_a_version_1_spool_merges_whole(shell):
    shutil.copytree(DATA / "spool-v1", shell.folder / "spool")
    summary = shell.record("merge", "spool", "-o", "job.h5")
    assert [summary["job"][key] for key in ("complete", "label", "ranks", "work")] == [
        True,
        "fixture",
        2,
        24000,
    ]
    assert calls(summary) == {"step": 24, "step/flux": 24}
    assert regions(summary)["step/flux"]["flops"] == 24 * 2e9
    assert watts(summary, "gpu") == pytest.approx(200, rel=0.001)
    assert_adds_up(summary)


def test_a_version_2_spool_merges_with_its_kernels(shell):
    shutil.copytree(DATA / "spool-v2", shell.folder / "spool")
    summary = shell.record("merge", "spool", "-o", "job.h5")
    assert (summary["job"]["complete"], calls(summary)["step/flux"]) == (True, 10)
    traced = Traced.read(shell.folder / "job.h5")
    rows = traced.rank.gpu_calls
    assert traced.names() == ["(copy to GPU)", "cuda_parallel_launch", "_Z6updatePd"] * 10
    assert traced.launching_regions() == ["step", "step/flux", "step"] * 10
    assert (rows["end_ns"] - rows["time_ns"]).tolist() == [1_000_000, 30_000_000, 10_000_000] * 10
    assert (len(traced.track.windows), traced.track.lost) == (1, [])


@pytest.mark.parametrize(("name", "calls_and_edges"), [("spool-v3", [11, 0]), ("spool-v4", [0, 40])])
def test_a_later_spool_merges_with_its_trace_or_its_edges(shell, name, calls_and_edges):
    shutil.copytree(DATA / name, shell.folder / "spool")
    summary = shell.record("merge", "spool", "-o", "job.h5")
    assert (summary["job"]["complete"], calls(summary)) == (True, {"flux": 10, "log": 10})
    assert regions(summary)["flux"]["energy"]["gpu"]["value"] == pytest.approx(200, rel=0.02)
    rank = Traced.read(shell.folder / "job.h5").rank
    assert [len(rank.gpu_calls), len(rank.gpu_edges)] == calls_and_edges


def test_a_long_trace_s_spool_merges_in_flat_memory(tmp_path, monkeypatch):
    def peak(seconds):
        spool = shutil.copytree(DATA / "spool-v3", tmp_path / str(seconds))
        [file] = spool.glob("*.rec")
        frames = frames_of(file.read_bytes())
        rows = np.concatenate(
            [np.frombuffer(one, DTYPES[Frame.GPU]) for kind, one in frames if kind == Frame.GPU]
        )
        # Each of its kernels becomes many that take turns, and come in the wrong order.
        count, kernels = seconds * 100, rows[rows["end_ns"] - rows["time_ns"] == 10**8]
        for kernel in kernels:
            many = np.repeat(kernel, count)
            many["time_ns"] += np.arange(count)[::-1] * (10**8 // count)
            many["end_ns"] = many["time_ns"] + 10**8 // count
            frames[-1:-1] = [[Frame.GPU, part.tobytes()] for part in np.split(many, seconds)]
        file.write_bytes(file_of(frames, 3))
        with long_from(15_000):
            tracemalloc.start()
            assert main.run(["merge", str(spool), "-o", str(tmp_path / "job.h5")]) == 0
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        times = Traced.read(tmp_path / "job.h5").rank.gpu_calls["time_ns"]
        assert (len(times), (np.diff(times) >= 0).all()) == (11 + 10 * count, True)
        return most

    monkeypatch.setattr(stretches, "TRACED_ROWS", 5000)
    monkeypatch.setattr(stretches, "_SAMPLE_NS", 10**6)
    peak(1)  # loads the modules
    assert peak(160) < 1.5 * peak(20)


@pytest.mark.parametrize(
    ("name", "rows"), [("spool-v1", 60), ("spool-v2", 60), ("spool-v4", 60), ("job-v1.h5", 2000)]
)
def test_what_a_release_stored_gives_the_same_in_stretches_of_time(shell, name, rows):
    whole = shell.summary(DATA / name, "--gpus", "auto")
    with long_from(rows):
        assert_same_totals(shell.summary(DATA / name, "--gpus", "auto"), whole)
        if name.startswith("spool"):
            assert (
                main.run(["merge", "--keep-spool", str(DATA / name), "-o", str(shell.folder / "job.h5")]) == 0
            )
    if name.startswith("spool"):
        assert shell.summary("job.h5", "--gpus", "auto") == whole
