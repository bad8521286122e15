"""From one line with no options to a finding, through the real sampler and its stacks."""

import sys

import pytest

from support.hardware import working_gpus
from support.jobs import PROGRAMS


def test_the_lines_after_a_job_name_the_code_that_its_gpu_waits_for(shell):
    shell.env |= working_gpus(shell.folder)
    result = shell.hpcenergy("run", "--", sys.executable, PROGRAMS / "gpu_loop.py", "host", 25)
    summary = shell.summary()
    begin = float(result.stdout.split()[1]) - summary["job"]["begin_epoch_seconds"]
    loop, finding = summary["stages"][1], summary["findings"][0]
    assert loop["begin_seconds"] == pytest.approx(begin, abs=0.5)
    assert (finding["code"], finding["function"]) == ("gpu_waits_for_host", "compute")
    # On a busy machine the program takes longer, and all of that is rest.
    saved = finding["evidence"]["seconds_saved"]
    assert saved["low"] <= loop["seconds"] - 25 * 0.1 <= saved["high"]
    assert "GPU waits for host code in gpu_loop.py:" in " ".join(result.stderr.split())
