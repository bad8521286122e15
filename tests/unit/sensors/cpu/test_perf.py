import errno
import os
import time
from types import SimpleNamespace

import pytest

from hpcenergy.sensors.cpu import perf, powercap
from support.hardware import FakeRapl, packages
from support.machines import XEON, FakeNode, can_open_perf, probe_node, sensors_of, short_id


@pytest.fixture
def opened(monkeypatch):
    """Replaces the system call, and lists the CPUs that it was asked for."""
    cpus = []

    def open_event(pmu_type, config, cpu):
        cpus.append(cpu)
        return os.open(os.devnull, os.O_RDONLY)

    monkeypatch.setattr(perf, "open_event", open_event)
    return cpus


def test_the_real_system_call_counts_in_the_scale_that_sysfs_gives(tmp_path):
    if not can_open_perf():
        pytest.skip("needs leave to open perf events for a whole CPU")
    (reader,) = probe_node(perf, FakeNode(tmp_path).cpus().perf(pkg=100, ram=10, psys=0)).readers
    times, joules = [], []
    for _ in range(2):
        times.append(time.monotonic())
        joules.append({short_id(r.sensor): r.value for r in reader.read(False)})
        times.append(time.monotonic())
        time.sleep(0.05)
    for name, watts in {"cpu0": 100, "ram0": 10, "node": 0}.items():
        gained = joules[1][name] - joules[0][name]
        assert 0.99 * watts * (times[2] - times[1]) <= gained <= 1.01 * watts * (times[3] - times[0])


@pytest.mark.parametrize(("watts", "seldom"), [(0, True), (300, False)])
def test_only_a_counter_that_stays_at_zero_comes_to_be_read_seldom(tmp_path, monkeypatch, watts, seldom):
    if not can_open_perf():
        pytest.skip("needs leave to open perf events for a whole CPU")
    clock = SimpleNamespace(monotonic=lambda: 0.0, monotonic_ns=time.monotonic_ns)
    monkeypatch.setattr(perf, "time", clock)
    (reader,) = probe_node(perf, FakeNode(tmp_path).cpus().perf(psys=watts)).readers
    reader.read(False)
    assert reader.interval_seconds <= 1
    clock.monotonic = lambda: perf._TRIAL_SECONDS + 1
    reader.read(False)
    assert (reader.interval_seconds > 1) == seldom


def test_ids_and_parts_are_those_of_powercap(tmp_path, opened):
    node = FakeNode(tmp_path).cpus(sockets=2).perf(pkg=100, ram=10, cores=50, gpu=5)
    FakeRapl(tmp_path, *packages(100, 10, sockets=2))
    ours, theirs = (sensors_of(probe_node(source, node)) for source in (perf, powercap))
    assert {n: s.covers for n, s in ours.items()} == {n: s.covers for n, s in theirs.items()}
    assert all(sensor.counts_from_open for sensor in ours.values())
    assert opened == [0, 1, 0, 1]


def test_psys_is_one_sensor_for_the_whole_node(tmp_path, opened):
    (sensor,) = sensors_of(probe_node(perf, FakeNode(tmp_path).cpus(sockets=2).perf(psys=300))).values()
    assert (short_id(sensor), sensor.domain) == ("node", "node")
    assert sensor.covers == ["cpu:0", "cpu:1", "ram:0", "ram:1", "rest"]


@pytest.mark.parametrize(("model", "names"), [(XEON, ["cpu0.die0", "cpu0.die1"]), ("AMD EPYC", ["cpu0"])])
def test_only_intels_dies_have_counters_of_their_own(tmp_path, opened, model, names):
    node = FakeNode(tmp_path).cpus(model=model).perf(pkg=100, cpumask="0,4")
    assert list(sensors_of(probe_node(perf, node))) == names


def test_a_failed_read_is_not_a_number(tmp_path, opened):
    (reader,) = probe_node(perf, FakeNode(tmp_path).cpus().perf(pkg=100)).readers
    assert str(reader.read(False)[0].value) == "nan"


@pytest.mark.parametrize(
    ("code", "fix"), [(errno.EACCES, "sudo sysctl kernel.perf_event_paranoid=0"), (errno.ENOSYS, "")]
)
def test_a_refusal_is_one_problem(tmp_path, monkeypatch, code, fix):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(perf, "open_event", refuse)
    found = probe_node(perf, FakeNode(tmp_path).cpus().perf(pkg=100, ram=10))
    assert not found.readers
    assert [(problem.domain, problem.fix) for problem in found.problems] == [("cpu", fix)]
