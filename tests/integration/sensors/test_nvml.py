"""Each test runs the real pynvml on the test library, in a process and with a clock of its own."""

import json
import math
import os
import signal
import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest

from support import hardware
from support.hardware import FakeGpu, FakeNvml, Fault

# A step sleeps and then reads. The report has the probe's findings and the first GPU's readings.
PROGRAM = """
import ctypes, dataclasses, json, sys, time as real_time
from hpcenergy.sensors import machine
from hpcenergy.sensors.nvidia import nvml, power

class Clock:
    "Time that passes only in sleep, for the reader and the library alike."
    passed_ns, start_ns = 0, int(real_time.time()) * 10**9 + 7_000_000
    of_library = ctypes.c_double.in_dll(ctypes.CDLL("libnvidia-ml.so.1"), "fake_nvml_seconds")
    def monotonic_ns(self): return 10**12 + self.passed_ns
    def time_ns(self): return self.start_ns + self.passed_ns
    def sleep(self, seconds):
        self.passed_ns += round(seconds * 1e9)
        self.of_library.value = self.time_ns() / 1e9

time = nvml.time = power.time = Clock()
time.sleep(0)
found = nvml.probe(machine.Machine())
reads = []
for seconds, last in json.loads(sys.argv[1]):
    time.sleep(seconds)
    reader, begin_ns, series = found.readers[0], time.monotonic_ns(), {}
    for reading in reader.read(last):
        series.setdefault(reading.quantity, []).append(reading[2:])
    reads.append({"begin_ns": begin_ns, "interval": reader.interval_seconds, **series})
json.dump({
    "gpus": found.gpus,
    "reasons": [problem.reason for problem in found.problems],
    "keys": [reader.key for reader in found.readers],
    "sensors": [dataclasses.asdict(s) for reader in found.readers for s in reader.sensors],
    "reads": reads,
}, sys.stdout)
"""
FIRST, LAST, TICK = (0, False), (0.06, True), (1.0, False)
TELEMETRY = {"utilization", "clock", "temperature", "throttle_reasons", "pcie_tx", "pcie_rx"}


def run(library, *steps, timeout=60, **env):
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", PROGRAM, json.dumps(steps)],
        env=os.environ | library.env | env,
        stdout=subprocess.PIPE,
        check=True,
        timeout=timeout,
    )
    return SimpleNamespace(**json.loads(done.stdout))


def series(report, quantity):
    return [point for read in report.reads for point in read.get(quantity, [])]


def values(report, quantity):
    return [value for _, value in series(report, quantity)]


@pytest.fixture
def one_gpu(tmp_path):
    return lambda missing=(), **options: FakeNvml(tmp_path, [FakeGpu(**options)], missing=missing)


def test_each_gpu_has_a_reader_and_a_sensor_named_by_uuid(tmp_path):
    library = FakeNvml(tmp_path, [FakeGpu(), FakeGpu(uuid="GPU-abc", mig=2, limit_watts=400)])
    report = run(library)
    assert report.gpus == [
        [library.uuid(0), "cuda", []],
        ["GPU-abc", "cuda", [library.mig_uuid(1, 0), library.mig_uuid(1, 1)]],
    ]
    assert report.keys == [f"nvml:{library.uuid(0)}", "nvml:GPU-abc"]
    sensor = report.sensors[1]
    assert (sensor["id"], sensor["covers"], sensor["limit_watts"]) == ("GPU-abc", ["gpu:GPU-abc"], 400)
    assert sensor["period_seconds"] == {"power": 0.02, "power_instant": 0.1, "energy": 30}
    details = {"driver": "580.0.test", "pci_bus_id": "00000000:11:00.0", "index": 1, "mig": True}
    assert details.items() <= sensor["details"].items()


def test_a_confined_process_sees_its_own_gpu_as_number_0(tmp_path):
    library = FakeNvml(tmp_path, [FakeGpu(), FakeGpu()])
    (sensor,) = run(library, FAKE_NVML_VISIBLE="1").sensors
    assert (sensor["id"], sensor["details"]["index"]) == (library.uuid(1), 0)


@pytest.mark.parametrize("ignores_last_seen", [False, True])
def test_the_buffer_gives_each_sample_once_from_before_the_first_read(one_gpu, ignores_last_seen):
    report = run(one_gpu(watts=321.5, ignores_last_seen=ignores_last_seen), FIRST, FIRST, (0.1, False), LAST)
    times = [time_ns for time_ns, _ in series(report, "power")]
    assert {later - earlier for earlier, later in pairwise(times)} == {20_000_000}
    assert set(values(report, "power")) == {321.5}
    assert times[0] < report.reads[0]["begin_ns"]
    assert times[-1] >= report.reads[-1]["begin_ns"] + 30_000_000
    assert ["energy" in read for read in report.reads] == [True, False, False, True]
    assert {read["interval"] for read in report.reads} == {1}
    assert not series(report, "power_instant")


def test_a_square_wave_comes_through_with_its_mean(one_gpu):
    watts = values(run(one_gpu(watts=400, low_watts=100, period_seconds=0.2), FIRST), "power")[:100]
    assert (min(watts), max(watts), sum(watts) / 100) == pytest.approx((100, 400, 250), abs=0.1)


def test_a_counter_that_disagrees_is_kept_beside_the_power(one_gpu):
    report = run(one_gpu(watts=65, counter_watts=0), FIRST, (0.2, True))
    assert (set(values(report, "power")), values(report, "energy")) == ({65}, [0, 0])


def test_the_counter_is_read_after_a_gap_in_the_buffer(one_gpu):
    assert "energy" in run(one_gpu(), FIRST, (2.7, False)).reads[1]


def test_without_a_buffer_power_is_polled_and_the_counter_read_every_second(one_gpu):
    report = run(one_gpu(buffer=False), FIRST, TICK, LAST)
    assert report.sensors[0]["period_seconds"] == {"power_instant": 0.1, "energy": 1}
    assert all(read["interval"] == 0.1 and "energy" in read for read in report.reads)
    assert set(values(report, "power_instant")) == {200}
    (begin_ns, begin), *_, (end_ns, end) = series(report, "energy")
    assert (end - begin) / (end_ns - begin_ns) * 1e9 == pytest.approx(200, rel=0.25)


@pytest.mark.parametrize(
    ("name", "architecture", "quantity"),
    [
        ("NVIDIA H100", 9, "power_average"),
        ("NVIDIA RTX A1000", 7, "power_average"),
        ("NVIDIA Future", 0xFFFFFFFF, "power_average"),
        ("NVIDIA A100-SXM4-40GB", 7, "power_instant"),
        ("Tesla V100", 5, "power_instant"),
    ],
)
def test_the_plain_power_call_is_labelled_by_what_the_gpu_does(one_gpu, name, architecture, quantity):
    faults = [
        Fault("nvmlDeviceGetSamples", hardware.NOT_SUPPORTED),
        Fault("nvmlDeviceGetTotalEnergy", hardware.GPU_IS_LOST),
    ]
    report = run(one_gpu(name=name, architecture=architecture, instant=False, faults=faults), FIRST)
    assert values(report, quantity) == [200]
    assert report.sensors[0]["period_seconds"] == {quantity: 0.1}
    assert report.sensors[0]["average_seconds"] == (quantity == "power_average")


def test_a_buffer_that_stops_gives_way_to_polling(one_gpu):
    report = run(one_gpu(faults=[Fault("nvmlDeviceGetSamples", after_seconds=0.9)]), FIRST, TICK, LAST)
    assert report.reads[1]["interval"] == 0.1
    assert {"power_instant", "energy"} <= report.reads[1].keys() & report.reads[2].keys()


def test_an_empty_buffer_is_used_once_it_fills(one_gpu):
    fault = Fault("nvmlDeviceGetSamples", hardware.NOT_FOUND, until_seconds=0.9)
    empty, filled = run(one_gpu(faults=[fault]), FIRST, TICK).reads
    assert (empty["interval"], "power_instant" in empty) == (0.1, True)
    assert (filled["interval"], "power" in filled, "power_instant" in filled) == (1, True, False)


def test_telemetry_is_read_once_a_second_and_at_the_end(one_gpu):
    report = run(one_gpu(utilization=77, throttle_reasons=4, pids=[11, 12]), FIRST, FIRST, TICK, LAST)
    assert [read.keys() >= TELEMETRY for read in report.reads] == [True, False, True, True]
    expected = {"utilization": 77, "clock": 1980, "temperature": 55, "throttle_reasons": 4, "processes": 2}
    assert {quantity: values(report, quantity)[0] for quantity in expected} == expected
    assert values(report, "pid") == [11, 12] * 3


def test_pcie_bytes_are_right_across_a_wrap(one_gpu):
    (begin_ns, first), *rest = series(
        run(one_gpu(pcie_bytes_per_second=2e9), FIRST, TICK, TICK, TICK), "pcie_rx"
    )
    assert first == 0
    assert sum(moved for _, moved in rest) / (rest[-1][0] - begin_ns) == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(("utilization", "rates"), [(65, [8.6e9]), (0, []), (100, [])])
def test_pcie_is_spot_checked_only_on_a_partly_used_gpu(one_gpu, utilization, rates):
    report = run(one_gpu(pcie_bytes_per_second=8.6e9, utilization=utilization), FIRST, TICK, LAST)
    assert values(report, "pcie_rx_rate") == rates


def test_only_living_programs_in_the_pid_file_hold_the_gpu(one_gpu, tmp_path):
    (tmp_path / "pids").write_text(f"{os.getpid()}\n99999999\n")
    assert values(run(one_gpu(pid_file=tmp_path / "pids"), FIRST), "pid") == [os.getpid()]


def test_an_idle_gpu_has_zero_processes(one_gpu):
    assert values(run(one_gpu(pids=[]), FIRST), "processes") == [0]


def test_unsupported_quantities_give_no_readings(one_gpu):
    (read,) = run(one_gpu(utilization=None, pcie_bytes_per_second=None, counter=False), FIRST).reads
    assert not read.keys() & {"utilization", "pcie_tx", "pcie_rx", "processes", "pid", "energy"}


def test_a_library_that_lacks_functions_still_gives_power(one_gpu):
    names = "Samples FieldValues Architecture MigMode Name PciInfo_v3 Temperature CurrentClocksEventReasons"
    report = run(one_gpu(missing=[f"nvmlDeviceGet{name}" for name in names.split()]), FIRST, LAST)
    assert set(values(report, "power_average")) == {200}
    assert values(report, "throttle_reasons")
    assert not values(report, "temperature")


def test_a_gpu_that_is_lost_reads_as_nan(one_gpu):
    report = run(one_gpu(pids=[1], faults=[Fault("*", hardware.GPU_IS_LOST, 0.9)]), FIRST, (1.0, True))
    for quantity in {"power_instant", "energy", "processes"} | TELEMETRY:
        assert math.isnan(values(report, quantity)[-1])


def test_a_gpu_with_no_power_sensor_is_listed_with_a_problem(one_gpu):
    report = run(one_gpu(buffer=False, counter=False, instant=False, plain_power=False), FIRST, LAST)
    assert len(report.gpus) == 1
    assert report.reasons == ["NVML gives no power or energy for GPU 0 (NVIDIA H100 80GB HBM3)"]


def test_a_forbidden_gpu_is_skipped_and_a_broken_one_reported(tmp_path):
    gpus = [FakeGpu(faults=[Fault("*", code)]) for code in (hardware.NO_PERMISSION, hardware.GPU_IS_LOST)]
    library = FakeNvml(tmp_path, [*gpus, FakeGpu()])
    report = run(library)
    assert report.keys == [f"nvml:{library.uuid(2)}"]
    assert report.reasons == ["NVML cannot open GPU 1: GPU is lost"]


@pytest.mark.parametrize(
    ("code", "reasons"),
    [(hardware.DRIVER_NOT_LOADED, []), (4, ["NVML did not start: Insufficient Permissions"])],
)
def test_a_failed_start_is_a_problem_unless_there_is_no_driver(tmp_path, code, reasons):
    report = run(FakeNvml(tmp_path, faults=[Fault("nvmlInit", code)]))
    assert (report.gpus, report.reasons) == ([], reasons)


def test_the_test_library_can_crash(one_gpu):
    with pytest.raises(subprocess.CalledProcessError) as caught:
        run(one_gpu(faults=[Fault("nvmlDeviceGetSamples", hardware.SEGFAULT)]))
    assert caught.value.returncode == -signal.SIGSEGV


def test_the_test_library_can_hang(one_gpu):
    with pytest.raises(subprocess.TimeoutExpired):
        run(one_gpu(faults=[Fault("nvmlDeviceGetSamples", hardware.HANG)]), timeout=1)


@pytest.mark.parametrize(("rate", "counts"), [(1e6, [0, 1]), (2e9, [1, 1])])
def test_quiet_pcie_counters_are_read_seldom_but_always_at_the_end(one_gpu, rate, counts):
    # Each last read is a round of telemetry, without the wait of a tick.
    *_, usual, last = run(one_gpu(pcie_bytes_per_second=rate), FIRST, *[LAST] * 8, TICK, LAST).reads
    assert [len(read.get("pcie_rx", [])) for read in (usual, last)] == counts
