"""The calibrate command, and the way of its profile into later jobs."""

import json
import shutil
import sys

import pytest

from hpcenergy.errors import Error
from hpcenergy.experiments.calibration.gpu import KERNEL
from hpcenergy.model.sensor import Sensor
from hpcenergy.store.job_file.reader import JobFile
from hpcenergy.system import profiles
from support.calibration_runs import simulated_readings
from support.hardware import FakeGpu, FakeNvml
from support.jobs import ROOT

VERSION_1 = ROOT / "tests/data/profile-v1.json"
H100 = "NVIDIA H100 80GB HBM3"

#: It sees the test library's second GPU only.
CUPY = """
import time
from types import SimpleNamespace as Space

device = Space(
    pci_bus_id="0000:11:00.0", attributes={"MultiProcessorCount": 4}, use=int, synchronize=int
)
cuda = Space(Device=lambda index: device, runtime=Space(getDeviceCount=lambda: 1))
empty = lambda size, dtype: None
RawKernel = lambda code, name: lambda grid, block, arguments: time.sleep(int(arguments[1]) / 1e6)
"""


@pytest.fixture
def folder(shell, monkeypatch):
    """Where the profiles go, for the shell and for this process."""
    shell.env["XDG_CONFIG_HOME"] = shell.folder / "config"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(shell.folder / "config"))
    (folder := shell.folder / "config/hpcenergy/profiles").mkdir(parents=True)
    return folder


def equip(shell, *gpus, cupy=CUPY):
    (shell.folder / "cupy.py").write_text(cupy)
    shell.env |= FakeNvml(shell.folder / "nvml", gpus).env | {"PYTHONPATH": shell.folder}


def described(model, calibrated=None, source="nvml", domain="gpu"):
    sensor = Sensor("GPU-0", domain, source, [], model)
    profiles.apply_to_gpu(sensor, calibrated)
    return sensor


def test_the_gpu_that_cuda_sees_is_driven_and_a_flat_reading_gives_no_profile(shell, folder):
    equip(shell, FakeGpu(), FakeGpu(name="NVIDIA L4", pids=[7]))
    result = shell.hpcenergy("calibrate", "--force", "--speed", 30, "--save-readings", "raw.json", status=2)
    assert "GPU 1, NVIDIA L4" in result.stderr
    assert "4 of 4" in result.stderr
    assert "did not follow the load" in result.stderr.splitlines()[-1]
    readings = json.loads((shell.folder / "raw.json").read_text())
    assert {name for name, rows in readings["series"].items() if rows} == set(simulated_readings()["series"])
    assert readings["processes"] == 2
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("gpus", "cupy", "words", "said"),
    [
        ([], CUPY, [], "no NVIDIA GPU"),
        ([FakeGpu()], "raise ModuleNotFoundError", [], "pip install cupy"),
        ([FakeGpu()], "raise ImportError('no\\nlibcudart')", [], "no libcudart"),
        ([FakeGpu()], CUPY, ["--gpu", 3], "no GPU 3"),
        ([FakeGpu(), FakeGpu()], CUPY, ["--gpu", 0], "CUDA_VISIBLE_DEVICES"),
        ([FakeGpu(pids=[7])], CUPY, [], "in use (pid 7)"),
        ([FakeGpu(mig=2)], CUPY, [], "MIG"),
    ],
    ids=["no GPU", "no CuPy", "broken CuPy", "wrong number", "hidden", "busy", "MIG"],
)
def test_what_cannot_be_calibrated_is_refused_in_one_line(shell, folder, gpus, cupy, words, said):
    equip(shell, *gpus, cupy=cupy)
    assert said in shell.refused("calibrate", *words)


def test_an_unwritable_folder_is_refused_before_the_run(shell):
    assert "XDG_CONFIG_HOME" in shell.refused("calibrate", env={"XDG_CONFIG_HOME": "/dev/null"})


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_kernel_compiles(shell):
    (shell.folder / "burn.cu").write_text(KERNEL)
    shell.run("nvcc", "-ptx", "-Werror", "all-warnings", "burn.cu")


def test_a_calibration_is_printed_keeps_the_older_one_and_reaches_later_jobs(shell, folder):
    older = shutil.copy(VERSION_1, folder / "nvidia-h100-80gb-hbm3.json")
    (shell.folder / "raw.json").write_text(json.dumps(simulated_readings(delay=0.009)))
    assert "Shortest region to trust" in shell.hpcenergy("calibrate", "--from-readings", "raw.json").stdout
    assert older.with_suffix(".1.json").read_text() == VERSION_1.read_text()

    equip(shell, FakeGpu())
    shell.hpcenergy("run", "--", "true")
    job = JobFile(str(shell.folder / "job.h5"))
    assert job.metadata["profiles"] == {H100: profiles.GPU_FILES.read(str(older))}
    (sensor,) = (r.sensor for r in next(job.nodes()).sensors if r.sensor.source == "nvml")
    assert sensor.details["profile"] == "calibrated"
    assert sensor.details["response"]["power"]["delay_ms"] == pytest.approx(9, abs=0.4)


def test_a_damaged_profile_stops_a_launch_but_not_a_running_rank(shell, folder):
    (folder / "cut.json").write_text(VERSION_1.read_text()[:100])
    assert "cut.json is not valid JSON; remove it" in shell.refused("run", "--", "touch", "ran")
    assert not (shell.folder / "ran").exists()
    shell.hpcenergy("--spool", "spool", "exec", "--", "true")
    assert (shell.folder / "spool/hpcenergy-job.json").exists()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format": "other"}, "not an hpcenergy profile"),
        ({"format_version": 2}, "format version 2"),
        ({"model": None}, "no GPU model"),
        ({"idle_watts": "low"}, "idle_watts"),
        ({"date": float("nan")}, "not valid JSON"),
        ({"quantities": []}, "no quantities"),
        ({"quantities": {"power": {"delay_ms": -1}}}, "delay_ms for power"),
    ],
)
def test_a_profile_with_a_bad_field_is_named_and_never_applied(folder, change, said):
    (folder / "bad.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    with pytest.raises(Error, match=f"bad.json .*{said}"):
        profiles.GPU_FILES.load()
    assert described(H100, profiles.GPU_FILES.load(skip_damaged=True)).details["profile"] == "default"


def test_a_users_profile_outranks_the_installations(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    (site := tmp_path / "etc/hpcenergy/profiles").mkdir(parents=True)
    shutil.copy(VERSION_1, site)
    profiles.GPU_FILES.save(profiles.GPU_FILES.load()[H100] | {"uuid": "GPU-mine"})
    assert profiles.GPU_FILES.load()[H100]["uuid"] == "GPU-mine"


def test_a_version_1_profile_describes_its_model():
    profile = profiles.GPU_FILES.read(str(VERSION_1))
    sensor, measured = described(H100, {H100: profile}), profile["quantities"]
    assert sensor.details["response"]["power"].items() <= measured["power"].items()
    assert sensor.details["idle_watts"] == profile["idle_watts"]
    assert sensor.average_seconds == measured["power_average"]["window_ms"] / 1000
    # A job's poll finds a value of any age up to the period.
    for key in ("delay_ms", "delay_error_ms"):
        expected = measured["power_instant"][key] + 50
        assert sensor.details["response"]["power_instant"][key] == pytest.approx(expected, abs=0.5)


def test_only_exact_models_get_a_default_and_only_nvidia_gpus_a_prior():
    kinds = [described(model).details["profile"] for model in (H100, "NVIDIA H200", "NVIDIA H200 NVL")]
    assert kinds == ["default", "default", "prior"]
    assert "idle_watts" not in described("NVIDIA H200 NVL").details
    assert described(H100, source="variorum").details == described(H100, domain="combined").details == {}
