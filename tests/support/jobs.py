"""Running the installed command as a user would, and building the programs that it profiles."""

import contextlib
import fcntl
import functools
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from hpcenergy.cli import main
from hpcenergy.store.spool import place
from support import forks
from support.shapes import RESULTS, assert_is

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
HPCENERGY = str(BIN / "hpcenergy")
INCLUDE = f"-I{ROOT / 'launch/include'}"
PROGRAMS = ROOT / "tests/programs"
#: What a rank's environment gains.
OUR_VARIABLES = {
    *("HPCENERGY_HOOK", "HPCENERGY_RANK_FILE", "KOKKOS_TOOLS_LIBS", "NVTX_INJECTION64_PATH"),
    *("LD_PRELOAD", "ASAN_OPTIONS"),
}


# Hydra can die of a broken pipe while it tells a rank that has already ended of the end of stdin.
_SILENT_STDIN, _ = os.pipe()
_EMPTY_STDIN = os.open(os.devnull, os.O_RDWR)
_TIMEOUT_SECONDS = 150


def need(available, what):
    """Skip for want of a real component, or fail where CI has promised it."""
    if not available:
        (pytest.fail if os.environ.get("HPCENERGY_TEST_REQUIRE") else pytest.skip)(f"needs {what}")


def slow(values):
    """Further cases of a test, which `make test` runs and `make unit` does not."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def need_program(name):
    need(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"), name)
    return name


@contextlib.contextmanager
def slurm_cluster(**settings):
    """A real Slurm cluster of node1 and node2. Gives its environment."""
    need(os.geteuid() == 0, "root, to start Slurm")
    for program in ("slurmctld", "slurmd", "srun", "munged", "ss"):
        need_program(program)
    script, folder = ROOT / "tests/support/mini-slurm", tempfile.mkdtemp(prefix="slurm-", dir="/tmp")
    subprocess.run(
        [script, "start", folder, "2"], check=True, stdout=subprocess.DEVNULL, env=os.environ | settings
    )
    try:
        yield {"SLURM_CONF": f"{folder}/slurm.conf"}
    finally:
        subprocess.run([script, "stop", folder], check=True)
        shutil.rmtree(folder)


def environment(*more):
    """The caller's own job or settings must not leak into a test."""
    foreign = ("SLURM_", "SBATCH_", "SRUN_", "HPCENERGY_", "KOKKOS_", "CUDA_VISIBLE", "ROCR_", "HIP_", "ZE_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    env.pop("PYTHONPATH", None)
    env["PATH"] = f"{BIN}:{env['PATH']}"
    env["XDG_CONFIG_HOME"] = env["XDG_CACHE_HOME"] = str(ROOT / "build/test-home")
    # An empty machine, in which the tests that run beside this one are not other people's work.
    env["HPCENERGY_SYSFS"] = str(ROOT / "build/test-home/sys")
    # Without a cluster, Slurm's commands fail at once, and do not look for one on the network.
    env["SLURM_CONF"] = os.devnull
    for extra in more:
        env.update({name: str(value) for name, value in (extra or {}).items()})
    return env


def _stdin(words):
    is_hydra = any(os.path.basename(word).startswith("mpiexec") for word in words)
    return _SILENT_STDIN if is_hydra else _EMPTY_STDIN


def _ended(words, returncode, stdout, stderr, status):
    assert status in (None, returncode), f"status {returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(words, returncode, stdout, stderr)


@functools.cache
def _fork_server():
    return forks.Server(environment())


class Shell:
    """Commands in one folder. ``env`` is added to each command's environment."""

    def __init__(self, folder, may_fork=True):
        self.folder = folder
        self.may_fork = may_fork
        self.env = {}

    def start(self, *words, env=None, **options):
        words = [str(word) for word in words]
        defaults = {
            "stdin": _stdin(words),
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        return subprocess.Popen(words, cwd=self.folder, env=environment(self.env, env), **defaults | options)

    def run(self, *words, status=0, input=None, **options):
        """``status=None`` accepts any exit status."""
        if input is not None:
            options["stdin"] = subprocess.PIPE
        with self.start(*words, **options) as process:
            try:
                stdout, stderr = process.communicate(input, timeout=_TIMEOUT_SECONDS)
            finally:
                process.kill()
        return _ended(words, process.returncode, stdout, stderr, status)

    def spools(self):
        """Those of job.h5, wherever they are."""
        return [Path(path) for path in place.named_for(str(self.folder / "job.h5"))]

    def hpcenergy(self, *words, status=0, env=None, **options):
        """The command is a fork where that is the same. ``run(HPCENERGY, ...)`` always starts it anew."""
        words = [HPCENERGY, *map(str, words)]
        if options or not (self.may_fork and forks.can_run(words, self.env | (env or {}))):
            return self.run(*words, status=status, env=env, **options)
        whole = environment(self.env, env)
        ended = _fork_server().run(words, self.folder, whole, _stdin(words), _TIMEOUT_SECONDS)
        return _ended(words, *ended, status)

    def summary(self, *words):
        """The command runs in this process, since starting hundreds of Pythons takes minutes."""
        with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as stdout:
            patch.chdir(self.folder)
            assert main.run(["summarize", *map(str, words or ["job.h5"]), "--format", "json"]) == 0
        return assert_is(json.loads(stdout.getvalue()), RESULTS["summarize"])

    def record(self, *words, **options):
        """Run hpcenergy with these words, and return the summary of job.h5."""
        self.hpcenergy(*words, **options)
        return self.summary()

    def refused(self, *words, **options):
        """The one line with which hpcenergy refuses these words."""
        result = self.hpcenergy(*words, status=2, **options)
        assert result.stdout == ""
        assert result.stderr.startswith("hpcenergy: ")
        assert result.stderr.count("\n") == 1, result.stderr
        return result.stderr

    def compile(self, source, *flags, compiler="cc"):
        """Build a file of tests/programs, or any other path, in this folder."""
        program = self.folder / Path(source).stem
        self.run(compiler, "-Wall", "-Wextra", "-Werror", INCLUDE, PROGRAMS / source, "-o", program, *flags)
        return program


def built_once(tmp_path_factory, name, build):
    """The folder in which ``build(shell)`` has run, once for all the test processes."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"built-{name}"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            folder.mkdir(exist_ok=True)
            build(Shell(folder))
            (folder / "done").touch()
    return folder


def regions(summary):
    return {"/".join(region["path"]): region for region in summary["regions"]}


def calls(summary):
    return {path: region["calls"] for path, region in regions(summary).items()}


def codes(summary):
    return {warning["code"] for warning in summary["warnings"]}


def watts(summary, part="total"):
    return summary["energy"][part]["value"] / summary["job"]["seconds"]


def assert_adds_up(summary):
    """The parts sum to the total, and so do own energies with what lies outside regions."""
    energy = {name: figure["value"] for name, figure in summary["energy"].items() if figure}
    assert sum(energy.values()) == pytest.approx(2 * energy["total"])
    for name, joules in energy.items():
        own = sum(region["self_energy"][name]["value"] for region in summary["regions"])
        assert own + summary["outside_regions"][name]["value"] == pytest.approx(joules)


def assert_imported_whole(back, original):
    """A job that was exported and imported has the same energy and regions."""
    for part, figure in original["energy"].items():
        assert bool(back["energy"][part]) == bool(figure)
        if figure:
            assert back["energy"][part]["value"] == pytest.approx(figure["value"])
            assert back["energy"][part]["basis"] == figure["basis"]
    for key in ("command", "nodes", "ranks", "gpus", "seconds", "complete", "exit_code"):
        assert back["job"][key] == original["job"][key]

    def facts(summary):
        keys = ("path", "kind", "calls", "ranks", "unclosed", "unfenced", "seconds")
        return sorted([region[key] for key in keys] for region in summary["regions"])

    assert facts(back) == facts(original)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def amount(cell):
    """A table's cell, such as "1.5 kJ" or "12%", as a number with no prefix."""
    number, _, unit = cell.splitlines()[0].replace("<0.1", "0").replace(",", "").partition(" ")
    return float(number.strip("~%")) * {"kJ": 1e3, "mJ": 1e-3, "ms": 1e-3, "us": 1e-6, "uJ": 1e-6}.get(
        unit, 1
    )
