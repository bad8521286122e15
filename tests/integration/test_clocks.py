"""Reboots, launches that share a spool, and nodes whose clocks differ."""

import json
import sys

import pytest

from support.hardware import FakeGpu, FakeNvml
from support.jobs import codes, regions, watts
from support.spools import add_node, empty_spool


def summary_of(shell, name, *nodes, **job):
    spool = empty_spool(shell.folder / name, **job)
    for node in nodes:
        add_node(spool, **node)
    if job.get("launcher") == "exec":
        (spool / "hpcenergy-exit.json").unlink()
    return shell.summary(name)


def test_a_reboot_between_two_launches_loses_nothing(shell):
    """The monotonic times of the two are the very same."""
    one = summary_of(shell, "one", {"number": 0}, launcher="exec")
    both = summary_of(shell, "both", {"number": 0}, {"number": 0, "later_seconds": 300}, launcher="exec")
    assert both["energy"]["gpu"]["value"] == pytest.approx(2 * one["energy"]["gpu"]["value"])
    assert both["job"]["seconds"] == pytest.approx(2 * one["job"]["seconds"])
    assert (both["job"]["ranks"], both["job"]["complete"], len(both["steps"])) == (2, True, 2)
    assert codes(both) == codes(one)


def test_one_amount_of_work_is_not_taken_for_that_of_two_launches(shell):
    both = summary_of(
        shell, "both", {"number": 0}, {"number": 0, "later_seconds": 300}, launcher="exec", work=5
    )
    assert (both["efficiency"], "no_efficiency" in codes(both)) == (None, True)


def test_two_launches_into_one_spool_are_two_steps_of_one_rank(shell):
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(200)]).env
    program = "import time, hpcenergy\nwith hpcenergy.region('solve'): time.sleep(0.5)"
    for _ in range(2):
        shell.hpcenergy("--spool", "spool", "--gpus", "all", "exec", "--", sys.executable, "-c", program)
    summary = shell.record("merge", "spool")
    solve = regions(summary)["solve"]
    assert solve["energy"]["gpu"]["value"] / solve["seconds"] == pytest.approx(200, rel=0.02)
    assert summary["job"]["seconds"] == pytest.approx(sum(step["seconds"] for step in summary["steps"]))
    assert (summary["job"]["ranks"], len(summary["steps"]), watts(summary, "gpu")) == (
        1,
        2,
        pytest.approx(200),
    )


@pytest.mark.parametrize("launcher", ["mpirun", "exec"])
@pytest.mark.parametrize("skew", [3, -3, 0.9, 7200])
def test_a_node_s_clock_changes_neither_duration_nor_watts_nor_rate(shell, launcher, skew):
    def job(name, seconds):
        nodes = [{"number": n, "size": 6, "later_seconds": seconds * (n == 1)} for n in range(3)]
        nodes = [node | {"in_one_world": launcher == "exec"} for node in nodes]
        return summary_of(shell, name, *nodes, launcher=launcher)

    def figures(summary):
        rate = summary["efficiency"]["per_second"]["value"]
        return summary["job"]["seconds"], summary["steps"][0]["seconds"], watts(summary), rate

    right, skewed = job("right", 0), job("skewed", skew)
    assert figures(skewed) == pytest.approx(figures(right))
    assert codes(skewed) - codes(right) == {"clock_skew"}
    assert f"n1 by {skew:+.1f} s" in json.dumps(skewed["warnings"])


def test_under_exec_a_node_that_starts_late_keeps_its_time(shell):
    nodes = [{"number": n, "size": 4, "later_seconds": 3 * n} for n in range(2)]
    both, one = summary_of(shell, "both", *nodes, launcher="exec"), summary_of(shell, "one", {"number": 0})
    assert "clock_skew" not in codes(both)
    assert (both["job"]["seconds"], watts(both)) == pytest.approx((2 * one["job"]["seconds"], watts(one)))


def test_a_node_that_really_ran_later_is_not_taken_for_skew(shell):
    spool = empty_spool(shell.folder / "spool")
    for number in range(2):
        add_node(spool, number, size=4, later_seconds=3 * number)
    end = json.loads((spool / "hpcenergy-exit.json").read_text())
    (spool / "hpcenergy-exit.json").write_text(
        json.dumps(end | {"end_epoch_ns": end["end_epoch_ns"] + 3 * 10**9})
    )
    summary, one = shell.summary("spool"), summary_of(shell, "one", {"number": 0})
    assert "clock_skew" not in codes(summary)
    assert summary["job"]["seconds"] == pytest.approx(2 * one["job"]["seconds"])
