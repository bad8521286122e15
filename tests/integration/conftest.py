"""Several tests run at once, and those that follow the clock must not wait for those that only compute."""

import contextlib
import os

import pytest

ONLY_COMPUTE = {"damage", "edited_files", "installs", "packaging", "report", "wide_merge"}


@pytest.fixture(scope="module", autouse=True)
def priority(request):
    """The test GPU comes first: its kernels are timed on the CPU."""
    only_computes = request.path.stem.removeprefix("test_") in ONLY_COMPUTE
    gain = 16 if request.path.parent.name == "cupti" else 0 if only_computes else 8
    before = os.getpriority(os.PRIO_PROCESS, 0)
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, before - gain)
    yield
    os.setpriority(os.PRIO_PROCESS, 0, before)
