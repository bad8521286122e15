from itertools import pairwise
from types import SimpleNamespace

import pytest

from hpcenergy.sensors import cray
from support.machines import MI300A, FakeNode, counter_watts, probe_node, sensors_of

ACCELERATORS = {f"accel{n}": 400 for n in range(4)}


def covers(node):
    return {name: " ".join(sensor.covers) for name, sensor in sensors_of(probe_node(cray, node)).items()}


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only in sleep, and moves the counters of ``clock.node`` if there is one."""
    clock = SimpleNamespace(seconds=0.0, node=None)

    def sleep(seconds):
        clock.seconds += seconds
        if clock.node:
            clock.node.set_elapsed(clock.seconds)

    clock.sleep, clock.monotonic = sleep, lambda: 100 + clock.seconds
    clock.monotonic_ns = lambda: round(clock.monotonic() * 1e9)
    monkeypatch.setattr(cray, "time", clock)
    return clock


def counters(readings):
    return [reading for reading in readings if reading.quantity == "energy"]


def poll(reader, clock, times):
    readings = []
    for _ in range(times):
        readings += counters(reader.read(False))
        clock.sleep(0.053)
    return readings


def test_the_node_covers_every_part_and_the_rest(tmp_path):
    node = FakeNode(tmp_path).cpus().cray(node=2000, cpu=100, memory=80, **ACCELERATORS)
    assert counter_watts(cray, node) == {"node": 2000, "cpus": 100, "ram": 80, **ACCELERATORS}
    assert covers(node)["node"] == "cpu:0 ram:0 accel:0 accel:1 accel:2 accel:3 rest"
    sensors = sensors_of(probe_node(cray, node))
    assert (sensors["accel2"].domain, sensors["accel2"].covers) == ("gpu", ["accel:2"])
    assert sensors["accel2"].details == sensors["node"].details == {"accelerators": 4}


@pytest.mark.parametrize("some_sockets", [{}, {"cpu0": 50}])
def test_one_cpu_counter_covers_all_sockets(tmp_path, some_sockets):
    node = FakeNode(tmp_path).cpus(sockets=2).cray(cpu=100, memory=80, **some_sockets)
    assert covers(node) == {"cpus": "cpu:0 cpu:1", "ram": "ram:0 ram:1"}


def test_each_grace_includes_its_memory_and_their_sum_is_left_out(tmp_path):
    node = FakeNode(tmp_path).cpus(sockets=2, model="Grace").cray(cpu=200, cpu0=100, cpu1=100, accel0=400)
    assert covers(node) == {"cpu0": "cpu:0 ram:0", "cpu1": "cpu:1 ram:1", "accel0": "accel:0"}


def test_an_mi300a_is_one_sensor_for_cpu_memory_and_gpu(tmp_path):
    node = FakeNode(tmp_path).cpus(sockets=4, model=MI300A).cray(cpu=90, memory=10, **ACCELERATORS)
    assert covers(node) == {f"accel{n}": f"cpu:{n} ram:{n} accel:{n}" for n in range(4)}
    assert {sensor.domain for sensor in sensors_of(probe_node(cray, node)).values()} == {"combined"}


def test_power_is_read_beside_a_counter_and_in_place_of_one(tmp_path):
    node = FakeNode(tmp_path).cpus().cray(node=300).cray(accel=200, counters=False, stamps=False)
    (reader,) = probe_node(cray, node).readers
    assert [(r.quantity, r.value) for r in reader.read(False)] == [
        ("energy", 1000),
        ("power_instant", 300),
        ("power_instant", 200),
    ]


def test_unreadable_counters_are_a_problem(tmp_path):
    found = probe_node(cray, FakeNode(tmp_path).write("cray/pm_counters/energy", None))
    assert (found.readers, len(found.problems)) == ([], 1)


@pytest.mark.parametrize(("stamps", "tolerance_seconds"), [(True, 0.01), (False, 0.03)])
def test_each_update_is_recorded_once_at_the_time_it_came(tmp_path, clock, stamps, tolerance_seconds):
    clock.node = FakeNode(tmp_path).cpus().cray(node=500, stamps=stamps)
    (reader,) = probe_node(cray, clock.node).readers
    readings = poll(reader, clock, 60)
    assert {b.value - a.value for a, b in pairwise(readings)} == {50}
    for reading in readings[-10:]:
        assert reading.time_ns / 1e9 - 100 == pytest.approx(
            (reading.value - 1000) / 500, abs=tolerance_seconds
        )


def test_an_update_in_the_middle_of_a_read_does_not_mix_two_sets(tmp_path, monkeypatch):
    node = FakeNode(tmp_path).cpus().cray(node=500, cpu=100)
    (reader,) = probe_node(cray, node).readers
    read_text = cray.read_text
    monkeypatch.setattr(cray, "read_text", lambda path: node.set_elapsed(1.0) or read_text(path))
    assert [reading.value for reading in counters(reader.read(False))] == [1500, 1100]


def test_the_last_read_waits_for_an_update_that_covers_the_end(tmp_path, clock):
    clock.node = FakeNode(tmp_path).cpus().cray(node=500)
    (reader,) = probe_node(cray, clock.node).readers
    poll(reader, clock, 5)
    end_ns = clock.monotonic_ns()
    assert reader.read(True)[-1].time_ns > end_ns


def test_stuck_counters_are_still_recorded_and_do_not_hold_up_the_end(tmp_path, clock):
    (reader,) = probe_node(cray, FakeNode(tmp_path).cpus().cray(node=500)).readers
    assert [reading.value for reading in poll(reader, clock, 25)] == [1000] * 3
    reader.read(True)
    assert clock.seconds < 25 * 0.053 + 0.2
