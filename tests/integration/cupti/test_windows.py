"""Tracing in windows, when tracing everything would cost too much. A second window comes within 48 s."""

import numpy as np
import pytest

from support.cuda import FakeCuda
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
        gpu.begin_capture(9, by_driver=True)
        while not tracing.value:
            time.sleep(0.01)
        tell(gpu.end_capture(9, by_driver=True) is not None)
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


def test_all_kernels_traces_every_launch(shell):
    script = f"for _ in range({MANY}): gpu.launch('quick')\ntime.sleep(0.2); gpu.launch('last'); gpu.sync()"
    traced = FakeCuda(shell).record(script, ["--all-kernels"])
    assert traced.counts() == {"quick": MANY, "last": 1}
    assert (len(traced.track.windows), traced.track.lost) == (1, [])


def test_all_kernels_turns_to_windows_after_five_budgets_of_events(shell):
    script = "tell(gpu.repeat(lambda: gpu.launch('quick'), then=100)); gpu.sync()"
    traced = FakeCuda(shell).record(script, ["--all-kernels", "--max-events", MANY // 2])
    assert 5 * MANY // 2 - 1 <= len(traced.rank.gpu_calls) < traced.told[0]
