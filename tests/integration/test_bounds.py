"""However much a program records, it meets a stated limit, and what is promised stays exact."""

import contextlib
import fcntl
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import h5py
import pytest

import hpcenergy
from hpcenergy.analysis.regions.timeline import Timeline, TreeIndex
from hpcenergy.sampler.ranks import is_due
from hpcenergy.store.job_file.reader import JobFile
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.store.spool.reader import SpoolReader
from support.hardware import FakeGpu, FakeNvml
from support.jobs import HPCENERGY, Shell, assert_adds_up, calls, codes, need_program, regions, wait_until

MIB = 1 << 20
OTHER = "(other regions)"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("build")).compile("past_limits.c", "-O2", "-pthread")


def warning(summary, code):
    (message,) = (found["message"] for found in summary["warnings"] if found["code"] == code)
    return message


def assert_exact(shell, summary, printed):
    """The program prints each region's calls, and times from just inside and just outside them.

    Those are sums over its threads, as the recording has them. The summary has the time that passed.
    """
    file = JobFile(str(shell.folder / "job.h5"))
    [[rank]], tree = (node.ranks for node in file.nodes()), TreeIndex(file.regions)
    sums = tree.with_descendants(Timeline.of_rank(rank, tree, rank.begin_ns).own_seconds)
    by_name = {region["path"][-1]: region for region in summary["regions"]}
    assert printed
    for name, count, least_ns, most_ns in map(str.split, printed.splitlines()):
        assert by_name[name]["calls"] == int(count)
        seconds = sums[file.regions.names.index(name)]
        assert int(least_ns) - 1000 <= seconds * 1e9 <= int(most_ns) + 1000
        assert seconds / 4 - 1e-6 <= by_name[name]["seconds"] <= seconds + 1e-6


def samplers(node_folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            words = path.read_bytes().split(b"\0")
            if bytes(node_folder) in words and not words[0].endswith(b"hpcenergy-keeper"):
                found.append(int(path.parent.name))
    return found


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class SteppedJob:
    """A job that waits at each "pause" step."""

    def __init__(self, process):
        self._process = process
        pid, rank_file = process.stdout.readline().split()
        self.rank = int(pid)
        (self.sampler,) = samplers(Path(rank_file).parent)

    def run_to_next_pause(self):
        print(file=self._process.stdin, flush=True)
        assert self._process.stdout.readline()

    def finish(self):
        stdout, stderr = self._process.communicate()
        assert self._process.returncode == 0, stderr
        return stdout


@contextlib.contextmanager
def stepped(shell, *words):
    with shell.start(HPCENERGY, "-q", *words, stdin=subprocess.PIPE) as process:
        yield SteppedJob(process)


def on_timeline(shell):
    return Counter(hpcenergy.load(shell.folder / "job.h5").calls()["path"])


@pytest.mark.parametrize(("threads", "budget"), [(1, 200), (4, 200), (1, 0)])
def test_past_the_budget_calls_and_time_are_exact_and_energy_is_attributed(shell, program, threads, budget):
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(500, low_watts=50, period_seconds=4)]).env
    options = "--max-events", budget, "--gpus", "all"
    result = shell.hpcenergy(*options, "run", "--", program, f"wave {threads} 4", f"burst {threads} 20000")
    summary = shell.summary()
    assert_exact(shell, summary, result.stdout)
    assert_adds_up(summary)
    assert "--max-events" in warning(summary, "binned")
    advice = {one["advice"] for one in summary["regions"] if one.get("advice") and one["calls"] > 1000}
    assert {"larger --max-events" in text for text in advice} == {True}, advice
    assert budget / 2 <= on_timeline(shell).total() <= budget / 2 + 2 * threads * bool(budget)
    high, low = (regions(summary)[name] for name in ("high", "low"))
    # Sharing the whole run by time would give them equal power.
    assert high["energy"]["gpu"]["value"] / high["seconds"] > 1.3 * (
        low["energy"]["gpu"]["value"] / low["seconds"]
    )
    attributed = sum(region["self_energy"]["gpu"]["value"] for region in summary["regions"])
    assert attributed > 0.5 * 275 * 4


@pytest.mark.parametrize("threads", [1, 4])
def test_a_full_ring_never_blocks_and_the_timeline_resumes(shell, program, threads):
    steps = "pause", f"burst {threads} {300_000 // threads}", "pause", "drained", "after 1000"
    with stepped(shell, "run", "--", program, *steps) as job:
        with stopped(job.sampler):
            job.run_to_next_pause()
        printed = job.finish()
    summary, timeline = shell.summary(), on_timeline(shell)
    assert_exact(shell, summary, printed)
    assert_adds_up(summary)
    assert calls(summary) == {"outer": threads, "outer/burst": 300_000, "after": 1000}
    assert "what the sampler could drain" in warning(summary, "binned")
    assert 0 < timeline["outer/burst"] < 300_000
    assert timeline["after"] == 1000


@pytest.mark.parametrize(("count", "length", "kept"), [(2_000_000, 12, 31_700), (1000, 65_536, 255)])
def test_a_flood_of_labels_counts_as_other_regions_and_spares_a_later_one(
    shell, program, count, length, kept
):
    steps = f"labels {count} {length}", "evaluate 3"
    shell.hpcenergy("-q", "--max-events", 100_000, "run", "--", program, *steps)
    summary = hpcenergy.load(shell.folder / "job.h5").summary()
    found = calls(summary)
    assert found.pop("evaluate") == 3
    assert len(found) - 1 == pytest.approx(kept, rel=0.005)
    assert sum(found.values()) == count
    assert warning(summary, "limit").startswith(f"{found[OTHER]:,} calls past the limit on distinct labels")


def test_a_flood_with_regions_inside_it_leaves_room_for_the_numbered_labels_of_a_later_stage(shell):
    script = """
import hpcenergy
def stage(name, parts):
    with hpcenergy.region(name):
        for part in parts:
            with hpcenergy.region(part):
                pass
parts = ["level 1", "level 2", *("part " + "x" * length for length in range(98))]
for step in range(330):
    stage(f"step {step} at {step * 2654435761:#x}", parts)
stage("evaluate", parts)
"""
    shell.hpcenergy("-q", "run", "--", sys.executable, "-c", script)
    found = calls(hpcenergy.load(shell.folder / "job.h5").summary())
    assert found[OTHER] == 330 - math.ceil(31_743 / 101)
    assert sum(path.startswith("evaluate/") for path in found) == 100
    assert found["evaluate/level 2"] == 1


def test_runaway_nesting_counts_as_part_of_the_deepest_region_kept(shell, program):
    summary = shell.record("run", "--", program, "nest 3000000", "after 1")
    assert calls(summary) == {"/".join(["deep"] * depth): 1 for depth in range(1, 129)} | {"after": 1}
    assert warning(summary, "limit").startswith(f"{3_000_000 - 128:,} calls nested more than 128 deep")
    assert not codes(summary) & {"unbalanced", "unclosed"}


def peak_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def test_hook_and_sampler_memory_do_not_grow_with_the_run(shell, program):
    # Waiting for the sampler sends every event through it, up to the budget.
    tenth = ["step 100000", "drained"] * 3
    steps = "pause", *tenth, "pause", *tenth * 9, "pause"
    with stepped(shell, "--no-merge", "--max-events", 1_600_000, "run", "--", program, *steps) as job:
        peaks = []
        for _ in ("short", "long"):
            job.run_to_next_pause()
            peaks.append((peak_bytes(job.rank), peak_bytes(job.sampler)))
        job.finish()
    (rank_short, sampler_short), (rank_long, sampler_long) = peaks
    assert rank_long - rank_short < MIB
    assert sampler_long - sampler_short < 4 * MIB
    assert calls(shell.summary()) == {"step": 3_000_000}


def test_threads_beyond_1024_are_dropped_whole_and_counted(shell, program):
    summary = shell.record("run", "--", program, "meet 1200", "after 1")
    assert calls(summary) == {"outer": 1024, "outer/inner": 1024, "after": 1}
    assert warning(summary, "limit").startswith(f"{2 * (1200 - 1024)} calls came from beyond 1,024 threads")
    assert not codes(summary) & {"unbalanced", "unclosed"}


def test_thousands_of_short_lived_threads_and_processes_lose_no_call(shell, program):
    steps = "pause", "threads 500 8", "killed 2100", "pause", "exited 50", "after 1"
    with stepped(shell, "run", "--", program, *steps) as job:
        # Stopped, it is as late as can be in freeing the lanes of the dead.
        with stopped(job.sampler):
            job.run_to_next_pause()
        job.finish()
    summary = shell.summary()
    assert {path: (region["calls"], region["unclosed"]) for path, region in regions(summary).items()} == {
        "thread": (4000, 4000),
        "killed": (2100, 2100),
        "exited": (50, 0),
        "after": (1, 0),
    }
    assert "limit" not in codes(summary)
    assert_adds_up(summary)


def test_a_child_killed_inside_the_hook_does_not_hold_up_later_events(shell, program):
    summary = shell.record("run", "--", program, "torn 1", "after 1000", "drained")
    assert calls(summary) == {"torn": 1, "after": 1000}


def test_128_ranks_on_a_node_start_one_sampler(shell):
    launch = need_program("mpiexec.mpich"), "-iface", "lo", "-n", 128
    rank = "sh", "-c", 'env > "seen.$$"; exec flock --shared gate true'
    with open(shell.folder / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        with shell.start(HPCENERGY, "--no-merge", *launch, *rank) as process:
            try:
                wait_until(lambda: sum(p.stat().st_size > 0 for p in shell.folder.glob("seen.*")) == 128)
                seen = next(shell.folder.glob("seen.*")).read_text()
                folder = Path(seen.partition("HPCENERGY_RANK_FILE=")[2].partition("\n")[0]).parent
                # A sampler that found nothing to do would have left by now, but not its view.
                assert (len(samplers(folder)), len(list(folder.glob("view-*")))) == (1, 1)
            finally:
                gate.close()
            _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    job = shell.summary()["job"]
    assert (job["ranks"], job["complete"]) == (128, True)


STYLES = ["zeros", "ones", "noise", "flipped bits"]


@pytest.mark.parametrize(("style", "spare_header"), [*((style, False) for style in STYLES), ("noise", True)])
def test_a_program_that_scribbles_over_its_rank_file_still_gets_its_energy(
    shell, program, style, spare_header
):
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(200)]).env
    steps = "before 1000", "labels 300 12", f"ruin {STYLES.index(style)} {int(spare_header)}"
    shell.hpcenergy("-q", "--gpus", "all", "--max-events", 1000, "run", "--", program, *steps)
    assert (shell.folder / "job.h5").exists()
    summary = hpcenergy.load(shell.folder / "job.h5").summary()
    json.dumps(summary, allow_nan=False)
    seconds = summary["job"]["seconds"]
    assert 0 < seconds < 150
    assert "lost_node" not in codes(summary)
    assert summary["energy"]["gpu"]["value"] == pytest.approx(200 * seconds, rel=0.05)
    assert all(0 <= region["calls"] < 1e15 for region in summary["regions"])


def test_the_budget_is_spent_across_the_run(shell, program):
    budget, steps = 8000, ["burst 1 3000", *["wave 1 2"] * 2]
    result = shell.hpcenergy("--max-events", budget, "run", "--", program, *steps)
    summary, found = shell.summary(), hpcenergy.load(shell.folder / "job.h5").calls()
    assert_exact(shell, summary, result.stdout)
    assert "--max-events" in warning(summary, "binned")
    assert budget / 4 < len(found["path"]) <= budget / 2
    assert (
        found["begin_ns"].max() / 1e9 - summary["job"]["begin_epoch_seconds"] > summary["job"]["seconds"] / 2
    )


@pytest.mark.parametrize("regions", [1, 200, 5000, 32768])
def test_a_rank_s_totals_take_under_30_mb_in_a_week(regions):
    state_bytes, appended_ns, size = 44 * (regions + 1) + 120, 0, 0
    for age_ns in range(10**9, 7 * 86400 * 10**9, 10**9):
        if is_due(appended_ns, age_ns, state_bytes):
            appended_ns, size = age_ns, size + state_bytes
    assert size < 30e6


def test_totals_coarsen_and_a_kill_would_still_lose_no_call(shell, program):
    """With so many regions, each bin is twice as long as the last."""
    rounds, spool = 4, SpoolFolder(str(shell.folder / "spool"))
    options, sizes = ("--max-events", 0, "--spool", "spool", "--no-merge"), []

    def calls_so_far():
        return sum(rank.totals["calls"].sum() for node in SpoolReader(spool).nodes() for rank in node.ranks)

    with stepped(
        shell, *options, "run", "--", program, "pause", *["labels 30000 8", "pause"] * rounds
    ) as job:
        time.sleep(8)  # Bins grow with the rank's age, and must outlast a round even on a busy machine.
        for done in range(1, rounds + 1):
            job.run_to_next_pause()
            wait_until(lambda done=done: calls_so_far() == done * 30_000)
            sizes += [latest.stat().st_size for latest in shell.folder.glob("spool/*.latest")]
            time.sleep(3.2 * (done < rounds))  # Two ticks without a call must not end the bin.
        # A round may end just as a bin does, and then none of it waits in that file.
        assert max(sizes) > 44 * 30_000
        job.finish()
    shell.hpcenergy("merge", "-q", "spool")
    with h5py.File(shell.folder / "job.h5") as file:
        assert (file["totals"]["calls"].sum(), spool.exists()) == (rounds * 30_000, False)
        assert len(file["totals"]) < rounds * 30_000
