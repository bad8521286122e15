"""Regions get the GPU's energy for when their work ran, with no option and no wait. The GPU draws 200 W."""

import pytest

from support.cuda import FakeCuda
from support.hardware import FakeGpu
from support.jobs import HPCENERGY, PROGRAMS, codes, regions
from support.synthetic import covers

LAUNCH_AND_WAIT = """
    import hpcenergy
    gpu.start()
    with hpcenergy.region("flux"): gpu.launch("f", 1)
    with hpcenergy.region("io"): gpu.sync()
    tell(gpu.variable("syncs").value)
"""


def on_gpu(summary, path):
    return regions(summary)[path]["energy"]["gpu"]


def lead(shell):
    return shell.hpcenergy("summarize", "job.h5").stdout.split("\n\n")[1]


def test_the_region_that_launches_gets_the_energy_and_not_the_one_that_waits(shell):
    assert FakeCuda(shell).record(LAUNCH_AND_WAIT, []).told == [1]
    summary = shell.summary()
    assert on_gpu(summary, "flux")["value"] == pytest.approx(200, rel=0.05)
    assert on_gpu(summary, "flux")["resolution"] == "measured"
    assert on_gpu(summary, "io")["value"] < 10
    assert "Largest region: flux" in lead(shell)
    assert "unfenced" not in codes(summary)


@pytest.mark.parametrize("cause", ["old driver", "no preload", "deep binding"])
def test_with_no_edges_a_region_keeps_its_time_share_gets_a_range_that_holds_and_does_not_lead(shell, cause):
    first = (
        '\n    import ctypes; ctypes.CDLL("libanl.so.1", os.RTLD_DEEPBIND)' if cause == "deep binding" else ""
    )
    cuda = FakeCuda(shell, has_edges=cause != "old driver")
    traced = cuda.record(first + LAUNCH_AND_WAIT, ["--no-preload"] if cause == "no preload" else [])
    summary = shell.summary()
    assert (traced.told, len(traced.rank.gpu_edges)) == ([1], 0)
    assert on_gpu(summary, "io")["value"] == pytest.approx(200, rel=0.1)
    assert (covers(on_gpu(summary, "flux"), 200), covers(on_gpu(summary, "io"), 0)) == (True, True)
    assert "Largest" not in lead(shell)
    assert "unfenced" in codes(summary)


def test_a_process_with_no_gpu_work_cannot_be_ahead_and_no_gpu_is_opened_for_it(shell):
    traced = FakeCuda(shell).record(
        """
        import ctypes, hpcenergy
        with hpcenergy.region("read"): time.sleep(0.5)
        gpu.start()
        with hpcenergy.region("mesh"): time.sleep(0.5)
        context = ctypes.c_void_p()
        gpu.driver.cuCtxGetCurrent(ctypes.byref(context))
        tell([context.value, gpu.variable("edges").value])
        """,
        ["--gpus", "all"],
    )
    summary = shell.summary()
    assert traced.told == [[None, 0]]
    assert {on_gpu(summary, path)["resolution"] for path in ("read", "mesh")} == {"measured"}


@pytest.mark.parametrize("has_edges", [True, False])
def test_kokkos_regions_are_not_fenced(shell, has_edges):
    script = """
        kokkos = gpu.Kokkos()
        for _ in range(300):
            with kokkos.region("flux"): kokkos.parallel_for("f", 3e-3)
            with kokkos.region("dt"): kokkos.parallel_for("d", 2e-4); gpu.sync()
        tell(kokkos.fences)
    """
    assert FakeCuda(shell, has_edges=has_edges).record(script, []).told == [0]
    flux = on_gpu(shell.summary(), "flux")
    assert covers(flux, 180) or flux["value"] == pytest.approx(180, rel=0.05)
    # A busy machine leaves few samples, and then the range is wide.
    assert (flux["value"] > 160 or flux["low"] < 160 < flux["value"] * 3) == has_edges


@pytest.mark.parametrize(
    ("sync", "options", "has_edges", "waits"),
    [
        ("True", [], True, 0),
        ("True", [], False, 2),
        ("True", ["--fence", "always"], True, 2),
        ("wait", [], True, 2),
    ],
)
def test_sync_true_takes_an_edge_where_it_can_and_a_function_is_always_called(
    shell, sync, options, has_edges, waits
):
    script = f"""
        import hpcenergy, types
        waits = []
        def wait(): waits.append(gpu.sync())
        cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=wait)
        cuda.is_current_stream_capturing = lambda: False
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
        gpu.launch("first")
        with hpcenergy.region("flux", sync={sync}): gpu.launch("f", 0.5)
        tell(len(waits))
        gpu.sync()
    """
    assert FakeCuda(shell, has_edges=has_edges).record(script, options).told == [waits]
    assert on_gpu(shell.summary(), "flux")["value"] == pytest.approx(100, rel=0.1)


def test_past_the_budget_calls_are_sampled_and_the_ranges_hold(shell):
    traced = FakeCuda(shell).record(
        """
        import hpcenergy
        gpu.launch("first")
        with hpcenergy.region("solve"):
            for step in range(4000):
                with hpcenergy.region("flux"): gpu.launch("f", 400e-6)
                with hpcenergy.region("update"): gpu.launch("u", 100e-6)
                if step % 50 == 49:
                    with hpcenergy.region("log"): gpu.sync()
        """,
        [],
    )
    summary = shell.summary()
    assert 100 < len(traced.rank.gpu_edges) < len(traced.rank.events) / 3
    flux, update = (on_gpu(summary, f"solve/{name}") for name in ("flux", "update"))
    # On a busy machine the GPU also waits for the host, and that time is the regions' too.
    assert (flux["high"] > 320, update["high"] > 80) == (True, True)
    assert flux["value"] > 2 * update["value"]
    assert "unfenced" not in codes(summary)


def test_a_kernel_that_waits_for_the_host_does_not_hang_it(shell):
    traced = FakeCuda(shell).record(
        """
        import hpcenergy
        gpu.launch("waits", 3600)
        for step in range(100_000):
            with hpcenergy.region("step"): step % 100 or time.sleep(0.001)
        tell(gpu.variable("edges").value)
        """,
        [],
    )
    assert 20 < traced.told[0] < 300


def test_an_edge_does_not_wait_for_a_thread_that_holds_the_driver(shell):
    traced = FakeCuda(shell).record(
        """
        import hpcenergy, threading
        gpu.launch("waits", 3600)
        threading.Thread(target=gpu.driver.fake_blocking_copy, daemon=True).start()
        time.sleep(0.1)
        for step in range(1000):
            with hpcenergy.region("step"): pass
        tell(step)
        """,
        [],
    )
    assert (traced.told, len(traced.rank.gpu_edges)) == ([999], 0)


@pytest.mark.parametrize("ppm", [-80, 80])
def test_edges_stay_on_the_host_s_clock_when_the_gpu_s_drifts(shell, ppm):
    script = f"""
        import hpcenergy
        gpu.launch("first")
        gpu.variable("clock_ppm").value = {ppm}
        for _ in range(40):
            with hpcenergy.region("rest"): time.sleep(0.05)
    """
    edges = FakeCuda(shell).record(script, []).rank.gpu_edges
    assert 0 <= (edges["gpu_ns"] - edges["time_ns"])[-20:].min() < 20_000


def test_edges_go_on_after_a_reset_a_fork_and_on_each_gpu(shell):
    traced = FakeCuda(shell, [FakeGpu(), FakeGpu()]).record(
        """
        import hpcenergy
        def step(name, device):
            gpu.launch("first", device=device)
            with hpcenergy.region(name): gpu.launch("kernel", 0.3, device=device)
            gpu.sync()
        step("before", 0)
        gpu.driver.cuDevicePrimaryCtxReset_v2(0)
        if not (child := os.fork()):
            edges = gpu.variable("edges").value
            with hpcenergy.region("child"): pass
            os._exit(gpu.variable("edges").value - edges)
        tell(os.waitpid(child, 0)[1])
        step("after", 0)
        step("other", 1)
        """,
        [],
    )
    edges = traced.rank.gpu_edges
    assert traced.told == [0]
    assert (edges["gpu_ns"] - edges["time_ns"] > 0.2e9).tolist() == [False, True] * 3


@pytest.mark.parametrize("way", ["linked", "dlsym", "runtime", "default", "next"])
def test_no_capture_breaks_however_the_program_finds_the_driver(shell, way):
    driver = FakeCuda(shell).folder / "libcuda.so.1"
    program = shell.compile("capture_race.c", "-D_GNU_SOURCE", driver, "-pthread", "-ldl")
    wanted_edges = 0 if way == "next" else 11
    broken, edges = map(int, shell.hpcenergy("run", "--", program, way, wanted_edges).stdout.split())
    assert broken == 0
    assert edges == 0 if way == "next" else edges > 10


def _interposer(shell, chains):
    flags = "-D_GNU_SOURCE", "-shared", "-fPIC", "-O2", f"-DINTERPOSER={int(chains)}"
    shell.run("cc", *flags, PROGRAMS / "lookups.c", "-o", "libother.so", "-ldl")
    return shell.folder / "libother.so"


def test_no_edge_is_made_behind_an_interposer_that_passes_us_by(shell):
    driver = FakeCuda(shell).folder / "libcuda.so.1"
    program = shell.compile("capture_race.c", "-D_GNU_SOURCE", driver, "-pthread", "-ldl")
    env = {"LD_PRELOAD": _interposer(shell, chains=False)}
    assert shell.hpcenergy("run", "--", program, "runtime", env=env).stdout.split() == ["0", "0"]


@pytest.mark.parametrize("beside", ["nothing", "asan", "an interposer in front", "an interposer behind"])
def test_dlsym_and_dlopen_answer_as_without_us(shell, beside):
    (shell.folder / "own").mkdir()
    flags = "-D_GNU_SOURCE", "-shared", "-fPIC", "-DLIBRARY"
    shell.run("cc", *flags, PROGRAMS / "lookups.c", "-o", "own/libprivate.so", "-ldl")
    flags, env = ["-D_GNU_SOURCE", f"-Wl,-rpath,{shell.folder}/own"], {"ASAN_OPTIONS": "detect_leaks=0"}
    if beside == "asan":
        flags += ["-fsanitize=address", "-Wl,--disable-new-dtags"]
    elif beside == "an interposer in front":
        env["LD_PRELOAD"] = _interposer(shell, chains=True)
    elif beside == "an interposer behind":
        flags += ["-Wl,--no-as-needed", _interposer(shell, chains=True)]
    program = shell.compile("lookups.c", *flags, "-ldl")
    bare = shell.run(program, env=env).stdout
    assert shell.run(HPCENERGY, "run", "--", program, env=env).stdout == bare
    assert "\nprivate\n" in bare
    assert ("interposed 1" in bare) == ("interposer" in beside)
