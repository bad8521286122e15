"""--replay in a running program: what is repeated, and that the program is none the worse for it."""

import itertools
import os
import re
import shlex

import pytest

from hpcenergy.store.job_file.reader import JobFile
from support.cuda import MEMORY, FakeCuda, outcomes, repeated, replays
from support.traced_jobs import warning

LOOP = """
def step():
    gpu.launch("large", 600e-6), gpu.launch("small", 300e-6), gpu.launch("trifle", 4e-6)
"""


def rows(summary):
    return {entry["name"]: entry for entry in summary["kernels"]}


def test_the_largest_kernels_are_replayed_first_and_their_time_is_nobodys(shell):
    script = f"""{LOOP}
import hpcenergy
with hpcenergy.region("solve"):
    begin = time.monotonic()
    steps = gpu.loop(step, 2)
    tell([steps, {MEMORY}, time.monotonic() - begin])
"""
    traced = FakeCuda(shell).record(script, ["--replay", "--work", "100"])
    [(steps, memory, seconds)] = traced.told
    assert repeated(traced) == ["large", "small"]
    assert (memory, traced.counts()) == (3 * steps, {"large": steps, "small": steps, "trifle": steps})
    assert "hpcenergy: replaying 2 of about 2 (0.3 ms a call): small\n" in traced.stderr
    assert (len(traced.track.windows), traced.track.lost) == (1, [])

    summary = shell.summary()
    paused = sum(one.end_ns - one.begin_ns for one in replays(traced)) / 1e9
    assert (summary["job"]["perturbed"], summary["efficiency"]) == (True, None)
    assert summary["replay"]["predicted_watts"] == pytest.approx(200, rel=0.01)
    assert rows(summary)["(paused for replays)"]["seconds"]["value"] == pytest.approx(paused)
    [solve] = summary["regions"]
    assert solve["seconds"] == pytest.approx(seconds - paused, abs=0.1)
    assert solve["energy"]["gpu"]["value"] == pytest.approx(200 * solve["seconds"], rel=0.01)


def test_one_name_is_replayed_for_each_grid_and_time_and_goes_by_its_kokkos_label(shell):
    traced = FakeCuda(shell).record(
        """
        kokkos = gpu.Kokkos()
        def step():
            for blocks, seconds in (100, 200e-6), (100, 500e-6), (104, 505e-6), (900, 200e-6):
                gpu.variable("blocks").value = blocks
                kokkos.parallel_for("flux", seconds)
        gpu.loop(step, 2.5)
        """,
        ["--replay"],
    )
    kept = [one for one in replays(traced) if one.outcome != "disturbed"]
    kinds = sorted((one.label, round(one.blocks, -2), round(one.call_ns, -5)) for one in kept)
    assert kinds == [("flux", 100, 200_000), ("flux", 100, 500_000), ("flux", 900, 200_000)]


@pytest.mark.parametrize("options", [[], ["--replay-after", "3"]])
def test_the_loop_is_replayed_after_a_start_up_with_other_kernels(shell, options):
    script = f"""{LOOP}
for number in range(30):
    gpu.launch(f"once {{number}}", 0.01), gpu.sync()
gpu.loop(lambda: gpu.launch("start-up", 1e-3), 1.5)
gpu.loop(step, 4)
"""
    found = repeated(FakeCuda(shell).record(script, ["--replay", *options]))
    assert found == ["start-up"] * (not options) + ["large", "small"]


@pytest.mark.parametrize("clears_its_counter", [False, True])
def test_a_kernel_that_finds_no_work_is_rejected_unless_its_memset_can_be_repeated(shell, clears_its_counter):
    script = f"""
def step():
    if {clears_its_counter}:
        gpu.clear_counter()
    gpu.launch("finds no work", 600e-6)
gpu.loop(step, 2)
"""
    FakeCuda(shell).record(script, ["--replay"])
    facts = shell.summary()["replay"]
    reason = "a repeat took 30.0 us, and a call in the program 600.0 us, so it found no work to do"
    assert facts["accepted"] == clears_its_counter
    assert [one["reason"] for one in facts["rejected"]] == [reason] * (not clears_its_counter)


@pytest.mark.parametrize(
    ("sort", "name"),
    [
        ("to", "(copy to GPU)"),
        ("from", "(copy from GPU)"),
        ("within", "(copy within GPU)"),
        ("fill", "(memset)"),
    ],
)
def test_a_copy_has_its_own_replay_with_no_save_and_is_not_kernel_time(shell, sort, name):
    script = f"""
gpu.loop(lambda: [gpu.launch("large", 6e-4), gpu.transfer({sort!r}, 3e-4), gpu.transfer("peer", 3e-4)], 2)
tell(gpu.variable("checkpoints").value)
"""
    traced = FakeCuda(shell).record(script, ["--replay"])
    assert repeated(traced) == ["large", name]
    assert traced.told == [sum(one.symbol == "large" for one in replays(traced))]
    summary = shell.summary()
    assert (summary["replay"]["accepted"], summary["replay"]["replayed_fraction"]) == (2, pytest.approx(1))


@pytest.mark.parametrize(
    ("kind", "is_saved"), [("pool", True), ("pool", False), ("VMM", False), ("managed", False)]
)
def test_a_kind_of_memory_is_tried_before_anything_is_repeated(shell, kind, is_saved):
    script = f"""{LOOP}
gpu.start(), gpu.tell_of_memory({kind!r})
gpu.variable("word").value, gpu.variable("word_is_not_saved").value = 1234, {not is_saved}
tell([3 * gpu.loop(step, 1.5) - {MEMORY}, gpu.variable("word").value])
"""
    traced = FakeCuda(shell).record(script, ["--replay", "-q"])
    assert (traced.told, repeated(traced)) == ([[0, 1234]], ["large", "small"] * is_saved)
    if not is_saved:
        [line] = traced.stderr.splitlines()
        assert f"does not save the program's {kind} memory" in line
        assert "Give --cupti a newer one" in warning(shell.summary(), "not_replayed")


def test_other_threads_wait_so_that_none_of_their_work_is_undone(shell):
    script = f"""{LOOP}
import threading
counts = []
threads = [threading.Thread(target=lambda: counts.append(gpu.loop(step, 2))) for _ in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
tell([3 * sum(counts), {MEMORY}])
"""
    traced = FakeCuda(shell).record(script, ["--replay"])
    [(launched, memory)] = traced.told
    assert (repeated(traced), memory) == (["large", "small"], launched)


def test_messages_that_reach_registered_host_memory_during_a_replay_are_kept(shell):
    script = f"""{LOOP}
import ctypes, threading
mailbox, lost = ctypes.c_int(), []
gpu.register(mailbox)
def deliver():
    while True:
        sent = mailbox.value = mailbox.value + 1
        time.sleep(0.001)
        lost.extend([sent] * (mailbox.value != sent))
threading.Thread(target=deliver, daemon=True).start()
gpu.loop(step, 2)
tell([lost, gpu.variable("registered").value != 0])
"""
    traced = FakeCuda(shell).record(script, ["--replay"])
    assert (repeated(traced), traced.told) == (["large", "small"], [[[], True]])


def test_nothing_is_replayed_during_a_capture(shell):
    script = f"""{LOOP}
graph = gpu.graph_of("in a graph", seconds=1e-4)
gpu.begin_capture(9)
for _ in range(1500):
    step(), gpu.replay(graph), time.sleep(0.0015)
tell([gpu.end_capture(9) is not None, time.time_ns()])
gpu.loop(lambda: [step(), gpu.replay(graph)], 1)
"""
    traced = FakeCuda(shell).record(script, ["--replay"])
    [(is_whole, captured_ns)] = traced.told
    assert (is_whole, repeated(traced)) == (True, ["large", "small", "in a graph"])
    assert replays(traced)[0].begin_ns > captured_ns


@pytest.mark.parametrize(
    ("first", "cause"),
    [
        ("os.unlink(os.environ['CHECKPOINT'])", "libcheckpoint.so is not beside libcupti"),
        ("gpu.launch('ncclDevKernel_AllReduce')", "uses NCCL or NVSHMEM"),
        ("gpu.launch('nvshmemi_barrier')", "uses NCCL or NVSHMEM"),
    ],
)
def test_where_a_replay_is_not_possible_or_not_safe_there_is_one_line_and_a_plain_trace(shell, first, cause):
    cuda = FakeCuda(shell)
    shell.env["CHECKPOINT"] = cuda.folder / "libcheckpoint.so"
    traced = cuda.record(f"{first}\n{LOOP}\ntell(gpu.loop(step, 1.5))", ["--replay", "-q"])
    [line] = traced.stderr.splitlines()
    assert line.startswith("hpcenergy: no kernel is replayed: ")
    assert cause in line
    assert (repeated(traced), [traced.counts()["large"]]) == ([], traced.told)
    summary = shell.summary()
    assert cause in warning(summary, "not_replayed")
    assert rows(summary)["large"]["joules"]["value"] > 0


@pytest.mark.parametrize(("name", "outcome"), [("it faults", "faulted"), ("it hangs\x1b[2J '$(x)", "hung")])
def test_a_kernel_that_fails_ends_the_job_with_the_results_so_far_and_can_be_skipped(shell, name, outcome):
    cuda = FakeCuda(shell)
    script = f"gpu.loop(lambda: [gpu.launch('large', 6e-4), gpu.launch({name!r}, 3e-4)], 2); tell('done')"
    traced = cuda.record(script, ["--replay"], status=1)
    assert (outcomes(traced), traced.told) == ([("large", "repeated"), (name, outcome)], [])
    summary = shell.summary()
    assert summary["replay"]["accepted"] == 1
    assert "\x1b" not in traced.stderr

    for message in (traced.stderr, warning(summary, "replay_failed")):
        [advice] = re.findall(r"--replay-skip '[^']*'", message)[:1]
        assert shlex.split(advice)[1] in name
    traced = cuda.record(script, ["--replay", *shlex.split(advice)])
    assert (outcomes(traced), traced.told) == ([("large", "repeated"), (name, "skipped")], ["done"])


def test_ranks_on_one_gpu_share_the_replays_wait_for_each_other_and_end_when_that_is_done(shell, launcher):
    """Under srun, two of the four are on another node, where they only trace."""
    places = ["-N", "2", "-n", "4", "--overcommit"] if launcher == ["srun"] else ["-n", "2"]
    cuda = FakeCuda(shell)
    uuids = {host: cuda.nvml.uuid(0, host) for host in ("node1", "node2", os.uname().nodename)}
    script = f"""{LOOP}
os.environ["FAKE_CUDA_UUIDS"] = {uuids}[os.uname().nodename]
while True:
    step(), gpu.sync()
"""
    result = shell.hpcenergy("--replay", "--replay-exit", *launcher, *places, *cuda.program(script))
    assert "replayed 2 kinds of kernel" in result.stderr
    node, *others = JobFile(str(shell.folder / "job.h5")).nodes()
    found = sorted((one for rank in node.ranks for one in rank.replays), key=lambda one: one.begin_ns)
    assert [(one.symbol, one.outcome) for one in found] == [
        ("large", "repeated"),
        ("small", "repeated"),
        ("", "ended"),
    ]
    assert not any(rank.replays for other in others for rank in other.ranks)
    for rank, stretch in itertools.product(node.ranks, [one for replay in found for one in replay.stretches]):
        assert not (
            (rank.gpu_calls["end_ns"] > stretch.begin_ns) & (rank.gpu_calls["time_ns"] < stretch.end_ns)
        ).any()
    summary = shell.summary()
    assert (summary["job"]["exit_code"], summary["job"]["complete"], summary["replay"]["accepted"]) == (
        0,
        True,
        2,
    )
    assert summary["replay"]["replayed_fraction"] > 0.95
    assert rows(summary).get("(not traced)", {"share": 0})["share"] < 0.01


def test_small_kinds_of_work_that_keep_turning_up_do_not_put_off_the_end(shell):
    script = """
for number in range(12):
    gpu.loop(lambda: [gpu.launch("large", 1e-3), gpu.launch(f"small {number}", 35e-6)], 3)
tell("done")
"""
    traced = FakeCuda(shell).record(script, ["--replay", "--replay-exit"])
    assert (repeated(traced)[0], outcomes(traced)[-1], traced.told) == ("large", ("", "ended"), [])


def test_a_rank_that_is_killed_during_its_replay_holds_no_other(shell):
    script = f"""{LOOP}
import threading
if child := os.fork():
    os.waitpid(child, 0)
    tell(gpu.loop(step, 0.1) > 0)
else:
    def kill_in_a_replay():
        while gpu.variable("checkpoints").value == 0:
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    threading.Thread(target=kill_in_a_replay).start()
    gpu.loop(step, 60)
"""
    assert FakeCuda(shell).record(script, ["--replay"]).told == [True]


def test_a_job_that_is_suspended_in_a_replay_loses_no_thread_s_work(shell):
    script = f"""{LOOP}
import subprocess, threading
counts = []
threads = [threading.Thread(target=lambda: counts.append(gpu.loop(step, 2))) for _ in range(4)]
gpu.start(), [thread.start() for thread in threads]
while gpu.variable("checkpoints").value == 0:
    time.sleep(0.01)
subprocess.run(["sh", "-c", "kill -STOP $PPID; sleep 1.2; kill -CONT $PPID"])
[thread.join() for thread in threads]
tell(3 * sum(counts) - {MEMORY})
"""
    assert FakeCuda(shell).record(script, ["--replay"]).told == [0]


def test_only_the_command_line_asks_for_a_replay(shell):
    shell.env |= {"HPCENERGY_REPLAY": "1", "HPCENERGY_REPLAY_EXIT": "1"}
    assert FakeCuda(shell).record(f"{LOOP}\ngpu.loop(step, 1.5)").rank.replays == []
    (shell.folder / "site.toml").write_text("[defaults]\nreplay = true\n")
    shell.env["HPCENERGY_CONFIG"] = "site.toml"
    assert "'replay' can be given only on the command line" in shell.refused("run", "true")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--replay-exit", "run", "true"], "go with --replay"),
        (["--replay", "--fence", "always", "run", "true"], "--replay traces kernels without fences"),
        (["--replay", "--replay-after", "nan", "run", "true"], "is not a time"),
        (["--replay", "--replay-skip", "", "run", "true"], "give a part of each kernel's name"),
        (["--replay", "--replay-skip", "x" * 127, "run", "true"], "1 to 126 characters"),
        (["--replay", "doctor"], "not for doctor"),
    ],
)
def test_options_that_make_no_sense_are_refused_in_one_line(shell, words, cause):
    assert cause in shell.refused(*words)
