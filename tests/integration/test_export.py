"""An export of a job that was really recorded."""

import sys

from support.hardware import FakeGpu, FakeNvml, FakeRapl, packages
from support.jobs import assert_imported_whole, codes


def test_a_recorded_job_imports_back(shell):
    program = """if True:
        import hpcenergy, time
        with hpcenergy.region("solve"):
            for _ in range(3000):
                with hpcenergy.region("step"), hpcenergy.region("flux"):
                    pass
            time.sleep(0.5)
    """
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(200), FakeGpu(70)]).env
    with FakeRapl(shell.folder / "sys", *packages(100, wrap_joules=40)) as rapl:
        words = ["--max-events", "1000", "run", "--", sys.executable, "-c", program]
        shell.hpcenergy(*words, env=rapl.env | {"CUDA_VISIBLE_DEVICES": "0"})
    original = shell.summary()
    assert "binned" in codes(original)
    shell.hpcenergy("export", "job.h5", "--format", "trace-v1")
    shell.hpcenergy("import", "job-trace-v1", "-o", "back.h5")
    assert_imported_whole(shell.summary("back.h5"), original)
