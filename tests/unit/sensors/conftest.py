import pytest

from hpcenergy.sensors.machine import Machine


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
