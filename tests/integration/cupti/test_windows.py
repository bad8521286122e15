"""Tracing in windows, when tracing everything would cost too much. A second window comes within 5 s."""

import time

import numpy as np
import pytest

from support.cuda import FakeCuda, put_cupti
from support.hardware import FakeGpu
from support.jobs import calls

#: More launches than the first window pays for.
MANY = 40_000


def test_quick_launches_are_traced_in_windows_with_cupti_detached_between_and_counts_stay_exact(shell):
    traced = FakeCuda(shell).record("""
        kokkos = gpu.Kokkos()
        with kokkos.region("solve"):
            steps = gpu.repeat(lambda: kokkos.parallel_for("flux"), windows=2, then=100)
        gpu.sync()
        tell([steps, kokkos.fences, gpu.variable("detaches").value])
    """)
    [(steps, fences, detaches)] = traced.told
    rows, windows = traced.rank.gpu_calls, traced.track.windows
    assert (fences, traced.track.lost) == (0, [])
    assert len(windows) >= 2
    assert detaches >= 1
    assert calls(shell.summary()) == {"solve": 1, "solve/flux": steps}
    assert set(traced.launching_regions()) <= {"solve/flux", ""}
    assert traced.launching_regions().count("") <= len(windows)
    # The driver's count shows what was left out: nothing within a window.
    assert len(rows) < steps
    for open_ns, close_ns in windows[:2]:
        inside = rows["launch"][(open_ns <= rows["time_ns"]) & (rows["time_ns"] <= close_ns)]
        assert set(np.diff(np.sort(inside)).tolist()) == {1}


OVERLAP = """
import threading
gpu.variable("launch_microseconds").value = 200_000
threads = [threading.Thread(target=gpu.launch, args=["threaded"]) for _ in range(2)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
gpu.variable("launch_microseconds").value = 0
"""


@pytest.mark.parametrize(
    ("first", "detaches"),
    [
        pytest.param("gpu.launch('plain')", 1, id="none"),
        pytest.param("gpu.graph_of('a')", 0, id="graph"),
        pytest.param(OVERLAP, 0, id="threads"),
        pytest.param("gpu.launch('far', device=1)", 0, id="devices"),
        pytest.param("gpu.launch('ncclDevKernel_AllReduce')", 0, id="nccl"),
    ],
)
def test_cupti_is_only_disabled_where_detaching_could_harm_the_program(shell, first, detaches):
    script = f"""{first}
steps = gpu.repeat(lambda: gpu.launch("quick"), then=200)
gpu.sync()
tell([steps, min(gpu.variable("detaches").value, 1)])
"""
    traced = FakeCuda(shell, [FakeGpu(), FakeGpu()]).record(script)
    [(steps, seen)] = traced.told
    assert seen == detaches
    assert 0 < traced.counts()["quick"] < steps


@pytest.mark.parametrize("threads", [1, 2])
def test_a_window_closes_only_while_no_thread_is_in_a_call(shell, threads):
    traced = FakeCuda(shell).record(f"""
        import threading
        gpu.graph_of("keeps CUPTI attached")
        gpu.variable("launch_microseconds").value = 20
        arguments = {{"target": gpu.repeat, "args": [lambda: gpu.launch("quick")], "kwargs": {{"then": 100}}}}
        threads = [threading.Thread(**arguments) for _ in range({threads})]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        tell(gpu.variable("cut_calls").value)
        gpu.sync()
    """)
    assert (traced.told, traced.track.lost) == ([0], [])


def test_a_capture_that_begins_while_detached_is_not_broken_and_its_unseen_graph_is_lost_time(shell):
    traced = FakeCuda(shell).record("""
        gpu.start()
        detaches, tracing = gpu.variable("detaches"), gpu.variable("tracing")
        while not detaches.value:
            gpu.launch("quick")
        unseen = gpu.graph_of("unseen")
        gpu.begin_capture(9)
        while not tracing.value:
            time.sleep(0.01)
        tell(gpu.end_capture(9) is not None)
        time.sleep(0.05)
        for _ in range(100):
            gpu.replay(unseen)
        gpu.sync()
    """)
    assert traced.told == [True]
    assert traced.track.lost == traced.track.windows[-1:]
    assert set(traced.counts()) == {"quick"}


@pytest.mark.parametrize("until_next_window", [False, True])
def test_records_that_come_after_their_window_has_closed_are_not_taken_for_lost(shell, until_next_window):
    traced = FakeCuda(shell).record(f"""
        graph = gpu.graph_of("a", "b", seconds=2e-5)
        gpu.variable("late_graphs").value = 1
        gpu.repeat(lambda: gpu.replay(graph))
        gpu.sync()
        while {until_next_window} and gpu.variable("windows").value < 2:
            time.sleep(0.05)
    """)
    assert traced.rank.gpu_calls["time_ns"][-1] > traced.track.windows[0][1]
    assert traced.track.lost == []


def test_a_loop_that_follows_a_long_warm_up_is_traced_within_seconds(shell):
    traced = FakeCuda(shell).record("""
        gpu.repeat(lambda: gpu.launch("prepare"), then=50)
        tell(time.time_ns())
        tracing = gpu.variable("tracing")
        while not tracing.value:
            gpu.launch("solve", 0.001), gpu.sync()
        gpu.loop(lambda: gpu.launch("solve", 0.001), 0.1)
    """)
    assert traced.counts()["solve"] > 10
    assert traced.track.windows[1][0] - traced.told[0] < 5e9


@pytest.mark.parametrize("change", ["power", "launches"])
def test_a_change_opens_a_window_in_all_ranks_at_once(shell, change):
    # The power is high for the first half of a period that began in 1970.
    change_at = time.time() + 5
    gpu = FakeGpu(watts=500, low_watts=150 if change == "power" else 500, period_seconds=2 * change_at)
    script = f"""
        kokkos, tracing = gpu.Kokkos(), gpu.variable("tracing")
        def launch_until(condition, is_quick):
            while not condition():
                for _ in range(50 if is_quick else 1):
                    kokkos.parallel_for("quick") if is_quick else gpu.launch("slow")
                time.sleep(0.002)
        gpu.launch("first")
        launch_until(lambda: time.time() > {change_at} - 1.5, False)
        gpu.repeat(lambda: gpu.launch("prepare"))
        time.sleep(max({change_at} - time.time(), 0))
        is_quick = {change == "launches"} and os.environ["PMI_RANK"] == "0"
        launch_until(lambda: tracing.value or time.time() > {change_at} + 5, is_quick)
        time.sleep(0.1)
    """
    # The first window uses most of these rows, so the schedule's own next one is over 8 s away.
    options = "--kernels", "--max-events", 45_000
    traced = FakeCuda(shell, [gpu]).record(script, options, ["mpiexec", "-n", 2])
    first, second = (rank.gpu_traces[0].windows[1][0] / 1e9 for rank in traced.ranks)
    assert change_at < first < change_at + 5
    assert first == pytest.approx(second, abs=0.1)


@pytest.mark.parametrize("first", ["", "gpu.graph_of('a')"], ids=["detaching", "with_graphs"])
def test_a_cupti_that_can_deadlock_is_never_disabled_and_gives_only_the_windows_calls(shell, first):
    cuda = FakeCuda(shell)
    put_cupti(cuda.folder, version=130000)
    traced = cuda.record(f"""{first}
for _ in range({MANY // 100}):
    [gpu.launch("quick") for _ in range(100)], time.sleep(0.0005)
while gpu.variable("windows").value < 2:
    gpu.launch("slow"), time.sleep(0.001)
gpu.loop(lambda: gpu.launch("last", 0.001), 0.05)
tell(gpu.variable("detaches").value)
""")
    rows, windows = traced.rank.gpu_calls, traced.track.windows
    assert (traced.told, traced.track.lost, len(windows)) == ([0 if first else 1], [], 2)
    assert traced.counts()["quick"] < MANY
    assert traced.counts()["last"] > 0
    assert not np.any((windows[0][1] + 20e6 < rows["time_ns"]) & (rows["time_ns"] < windows[1][0]))


def test_all_kernels_traces_every_launch(shell):
    script = f"for _ in range({MANY}): gpu.launch('quick')\ntime.sleep(0.2); gpu.launch('last'); gpu.sync()"
    traced = FakeCuda(shell).record(script, ["--all-kernels"])
    assert traced.counts() == {"quick": MANY, "last": 1}
    assert (len(traced.track.windows), traced.track.lost) == (1, [])


def test_all_kernels_turns_to_windows_after_five_budgets_of_events(shell):
    script = "tell(gpu.repeat(lambda: gpu.launch('quick'), then=100)); gpu.sync()"
    traced = FakeCuda(shell).record(script, ["--all-kernels", "--max-events", MANY // 2])
    assert 5 * MANY // 2 - 1 <= len(traced.rank.gpu_calls) < traced.told[0]
