"""hpcenergy export, in each format."""

import csv
import json
import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import hpcenergy
from hpcenergy.cli.main import run
from hpcenergy.model.recording import EVENT, ROOT, TOTAL, Edge, Fencing
from support import synthetic
from support.jobs import assert_imported_whole, calls, regions
from support.synthetic import Recording, counter, cpu, estimate, gpu, joules, ns, one_rank, steady, visible

NESTED = [("solve", 1, 9), ("solve/flux", 1, 3), ("solve/flux", 3, 5), ("solve/update", 6, 9)]
NAMES = ["=1+1", "'=1+1", ' a, "b"\n', "e\u0301", "", "\x1b[31m", "#x"]
TIMES = np.arange(-1, 11, 0.02)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wavy(name="GPU-a", users=(0,), **fields):
    return gpu(name, users, power=(TIMES, 300 + 100 * np.sin(TIMES)), **fields)


def wrapping():
    times, values = counter(100, 10)
    return one_rank(10, cpu(energy=(times, values % 260), wrap_joules=260), wavy(), calls=NESTED)


def estimated():
    return one_rank(10, estimate(40, 90, 200, 10), wavy(), calls=NESTED)


def two_nodes():
    job = Recording()
    for first, host in ((0, "n1"), (3, "n2")):
        used, idle = f"GPU-{host}a", f"GPU-{host}b"
        ranks = [job.rank(first + n, n / 4, 10 - n / 4, NESTED, gpus=visible(used, idle)) for n in (0, 1)]
        ranks.append(job.rank(first + 2, 0, 10, [("io", 2, 8), ("log", 1, 4, 1)], gpus=[]))
        sensors = [
            wavy(used, (0, 1)),
            gpu(idle, (), power=steady(70, 10)),
            cpu(0, host, energy=counter(80, 10)),
        ]
        job.node(ranks, sensors, host)
    return job


def without_regions():
    return one_rank(10, wavy())


def odd_names_and_kinds():
    job = one_rank(10, wavy(), calls=[(name, n, n + 1) for n, name in enumerate(NAMES)])
    rank = job.nodes[0].ranks[0]
    section, kernel = job.regions.add(ROOT, "#x", "section"), job.regions.add(ROOT, "k", "parallel_for")
    more = [(ns(1), section, 1, Edge.BEGIN, 0), (ns(8), section, 1, Edge.FORCED_END, 0)]
    rank.events = np.append(rank.events, np.array([*more, (ns(9), kernel, 0, Edge.BEGIN, 1)], EVENT))
    return job


def binned():
    job = one_rank(10, wavy())
    solve, flux, update = map(job.region, ["solve", "solve/flux", "solve/update"])
    edges = [(1, solve, Edge.BEGIN), (2, flux, Edge.BEGIN), (2, flux, Edge.PAUSE), (6, update, Edge.RESUME)]
    edges += [(7, update, Edge.END), (7, flux, Edge.BEGIN), (8, flux, Edge.END), (9, solve, Edge.END)]
    rank = job.nodes[0].ranks[0]
    rank.events = np.array([(ns(at), region, 0, edge, Fencing.FENCED) for at, region, edge in edges], EVENT)
    totals = [(ns(2), ROOT, 0, 0), (ns(6), flux, 500, 3e9), (ns(6), update, 501, 1e9)]
    rank.totals = np.array([(*row, 0, row[2]) for row in totals], TOTAL)
    return job


def superchip_and_node_meter():
    module = synthetic.sensor("m", "combined", ["cpu:0", "gpu:GPU-a"], users=[0], power=steady(600, 10))
    meter = synthetic.sensor("n1", "node", ["cpu:0", "gpu:GPU-a", "rest"], power=steady(900, 10))
    return one_rank(10, module, meter, calls=NESTED)


def two_steps():
    job = Recording()
    ranks = [job.rank(0, at, at + 3, [("a", at, at + 2)], facts={"SLURM_STEP_ID": str(at)}) for at in (0, 6)]
    return job.node(ranks, [wavy(users=(0, 1))])


def with_a_gap(seconds=0.3, domain="gpu"):
    power = TIMES[(TIMES < 3) | (TIMES - seconds > 3)], 200
    return one_rank(
        10, synthetic.sensor("GPU-a", domain, ["gpu:GPU-a"], users=[0], power=power), calls=NESTED
    )


def a_node_without_sensors():
    job = one_rank(10, wavy(), calls=NESTED)
    return job.node([job.rank(1, 0, 10, NESTED)], [], "n2")


def one_gpu_under_two_hosts():
    job = one_rank(10, wavy(), calls=NESTED)
    return job.node([job.rank(1, 0, 10, NESTED)], [wavy()], "n2")


def export(job, format):
    if job:
        job.write("job.h5")
    assert run(["export", "job.h5", "--format", format]) == 0


def imported():
    assert run(["import", "job-trace-v1", "-o", "back.h5"]) == 0
    return hpcenergy.load("back.h5").summary()


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def perfetto(job):
    """Slices as (process, thread, path, begin, end), and each counter's (time, value), in seconds."""
    export(job, "perfetto")
    names, stacks, slices, counters = {}, defaultdict(list), [], defaultdict(list)
    for event in json.loads(Path("job-perfetto.json").read_text())["traceEvents"]:
        at, stack = round(event.get("ts", 0) / 1e6, 4), stacks[event.get("tid")]
        if event["ph"] == "M":
            names[event["name"], event["tid"]] = event["args"]["name"]
        elif event["ph"] == "C":
            ((unit, value),) = event["args"].items()
            counters[f"{event['name']} {unit}"].append((at, value))
        elif event["ph"] == "B":
            stack.append((event["name"], at))
        else:
            place = names["process_name", event["pid"]], names["thread_name", event["tid"]]
            slices.append((*place, "/".join(name for name, _ in stack), stack.pop()[1], at))
    assert not any(stacks.values())
    return slices, counters


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (wrapping, "wrote"),
        (estimated, "estimated power for measured"),
        (two_nodes, "unused GPUs"),
        (without_regions, "(job)"),
        (odd_names_and_kinds, "USER_REGION"),
        (binned, "only as totals"),
        (superchip_and_node_meter, "across CPU and GPU"),
        (two_steps, "between job steps"),
        (with_a_gap, "short gaps"),
        (a_node_without_sensors, "wrote"),
        (one_gpu_under_two_hosts, "wrote"),
    ],
)
def test_trace_v1_imports_back_to_the_same_job_and_tells_what_is_lost(make, told, capsys):
    export(make(), "trace-v1")
    assert told in capsys.readouterr().err
    original, back = make().summary(), imported()
    assert_imported_whole(back, original)
    for path, region in regions(original).items():
        assert joules(regions(back)[path]) == pytest.approx(joules(region))


def test_an_estimate_keeps_its_range_and_a_gap_its_warning():
    export(estimated(), "trace-v1")
    assert imported()["energy"]["cpu"] == pytest.approx(estimated().summary()["energy"]["cpu"])
    export(with_a_gap(), "trace-v1")
    assert any("gaps" in warning["message"] for warning in imported()["warnings"])


@pytest.mark.parametrize("domain", ["gpu", "combined"])
def test_a_long_gap_does_not_come_back_as_a_measurement(domain):
    export(with_a_gap(3, domain), "trace-v1")
    back, original = imported()["energy"]["total"], with_a_gap(3, domain).summary()["energy"]["total"]
    assert back.pop("basis") != "measured"
    assert back == pytest.approx({key: original[key] for key in back}, rel=1e-3)


def test_the_node_meter_comes_back_for_node_scope():
    export(superchip_and_node_meter(), "trace-v1")
    imported()
    assert joules(hpcenergy.load("back.h5").summary(scope="node")) == pytest.approx(9000)


@pytest.mark.parametrize("make", [wrapping, estimated, two_nodes])
def test_a_reader_that_ignores_the_extra_keys_gets_the_same_total(make):
    export(make(), "trace-v1")
    series = defaultdict(dict)
    for path in Path("job-trace-v1").glob("rank_*/metadata.json"):
        metadata = json.loads(path.read_text())
        del metadata["hpcenergy"]
        path.write_text(json.dumps(metadata))
        for row in table(path.with_name("power_samples.csv")):
            key = metadata["hostname"], row["domain"], row["device_id"]
            series[key][int(row["timestamp_ns"])] = float(row["power_watts"])
    trapezoids = sum(
        np.diff([*one]) @ np.convolve([*one.values()], [0.5, 0.5], "valid") for one in series.values()
    )
    original, back = make().summary(), imported()
    assert trapezoids / 1e9 == pytest.approx(joules(original))
    assert (joules(back), calls(back)) == (pytest.approx(joules(original)), calls(original))


@pytest.mark.parametrize("extra", [None, 3, {"version": 2}, {"version": 1, "marks": 1}])
def test_damaged_extra_keys_are_refused_in_one_line(extra, capsys):
    export(two_nodes(), "trace-v1")
    Path("job-trace-v1/rank_1/metadata.json").write_text(json.dumps({"hostname": "n1", "hpcenergy": extra}))
    capsys.readouterr()
    assert run(["import", "job-trace-v1"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "rank_1/metadata.json" in line


def test_perfetto_nests_regions_by_rank_and_lane():
    slices, counters = perfetto(two_nodes())
    assert {("rank 4 on n2", "lane 0", *call) for call in NESTED} <= set(slices)
    assert ("rank 2 on n1", "lane 1", "log", 1, 4) in slices
    assert len(slices) == 6 + sum(calls(two_nodes().summary()).values())
    assert "GPU n1b power, nvml, not counted (W)" in counters


def test_perfetto_marks_the_time_of_binned_calls():
    slices, _ = perfetto(binned())
    assert ("rank 0 on n1", "lane 0, not traced", "calls kept only as totals", 2, 6) in slices
    assert {("solve", 1, 9), ("solve/update", 6, 7)} <= {one[2:] for one in slices}


def test_perfetto_has_power_and_telemetry_and_names_estimates():
    seconds = np.arange(-1.0, 11)
    card = wavy(clock=(seconds, np.where(seconds == 4, np.nan, 1980)), pcie_rx=(seconds, 5e6))
    job = one_rank(10, card, estimate(40, 90, 200, 10))
    _, counters = perfetto(job)
    assert {value for _, value in counters["CPU package cpu0 estimated power, estimate (W)"]} == {90}
    assert {value for _, value in counters["GPU a clock (MHz)"]} == {1980}
    assert counters["GPU a pcie rx (MB/s)"][0] == (0, 5)
    times, watts = np.array(counters["GPU a power, nvml (W)"]).T
    assert np.diff(times) @ watts[:-1] == pytest.approx(joules(job.summary(), "gpu"))


def test_csv_has_the_calls_the_readings_and_power_that_sums_to_the_total():
    export(two_nodes(), "csv")
    summary = two_nodes().summary()
    assert len(table("job-csv/calls.csv")) == sum(calls(summary).values())
    readings = sum(len(trace.values) for trace in hpcenergy.load("job.h5").traces().values())
    assert len(table("job-csv/samples.csv")) == readings
    counted = [row for row in table("job-csv/power.csv") if row["counted"] == "True"]
    total = sum(float(r["watts"]) * (float(r["end_seconds"]) - float(r["begin_seconds"])) for r in counted)
    assert total == pytest.approx(joules(summary))


def test_csv_accounts_for_binned_calls():
    export(binned(), "csv")
    in_bins = sum(int(row["calls"]) for row in table("job-csv/binned_calls.csv"))
    assert len(table("job-csv/calls.csv")) + in_bins == sum(calls(binned().summary()).values())


@pytest.mark.parametrize(
    ("format", "file", "column"), [("csv", "calls.csv", "path"), ("trace-v1", "rank_0/events.csv", "name")]
)
def test_names_stay_text_in_a_spreadsheet(format, file, column):
    export(odd_names_and_kinds(), format)
    cells = [row[column] for row in table(f"job-{format}/{file}")]
    assert cells[0] == "'=1+1"
    assert all(cell.isprintable() for cell in cells)


def test_an_earlier_export_moves_aside():
    without_regions().write("job.h5")
    for format in ["perfetto", "csv", "trace-v1"] * 2:
        export(None, format)
    moved = {"job-perfetto.1.json", "job-csv.1", "job-trace-v1.1"}
    assert set(os.listdir()) == {"job.h5", *moved, *(name.replace(".1", "") for name in moved)}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent.h5", "absent.h5"),
        ("job.h5 --format xml", "xml"),
        ("job.h5 -o job.h5", "the job itself"),
        ("job.h5 -o mine", "not a regular file"),
        ("job.h5 --format csv -o mine", "in use"),
        ("job.h5 --format csv -o .", "in use"),
        ("job.h5 --format csv -o no/such", "cannot write"),
        ("job.h5 --format trace-v1", "no power readings"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(words, cause, capsys):
    one_rank(10, calls=NESTED).write("job.h5")
    os.makedirs("mine/thesis")
    assert run(["export", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert sorted(os.listdir()) == ["job.h5", "mine"]


def perfetto_events(*words):
    assert run(["export", "job.h5", *words]) == 0
    return json.loads(Path("job-perfetto.json").read_text())["traceEvents"]


def test_a_large_trace_keeps_its_longest_calls_and_its_energy(monkeypatch, capsys):
    steps = [
        (f"solve/{'long' if n % 100 == 0 else 'short'}", 1 + n / 200, 1.001 + n / 200 + (n % 100 == 0) / 500)
        for n in range(1500)
    ]
    one_rank(10, wavy(), calls=[("solve", 0.5, 9), *steps]).write("job.h5")
    monkeypatch.setattr("hpcenergy.render.export.perfetto.MOST_EVENTS", 200)
    events = perfetto_events()
    assert "--from and --to" in capsys.readouterr().err
    names = [event.get("name") for event in events if event["ph"] == "B"]
    assert (names.count("solve"), names.count("long"), len(events) < 220) == (1, 15, True)
    times, watts = zip(*((e["ts"] / 1e6, e["args"]["(W)"]) for e in events if e["ph"] == "C"), strict=True)
    assert np.diff(times) @ watts[:-1] == pytest.approx(joules(hpcenergy.load("job.h5").summary()), rel=1e-5)
    assert sum(event.get("name") == "short" for event in perfetto_events("--all")) == 1485


def test_a_trace_of_a_time_range_has_only_that_range():
    one_rank(10, wavy(), calls=NESTED).write("job.h5")
    events = [event for event in perfetto_events("--from", "4", "--to", "-4.5s") if "ts" in event]
    assert [extreme(event["ts"] for event in events) / 1e6 for extreme in (min, max)] == pytest.approx(
        [4, 5.5], abs=1e-3
    )
    assert [event["name"] for event in events if event["ph"] == "B"] == ["rank 0", "solve", "flux"]


@pytest.mark.parametrize(
    "words",
    [["--from", "11"], ["--from", "5", "--to", "2"], ["--to", "soon"], ["--to", "1", "--format", "csv"]],
)
def test_a_range_that_cannot_be_exported_gets_one_line(capsys, words):
    one_rank(10, wavy()).write("job.h5")
    assert (run(["export", "job.h5", *words]), capsys.readouterr().err.count("\n")) == (2, 1)
