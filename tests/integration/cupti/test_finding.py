"""Which libcupti is loaded, and what doctor says of it."""

import json
import os
import shutil

import pytest

from support.cuda import FakeCuda, put_cupti
from support.shapes import RESULTS, assert_is

SCRIPT = "gpu.launch('kernel'); gpu.sync(); tell(gpu.loaded_cuptis())"


def assert_traced_with(traced, path):
    assert (traced.status, traced.names()) == (["cupti"], ["kernel"])
    assert os.path.samefile(traced.rank.notes["cupti_path"][0], path)


def test_a_recording_without_kernels_never_loads_cupti(shell):
    traced = FakeCuda(shell).record(SCRIPT + "; tell(os.environ.get('CUDA_INJECTION64_PATH'))", [])
    assert (traced.told, traced.status, traced.rank.gpu_traces) == ([[], None], None, [])


def test_the_copy_that_the_program_has_loaded_is_the_only_one_used(shell):
    path = put_cupti(shell.folder / "own", "libcupti-1a2b.so.12", version=28)
    traced = FakeCuda(shell).record(f"import ctypes; ctypes.CDLL('{path}'); {SCRIPT}")
    assert_traced_with(traced, path)
    assert traced.told == [[str(path)]]


@pytest.mark.parametrize(
    ("neighbour", "folder", "name"),
    [
        ("env/site-packages/torch/_C.so", "env/site-packages/nvidia/cu13/lib", "libcupti.so.13"),
        ("env/dist-packages/cupy/core.so", "env/dist-packages/nvidia/cuda_cupti/lib", "libcupti.so.12"),
        ("cuda/lib64/libcudart.so.11.0", "cuda/extras/CUPTI/lib64", "libcupti.so.11.8"),
    ],
)
def test_it_is_found_near_the_programs_wheels_or_runtime(shell, neighbour, folder, name):
    cuda, path = FakeCuda(shell), put_cupti(shell.folder / folder, name)
    (shell.folder / neighbour).parent.mkdir()
    shutil.copy(cuda.folder / "libnvidia-ml.so.1", shell.folder / neighbour)
    assert_traced_with(
        cuda.record(f"import ctypes; ctypes.CDLL(os.path.abspath('{neighbour}')); {SCRIPT}"), path
    )


def test_one_that_refuses_or_is_too_old_gives_way_to_the_next_toolkit(shell):
    cuda = FakeCuda(shell, cupti=False)
    put_cupti(cuda.folder, refuses=True)
    put_cupti(shell.folder / "old/lib64", version=17)
    path = put_cupti(shell.folder / "module/extras/CUPTI/lib64")
    toolkits = {"CUDA_HOME": shell.folder / "old", "CUDA_ROOT": shell.folder / "module"}
    assert_traced_with(cuda.record(SCRIPT, env=toolkits), path)


def test_it_is_found_in_the_toolkit_of_an_nvcc_on_the_path(shell):
    cuda, path = FakeCuda(shell, cupti=False), put_cupti(shell.folder / "cuda/lib64")
    (shell.folder / "cuda/bin").mkdir()
    (shell.folder / "cuda/bin/nvcc").touch(0o755)
    assert_traced_with(
        cuda.record(SCRIPT, env={"PATH": f"{shell.folder}/cuda/bin:{os.environ['PATH']}"}), path
    )


@pytest.mark.parametrize("given", ["mine", "mine/libcupti.so.13"])
def test_a_file_or_folder_that_the_user_gives_outranks_the_search(shell, given):
    path = put_cupti(shell.folder / "mine")
    assert_traced_with(
        FakeCuda(shell).record(f"os.chdir('/'); {SCRIPT}", ["--kernels", "--cupti", given]), path
    )


def test_a_path_that_does_not_exist_is_refused_before_the_launch(shell):
    assert "nowhere does not exist" in shell.refused("--kernels", "--cupti", "nowhere", "run", "--", "true")


@pytest.mark.parametrize(
    ("library", "status"),
    [({"version": 17}, "version"), ({"version": 140000}, "version"), ({"refuses": True}, "refused")],
)
def test_the_program_runs_untraced_with_one_that_cannot_be_used(shell, library, status):
    path = put_cupti(shell.folder / "mine", **library)
    traced = FakeCuda(shell).record(SCRIPT, ["--kernels", "--cupti", path])
    assert (traced.status, traced.rank.gpu_traces) == ([status], [])


class TestDoctor:
    def check(self, shell, *options):
        report = json.loads(shell.hpcenergy(*options, "doctor", "--format", "json").stdout)
        return assert_is(report, RESULTS["doctor"])["nodes"][0]

    def test_it_gives_the_path_and_version_of_the_one_that_works(self, shell):
        path = str(FakeCuda(shell).folder / "libcupti.so.13")
        assert self.check(shell)["cupti"] == {"path": path, "version": 130001, "problem": None}

    def test_it_says_what_to_do_when_there_is_none(self, shell):
        FakeCuda(shell)
        text = " ".join(shell.hpcenergy("--cupti", ".", "doctor").stdout.split())
        assert "CUDA kernels can NOT be traced: libcupti was not found" in text
        assert "pip install nvidia-cuda-cupti" in text

    def test_it_names_one_that_is_too_old(self, shell):
        FakeCuda(shell)
        path = put_cupti(shell.folder / "old", version=17)
        check = self.check(shell, "--cupti", path)["cupti"]
        assert (check["path"], check["version"]) == (str(path), 17)
        assert "11.8 to 13" in check["problem"]

    def test_a_cuda_that_crashes_costs_no_other_finding(self, shell):
        cuda = FakeCuda(shell)
        (shell.folder / "crash.c").write_text("int cuInit(void) { __builtin_trap(); }")
        shell.compile(shell.folder / "crash.c", "-shared", "-fPIC").replace(cuda.folder / "libcuda.so.1")
        node = self.check(shell)
        assert node["hook"]["loads"]
        assert "CUDA did not start" in node["cupti"]["problem"]

    def test_it_says_nothing_of_cupti_without_an_nvidia_gpu(self, shell):
        FakeCuda(shell, [])
        assert self.check(shell)["cupti"] is None
