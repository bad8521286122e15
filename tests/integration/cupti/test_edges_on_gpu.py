"""What an edge could harm on a real NVIDIA GPU. Elsewhere these are skipped."""

import importlib.util
import shutil
import subprocess
import sys

import pytest

from support.cuda import Traced
from support.jobs import INCLUDE, PROGRAMS, Shell


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    if not (shutil.which("nvcc") and shutil.which("nvidia-smi")) or subprocess.call(["nvidia-smi", "-L"]):
        pytest.skip("needs an NVIDIA GPU and nvcc")
    builder = Shell(tmp_path_factory.mktemp("traps"))
    builder.run("nvcc", "-O2", "-arch=native", INCLUDE, PROGRAMS / "edge_traps.cu", "-o", "traps", "-ldl")
    return builder.folder / "traps"


@pytest.mark.parametrize("case", ["captures", "resets"])
def test_no_capture_breaks_and_a_reset_does_no_harm(shell, traps, case):
    assert shell.hpcenergy("run", "--", traps, case).stdout == "0\n"
    assert len(Traced.read(shell.folder / "job.h5").rank.gpu_edges)


@pytest.mark.parametrize("other_thread", ["none", "free", "copy", "synchronize", "launch"])
def test_no_region_waits_for_a_kernel_that_waits_for_the_host(shell, traps, other_thread):
    assert int(shell.hpcenergy("run", "--", traps, other_thread).stdout) < 500


@pytest.mark.parametrize("framework", ["torch", "cupy", "jax"])
def test_no_capture_of_a_framework_breaks(shell, traps, framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    assert int(
        shell.hpcenergy("run", "--", sys.executable, PROGRAMS / "framework_captures.py", framework).stdout
    )
    assert len(Traced.read(shell.folder / "job.h5").rank.gpu_edges)
