"""Work whose record is missing lies in a span that is marked as lost, and so never reads as an idle GPU."""

import signal
import subprocess

import pytest

from support.cuda import FakeCuda, Traced
from support.jobs import HPCENERGY
from support.processes import Job

RING_ROWS = 1 << 16


def is_lost(traced, time_ns):
    return any(begin_ns <= time_ns <= end_ns for begin_ns, end_ns in traced.track.lost)


def launching(name):
    """Lines that launch a kernel, and tell a time at which it runs."""
    return f"tell(time.time_ns() + 25_000_000); gpu.launch({name!r}, 0.05); gpu.sync()\n"


#: Long enough for the hook's next flush.
FLUSH = "time.sleep(0.7)\n"


def test_a_kill_keeps_what_was_flushed_and_the_rest_is_lost(shell):
    script = (
        launching("kept") + FLUSH + "gpu.launch('endless', 100); time.sleep(0.1); os.kill(os.getpid(), 9)"
    )
    traced = FakeCuda(shell).record(script, status=None)
    assert traced.names() == ["kept"]
    assert traced.track.lost == [(traced.rank.gpu_calls["end_ns"][0], traced.rank.end_ns)]


def test_an_exit_does_not_wait_for_a_running_kernel_whose_time_is_lost(shell):
    script = launching("kept") + "gpu.launch('endless', 1000); time.sleep(0.1)"
    traced = FakeCuda(shell).record(script)
    assert traced.names() == ["kept"]
    assert not is_lost(traced, traced.told[0])
    assert is_lost(traced, traced.track.windows[0][1] - 50_000_000)


BURN = """
import multiprocessing
def burn(name):
    for _ in range(20):
        gpu.launch(name, 0.001), gpu.sync()
fork = multiprocessing.get_context("fork")
"""


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param("(one := fork.Process(target=burn, args=['last'])).start(); one.join()", id="worker"),
        pytest.param("pool = fork.Pool(1); pool.map(burn, ['last']); pool.close(); pool.join()", id="pool"),
        pytest.param("burn('last'); os._exit(0)", id="_exit"),
        pytest.param("burn('last'); os.execvp('true', ['true'])", id="exec"),
    ],
)
def test_a_process_that_runs_no_exit_handlers_keeps_its_last_kernels(shell, lines):
    traced = FakeCuda(shell).record(BURN + lines)
    assert (traced.counts(), traced.track.lost) == ({"last": 20}, [])


def test_tracing_goes_on_after_an_exec_has_failed(shell):
    traced = FakeCuda(shell).record(f"""{BURN}burn("before")
try:
    os.execv("/no/such/program", ["it"])
except OSError:
    while not gpu.variable("tracing").value:
        time.sleep(0.01)
    time.sleep(0.05), burn("after")
""")
    assert (traced.counts(), traced.track.lost) == ({"before": 20, "after": 20}, [])
    assert traced.track.life[1] >= traced.rank.gpu_calls["end_ns"][-1]


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
def test_a_killed_worker_loses_only_what_cupti_held_and_none_of_the_later_time(shell, is_busy):
    traced = FakeCuda(shell).record(f"""{BURN}
if not os.fork():
    burn("worker"), time.sleep(0.2)
    if {is_busy}:
        gpu.launch("endless", 100), time.sleep(0.05)
    os.kill(os.getpid(), 9)
os.wait(), time.sleep(0.3)
{launching("parent")}""")
    worker, parent = traced.rank.gpu_traces
    assert traced.counts() == {"worker": 20, "parent": 1}
    assert (len(worker.lost), parent.lost) == (is_busy, [])
    assert worker.life[1] < traced.told[0]
    assert traced.rank.notes.get("gpu_lost") == (["killed"] if is_busy else None)


@pytest.mark.parametrize("is_last", [False, True])
def test_the_turns_of_a_graphs_while_node_are_lost_time_and_other_graphs_are_not(shell, is_last):
    traced = FakeCuda(shell).record(f"""
loop, plain = gpu.while_loop("body", 0.01, turns=20), gpu.graph_of("plain", seconds=0.05)
tell(time.time_ns() + 25_000_000); gpu.replay(plain)
tell(time.time_ns() + 200_000_000); gpu.replay(loop); gpu.sync()
if not {is_last}:
    {launching("after")}""")
    assert [is_lost(traced, time_ns) for time_ns in traced.told] == [False, True, False][: 3 - is_last]
    assert traced.rank.notes["gpu_lost"] == ["conditional_graph"]


def test_one_launch_of_a_graph_that_was_made_while_detached_is_lost_time(shell):
    traced = FakeCuda(shell).record(f"""gpu.start()
detaches, tracing = gpu.variable("detaches"), gpu.variable("tracing")
while not detaches.value:
    gpu.launch("quick")
unseen = gpu.graph_of("unseen", seconds=0.1)
while not tracing.value:
    time.sleep(0.01)
time.sleep(0.05)
{launching("before")}tell(time.time_ns() + 50_000_000); gpu.replay(unseen); gpu.sync()
{launching("after")}""")
    assert [is_lost(traced, time_ns) for time_ns in traced.told] == [False, True, False]


def test_a_record_that_cupti_dropped_is_lost_time(shell):
    script = launching("before") + FLUSH + "gpu.variable('drops').value = 1\n"
    traced = FakeCuda(shell).record(script + launching("dropped") + launching("after"))
    assert traced.names() == ["before", "after"]
    assert [is_lost(traced, time_ns) for time_ns in traced.told[:2]] == [False, True]


def test_what_a_full_ring_has_no_room_for_is_lost_time(shell):
    # Each kernel ends before the next launch. So the ring fills, and the hook's wait for room runs out,
    # while the program is still launching and the sampler is still stopped.
    script = f"""{launching("before")}input()
for _ in range({RING_ROWS + 2000}): gpu.launch("flood", 1e-8)
{launching("dropped")}{FLUSH}tell(0); input()
{FLUSH}{launching("first with room")}{FLUSH}{launching("after")}
"""
    words = [HPCENERGY, "--all-kernels", "run", "--", *FakeCuda(shell).program(script)]
    with shell.start(*words, stdin=subprocess.PIPE) as wrapper:
        before_ns = int(wrapper.stdout.readline())
        [sampler] = Job(shell).samplers()
        sampler.send(signal.SIGSTOP)
        try:
            print(file=wrapper.stdin, flush=True)
            dropped_ns, _ = int(wrapper.stdout.readline()), wrapper.stdout.readline()
        finally:
            sampler.send(signal.SIGCONT)
        stdout, _ = wrapper.communicate("\n")
    traced = Traced.read(shell.folder / "job.h5", stdout)
    counts = traced.counts()
    assert RING_ROWS - 2000 < counts.pop("flood") < RING_ROWS
    assert counts == {"before": 1, "first with room": 1, "after": 1}
    assert [is_lost(traced, time_ns) for time_ns in (before_ns, dropped_ns, traced.told[-1])] == [
        False,
        True,
        False,
    ]
