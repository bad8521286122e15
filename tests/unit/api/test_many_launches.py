"""The work of a merge is counted in lines of Python that run, which no clock disturbs."""

import runpy
import sys

import pytest

from hpcenergy.api.merge import merge_spool
from hpcenergy.api.pool import Pool
from hpcenergy.store.spool.folder import SpoolFolder
from support.jobs import ROOT, calls


def lines_to_merge(folder, steps):
    runpy.run_path(ROOT / "benchmarks/synthetic_spool.py")["write_script"](f"{folder}/{steps}", steps)
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        merged = merge_spool(
            SpoolFolder(f"{folder}/{steps}"), f"{folder}/{steps}.h5", keep=False, pool=Pool()
        )
    finally:
        sys.settrace(None)
    summary = merged.written.summary
    assert (len(summary["steps"]), calls(summary), summary["job"]["gpus"]) == (steps, {"solve": steps}, 1)
    return count


@pytest.mark.slow
def test_a_merge_is_linear_in_the_number_of_launches(tmp_path):
    _, few, more, most = (lines_to_merge(tmp_path, steps) for steps in (1, 50, 100, 200))
    assert most - more < 2.05 * (more - few)
