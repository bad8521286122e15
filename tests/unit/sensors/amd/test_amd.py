import math
import shutil
import sys
import time

import numpy as np
import pytest

from hpcenergy.model.sensor import Gpu
from hpcenergy.sensors import amdgpu, amdsmi
from hpcenergy.sensors.base import PID, Found
from hpcenergy.sensors.machine import Machine
from support import synthetic
from support.amd import Die, FakeAmdSmi, add_amdgpu, mi250x, mi300a
from support.jobs import codes, regions

both_sources = pytest.mark.parametrize("source", [amdsmi, amdgpu], ids=["amdsmi", "amdgpu"])
each_release = pytest.mark.parametrize("release", ["5.7", "6.2", "7.0"])


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Builds a node, with the library unless ``release`` is None."""
    monkeypatch.delenv("ROCM_PATH", raising=False)
    monkeypatch.setattr(amdsmi, "DEFAULT_ROCM", str(tmp_path / "opt"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "python")])

    def make(dies, release="7.0", failing=(), kfd=True):
        add_amdgpu(tmp_path / "sys", dies, kfd=kfd)
        if release:
            FakeAmdSmi(tmp_path / "python", dies, release, failing=failing)
        return Machine(str(tmp_path / "sys"))

    yield make
    sys.modules.pop("amdsmi", None)


def covers(found):
    return {sensor.id: sensor.covers for reader in found.readers for sensor in reader.sensors}


def values(reader):
    return {reading.quantity: reading.value for reading in reader.read(False)}


def confine(dies, *indices):
    for index, die in enumerate(dies):
        die.allowed = index in indices
    return dies


@both_sources
def test_a_node_without_amd_gpus_gives_nothing_and_imports_nothing(node, source):
    assert source.probe(node([])) == Found()
    assert "amdsmi" not in sys.modules


def test_a_missing_library_is_no_problem(node):
    assert amdsmi.probe(node(mi250x(), release=None)) == Found()


def test_rocms_copy_is_used_quietly_when_the_importable_one_is_broken(node, tmp_path, monkeypatch, capsys):
    machine = node(mi250x())
    (tmp_path / "python/amdsmi/__init__.py").write_text("print('no library'); raise KeyError('libamd_smi')")
    [problem] = amdsmi.probe(machine).problems
    assert "libamd_smi" in problem.reason

    FakeAmdSmi(tmp_path / "rocm/share/amd_smi", mi250x())
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    assert len(amdsmi.probe(machine).readers) == 4
    assert capsys.readouterr() == ("", "")


def test_a_library_that_does_not_start_is_a_one_line_problem(node):
    [problem] = amdsmi.probe(node(mi250x(), failing=["amdsmi_init"])).problems
    assert "NOT_SUPPORTED" in problem.reason
    assert "\n" not in problem.reason


@both_sources
def test_an_mi250x_card_is_one_sensor_for_two_gpus(node, source):
    dies = mi250x()
    found = source.probe(node(dies))
    ids = [die.address for die in dies]
    assert covers(found) == {ids[n]: [f"gpu:{ids[n]}", f"gpu:{ids[n + 1]}"] for n in (0, 2, 4, 6)}
    assert found.gpus == [Gpu(die.address, "rocm", [die.uuid]) for die in dies]
    assert not found.problems
    sensor = found.readers[0].sensors[0]
    assert (sensor.domain, sensor.limit_watts, sensor.details["pci_bus_id"]) == ("gpu", 560, ids[0])


def test_hwmon_reads_each_card_once(node):
    readers = amdgpu.probe(node(mi250x([89, 93, 88, 88]))).readers
    assert sum(values(reader)["power_average"] for reader in readers) == pytest.approx(358)


@both_sources
def test_the_primary_die_is_the_one_with_power_wherever_it_sits(node, source):
    first, second = mi250x([90])
    first.address, second.address = second.address, first.address
    assert list(covers(source.probe(node([second, first])))) == [first.address]


def test_a_second_die_whose_files_fail_is_still_part_of_its_card(node, tmp_path):
    machine = node(mi250x([90]))
    for name in ("power1_average", "power1_cap"):
        (tmp_path / "sys/class/hwmon/hwmon1" / name).unlink()
    found = amdgpu.probe(machine)
    assert covers(found) == {"0000:c1:00.0": ["gpu:0000:c1:00.0", "gpu:0000:c6:00.0"]}
    assert not found.problems


@both_sources
def test_a_second_die_alone_in_a_machine_is_a_problem_and_not_zero_watts(node, source):
    found = source.probe(node(mi250x([90])[1:]))
    assert (found.readers, len(found.problems), len(found.gpus)) == ([], 1, 1)


@both_sources
def test_single_die_cards_are_not_paired(node, source):
    assert len(source.probe(node([Die("0000:03:00.0", 40), Die("0000:04:00.0", 45)])).readers) == 2


@pytest.mark.parametrize("kfd", [True, False])
def test_a_rank_confined_to_an_odd_die_gets_its_card_from_hwmon(node, kfd):
    machine = node(confine(mi250x(), 3), kfd=kfd)
    fallback, library = amdgpu.probe(machine), amdsmi.probe(machine)
    assert covers(fallback) == {"0000:c9:00.0": ["gpu:0000:c9:00.0", "gpu:0000:ce:00.0"]}
    assert [gpu.id for gpu in fallback.gpus] == ["0000:ce:00.0"]
    assert library == Found(gpus=fallback.gpus)


def test_half_a_card_says_nothing_of_who_uses_it(node):
    [reader] = amdsmi.probe(node(confine(mi250x(pids=[]), 0))).readers
    assert set(values(reader)) == {"energy", "power_average", "clock", "temperature"}


@pytest.mark.parametrize("kfd", [True, False])
def test_gpus_come_in_the_compute_drivers_order_or_else_the_buss(node, kfd):
    dies = [Die(f"0000:{bus:02x}:00.0", 40) for bus in range(12, 0, -1)]
    gpus = [Gpu(die.address, "rocm", [die.uuid]) for die in dies]
    assert amdgpu.probe(node(dies, kfd=kfd)).gpus == (gpus if kfd else gpus[::-1])


@both_sources
@pytest.mark.parametrize(("mode", "partitions"), [("SPX", 1), ("TPX", 3), ("CPX", 6)])
def test_an_mi300a_package_is_one_combined_sensor_in_any_mode(node, source, mode, partitions):
    dies = mi300a(mode=mode)
    found = source.probe(node(dies))
    assert covers(found) == {
        f"000{n}:02:00.0": [f"cpu:{n}", f"ram:{n}", *(f"gpu:000{n}:02:00.{p}" for p in range(partitions))]
        for n in range(4)
    }
    assert {reader.sensors[0].domain for reader in found.readers} == {"combined"}
    assert [gpu.id for gpu in found.gpus] == [die.address for die in dies]


def test_an_mi300a_covers_the_socket_of_its_own_cpus(node):
    dies = mi300a([400, 400])
    dies[0].socket, dies[1].socket = 1, 0
    assert [parts[0] for parts in covers(amdgpu.probe(node(dies))).values()] == ["cpu:1", "cpu:0"]


def test_mi300as_of_unknown_locality_cover_a_socket_each(node):
    dies = mi300a([400, 400])
    dies[1].socket = 0
    assert [parts[0] for parts in covers(amdgpu.probe(node(dies))).values()] == ["cpu:0", "cpu:1"]


def test_a_job_with_no_gpu_still_gets_the_apus_that_it_runs_on(node):
    found = amdgpu.probe(node(confine(mi300a([400, 410]))))
    assert [values(reader) for reader in found.readers] == [{"power_instant": 400}, {"power_instant": 410}]
    assert not found.gpus


def test_a_consumer_apu_covers_its_cpu_but_not_the_memory(node):
    machine = node([Die("0000:c4:00.0", 15, "0x15bf", socket=0, consumer_apu=True)])
    assert covers(amdgpu.probe(machine)) == {"0000:c4:00.0": ["cpu:0", "gpu:0000:c4:00.0"]}
    assert not amdsmi.probe(machine).readers


def test_a_gpu_without_hwmon_is_listed_with_a_problem(node, tmp_path):
    machine = node([Die("0000:03:00.0", 40)])
    shutil.rmtree(tmp_path / "sys/class/hwmon")
    found = amdgpu.probe(machine)
    assert (found.readers, len(found.problems), len(found.gpus)) == ([], 1, 1)


@each_release
def test_the_counter_is_read_in_joules(node, monkeypatch, release):
    [reader] = amdsmi.probe(node(mi250x([90]), release)).readers
    assert reader.sensors[0].period_seconds == {"energy": 0.05, "power_average": 1}
    now = time.time()
    joules = []
    for seconds in (now, now + 10):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: seconds)
        joules.append(values(reader)["energy"])
    assert joules[1] - joules[0] == pytest.approx(900)


def test_between_two_seconds_only_the_counter_is_read(node, monkeypatch):
    [reader] = amdsmi.probe(node(mi300a([400]))).readers
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    assert values(reader)["power_instant"] == 400
    assert (list(values(reader)), reader.interval_seconds) == (["energy"], 0.05)


def slow_card(found, seconds, begin, end, shape):
    """Summarize an MI200 that goes from 90 to 300 W in one region, and whose average takes 4 s to rise."""
    [sensor] = found.readers[0].sensors

    def risen(since):
        since = (since - 0.19).clip(0)
        return (since / 5).clip(max=1) if shape == "mean" else 1 - np.exp(-since / 1.8)

    traces = {}
    for quantity, period in sensor.period_seconds.items():
        times = np.append(np.arange(0, seconds, period), seconds)
        joules = 90 * times + 210 * (times.clip(begin, end) - begin)
        watts = 90 + 210 * (risen(times - begin) - risen(times - end))
        traces[quantity] = times, joules if quantity == "energy" else watts
    record = synthetic.gpu(average_seconds=sensor.average_seconds, limit_watts=sensor.limit_watts, **traces)
    return synthetic.one_rank(seconds, record, calls=[("solve", begin, end)]).summary()


@both_sources
@pytest.mark.parametrize("shape", ["mean", "exponential"])
@pytest.mark.parametrize(("seconds", "begin", "end"), [(1, 0, 1), (8, 0, 8), (20, 5, 7), (30, 10, 20)])
def test_the_ranges_hold_an_mi200_s_slow_average(node, source, shape, seconds, begin, end):
    summary = slow_card(source.probe(node(mi250x([90]))), seconds, begin, end, shape)
    assert synthetic.covers(regions(summary)["solve"]["energy"]["gpu"], 300 * (end - begin))
    assert synthetic.covers(summary["energy"]["gpu"], 90 * seconds + 210 * (end - begin))
    assert (summary["energy"]["gpu"]["basis"] == "measured") == (source is amdsmi)
    assert "sensors_disagree" not in codes(summary)


@each_release
def test_telemetry_spans_both_dies(node, release):
    first, second = dies = mi250x([90])
    first.pids, first.utilization, second.pids, second.utilization = [7], 100, [7, 8], 0
    [reader] = amdsmi.probe(node(dies, release)).readers
    assert sorted((r.quantity, r.value) for r in reader.read(False) if r.quantity != "energy") == [
        ("clock", 1700),
        (PID, 7),
        (PID, 8),
        ("power_average", 90),
        ("processes", 2),
        ("temperature", 55),
        ("utilization", 50),
    ]


@pytest.mark.parametrize("release", ["6.2", "7.0"])
@pytest.mark.parametrize(("make", "quantity"), [(mi250x, "power_average"), (mi300a, "power_instant")])
def test_power_stands_in_for_a_missing_counter(node, release, make, quantity):
    [reader] = amdsmi.probe(node(make([90], counter=False), release)).readers
    assert reader.sensors[0].period_seconds == {quantity: 0.1}
    assert values(reader)[quantity] == 90


@each_release
def test_what_the_hardware_lacks_is_never_a_reading(node, release):
    [reader] = amdsmi.probe(node(mi250x([90], utilization=None), release)).readers
    assert set(values(reader)) == {"energy", "power_average", "clock", "temperature"}


def test_all_bits_set_is_not_a_power(node):
    found = amdsmi.probe(node(mi300a([400], counter=False), "5.7"))
    assert (found.readers, len(found.problems)) == ([], 1)


def test_a_failed_read_is_not_a_number(node):
    [reader] = amdsmi.probe(node(mi250x([90], pids=[]))).readers
    sys.modules["amdsmi"].failing |= {"amdsmi_get_energy_count", "amdsmi_get_gpu_process_list"}
    readings = values(reader)
    assert math.isnan(readings["energy"])
    assert math.isnan(readings["processes"])
