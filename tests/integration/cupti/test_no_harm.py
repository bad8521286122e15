"""Other tools, other processes and graph captures, while kernels are traced."""

import shutil

import pytest

from support.cuda import FakeCuda, Traced, put_cupti
from support.jobs import calls


@pytest.mark.parametrize("by_script", [False, True])
def test_a_tool_that_cuda_is_told_to_load_keeps_its_place(shell, by_script):
    cuda = FakeCuda(shell)
    (shell.folder / "tool.c").write_text(
        '#include <unistd.h>\nint InitializeInjection(void) { return write(1, "1\\n", 2); }'
    )
    tool = shell.compile(shell.folder / "tool.c", "-shared", "-fPIC")
    traced = cuda.record(
        "gpu.launch('kernel'); tell(gpu.loaded_cuptis())",
        launcher=["run", "--", *["env", f"CUDA_INJECTION64_PATH={tool}"] * by_script],
        env=None if by_script else {"CUDA_INJECTION64_PATH": tool},
    )
    assert (traced.told, traced.status, traced.rank.gpu_traces) == ([1, []], ["other_tool"], [])


@pytest.mark.parametrize(
    ("first", "options"),
    [("", []), ("", ["--no-preload"]), ("gpu.start(); gpu.driver.fake_unprompted_fill()", [])],
    ids=["seen", "unseen", "after_cuda_starts"],
)
def test_a_profiler_that_comes_before_any_launch_keeps_cupti_and_kokkos_is_fenced(shell, first, options):
    script = f"""{first}
tell(gpu.start_profiler())
kokkos = gpu.Kokkos()
kokkos.parallel_for("flux")
tell(kokkos.fences)
"""
    traced = FakeCuda(shell).record(script, ["--kernels", *options])
    assert (traced.told, traced.status[-1], traced.rank.gpu_traces) == ([0, 2], "other_tool", [])


@pytest.mark.parametrize("first", ["", "gpu.graph_of('a')"], ids=["plain", "with_graphs"])
@pytest.mark.parametrize("by_dlopen", [False, True], ids=["linked", "by_dlopen"])
def test_a_profiler_that_comes_later_gets_cupti_and_the_rest_is_lost(shell, first, by_dlopen):
    script = f"""{first}
kokkos = gpu.Kokkos()
kokkos.parallel_for("before")
gpu.sync()
tell(gpu.start_profiler(by_dlopen={by_dlopen}))
kokkos.parallel_for("after")
"""
    traced = FakeCuda(shell).record(script)
    assert (traced.told, traced.status) == ([0], ["cupti", "other_tool"])
    assert traced.launching_regions() == ["before"]
    [(begin_ns, end_ns)] = traced.track.lost
    assert traced.track.windows[0][1] <= begin_ns < end_ns == traced.rank.end_ns
    assert calls(shell.summary()) == {"before": 1, "after": 1}


def test_a_profiler_with_a_copy_of_cupti_of_its_own_can_subscribe(shell):
    copy = put_cupti(shell.folder / "triton", "libcupti.so", version=26)
    traced = FakeCuda(shell).record(f"""
        from ctypes import CDLL, byref, c_int, c_void_p
        gpu.launch("before"), gpu.sync()
        own, subscriber, version = CDLL({str(copy)!r}), c_void_p(), c_int()
        own.cuptiGetVersion(byref(version))
        tell([version.value, own.cuptiSubscribe(byref(subscriber), gpu._ignore, None)])
        tell([own.cuptiUnsubscribe(subscriber), hasattr(own, "cuptiNoSuchFunction")])
    """)
    assert (traced.told, traced.status) == ([[26, 0], [0, False]], ["cupti", "other_tool"])


def test_a_profiler_that_is_only_looked_up_does_not_end_the_trace(shell):
    traced = FakeCuda(shell).record("""
        import ctypes
        gpu.launch("before")
        ctypes.CDLL("libcupti.so.13").cuptiSubscribe
        gpu.launch("after"), gpu.sync()
    """)
    assert (traced.status, traced.names()) == (["cupti"], ["before", "after"])


def test_a_helper_that_starts_cuda_and_launches_nothing_gets_no_thread_and_no_track(shell):
    traced = FakeCuda(shell).record("""
        import subprocess
        gpu.launch("before")
        helper = "import fake_gpu, os; fake_gpu.start(); print(len(os.listdir('/proc/self/task')))"
        subprocess.run([sys.executable, "-c", helper], check=True)
        gpu.launch("after")
        gpu.sync()
    """)
    assert (traced.told, traced.names(), traced.track.lost) == ([1], ["before", "after"], [])


def test_forked_children_have_their_own_tracks_and_do_not_end_their_parents(shell):
    traced = FakeCuda(shell).record("""
        def in_child(work):
            if not os.fork():
                work()
                sys.exit(3)
            tell(os.waitstatus_to_exitcode(os.wait()[1]))
        in_child(lambda: (gpu.launch("child"), gpu.sync()))
        gpu.launch("before")
        in_child(lambda: None)
        time.sleep(0.05)
        gpu.launch("after")
        gpu.sync()
    """)
    rows, (child, parent) = traced.rank.gpu_calls, traced.rank.gpu_traces
    assert (traced.told, traced.names()) == ([3, 3], ["child", "before", "after"])
    assert rows["track"].tolist() == [0, 1, 1]
    assert child.life[1] < parent.life[0] < rows["time_ns"][-1] - 25e6 < parent.life[1]
    assert (len(parent.windows), child.lost, parent.lost) == (1, [], [])


def test_a_signal_that_the_program_blocks_does_not_land_in_our_thread(shell):
    traced = FakeCuda(shell).record("""
        import signal
        gpu.launch("kernel")
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.1)
        tell(signal.sigwait([signal.SIGUSR1]) == signal.SIGUSR1)
    """)
    assert (traced.told, traced.names()) == ([True], ["kernel"])


@pytest.mark.parametrize("function", ["cuStreamBeginCapture", "cuStreamBeginRecaptureToGraph"])
@pytest.mark.parametrize(
    ("options", "note", "later_syncs"), [([], "seen", 2), (["--no-preload"], "unseen", 0)]
)
def test_sync_does_not_break_a_graph_capture(shell, function, options, note, later_syncs):
    script = f"""
        import hpcenergy
        def syncs_of_a_region():
            before = gpu.variable("syncs").value
            with hpcenergy.region("step"):
                gpu.launch("kernel")
            return gpu.variable("syncs").value - before
        gpu.launch("first")
        tell(syncs_of_a_region())
        assert gpu.end_capture() is None
        gpu.begin_capture(function="{function}")
        tell(syncs_of_a_region())
        tell(gpu.end_capture() is not None)
        tell(syncs_of_a_region())
    """
    traced = FakeCuda(shell).record(script, ["--sync", *options])
    assert (traced.told, traced.rank.notes["graph_capture"]) == ([2, 0, True, later_syncs], [note])


@pytest.mark.parametrize("front", [[], ["env"]], ids=["first", "behind_another_program"])
def test_nsight_compute_does_not_find_the_variable_that_makes_it_refuse(shell, front):
    FakeCuda(shell)
    ncu = shell.folder / "ncu"
    shutil.copy(shutil.which("printenv"), ncu)
    result = shell.hpcenergy("--kernels", "run", "--", *front, ncu)
    assert "HPCENERGY_HOOK=" in result.stdout
    assert "CUDA_INJECTION64_PATH" not in result.stdout
    assert Traced.read(shell.folder / "job.h5").status == ["other_tool"]


def test_kokkos_goes_back_to_fences_if_cupti_reports_none_of_its_launches(shell):
    traced = FakeCuda(shell).record("""
        kokkos = gpu.Kokkos()
        for _ in range(30):
            kokkos.parallel_for("flux", launches=0)
        tell(kokkos.fences)
    """)
    assert traced.told[0] >= 20
    assert traced.status == ["cupti", "blind"]
    assert "not_traced" in [warning["code"] for warning in shell.summary()["warnings"]]
