import gc

import pytest

from hpcenergy.cli import start
from hpcenergy.sensors.machine import Machine

pytest.register_assert_rewrite("support")

from support.jobs import Shell, need_program, slurm_cluster  # noqa: E402

MPIRUNS = {
    "openmpi": [
        *("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"),
    ],
    "mpich": ["mpiexec.mpich", "-iface", "lo"],
}
#: In these, the command is always started anew, as the installed program.
ABOUT_THE_PROCESS = {"test_harmless", "test_own_processes", "test_signals"}


def pytest_addoption(parser):
    parser.addoption("--write-surface", action="store_true", help="At a release, list what the docs promise.")
    parser.addoption("--write-golden", action="store_true", help="Pin the numbers that have moved.")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes seconds, so `make test` runs it and `make unit` does not")
    # Two runs of pytest that end together may both remove the folders of an earlier run. That is no failure.
    config.addinivalue_line("filterwarnings", r"ignore:\(rm_rf\) error removing:pytest.PytestWarning")


def pytest_collection_finish():
    """Manage memory as the command does, and do not search thousands of tests for cycles again and again."""
    start.set_up_libraries()
    gc.freeze()


@pytest.fixture
def shell(request, tmp_path):
    return Shell(tmp_path, may_fork=request.path.stem not in ABOUT_THE_PROCESS)


@pytest.fixture(scope="session")
def cluster():
    """The environment of a cluster, one for each test process."""
    with slurm_cluster() as env:
        yield env


@pytest.fixture
def slurm(shell, cluster):
    """A shell whose Slurm commands reach the test cluster."""
    shell.env |= cluster
    return shell


@pytest.fixture(params=MPIRUNS)
def mpirun(request):
    """The start of a launch line for each of the two MPIs."""
    need_program(MPIRUNS[request.param][0])
    return MPIRUNS[request.param]


@pytest.fixture(params=["srun", *MPIRUNS])
def launcher(request, shell):
    """The start of a launch line for each real launcher, to be followed by -n."""
    if request.param == "srun":
        shell.env |= request.getfixturevalue("cluster")
        return ["srun"]
    need_program(MPIRUNS[request.param][0])
    return MPIRUNS[request.param]


@pytest.fixture
def make_machine(tmp_path):
    """Builds /sys and /proc trees for a node, numbering CPUs socket by socket."""

    def make(
        model="AMD EPYC 7763 64-Core Processor",
        sockets=1,
        cores=4,
        threads=1,
        gib=256,
        flags="fpu",
        cpuinfo=None,
        files=None,
        options=None,
    ):
        tree = {
            "proc/cpuinfo": cpuinfo or f"model name\t: {model}\nflags\t: {flags}\n\nmodel name\t: other\n",
            "proc/meminfo": f"MemTotal:   {gib * 2**20} kB\n",
        }
        for cpu in range(sockets * cores * threads):
            topology = f"sys/devices/system/cpu/cpu{cpu}/topology"
            tree[f"{topology}/physical_package_id"] = f"{cpu // (cores * threads)}\n"
        tree["sys/devices/system/cpu/cpu0/topology/thread_siblings_list"] = f"0-{threads - 1}\n"
        for name, text in (tree | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return Machine(str(tmp_path / "sys"), options, procfs=str(tmp_path / "proc"))

    return make
