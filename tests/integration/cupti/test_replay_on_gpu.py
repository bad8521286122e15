"""--replay with NVIDIA's own driver, CUPTI and checkpoints, on loops that it could harm."""

import shutil
import subprocess

import pytest

from support.cuda import Traced
from support.jobs import PROGRAMS

STEPS = 8000


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    if not (shutil.which("nvcc") and shutil.which("nvidia-smi")) or subprocess.call(["nvidia-smi", "-L"]):
        pytest.skip("needs nvcc and a GPU")
    program = tmp_path_factory.mktemp("traps") / "traps"
    subprocess.run(["nvcc", "-O2", "-arch=native", PROGRAMS / "replay_traps.cu", "-o", program], check=True)
    return program


def outcomes(shell):
    return {replay.outcome for replay in Traced.read(shell.folder / "job.h5").rank.replays}


@pytest.mark.parametrize(
    "mode", ["plain", "managed", "pinned", "pool", "cooperative", "threads", "mailbox", "full"]
)
def test_a_loop_counts_each_step_once(shell, traps, mode):
    steps = 2 * STEPS if mode == "full" else STEPS
    result = shell.hpcenergy("--replay", "run", "--", traps, mode, steps)
    assert result.stdout == f"{steps} {steps}\n"
    assert outcomes(shell) == {"repeated"}


@pytest.mark.parametrize("mode", ["captured", "nested", "set", "updated", "allocating"])
def test_a_graph_s_kernels_meet_their_data(shell, traps, mode):
    result = shell.hpcenergy("--replay", "run", "--", traps, mode, STEPS // 2)
    assert result.stdout == f"{STEPS // 2} {STEPS // 2}\n"
    assert (outcomes(shell), shell.summary()["replay"]["accepted"]) == ({"repeated"}, 2)


@pytest.mark.parametrize(("mode", "outcome"), [("faults", "faulted"), ("hangs", "hung")])
def test_a_kernel_that_fails_when_repeated_ends_the_job_and_is_named(shell, traps, mode, outcome):
    result = shell.hpcenergy("--replay", "run", "--", traps, mode, STEPS, status=1)
    assert "--replay-skip 'count(long*, long, Trap)'" in result.stderr
    assert outcomes(shell) == {outcome}
