import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hpcenergy.model.sensor import Gpu
from hpcenergy.sensors.variorum import child as child_script
from hpcenergy.sensors.variorum import process
from hpcenergy.sensors.variorum import source as variorum
from support.hardware import FakeGpu, FakeNvml
from support.variorum import FakeVariorum

HOST = os.uname().nodename
SAMPLER = """
import json, sys
from hpcenergy.sensors import machine
from hpcenergy.sensors.variorum import source as variorum
found = variorum.probe(machine.Machine())
print(json.dumps([len(found.readers), found.problems, "subprocess" in sys.modules]), flush=True)
for line in sys.stdin:
    found.readers[0].read(True)
"""


@pytest.fixture
def probe(make_machine, monkeypatch):
    readers = []

    def run(library, **machine):
        monkeypatch.setenv("LD_LIBRARY_PATH", library.env["LD_LIBRARY_PATH"])
        found = variorum.probe(make_machine(options={"variorum_library": str(library.path)}, **machine))
        readers.extend(found.readers)
        return found

    yield run
    for reader in readers:
        reader.close()


def sensors(found):
    return {sensor.id.removeprefix(f"{HOST}:"): sensor for r in found.readers for sensor in r.sensors}


def watts(found):
    return {r.sensor.id.removeprefix(f"{HOST}:"): r.value for each in found.readers for r in each.read(False)}


def reasons(found):
    return [problem.reason for problem in found.problems]


def next_value(reader):
    while not (readings := reader.read(False)):
        time.sleep(0.01)
    return readings[0].value


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start_sampler(env, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", SAMPLER]
    return subprocess.Popen(command, env=os.environ | env, text=True, **pipes, **options)


def test_without_the_library_nothing_is_said_or_started():
    if variorum._on_loader_path():
        pytest.skip("Variorum is installed")
    assert start_sampler({}).communicate() == ("[0, [], false]\n", "")


@pytest.mark.parametrize("version", ["0.7", "0.8"])
def test_intel_gives_means_by_socket_and_no_node(tmp_path, probe, version):
    found = probe(FakeVariorum(tmp_path, version, sockets=2), sockets=2)
    assert watts(found) == {"cpu0": 100, "cpu1": 100, "ram0": 10, "ram1": 10}
    (reader,) = found.readers
    ram = sensors(found)["ram1"]
    assert (ram.id, ram.domain, ram.source, ram.covers) == (f"{HOST}:ram1", "ram", "variorum", ["ram:1"])
    assert ram.period_seconds == {"power_average": reader.interval_seconds}
    assert ram.average_seconds == reader.interval_seconds


@pytest.mark.parametrize("version", ["0.7", "0.8"])
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("amd", {"cpu0": 100}), ("neoverse", {"cpu0": 100}), ("juno", {"cpu0": 100, "accel0": 2})],
)
def test_other_processors_give_their_whole_package_and_nothing_unsupported(
    tmp_path, probe, version, cpu, expected
):
    found = probe(FakeVariorum(tmp_path, version, cpu=cpu))
    assert watts(found) == expected
    assert list(sensors(found)["cpu0"].period_seconds) == ["power_instant"]


@pytest.mark.parametrize("version", ["0.7", "0.8"])
def test_a_power9_has_a_node_meter_that_covers_everything(tmp_path, probe, version):
    nvml = FakeNvml(tmp_path / "nvml", [FakeGpu()] * 4)
    library = FakeVariorum(tmp_path, version, cpu="power9", sockets=2, nvml=nvml)
    files = {"sys/devices/system/cpu/cpu1/topology/physical_package_id": "8\n"}
    found = probe(library, sockets=2, cores=1, files=files)
    uuids = [nvml.uuid(i) for i in range(4)]
    gpus = dict.fromkeys(uuids if version == "0.8" else [], 200)
    assert watts(found) == {"cpu0": 100, "cpu1": 100, "ram0": 10, "ram1": 10, "node": 900} | gpus
    node = sensors(found)["node"]
    assert node.domain == "node"
    assert node.covers == ["cpu:0", "cpu:1", "ram:0", "ram:1", *(f"gpu:{uuid}" for uuid in uuids), "rest"]


def test_nvidia_gpus_are_known_as_nvml_knows_them(tmp_path, probe):
    nvml = FakeNvml(tmp_path / "nvml", [FakeGpu(300, mig=1), FakeGpu(150, architecture=5)])
    found = probe(FakeVariorum(tmp_path, cpu=None, sockets=2, nvml=nvml))
    assert watts(found) == {nvml.uuid(0): 300, nvml.uuid(1): 150}
    assert found.gpus == [Gpu(nvml.uuid(0), "cuda", [nvml.mig_uuid(0)]), Gpu(nvml.uuid(1), "cuda", [])]
    hopper, volta = sensors(found).values()
    assert (hopper.covers, hopper.limit_watts) == ([f"gpu:{nvml.uuid(0)}"], 700)
    assert (list(hopper.period_seconds), hopper.average_seconds) == (["power_average"], 1)
    assert (list(volta.period_seconds), volta.average_seconds) == (["power_instant"], 0)


def test_gpus_that_variorum_drops_or_cannot_read_are_reported(tmp_path, probe):
    nvml = FakeNvml(tmp_path / "nvml", [FakeGpu(plain_power=False), FakeGpu(), FakeGpu()])
    found = probe(FakeVariorum(tmp_path, cpu=None, sockets=2, nvml=nvml))
    assert list(sensors(found)) == [nvml.uuid(1)]
    assert reasons(found) == ["Variorum gives the power of 1 of 3 NVIDIA GPUs"]
    assert len(found.gpus) == 3


def test_other_gpus_are_known_by_number(tmp_path, probe):
    found = probe(FakeVariorum(tmp_path, cpu=None, gpu="amd_gpu", gpus=[400, 500]))
    assert watts(found) == {"accel0": 400, "accel1": 500}
    second = sensors(found)["accel1"]
    assert (second.id, second.covers, second.details["accelerators"]) == (f"{HOST}:accel1", ["accel:1"], 2)


def test_confined_samplers_share_only_the_key_of_the_host(tmp_path, probe, monkeypatch):
    nvml = FakeNvml(tmp_path / "nvml", [FakeGpu(300), FakeGpu(150)])
    library = FakeVariorum(tmp_path, nvml=nvml)
    keys = []
    for index, gpu in enumerate(nvml.gpus):
        monkeypatch.setenv("FAKE_NVML_VISIBLE", str(index))
        found = probe(library)
        assert watts(found) == {"cpu0": 100, "ram0": 10, nvml.uuid(index): gpu.watts}
        keys.append({reader.key for reader in found.readers})
    assert keys[0] & keys[1] == {"variorum"}


def test_readers_share_each_call_and_the_child_goes_with_the_last(tmp_path, probe):
    library = FakeVariorum(tmp_path, gpu="amd_gpu", gpus=[400])
    host, gpu = probe(library).readers
    end_ns = time.monotonic_ns()
    times = sorted({reading.time_ns for reading in host.read(True)})
    assert times[-1] > end_ns
    assert [reading.time_ns for reading in gpu.read(False)][: len(times)] == times
    (pid,) = library.pids()
    host.close()
    assert gpu.read(True)[-1].value == 400
    gpu.close()
    assert not alive(pid)
    assert gpu.read(True) == []


def test_each_string_is_freed(tmp_path):
    library = FakeVariorum(tmp_path, cpu="amd")
    child = process.Child(str(library.path))
    for _ in range(100):
        child.sample()
    child.stop()
    assert library.calls()[-1][1] - library.calls()[10][1] < 10 * 65536


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("crash", "Variorum crashed (Segmentation fault)"),
        ("exit", "Variorum exited with status 255"),
        ("hang", "Variorum hung"),
        ("error", "Variorum gives no power readings; it needs a processor that it knows, and access to"),
    ],
)
def test_a_library_that_never_answers_is_a_problem(tmp_path, probe, monkeypatch, fault, reason):
    if fault == "hang":
        monkeypatch.setattr(process, "CALL_SECONDS", 0.1)
    library = FakeVariorum(tmp_path, fault=fault, after_calls=int(fault == "hang"))
    found = probe(library)
    assert not found.readers
    assert reasons(found)[0].startswith(reason)
    assert not any(map(alive, library.pids()))


def test_a_named_library_that_is_missing_is_a_problem(make_machine, tmp_path):
    found = variorum.probe(make_machine(options={"variorum_library": str(tmp_path / "none.so")}))
    assert reasons(found)[0].startswith(f"Variorum does not load: {tmp_path}/none.so")


def test_after_a_crash_readings_are_unknown_until_a_restart_and_restarts_run_out(tmp_path, probe):
    library = FakeVariorum(tmp_path)
    (reader,) = probe(library).readers
    assert reader.read(False)[0].value == 100
    library.set_fault("crash")
    assert math.isnan(next_value(reader))
    library.set_fault(None)
    assert next_value(reader) == 100  # not the 0 that a new process reads first

    library.set_fault("crash")
    for _ in range(process.RESTARTS):
        assert math.isnan(next_value(reader))
    with pytest.raises(process.VariorumError, match="crashed"):
        next_value(reader)
    assert math.isnan(next_value(reader))
    assert len(library.pids()) == 1 + process.RESTARTS


def test_the_child_is_silent_holds_nothing_of_the_sampler_and_dies_with_it_even_when_hung(tmp_path):
    library = FakeVariorum(tmp_path, fault="chatter")
    with (
        open(tmp_path / "lock", "w") as lock,
        start_sampler(
            library.env,
            pass_fds=[lock.fileno()],
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]),
        ) as sampler,
    ):
        assert json.loads(sampler.stdout.readline())[:2] == [1, []]
        (pid,) = library.pids()
        assert "libvariorum" not in Path(f"/proc/{sampler.pid}/maps").read_text()
        held = {os.readlink(fd).partition(":")[0] for fd in Path(f"/proc/{pid}/fd").iterdir()}
        assert held == {"socket", "/dev/null"}
        os.kill(pid, signal.SIGUSR1)

        library.set_fault("hang")
        print(file=sampler.stdin, flush=True)
        wait_until(lambda: len(library.calls()) == 3)
        assert alive(pid)
        sampler.kill()
        assert sampler.communicate() == ("", "")
    wait_until(lambda: not alive(pid))


@pytest.mark.parametrize(
    "document",
    [None, [], {"h": {"timestamp": 1}}, {"power_cpu_watts": "9"}, {"GPU_0": math.nan, "GPU_1": math.inf}],
)
def test_json_without_usable_numbers_gives_no_power(document):
    assert child_script.parse(document) == {}
