"""NVTX and ROCTx ranges, and the Fortran module."""

import importlib.util
import sys
from pathlib import Path

import pytest

from support.cuda import FakeCuda
from support.jobs import ROOT, Shell, calls, codes, need, need_program, regions

NVTX_CALLS = {
    "outer": 1,
    "outer/attributes": 3,
    "outer/wide é世": 1,
    "outer/registered": 1,
    "started": 1,
    "registered": 1,
    "brief": 1,
    "brief/attributes": 1,
    "attributes": 0,
}
LAYOUTS = ["packed", "registered", "first", "second", "in place", "text", "schema", ""]
PAYLOAD_CALLS = {"outer": 1, "plain": 1, "attached": 1, "started": 2} | {f"outer/{x}": 1 for x in LAYOUTS}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The headers are NVIDIA's own, from its wheel."""
    package = importlib.util.find_spec("nvidia")
    headers = (
        [h for folder in package.submodule_search_locations for h in Path(folder).glob("*/include/nvtx3")]
        if package
        else []
    )
    need(headers, "NVTX's headers")
    builder, include = Shell(tmp_path_factory.mktemp("ranges")), ["-isystem", headers[0].parent]
    builder.compile("nvtx_ranges.c", *include, "-ldl", "-pthread")
    builder.compile("nvtx_logger.c", *include, "-shared", "-fPIC")
    builder.compile("nvtx_payloads.c", *include, "-ldl")
    builder.compile("nvtx_payload_logger.c", *include, "-shared", "-fPIC")
    builder.compile("nvtx_script.c", *include, "-ldl")
    builder.compile(
        "roctx_ranges.c", builder.compile(ROOT / "tests/support/fake_roctx.c", "-shared", "-fPIC")
    )
    return builder.folder


def test_every_kind_of_nvtx_range_becomes_a_region(shell, built):
    summary = shell.record("run", "--", built / "nvtx_ranges", "all")
    assert calls(summary) == NVTX_CALLS
    assert regions(summary)["attributes"]["seconds"] >= 0.3 > regions(summary)["brief"]["seconds"]
    assert not codes(summary) & {"unfenced", "unclosed", "unbalanced"}


@pytest.mark.parametrize("by_script", [False, True])
def test_a_users_own_nvtx_tool_sees_what_it_would_without_us(shell, built, by_script):
    tool = {"NVTX_INJECTION64_PATH": built / "nvtx_logger"}
    bare = shell.run(built / "nvtx_ranges", "all", env=tool).stdout
    script = ["env", f"NVTX_INJECTION64_PATH={built}/nvtx_logger"] * by_script
    recorded = shell.hpcenergy(
        "run", "--", *script, built / "nvtx_ranges", "all", env=None if by_script else tool
    )
    assert recorded.stdout == bare
    assert "push in 1 1" in bare
    assert calls(shell.summary()) == NVTX_CALLS


def test_ranges_with_payloads_become_regions(shell, built):
    summary = shell.record("run", "--", built / "nvtx_payloads")
    assert calls(summary) == PAYLOAD_CALLS
    assert not codes(summary) & {"unclosed", "unbalanced"}


@pytest.mark.parametrize("fails", [False, True], ids=["working", "failing"])
def test_a_users_own_tool_sees_the_payloads_that_it_would_without_us(shell, built, fails):
    shell.env |= {"NVTX_INJECTION64_PATH": built / "nvtx_payload_logger"} | (
        {"TOOL_FAILS": 1} if fails else {}
    )
    bare = shell.run(built / "nvtx_payloads").stdout
    assert ("push 1 7700000001" in bare) != fails
    assert shell.hpcenergy("run", "--", built / "nvtx_payloads").stdout == bare
    assert calls(shell.summary()) == PAYLOAD_CALLS


def ranges(*labels):
    return "".join(f"+{label}\n-\n" for label in labels)


def test_the_counters_of_pytorch_and_xla_make_no_rows(shell, built):
    forms = {
        "aten::mm, seq = {0}": "aten::mm",
        "aten::add, op_id = {0}": "aten::add",
        "aten::conv2d, seq = {0}, op_id = {0}, sizes = [[{0}, 3], []], input_op_ids = [({0},0), (0,-1)]": (
            "aten::conv2d"
        ),
        "forward, part 2, sizes = [[{0}]]": "forward, part 2",
        "XlaModule:#hlo_module=jit_step,program_id={0}#": "XlaModule:#hlo_module=jit_step#",
    }
    chosen = ["level 2", "stage = 1", "pass, seq = 2 of 3", "grid, sizes = [8, 8]", "run,program_id=4"]
    chosen += ["Thunk:#hlo_op=dot_general.1#", "Thunk:#hlo_op=dot_general.2#", "evaluate"]
    script = ranges(*(form.format(number) for number in range(8000) for form in forms), *chosen)
    script += "=load, op_id = 1\n=load, op_id = 2\n"
    summary = shell.record("run", "--", built / "nvtx_script", input=script)
    assert calls(summary) == dict.fromkeys(forms.values(), 8000) | dict.fromkeys(chosen, 1) | {"load": 2}
    assert "limit" not in codes(summary)


def test_sync_makes_a_range_last_as_long_as_the_work_that_it_launched(shell, built):
    FakeCuda(shell, has_edges=False)
    plain, synced = (
        shell.record(*option, "run", "--", built / "nvtx_ranges", "async") for option in ([], ["--sync"])
    )
    assert regions(synced)["launch"]["seconds"] >= 0.5 > regions(plain)["launch"]["seconds"]
    assert ("unfenced" in codes(plain), "unfenced" in codes(synced)) == (True, False)


def test_nvidias_python_package_gives_regions(shell):
    need(importlib.util.find_spec("nvtx"), "the nvtx package")
    script = "import nvtx\nwith nvtx.annotate('a'), nvtx.annotate('b', domain='d'): pass"
    assert calls(shell.record("run", "--", sys.executable, "-c", script)) == {"a": 1, "a/b": 1}


def test_roctx_ranges_become_regions_and_still_reach_the_real_library(shell, built):
    bare = shell.run(built / "roctx_ranges").stdout
    assert shell.hpcenergy("--roctx", "run", "--", built / "roctx_ranges").stdout == bare
    assert calls(shell.summary()) == {"io": 1, "solve": 1, "solve/flux": 1}
    assert calls(shell.record("run", "--", built / "roctx_ranges")) == {}


def test_roctx_ranges_arrive_after_a_script_has_replaced_ld_preload(shell, built):
    summary = shell.record("--roctx", "run", "--", "env", "LD_PRELOAD=libm.so.6", built / "roctx_ranges")
    assert calls(summary) == {"io": 1, "solve": 1, "solve/flux": 1}


def test_a_fortran_mpi_program_gives_regions_and_work(shell, mpirun):
    need_program("gfortran")
    module = Path(shell.hpcenergy("include-path").stdout.strip(), "hpcenergy.f90")
    assert module.with_suffix(".h").exists()
    shell.run(
        "mpif90." + mpirun[0].partition(".")[2], module, ROOT / "examples/fortran/jacobi.f90", "-o", "jacobi"
    )
    bare = shell.run(*mpirun, "-n", 2, "./jacobi", 33, 10).stdout
    assert shell.hpcenergy(*mpirun, "-n", 2, "./jacobi", 33, 10).stdout == bare
    summary = shell.summary()
    assert calls(summary) == {"setup": 2, "solve": 2, "solve/halo": 20, "solve/sweep": 20}
    assert summary["efficiency"]["work"] == 33 * 33 * 10
