import json
import random
from pathlib import Path

import numpy as np
import pytest

import hpcenergy
from hpcenergy.analysis.comparison.compare import compare
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.cli.main import run
from hpcenergy.store.job_file.reader import JobFile
from support.jobs import ROOT, assert_adds_up, calls, codes, regions

#: Odd, so that a float cannot hold it.
T0 = 1_798_000_000_000_000_001
MS = 10**6
CALLS = "name,type,start_time_epoch_ns,end_time_epoch_ns,duration_ns"
DBSCAN = ROOT.parent / "shared/data/dbscan-h100nvl"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n")


def connector(prefix="a", watts=(100.5,) * 51, regions=(("solve", 100, 900),), kernels=()):
    """Samples are 20 ms apart, and the calls' times are in ms."""
    samples = [f"{T0 + 20 * MS * n},{value}" for n, value in enumerate(watts)]
    write(f"{prefix}-nvml-power.csv", ["time_epoch_ns,power_w", *samples])
    for part, kind, rows in (("regions", "user_region", regions), ("kernels", "parallel_for", kernels)):
        if rows:
            lines = [f"{name},{kind},{T0 + a * MS},{T0 + b * MS},{(b - a) * MS}" for name, a, b in rows]
            write(f"{prefix}-nvml-{part}.csv", [CALLS, *lines])


def v1(folder, devices=(("GPU", 0, 200),), events=((1, 0, "solve", 0, 1000),), host=None, counter=False):
    samples = [
        f"{T0 + 20 * MS * n},{domain},{number},{watts},{5000 + watts * n / 50 if counter else ''}"
        for n in range(51)
        for domain, number, watts in devices
    ]
    write(
        f"{folder}/power_samples.csv", ["timestamp_ns,domain,device_id,power_watts,energy_joules", *samples]
    )
    lines = [
        f"{n},{parent},{name},USER_REGION,{T0 + a * MS},{T0 + b * MS}" for n, parent, name, a, b in events
    ]
    write(f"{folder}/events.csv", ["id,parent_id,name,category,start_ns,end_ns", *lines])
    if host:
        write(f"{folder}/metadata.json", [json.dumps({"hostname": host, "app_name": "cg"})])


def imported(*words, **options):
    assert run(["import", *map(str, words)]) == 0
    return hpcenergy.load("job.h5").summary(**options)


def refusal(capsys, *words):
    assert run(["import", *words]) == 2
    assert not list(Path().rglob("*.h5*"))
    (line,) = capsys.readouterr().err.splitlines()
    return line


def records():
    return [record for node in JobFile("job.h5").nodes() for record in node.sensors]


def joules(summary, part="total"):
    return summary["energy"][part]["value"]


def edit(path, change):
    changed = change(Path(path).read_text())
    Path(path).write_bytes(changed if isinstance(changed, bytes) else changed.encode())


@pytest.mark.skipif(not DBSCAN.is_dir(), reason="the published DBSCAN runs are not beside the repository")
@pytest.mark.parametrize(("folder", "published"), [("fdbscan", 771.8), ("fdbscan-dense", 570.4)])
def test_published_dbscan_runs_give_their_published_energy(folder, published):
    region = regions(imported(DBSCAN / folder))["DBSCANCalculation"]
    assert region["energy"]["total"]["value"] == pytest.approx(published, rel=0.005)
    assert records()[0].sensor.period_seconds["power"] == pytest.approx(0.1, rel=0.02)


def test_an_import_is_a_complete_job_of_only_the_parts_that_were_traced():
    connector()
    summary = imported("a", "--work", "2*50", "--work-unit", "steps", "--label", "first")
    expected = {"complete": True, "exit_code": None, "seconds": 1, "gpus": 1, "work": 100, "label": "first"}
    assert {key: summary["job"][key] for key in expected} == expected
    assert joules(summary) == joules(summary, "gpu") == pytest.approx(100.5)
    assert summary["energy"]["cpu"] is None
    assert not codes(summary)
    assert records()[0].traces["power"].time_ns[0] == T0
    assert "response" not in records()[0].sensor.details


@pytest.mark.parametrize("trace", ["in/a", "in", "in/a-nvml-power.csv", "in/a-nvml-regions.csv"])
def test_a_run_is_found_by_its_prefix_its_folder_or_a_file(trace):
    connector("in/a")
    assert calls(imported(trace)) == {"solve": 1}


@pytest.mark.parametrize(
    ("power", "prefix", "trace"),
    [
        ("out_gpu_power", "out_", "in"),
        ("variorum-power-gpus", "variorum-power-", "in/variorum-power-gpus.csv"),
    ],
)
def test_the_earlier_layouts_of_the_kokkos_tools_are_read(power, prefix, trace):
    samples = [f"{20 * MS * n},{watts},{gpu}" for n in range(101) for gpu, watts in enumerate([150, 50])]
    write(f"in/{power}.csv", ["timestamp_nanoseconds,power_watts,device_id", *samples])
    times = "start_time_ns,end_time_ns,duration_ns"
    write(f"in/{prefix}kernels.csv", [f"kernel_id,name,type,{times}", f"0,k,FOR,{500 * MS},{1500 * MS},"])
    write(f"in/{prefix}regions.csv", [f"name,{times}", f"solve,0,{1500 * MS},"])
    summary = imported(trace)
    energy = {path: region["energy"]["total"]["value"] for path, region in regions(summary).items()}
    assert (joules(summary), energy) == (pytest.approx(400), pytest.approx({"solve": 300, "solve/k": 200}))


def test_power_alone_is_enough():
    connector(regions=())
    assert joules(imported("a")) == pytest.approx(100.5)


def test_events_beyond_the_samples_lengthen_the_job_and_show_as_a_gap():
    connector(regions=[("solve", 500, 2000)])
    summary = imported("a")
    assert summary["job"]["seconds"] == 2
    assert "gap" in codes(summary)


def test_containment_gives_the_nesting_even_with_equal_times_and_no_length():
    connector(
        regions=[("inner", 100, 500), ("outer", 100, 500), ("next", 500, 900), ("mark", 950, 950)],
        kernels=[("whole", 100, 500), ("k", 500, 600), ("nil", 600, 600), ("k", 600, 700), ("nil", 900, 900)],
    )
    summary = imported("a")
    paths = ["outer", "outer/inner", "outer/inner/whole", "next", "mark"]
    assert calls(summary) == dict.fromkeys(paths, 1) | {"next/k": 2, "next/nil": 2}
    assert_adds_up(summary)


def test_calls_that_overlap_without_nesting_share_the_energy_in_two_lanes():
    connector(watts=[100] * 51, regions=[("a", 0, 600), ("b", 400, 1000)], kernels=[("k", 700, 800)])
    found = regions(imported("a"))
    energy = {path: region["energy"]["total"]["value"] for path, region in found.items()}
    assert energy == pytest.approx({"a": 50, "b": 50, "b/k": 10})
    assert set(hpcenergy.load("job.h5").calls()["lane"]) == {0, 1}


def test_any_tangle_of_calls_keeps_every_calls_times():
    chance = random.Random(1)
    starts = [chance.randrange(0, 900, 20) for _ in range(200)]
    rows = [(f"c{n}", start, start + chance.randrange(0, 120, 20)) for n, start in enumerate(starts)]
    connector(regions=rows[:100], kernels=rows[100:])
    summary = imported("a")
    assert_adds_up(summary)
    assert "unclosed" not in codes(summary)
    found = hpcenergy.load("job.h5").calls()
    names = [path.rpartition("/")[2] for path in found["path"]]
    times = ((found[edge] - T0) // MS for edge in ("begin_ns", "end_ns"))
    assert sorted(zip(names, *times, strict=True)) == sorted(rows)


@pytest.mark.parametrize(
    ("watts", "period"),
    [
        ([100 + n // 5 for n in range(100)], 0.1),
        ([100 + n for n in range(100)], 0.02),
        ([100] * 100, 0.02),
        (([100] * 10 + [300] * 10) * 10, 0.02),
    ],
    ids=["polled faster than it changes", "always fresh", "constant", "noiseless steps"],
)
def test_the_update_period_is_what_the_trace_shows(watts, period):
    connector(watts=watts)
    imported("a")
    assert records()[0].sensor.period_seconds == {"power": pytest.approx(period)}


def test_an_empty_power_cell_is_a_failed_read():
    connector(watts=[100] * 25 + ["", "N/A"] + [100] * 24)
    summary = imported("a")
    assert joules(summary) == pytest.approx(100)
    assert "missing_samples" in codes(summary)
    assert np.isnan(records()[0].traces["power"].values).sum() == 2


SAVED = {
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "UTF-16 with tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "decimal commas": lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
    "titles and blanks": lambda text: "Run 7, Monday\n\n" + text.replace("\n", "\n,\n\n") + "# end\n",
    "other headings": lambda text: text.replace("_ns", " (NS)").replace("power_w", "Power W"),
    "units in cells": lambda text: text.replace(".125", ".125 w"),
    "joined to itself": lambda text: text + text,
    "reversed rows": lambda text: "\n".join(text.splitlines()[:1] + text.splitlines()[:0:-1]),
    "spaces and quotes": lambda text: '"' + text.strip().replace(",", '", "').replace("\n", '"\n"') + '"',
}


@pytest.mark.parametrize("way", SAVED)
def test_the_way_a_file_was_saved_makes_no_difference(way):
    connector(watts=[100.125 + n for n in range(51)], kernels=[("k", 200, 300), ("l", 300, 400)])
    summary, identity = imported("a"), JobFile("job.h5").metadata["run"]
    for path in Path().glob("*.csv"):
        edit(path, SAVED[way])
    assert imported("a") == summary
    assert JobFile("job.h5").metadata["run"] == identity
    assert Path("job.1.h5").exists()


def test_names_keep_their_commas_with_or_without_quotes():
    connector(regions=[('"f<a, b>"', 0, 100), ("g<a, b>", 100, 200), ("#3", 200, 300)])
    assert list(calls(imported("a"))) == ["f<a, b>", "g<a, b>", "#3"]


@pytest.mark.parametrize(
    ("part", "old", "new", "cause"),
    [
        ("power", str(T0), "1.798E+18", "line 2: time_epoch_ns '1.798E+18' was rounded"),
        ("power", str(T0), "17980", "line 2: time_epoch_ns is over a year from the others"),
        ("power", "100.5", "high", "line 2: power_w 'high' is not a plain number"),
        ("power", "100.5", "100,5", "line 2: it has 3 cells and the header has 2"),
        ("power", "100.5", '"100,500"', "line 2: power_w '100,500' may have a decimal comma"),
        ("power", "power_w", "power_mw", "line 1: the header has no column power_w"),
        ("regions", "solve", '"solve', "line 2: a quote is opened and is not closed"),
        ("regions", "user_region", "loop", "line 2: type 'loop' is none of"),
        ("regions", str(T0 + 900 * MS), str(T0), "line 2: end_time_epoch_ns is before"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_the_cause(capsys, part, old, new, cause):
    connector()
    edit(f"a-nvml-{part}.csv", lambda text: text.replace(old, new))
    assert f"a-nvml-{part}.csv, {cause}" in refusal(capsys, "a")


def test_a_stray_quote_swallows_no_rows(capsys):
    connector(regions=[('"a', 0, 100), ("b", 100, 200), ('"c"', 200, 300)])
    assert "line 2: a quote is opened" in refusal(capsys, "a")


def test_an_empty_file_is_refused_and_a_header_alone_means_no_calls(capsys):
    connector()
    Path("a-nvml-kernels.csv").touch()
    assert "a-nvml-kernels.csv is empty" in refusal(capsys, "a")
    write("a-nvml-kernels.csv", [CALLS])
    assert calls(imported("a")) == {"solve": 1}


def test_times_cut_to_fifteen_digits_are_refused(capsys):
    connector()
    write("a-nvml-regions.csv", [CALLS, "solve,user_region,1798000000100000000,1798000000100010000,8321"])
    assert "line 2: the times were rounded" in refusal(capsys, "a")


def test_power_and_events_of_different_runs_are_refused(capsys):
    connector(regions=[("solve", 5000, 6000)])
    assert "miss those of the events" in refusal(capsys, "a")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["b"], "b does not exist"),
        (["a", "--response", "3.8"], "write it like 3.8,13.5"),
        (["a", "--response", "-1,2"], "write it like 3.8,13.5"),
        ([".", "-o", "job.h5"], "give -o a folder"),
    ],
)
def test_bad_arguments_are_refused(capsys, words, cause):
    connector("a")
    connector("c")
    assert cause in refusal(capsys, *words)


def test_v1_domains_become_parts_and_only_gpus_get_the_response():
    v1("t", [("GPU", 0, 200), ("GPU", 1, 100), ("CPU_PKG", 0, 50), ("CPU_DRAM", 0, 10), ("NODE", 0, 500)])
    summary = imported("t", "--response", "3.8,13.5")
    assert [joules(summary, part) for part in ("gpu", "cpu", "ram")] == pytest.approx([300, 50, 10])
    assert joules(hpcenergy.load("job.h5").summary(scope="node")) == pytest.approx(500)
    responses = {
        r.sensor.id: r.sensor.details["response"] for r in records() if "response" in r.sensor.details
    }
    lag = {"power": {"delay_ms": 3.8, "tau_ms": 13.5}}
    assert responses == {"t:gpu0": lag, "t:gpu1": lag}


def test_v1_energy_is_a_cumulative_counter():
    v1("t", counter=True)
    summary = imported("t/events.csv")
    assert joules(summary) == pytest.approx(200)
    assert not codes(summary)
    assert records()[0].traces["energy"].values[[0, -1]].tolist() == [5000, 5200]


def test_v1_nests_by_parent_and_not_by_time():
    v1(
        "t",
        events=[(1, 2, "in", 0, 900), (2, 0, "out", 0, 900), (3, 0, "thread", 10, 20), (4, 9, "x", 950, 960)],
    )
    assert set(calls(imported("t"))) == {"out", "out/in", "thread", "x"}


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([(1, 2, "a", 0, 9), (2, 1, "b", 0, 9)], "line 2: parent_id makes the event its own ancestor"),
        ([(1, 0, "a", 0, 9), (1, 0, "b", 9, 19)], "line 3: id 1 is also"),
    ],
)
def test_v1_ids_that_make_no_tree_are_refused(capsys, events, cause):
    v1("t", events=events)
    assert cause in refusal(capsys, "t")


@pytest.mark.parametrize("trace", ["t", "t/rank_1/events.csv"])
def test_devices_that_ranks_repeat_count_once_on_each_host(trace):
    for rank, host in enumerate(["n1", "n1", "n2"]):
        v1(f"t/rank_{rank}", host=host)
    summary = imported(trace)
    assert [summary["job"][key] for key in ("nodes", "ranks", "gpus", "command")] == [2, 3, 2, "cg"]
    assert joules(summary) == pytest.approx(400)
    assert regions(summary)["solve"]["energy"]["total"]["value"] == pytest.approx(400)


def test_a_missing_rank_and_unnamed_hosts_are_pointed_out():
    v1("t/rank_0")
    v1("t/rank_2")
    assert codes(imported("t")) == {"missing_ranks", "sensor_problem"}


def test_several_runs_give_a_file_each_and_a_bad_one_stops_no_other(capsys):
    connector("runs/bad", watts=["x"] * 3)
    connector("runs/fast/a")
    connector("runs/slow/a", watts=[90] * 51)
    v1("runs/mpi/rank_0")
    Path("runs/fast/loop").symlink_to("..")
    assert run(["import", "runs"]) == 2
    assert "bad is not imported: runs/bad-nvml-power.csv, line 2" in capsys.readouterr().err
    files = sorted(Path("imported").iterdir())
    assert [file.name for file in files] == ["fast_a.h5", "mpi.h5", "slow_a.h5"]
    assert len({JobFile(str(file)).metadata["run"] for file in files}) == 3


@pytest.mark.skipif(not DBSCAN.is_dir(), reason="the published DBSCAN runs are not beside the repository")
def test_copies_of_the_dbscan_runs_give_an_interval_no_wider_than_the_authors_scatter_did():
    groups = [
        (name, [RunSummary(name, imported(DBSCAN / name))] * 32) for name in ("fdbscan", "fdbscan-dense")
    ]
    change = compare(groups, region="DBSCANCalculation")["groups"][1]["change"]["joules"]
    assert change["low"] < 570.4 / 771.8 - 1 < change["high"] < change["low"] + 0.011
