"""What is recorded of each kernel and copy."""

import importlib.util

import pytest

from hpcenergy.store.combine import Combined
from hpcenergy.store.job_file.reader import JobFile
from support.cuda import FakeCuda, Traced
from support.hardware import FakeGpu
from support.jobs import calls, need

KOKKOS = """
kokkos = gpu.Kokkos()
with kokkos.region("step"):
    kokkos.parallel_for("flux", launches=2)
    kokkos.parallel_for("update")
gpu.sync()
tell(kokkos.fences)
"""


def test_kernels_and_copies_have_their_names_streams_and_device_times(shell):
    cuda = FakeCuda(shell)
    traced = cuda.record("""
        tell(time.time_ns())
        gpu.launch("_Z4fluxPd", 0.02)
        gpu.launch("beside", 0.003, stream=9)
        gpu.launch("x" * 5000, 0.001)
        assert gpu.launch("fails", device=5)
        for sort in gpu.TRANSFERS:
            gpu.transfer(sort, 0.002)
        gpu.sync()
        tell(time.time_ns())
    """)
    rows = traced.rank.gpu_calls
    kinds = [traced.regions.kinds[number] for number in rows["name"]]
    lengths_ns = rows["end_ns"] - rows["time_ns"]
    copies = ["(copy to GPU)", "(copy from GPU)", "(copy within GPU)", "(memset)", "(copy to another GPU)"]
    assert sorted(zip(traced.names(), kinds, rows["stream"], lengths_ns, rows["launch"], strict=True)) == [
        *((name, "gpu_copy", 7, 2_000_000, 0) for name in sorted(copies)),
        ("_Z4fluxPd", "gpu_kernel", 7, 20_000_000, 1),
        ("beside", "gpu_kernel", 9, 3_000_000, 2),
        ("x" * 5000, "gpu_kernel", 7, 1_000_000, 3),
    ]
    assert [name for name in traced.names() if name in copies] == copies
    before_ns, after_ns = traced.told
    assert before_ns - 20e6 < rows["time_ns"][0] < rows["end_ns"][-1] < after_ns + 20e6
    [(open_ns, close_ns)] = traced.track.windows
    assert traced.rank.begin_ns < open_ns == traced.track.life[0] < close_ns <= traced.track.life[1]
    assert (traced.status, traced.track.gpu, traced.track.lost) == (["cupti"], cuda.uuids[0], [])


def test_work_belongs_to_the_region_that_launched_it_however_late_it_runs(shell):
    need(importlib.util.find_spec("nvtx"), "the nvtx package")
    traced = FakeCuda(shell).record("""
        import hpcenergy, nvtx, threading
        gpu.launch("outside", 0.05)
        with hpcenergy.region("solve"):
            gpu.launch("annotated")
            with nvtx.annotate("range"):
                gpu.transfer("peer")
            worker = threading.Thread(target=gpu.launch, args=["backward"])
            worker.start()
            worker.join()
        tell(gpu.variable("syncs").value)
        gpu.sync()
    """)
    assert traced.launching_regions() == ["", "solve", "solve/range", "solve"]
    assert traced.told == [0]


def test_traced_kokkos_kernels_have_their_labels_and_no_fence(shell):
    traced = FakeCuda(shell).record(KOKKOS)
    assert traced.launching_regions() == ["step/flux", "step/flux", "step/update"]
    assert traced.rank.gpu_calls["starts_call"].tolist() == [1, 0, 1]
    assert traced.told == [0]
    assert calls(shell.summary()) == {"step": 1, "step/flux": 1, "step/update": 1}


@pytest.mark.parametrize(
    ("options", "status"),
    [(["--cupti", "."], ["absent"]), (["--fence", "always"], None), (["--spaced"], None)],
)
def test_kokkos_kernels_that_are_not_traced_are_fenced(shell, options, status):
    traced = FakeCuda(shell).record(KOKKOS + "tell(gpu.loaded_cuptis())", ["--kernels", *options])
    assert (traced.told, traced.status, traced.rank.gpu_traces) == ([6, []], status, [])


def test_each_replay_of_a_graph_gives_its_kernels_and_capturing_gives_none(shell):
    traced = FakeCuda(shell).record("""
        import hpcenergy
        graph = gpu.graph_of("a", "b", "c")
        with hpcenergy.region("replay"):
            for _ in range(5):
                gpu.replay(graph)
        gpu.sync()
    """)
    assert traced.names() == ["a", "b", "c"] * 5
    assert set(traced.launching_regions()) == {"replay"}
    assert (traced.rank.gpu_calls["launch"].any(), traced.track.lost) == (False, [])


def test_each_gpu_of_a_rank_is_a_track_under_the_name_that_nvml_gives_it(shell):
    cuda = FakeCuda(shell, [FakeGpu(), FakeGpu(), FakeGpu()])
    script = 'gpu.launch("first", device=0); gpu.launch("second", device=1); gpu.sync()'
    traced = cuda.record(script, env={"CUDA_VISIBLE_DEVICES": "2,0"})
    gpus = [traced.rank.gpu_traces[track].gpu for track in traced.rank.gpu_calls["track"]]
    assert dict(zip(traced.names(), gpus, strict=True)) == {"first": cuda.uuids[2], "second": cuda.uuids[0]}


def test_ranks_that_share_a_gpu_each_keep_their_own_kernels(shell):
    cuda = FakeCuda(shell)
    script = 'gpu.launch("of rank " + os.environ["PMI_RANK"]); gpu.launch("common"); gpu.sync()'
    traced = cuda.record(script, launcher=["mpiexec", "-n", 2])
    assert [traced.names(rank.gpu_calls) for rank in traced.ranks] == [
        ["of rank 0", "common"],
        ["of rank 1", "common"],
    ]
    assert [[track.gpu for track in rank.gpu_traces] for rank in traced.ranks] == [cuda.uuids] * 2


def test_files_that_are_combined_keep_their_names_regions_and_tracks(shell):
    cuda = FakeCuda(shell)
    script = "import hpcenergy\nwith hpcenergy.region({!r}): gpu.launch({!r}); gpu.launch('both')\ngpu.sync()"
    parts = [cuda.record(script.format(f"in {name}", name), output=f"{name}.h5") for name in "ab"]
    combined = Combined([JobFile(str(shell.folder / f"{name}.h5")) for name in "ab"])
    [node] = combined.nodes()
    for name, part, rank in zip("ab", parts, node.ranks, strict=True):
        whole = Traced([rank], combined.regions, [], "")
        assert (whole.names(), whole.launching_regions()) == ([name, "both"], [f"in {name}"] * 2)
        assert whole.track == part.track
