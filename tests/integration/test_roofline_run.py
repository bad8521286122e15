"""The measuring half of hpcenergy roofline. No test holds a speed."""

import importlib.util
import json
import os
import sys

import numpy as np
import pytest

from hpcenergy.cli import main
from hpcenergy.errors import Error
from hpcenergy.roofline import gpu, plan
from hpcenergy.roofline.cpu import Cpu, free_bytes
from hpcenergy.roofline.worker import RankGroup, share_cpus, share_gpus
from support.jobs import BIN, ROOT, calls, need, need_program

BRIEF = ("--seconds", "0.002", "--precision", "fp32")


def points(summary):
    """Each series' points, and how often each was called."""
    found = {}
    for path, count in calls(summary).items():
        if path.count("/") == 2 and not path.endswith("/warm-up"):
            _, series, point = path.split("/")
            found.setdefault(series, {})[point] = count
    return found


@pytest.fixture(scope="module")
def cpu():
    return Cpu(sorted(os.sched_getaffinity(0))[:1], 2 << 30)


@pytest.mark.parametrize(("precision", "data"), [("fp64", "random"), ("fp32", "random"), ("fp32", "zeros")])
def test_every_instruction_set_of_this_cpu_agrees_with_numpy(cpu, precision, data, monkeypatch):
    cpu.allocate(precision, "system", data)
    for instructions in range(cpu.instructions + 1):
        monkeypatch.setattr(cpu, "instructions", instructions)
        for intensity in (plan.STREAMING, 4, plan.COMPUTE):
            counts = cpu.run(intensity, 0.001)
            assert counts.flops / counts.bytes == intensity
            cpu.check(intensity)
    cpu.release()


@pytest.mark.parametrize("precision", plan.TYPES)
def test_the_check_catches_a_missing_round_at_every_intensity(precision):
    before = np.random.default_rng(0).random((64, 2), plan.TYPES[precision]) - 0.5
    for point in plan.roof():
        rounds, after = plan.rounds_for(point.intensity, precision), before.copy()
        for _ in range(rounds):
            one_short = after.copy()
            after[:, 0] += plan.SHEAR * after[:, 1]
            after[:, 1] -= plan.SHEAR * after[:, 0]
        plan.check(before, after, rounds, "random")
        for wrong in (one_short, before, after * np.nan):
            with pytest.raises(Error, match="differs from NumPy"):
                plan.check(before, wrong, rounds, "random")


@pytest.mark.parametrize("ridge", [0.01, 3, 11, 80, 1e4])
def test_partial_loads_lie_on_five_rays_and_follow_their_full_load(ridge):
    series = plan.roof_and_inside(ridge)
    assert len(set(series)) == len(series)
    assert len({point.intensity for point in series if point.load < 1}) == 5
    assert all(series.index(plan.Point(point.intensity)) <= at for at, point in enumerate(series))


def test_no_cpu_or_gpu_goes_to_two_ranks():
    assert share_cpus([[0, 1, 2, 3]] * 2) == [[0, 1], [2, 3]]
    assert share_cpus([[0, 1], [2, 3], [0, 1]]) == [[0], [2, 3], [1]]
    assert share_cpus([[0]] * 2) == [[0], []]
    assert share_gpus([["a", "b"]] * 3) == ["a", "b", None]
    assert share_gpus([["a", "b"], ["a"]]) == ["b", "a"]


def test_free_memory_respects_the_cgroup_of_the_job(tmp_path):
    files = {
        "proc/meminfo": "MemAvailable:  100 kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "5000\n",
        "sys/fs/cgroup/job/memory.current": "3000\n",
        "sys/fs/cgroup/job/memory.stat": "anon 2000\ninactive_file 500\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == 2500


def test_ranks_without_mpi4py_say_how_to_get_it(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    assert "pip install" in RankGroup().problem


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--seconds nan", "out of range"),
        ("--on cpu --memory pinned", "GPU's memory"),
        ("--place job.h5", "needs an earlier roofline"),
        ("old.h5 --data zeros", "--data is for measuring"),
        ("-- poe -n 2", "not a known launcher"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main.run(["roofline", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_ranks_run_the_same_points_and_say_why_they_skip_the_gpu(shell):
    need((BIN / "mpiexec").exists() and importlib.util.find_spec("mpi4py"), "mpi4py with its mpiexec")
    shell.env["CUDA_VISIBLE_DEVICES"] = ""
    result = shell.hpcenergy("roofline", *BRIEF, "--format", "json", "--", "mpiexec", "-n", "2")
    assert "skipped gpu: CuPy" in result.stderr
    assert "gpu: CuPy" in json.dumps(json.loads(result.stdout))
    found = points(shell.summary("roofline.h5"))
    assert set(found) == {"reference", "cpu fp32 system random alone"}
    assert set(found["reference"]) == {"idle", "cpu triad"}
    assert set(found["cpu fp32 system random alone"].values()) == {min(2, len(os.sched_getaffinity(0)))}


def test_a_wrong_point_or_a_missing_kind_of_memory_costs_only_itself(shell):
    need_program("c++")
    shell.env |= {"PYTHONPATH": ROOT / "tests/support/fake_cupy", "FAKE_CUPY_WRONG": 16}
    memories = [f"--memory={memory}" for memory in ("managed", "pinned", "system")]
    result = shell.hpcenergy("roofline", *BRIEF, "--on", "together", *memories, "-o", "map.h5")
    assert "managed random alone, intensity 4 load 1: its result differs" in result.stderr
    assert "pinned random alone: RuntimeError: cudaErrorMemoryAllocation" in result.stderr
    assert "system random alone: this GPU cannot address" in result.stderr
    found = points(shell.summary("map.h5"))
    assert set(found.pop("reference")) == {"idle", "gpu copy", "cpu triad"}
    roof = {str(point) for point in plan.roof()}
    assert roof < set(found.pop("cpu fp32 system random alone"))
    sound = dict.fromkeys(roof - {"intensity 4 load 1"}, 1)
    assert {
        name: count for name, count in found.pop("gpu fp32 managed random alone").items() if name in roof
    } == sound
    assert found == {"gpu fp32 managed random together": sound, "cpu fp32 system random together": sound}
    assert shell.hpcenergy("roofline", "map.h5").stdout == result.stdout


@pytest.mark.parametrize("precision", plan.TYPES)
def test_a_real_gpu_agrees_with_numpy(precision):
    try:
        device = gpu.Gpu(gpu.find()[0], 0, 1 << 30)
    except Error:
        pytest.skip("needs CuPy and a GPU")
    for memory in ("device", "pinned"):
        device.allocate(precision, memory, "random")
        for intensity in (plan.STREAMING, plan.COMPUTE):
            device.tune(intensity)
            counts = device.run(intensity, 0.01)
            assert counts.flops / counts.bytes == intensity
            device.check(intensity)
        device.release()
