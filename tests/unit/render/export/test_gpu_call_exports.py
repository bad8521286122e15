"""Traced kernels and copies in each export."""

import csv
import json
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import hpcenergy
from hpcenergy.cli.main import run
from hpcenergy.model.recording import EVENT, ROOT, TOTAL, Edge
from support.synthetic import gpu, ns, one_rank, steady
from support.traced_jobs import call, kokkos_in_a_window, traced, track

#: They differ only deep inside.
LONG = [f"apply<{'Wrapper<' * 300}{number}{'>' * 300}>(int)" for number in (1, 2)]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(job, format):
    assert run(["export", str(job.write("job.h5")), "--format", format]) == 0


def gpu_traces(job):
    """Each GPU track of the Perfetto export, with its slices as (name, begin, end, arguments)."""
    export(job, "perfetto")
    titles, tracks = {}, defaultdict(list)
    for event in json.loads(Path("job-perfetto.json").read_text())["traceEvents"]:
        at, title = event.get("ts", 0) / 1e6, titles.get(event.get("tid"), "")
        if event.get("name") == "thread_name":
            titles[event["tid"]] = event["args"]["name"]
        elif title.startswith("GPU") and event["ph"] == "E":
            tracks[title][-1] = (*tracks[title][-1][:2], round(at, 4))
        elif title.startswith("GPU"):
            end = at + event.get("dur", 0) / 1e6
            tracks[title].append((event["name"], round(at, 4), round(end, 4), event.get("args", {})))
    return tracks


def table(job, name="gpu_calls.csv"):
    export(job, "csv")
    with open(f"job-csv/{name}", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_perfetto_has_a_track_for_each_stream_of_each_gpu_and_process():
    calls = [call("_Z4fluxPd", 1, 2, in_solve=True), call("copy to GPU", 1, 3, stream=13)]
    calls += [call("other", 4, 5, track=1), call("child", 6, 7, track=2)]
    assert gpu_traces(traced(calls, track(), track(name="GPU-b"), track())) == {
        "GPU a tracing": [("traced", 0, 10)],
        "GPU a stream 7": [("flux(double*)", 1, 2, {"region": "solve"})],
        "GPU a stream 13": [("copy to GPU", 1, 3, {})],
        "GPU b tracing": [("traced", 0, 10)],
        "GPU b stream 7": [("other", 4, 5, {})],
        "GPU a (process 2) tracing": [("traced", 0, 10)],
        "GPU a (process 2) stream 7": [("child", 6, 7, {})],
    }


def test_perfetto_keeps_the_times_of_overlapping_kernels_on_further_tracks():
    spans = [("a", 1, 3), ("b", 2, 5), ("c", 2.5, 2.6), ("d", 4, 6), ("touches d", 6, 7)]
    tracks = gpu_traces(traced([call(*span) for span in spans]))
    rows = [tracks[f"GPU a stream 7{more}"] for more in ("", ", overlap 1", ", overlap 2")]
    assert [[one[0] for one in row] for row in rows] == [["a", "d"], ["b", "touches d"], ["c"]]
    assert {one[:3] for row in rows for one in row} == set(spans)


def test_perfetto_shows_when_calls_are_missing(capsys):
    job = traced([call("a", 1, 1.5)], track([(0, 2), (5, 8)], lost=[(6, 7), (9, 10)]))
    assert gpu_traces(job)["GPU a tracing"] == [
        *(("traced", 0, 2), ("not traced", 2, 5), ("traced", 5, 6), ("trace lost", 6, 7)),
        *(("traced", 7, 8), ("not traced", 8, 9), ("trace lost", 9, 10)),
    ]
    assert "not traced for 60% of the time" in capsys.readouterr().err


def test_a_process_that_is_traced_until_it_exits_misses_nothing(capsys):
    rows = table(traced([call("a", 1, 2)], track([(0, 9.9995)])))
    assert [row["kind"] for row in rows] == ["kernel"]
    assert "not traced" not in capsys.readouterr().err


def test_perfetto_names_a_kokkos_kernel_by_its_label():
    first, _ = gpu_traces(kokkos_in_a_window())["GPU a stream 7"]
    assert first == ("flux", 0.25, 0.75, {"region": "solve/flux"})


def test_long_names_stay_apart_and_are_written_in_full_once():
    job = traced([call(LONG[n % 2], n / 100, (n + 0.5) / 100) for n in range(1000)])
    slices, rows = gpu_traces(job)["GPU a stream 7"], table(job)
    names = [one[0] for one in slices]
    assert names == [row["name"] for row in rows] == names[:2] * 500
    assert names[0] != names[1]
    assert [one[3].get("full_name", "") for one in slices] == [*LONG, *[""] * 998]
    assert [row["full_name"] for row in rows] == [*LONG, *[""] * 998]
    assert max(map(os.path.getsize, ["job-perfetto.json", "job-csv/gpu_calls.csv"])) < 300 * 1000


def test_csv_lists_the_calls_and_the_stretches_without_them(capsys):
    calls = [call("=1+1", 0.5, 1, in_solve=True), call("copy to GPU", 1, 1.5, stream=13)]
    rows = table(traced(calls, track([(0, 2)], lost=[(9, 10)])))
    times = [tuple(round(float(row[key]), 4) for key in ("begin_seconds", "end_seconds")) for row in rows]
    assert times == [(2, 9), (9, 10), (0.5, 1), (1, 1.5)]
    assert [[row[key] for key in ("gpu", "stream", "path", "name", "kind", "full_name")] for row in rows] == [
        ["GPU-a", "", "", "(not traced)", "untraced", ""],
        ["GPU-a", "", "", "(trace lost)", "lost", ""],
        ["GPU-a", "7", "solve", "'=1+1", "kernel", "'=1+1"],
        ["GPU-a", "13", "", "copy to GPU", "copy", "copy to GPU"],
    ]
    assert "not traced for 80% of the time" in capsys.readouterr().err


def test_csv_gives_no_time_for_kernels_that_were_only_counted():
    (row,) = table(kokkos_in_a_window(), "binned_calls.csv")
    assert (row["path"], row["calls"], row["self_seconds"]) == ("solve/flux", "8", "")


def test_only_a_traced_job_has_the_file_of_gpu_calls_and_its_folder_can_move_aside():
    export(traced([call("a", 1, 2)]), "csv")
    export(one_rank(10, gpu(power=steady(300, 10))), "csv")
    assert set(os.listdir("job-csv.1")) - set(os.listdir("job-csv")) == {"gpu_calls.csv"}


def test_trace_v1_says_that_it_leaves_out_gpu_calls_and_makes_no_regions_of_them(capsys):
    export(traced([call("a", 1, 2, in_solve=True)]), "trace-v1")
    assert "GPU kernels and copies are left out" in capsys.readouterr().err
    assert run(["import", "job-trace-v1", "-o", "back.h5"]) == 0
    back = hpcenergy.load("back.h5").summary()
    assert [region["path"] for region in back["regions"]] == [["solve"]]
    assert back["energy"]["gpu"]["value"] == pytest.approx(3000)


@pytest.mark.parametrize("is_paused", [False, True])
def test_trace_v1_does_not_pass_off_the_kokkos_kernels_of_a_window_as_all(is_paused, capsys):
    job = kokkos_in_a_window()
    if is_paused:
        # The lane runs out of events inside the kernel's second launch, and gets more in a later one.
        rank, solve = job.nodes[0].ranks[0], job.region("solve")
        flux = rank.events["region"][1]
        edges = [(1.2, Edge.PAUSE), (1.7, Edge.RESUME), (1.8, Edge.END)]
        pause = np.array([(ns(at), flux, 0, edge, 0) for at, edge in edges], EVENT)
        rank.events = np.concatenate([rank.events[:4], pause, rank.events[5:]])
        totals = [(ns(1.2), ROOT, 0, 0, 0, 0), (ns(1.7), flux, 3, 2e8, 0, 0), (ns(1.7), solve, 0, 3e8, 0, 0)]
        rank.totals = np.append(np.array(totals, TOTAL), rank.totals)
    export(job, "trace-v1")
    assert "Kokkos kernels are left out" in capsys.readouterr().err
    assert "flux" not in Path("job-trace-v1/rank_0/events.csv").read_text()
    assert run(["import", "job-trace-v1", "-o", "back.h5"]) == 0
    (region,) = hpcenergy.load("back.h5").summary()["regions"]
    assert (region["path"], region["calls"], region["seconds"]) == (["solve"], 1, pytest.approx(10))
