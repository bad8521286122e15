"""CUDA programs without a GPU: a test driver and libcupti, whose GPUs are those of the test NVML library."""

import functools
import json
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hpcenergy.model.recording import Rank, RegionTree
from hpcenergy.store.job_file.reader import JobFile
from support.hardware import FakeNvml
from support.jobs import PROGRAMS

#: Where the hook would look for a libcupti of this machine's own.
TOOLKIT_VARIABLES = [
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_ROOT",
    "CUDATOOLKIT_HOME",
    "NVHPC_CUDA_HOME",
    "CONDA_PREFIX",
]
_PRELUDE = """import json, os, sys, time
import fake_gpu as gpu
def tell(value): os.write(1, f"{json.dumps(value)}\\n".encode())
"""


@functools.cache
def _compiled(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        words = ["cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-Wl,-Bsymbolic-functions"]
        if source != "fake_cuda.c":
            Path(folder, "libcuda.so.1").write_bytes(_driver())
            flags = *flags, f"{folder}/libcuda.so.1"
        subprocess.run([*words, "-o", library, Path(__file__).with_name(source), *flags], check=True)
        return library.read_bytes()


def _driver(*flags):
    return _compiled("fake_cuda.c", "-Wl,-soname,libcuda.so.1", "-pthread", "-ldl", *flags)


def put_cupti(folder, name="libcupti.so.13", *, version=130001, refuses=False):
    """Put a libcupti in a folder, and return its path. One that refuses is as one newer than the driver."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(
        _compiled("fake_cupti.c", f"-DVERSION={version}", f"-DREFUSES={int(refuses)}")
    )
    return folder / name


@dataclass
class Traced:
    """The ranks of a one-node recording, and the values that its script gave to ``tell``."""

    ranks: list[Rank]
    regions: RegionTree
    told: list
    stderr: str

    @classmethod
    def read(cls, path, stdout="", stderr=""):
        file = JobFile(str(path))
        [node] = file.nodes()
        ranks = sorted(node.ranks, key=lambda rank: rank.number)
        return cls(ranks, file.regions, [json.loads(line) for line in stdout.splitlines()], stderr)

    @property
    def rank(self):
        [rank] = self.ranks
        return rank

    @property
    def track(self):
        [track] = self.rank.gpu_traces
        return track

    @property
    def status(self):
        return self.rank.notes.get("gpu_trace")

    def names(self, calls=None):
        calls = self.rank.gpu_calls if calls is None else calls
        return [self.regions.names[number] for number in calls["name"].tolist()]

    def counts(self, calls=None):
        return Counter(self.names(calls))

    def launching_regions(self):
        return ["/".join(self.regions.path(number)) for number in self.rank.gpu_calls["region"].tolist()]


#: In a script: the number of kernels that the GPU's memory remembers.
MEMORY = "gpu.variable('memory').value"


def replays(traced):
    return sorted((one for rank in traced.ranks for one in rank.replays), key=lambda one: one.begin_ns)


def outcomes(traced):
    """The test GPU runs on the CPU, so a busy machine can disturb an attempt, which is then made again."""
    return [(one.label or one.symbol, one.outcome) for one in replays(traced) if one.outcome != "disturbed"]


def repeated(traced):
    return [name for name, outcome in outcomes(traced) if outcome == "repeated"]


class FakeCuda:
    """Gives a shell's commands these GPUs, a CUDA driver for them and, if ``cupti``, a libcupti beside it.

    A script is Python. It has tests/programs/fake_gpu.py as ``gpu``, and ``tell(value)`` to report back.
    """

    def __init__(self, shell, gpus=None, *, cupti=True, has_edges=True):
        self.shell = shell
        self.nvml = FakeNvml(shell.folder / "driver", gpus)
        self.folder = self.nvml.folder
        self.uuids = [self.nvml.uuid(index) for index in range(len(self.nvml.gpus))]
        (self.folder / "libcuda.so.1").write_bytes(_driver() if has_edges else _driver("-DBEFORE_CUDA_12_5"))
        if cupti:
            put_cupti(self.folder)
            (self.folder / "libcheckpoint.so").write_bytes(_compiled("fake_checkpoint.c"))
        shell.env |= self.nvml.env | dict.fromkeys(TOOLKIT_VARIABLES, "")
        shell.env |= {"FAKE_CUDA_UUIDS": ",".join(self.uuids), "PYTHONPATH": PROGRAMS}

    def program(self, script):
        return [sys.executable, "-c", _PRELUDE + textwrap.dedent(script)]

    def record(self, script, options=("--kernels",), launcher=("run", "--"), output="job.h5", **more):
        result = self.shell.hpcenergy("-o", output, *options, *launcher, *self.program(script), **more)
        return Traced.read(self.shell.folder / output, result.stdout, result.stderr)
