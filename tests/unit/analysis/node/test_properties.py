"""What holds for any job: energy is conserved, and the order and grouping of the work do not matter."""

import copy
import json
import pickle
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcenergy
from hpcenergy.analysis.node.analyse import analyse_node
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.summary.build import Summarizer, build_summary
from support.jobs import assert_adds_up, regions
from support.synthetic import Recording, cpu, estimate, gpu, one_rank, sensor, visible

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
RESPONSE = {"response": {"power": {"delay_ms": 3.8, "tau_ms": 13.5}}}
scopes = st.sampled_from(["job", "node"])


@st.composite
def calls_between(draw, begin, end, parent="", lane=0):
    """Nested calls of any length, from microseconds to the whole of the time."""
    edges = sorted(draw(st.lists(st.floats(begin, end), max_size=6, unique_by=lambda t: round(t, 5))))
    calls = []
    for start, stop in zip(edges[::2], edges[1::2], strict=False):
        path = parent + draw(st.sampled_from("abc"))
        calls.append((path, start, stop, lane))
        if not parent and stop - start > 1e-4:
            calls += draw(calls_between(start + 1e-5, stop - 1e-5, f"{path}/", lane))
    return calls


@st.composite
def nodes(draw, host):
    """A function that adds a node to a recording. Its GPU may be one that other hosts report too."""
    begin, rng = draw(st.sampled_from([0, 1.5, 8])), np.random.default_rng(draw(st.integers(0, 99)))
    ranks = []
    for _ in range(draw(st.integers(1, 3))):
        start, stop = begin + draw(st.floats(0, 1)), begin + draw(st.floats(1.5, 3))
        lanes = [draw(calls_between(start, stop, lane=lane)) for lane in range(draw(st.integers(1, 2)))]
        ranks.append((start, stop, [call for lane in lanes for call in lane]))
    times = np.arange(begin - 0.2, begin + 3.2, 0.02)
    name = draw(st.sampled_from([f"GPU-{host}", "GPU-shared", "0000:c1:00.0"]))
    users = draw(st.sets(st.integers(0, len(ranks) - 1)))
    details = RESPONSE if draw(st.booleans()) else {}
    read = times[(times < begin + 1) | (times > begin + draw(st.sampled_from([1, 1.4])))]
    sensors = [gpu(name, sorted(users), power=(read, rng.uniform(200, 400, len(read))), details=details)]
    measured = cpu(host=host, energy=(times, np.cumsum(rng.uniform(1, 3, len(times)))))
    sensors.append(measured if draw(st.booleans()) else estimate(20, 50, 90, 12))
    sensors[-1].sensor.id = f"{host}:cpu0"
    if watts := draw(st.sampled_from([0, 100, 900])):
        sensors.append(sensor(f"{host}:node", "node", ["cpu:0", f"gpu:{name}", "rest"], power=(times, watts)))

    def add_to(recording):
        first = sum(len(node.ranks) for node in recording.nodes)
        made = [recording.rank(first + n, *rank, gpus=visible(name)) for n, rank in enumerate(ranks)]
        return recording.node(made, copy.deepcopy(sensors), host)

    return add_to


jobs = st.integers(1, 4).flatmap(lambda count: st.tuples(*(nodes(f"n{n}") for n in range(count))))


def recorded(makers, **job):
    recording = Recording(**job)
    for add_to in makers:
        add_to(recording)
    return recording


def flat(result):
    """Numbers apart from the rest, as sums in another order differ in their last digits."""
    numbers = []
    return json.loads(json.dumps(result), parse_float=lambda text: numbers.append(float(text))), numbers


def assert_same(one, other):
    (shape, numbers), (other_shape, other_numbers) = flat(one), flat(other)
    assert shape == other_shape
    assert numbers == pytest.approx(other_numbers, rel=1e-9, abs=1e-6)


@SEEDED
@given(jobs, scopes)
def test_parts_and_regions_sum_to_the_total(makers, scope):
    summary = recorded(makers).summary(scope)
    assert_adds_up(summary)
    total = summary["energy"]["total"]
    assert total["low"] <= total["value"] <= total["high"]
    for region in summary["regions"]:
        inside = [r for r in summary["regions"] if r["path"][: len(region["path"])] == region["path"]]
        own = sum(r["self_energy"]["total"]["value"] for r in inside)
        assert region["energy"]["total"]["value"] == pytest.approx(own, abs=1e-6)
    if scope == "job":
        counted = [one["joules"]["value"] for one in summary["sensors"] if one["counted"]]
        assert sum(counted) == pytest.approx(total["value"])


@SEEDED
@given(jobs, scopes, st.data())
def test_how_nodes_are_grouped_changes_nothing_and_the_analysis_changes_no_input(makers, scope, data):
    recording = recorded(makers)
    before = pickle.dumps(recording.nodes)
    options, results, counted = (
        Summarizer([recording.job], recording.regions, scope).settings(),
        [],
        NodeResult(),
    )
    for node in recording.nodes:
        results.append(analyse_node(node, replace(options, counted_elsewhere=counted.gpu_spans)))
        counted.merge(results[-1])
    while len(results) > 1:
        at = data.draw(st.integers(0, len(results) - 2))
        group = NodeResult()
        for result in results[at : at + 2]:
            group.merge(result)
        results[at : at + 2] = [group]
    assert_same(build_summary(results[0], options, recording.regions, {}), recording.summary(scope))
    assert pickle.dumps(recording.nodes) == before


@pytest.mark.slow
@settings(SEEDED, max_examples=25)
@given(jobs, jobs, scopes, st.data())
def test_the_order_of_files_changes_nothing(first, second, scope, data):
    options = st.sampled_from([None, "none", "all", "0"])
    with tempfile.TemporaryDirectory() as folder:
        files = [
            recorded(makers, run=name, label=name, gpus=data.draw(options)).write(Path(folder, name))
            for name, makers in (("a", first), ("b", second), ("c", first[-1:]))
        ]
        summary = hpcenergy.load(*files).summary(scope=scope)
        assert hpcenergy.load(*data.draw(st.permutations(files))).summary(scope=scope) == summary
    assert_adds_up(summary)


@pytest.mark.slow
@settings(SEEDED, max_examples=25)
@given(jobs, scopes, st.data())
def test_splitting_the_nodes_among_files_changes_no_energy(makers, scope, data):
    groups = {}
    for add_to in makers:
        groups.setdefault(data.draw(st.sampled_from("xyz")), []).append(add_to)
    with tempfile.TemporaryDirectory() as folder:
        files = [recorded(group, run=name).write(Path(folder, name)) for name, group in groups.items()]
        split = hpcenergy.load(*files).summary(scope=scope)
    whole = recorded(makers).summary(scope)
    assert_same(split["energy"], whole["energy"])
    assert regions(split).keys() == regions(whole).keys()
    for path, region in regions(whole).items():
        assert regions(split)[path]["energy"]["total"]["value"] == pytest.approx(
            region["energy"]["total"]["value"], abs=1e-6
        )


def test_a_node_meter_that_reads_less_than_its_parts_for_a_while_makes_no_energy():
    times = np.arange(-1, 11, 0.02)
    meter = sensor("n1:node", "node", ["gpu:GPU-a", "rest"], power=(times, np.where(times < 3, 100, 900)))
    job = one_rank(10, gpu(power=(times, 300)), meter, calls=[("early", 0, 2), ("late", 4, 10)])
    assert_adds_up(job.summary("node"))
