"""A sensor is one sensor in every result, however its nodes name it."""

import csv
import json

import numpy as np
import pytest

import hpcenergy
from support.repeats import as_json, command
from support.synthetic import Recording, gpu, joules, ns, sensor, steady

ADDRESSES = [f"0000:c{n}:00.0" for n in range(4)]


@pytest.fixture
def amd_job(tmp_path):
    """Two nodes with four cards each at the same addresses, of which a rank uses one."""
    recording = Recording()
    for number, host in enumerate(["n1", "n2"]):
        cards = [
            sensor(name, "gpu", [f"gpu:{name}"], "amdsmi", [] if n else [0], power=steady(100 + number, 10))
            for n, name in enumerate(ADDRESSES)
        ]
        recording.node([recording.rank(number, 0, 10)], cards, host)
    return recording.write(tmp_path / "job.h5")


def test_cards_at_one_address_on_two_nodes_each_have_a_trace(amd_job):
    job = hpcenergy.load(amd_job)
    watts = {name: trace.values[0] for (name, _, _), trace in job.traces().items()}
    assert watts == {f"n{n + 1}:{address}": 100 + n for n in range(2) for address in ADDRESSES}
    assert [name for name, _, _ in job.traces("n2")] == ADDRESSES


def test_cards_at_one_address_on_two_nodes_each_count_in_a_scaling_table(amd_job, capsys):
    [point] = as_json(capsys, "scaling", amd_job, "--scope", "node")["points"]
    assert point["gpus_counted"] == 8
    assert point["watts_per_gpu"]["value"] == pytest.approx(100.5)


def on_two_hosts(path, second_begin):
    recording = Recording()
    for number, begin in enumerate([0, second_begin]):
        times = np.arange(begin - 0.5, begin + 10.5, 0.02)
        recording.node([recording.rank(number, begin, begin + 10)], [gpu(power=(times, 300))], f"n{number}")
    return recording.write(path)


def in_two_steps(path, second_begin):
    recording = Recording()
    ranks = [recording.rank(0, b, b + 10, facts={"SLURM_STEP_ID": str(b)}) for b in (0, second_begin)]
    return recording.node(ranks, [gpu(users=[0, 1], power=steady(300, second_begin + 10))]).write(path)


@pytest.mark.parametrize(
    ("make", "second_begin", "total"),
    [(on_two_hosts, 0, 3000), (on_two_hosts, 4, 4200), (in_two_steps, 30, 6000)],
)
def test_the_counted_rows_of_an_export_sum_to_the_total(tmp_path, capsys, make, second_begin, total):
    path = make(tmp_path / "job.h5", second_begin)
    summary = hpcenergy.load(path).summary()
    assert joules(summary) == pytest.approx(total)
    assert sum(one["joules"]["value"] for one in summary["sensors"] if one["counted"]) == pytest.approx(total)
    command(capsys, "export", path, "--format", "csv", "-o", tmp_path / "csv")
    with open(tmp_path / "csv/power.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["counted"] == "True"]
    lengths = [float(row["end_seconds"]) - float(row["begin_seconds"]) for row in rows]
    assert np.dot(lengths, [float(row["watts"]) for row in rows]) == pytest.approx(total)


def test_perfetto_marks_where_another_host_counts_a_gpu(tmp_path, capsys):
    command(capsys, "export", on_two_hosts(tmp_path / "job.h5", 4), "-o", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    marks = [
        (e["ts"] / 1e6, *e["args"].values()) for e in events if "(1 where not counted)" in e.get("args", {})
    ]
    assert marks == [(pytest.approx(4), 1), (pytest.approx(10), 0)]


def test_a_gpu_that_two_hosts_report_has_one_trace_with_the_readings_of_both(tmp_path):
    [trace] = hpcenergy.load(on_two_hosts(tmp_path / "job.h5", 4)).traces().values()
    assert trace.time_ns[0] < ns(0) < ns(14) < trace.time_ns[-1]
    assert (np.diff(trace.time_ns) > 0).all()
