import contextlib
import os
import sys

import pytest

from support.jobs import ROOT, Shell, built_once, need_program

ONLY_COMPUTE = {"damage", "edited_files", "installs", "packaging", "report", "wide_merge"}


@pytest.fixture(scope="module", autouse=True)
def priority(request):
    """Several tests run at once, and those that follow the clock must not wait for those that only compute.

    The test GPU comes first: its kernels are timed on the CPU.
    """
    only_computes = request.path.stem.removeprefix("test_") in ONLY_COMPUTE
    gain = 16 if request.path.parent.name == "cupti" else 0 if only_computes else 8
    before = os.getpriority(os.PRIO_PROCESS, 0)
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, before - gain)
    yield
    os.setpriority(os.PRIO_PROCESS, 0, before)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """What a user gets from pip: a wheel built from the sdist, away from the source tree."""

    def build(shell):
        build_sdist = "import sys, backend; backend.build_sdist(sys.argv[1])"
        Shell(ROOT).run(sys.executable, "-c", build_sdist, shell.folder, env={"PYTHONPATH": "release"})
        [sdist] = shell.folder.glob("*.tar.gz")
        offline = ["--no-index", "--no-deps", "--no-cache-dir", "--no-build-isolation"]
        shell.run(sys.executable, "-m", "pip", "wheel", *offline, sdist)

    need_program("cmake")
    [wheel] = built_once(tmp_path_factory, "wheel", build).glob("*.whl")
    return wheel
