"""From a traced program to its table of kernels, in each form."""

import csv
import io

import pytest

from support.cuda import FakeCuda
from support.hardware import FakeGpu


def test_a_traced_program_gets_a_ranked_table_that_sums_to_the_gpu_s_energy(shell):
    FakeCuda(shell).record("""
        kokkos = gpu.Kokkos()
        with kokkos.region("solve"):
            for _ in range(4):
                kokkos.parallel_for("flux", 0.1)
        gpu.launch("_Z4axpyPfi", 0.1)
        gpu.sync()
    """)
    summary = shell.summary()
    rows = [row for row in summary["kernels"] if row["calls"]]
    assert [(row["name"], row["calls"], row["region"]) for row in rows] == [
        ("flux", 4, ["solve"]),
        ("axpy(float*, int)", 1, []),
    ]
    assert [row["seconds"]["value"] for row in rows] == pytest.approx([0.4, 0.1], rel=0.01)
    assert summary["regions"][0]["gpu_seconds"] == pytest.approx(0.4, rel=0.01)

    text = shell.hpcenergy("summarize", "job.h5").stdout
    assert "CUPTI traced every kernel on the GPU." in " ".join(text.split())
    assert "\naxpy " in text
    table = shell.hpcenergy("summarize", "--format", "csv", "--kernels", "job.h5").stdout
    joules = sum(float(row["joules"]) for row in csv.DictReader(io.StringIO(table)))
    assert joules == pytest.approx(summary["energy"]["gpu"]["value"])


def test_with_no_process_list_only_the_traced_gpu_counts(shell):
    FakeCuda(shell, [FakeGpu(200), FakeGpu(70, utilization=0)]).record('gpu.launch("k", 0.3); gpu.sync()')
    assert [
        one["evidence"] for one in shell.summary()["sensors"] if one["counted"] and one["domain"] == "gpu"
    ] == ["kernel trace"]
