"""Work whose record is missing lies in a span that is marked as lost, and so never reads as an idle GPU."""

import signal
import subprocess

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
