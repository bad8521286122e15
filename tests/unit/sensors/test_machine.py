import json

import pytest

from hpcenergy.sensors.machine import Machine
from support.hardware import FakeRapl, packages
from support.machines import MI300A, FakeNode

NEOVERSE_V2 = "CPU implementer\t: 0x41\nCPU part\t: 0xd4f\n"
AMAZON = {"sys/class/dmi/id/sys_vendor": "Amazon EC2"}


def test_a_node_is_described_in_plain_json(make_machine):
    machine = make_machine(sockets=2, cores=2, threads=2)
    assert machine.socket_cpus == {0: [0, 1, 2, 3], 1: [4, 5, 6, 7]}
    assert machine.threads_per_core == 2
    description = json.loads(json.dumps(machine.describe()))
    assert description.pop("kernel")
    assert description.pop("arch")
    assert description == {
        "cpu_model": "AMD EPYC 7763 64-Core Processor",
        "sockets": 2,
        "cpus": 8,
        "threads_per_core": 2,
        "allowed_cpus": 8,
        "held_cpus": 8,
        "ram_bytes": 256 * 2**30,
        "virtual": False,
    }


def test_a_sparse_tree_keeps_the_real_cpus_and_adds_even_root_only_packages(tmp_path):
    FakeRapl(tmp_path, *packages(50, sockets=3, root_only=True))
    machine = Machine(str(tmp_path))
    assert machine.cpus == Machine().cpus
    assert machine.sockets == sorted({0, 1, 2, *Machine().sockets})


def test_offline_cpus_are_left_out_and_an_unnamed_package_is_socket_0(make_machine):
    files = {
        "sys/devices/system/cpu/cpu0/topology/physical_package_id": "-1",
        "sys/devices/system/cpu/cpu1/online": "0",
    }
    assert make_machine(cores=1, files=files).socket_cpus == {0: [0]}


@pytest.mark.parametrize(
    ("cpuinfo", "files", "model", "virtual"),
    [
        ("model name: Some   CPU\nflags: fpu hypervisor\n", {}, "Some CPU", True),
        ("processor: 0\ncpu: POWER9, altivec supported\n", {}, "POWER9", False),
        ("CPU implementer: 0x46\nCPU part: 0x001\n", {}, "A64FX", False),
        (NEOVERSE_V2, {"sys/devices/soc0/soc_id": "jep106:036b:0241"}, "Grace", False),
        (NEOVERSE_V2, AMAZON | {"sys/class/dmi/id/product_name": "c8g.large"}, "Graviton4", True),
        (NEOVERSE_V2, AMAZON | {"sys/class/dmi/id/product_name": "c8g.metal-24xl"}, "Graviton4", False),
        (NEOVERSE_V2, {"sys/class/dmi/id/sys_vendor": "QEMU"}, "Neoverse V2", True),
    ],
)
def test_processors_and_guests_are_recognised(make_machine, cpuinfo, files, model, virtual):
    machine = make_machine(cpuinfo=cpuinfo, files=files)
    assert (machine.cpu_model, machine.virtual) == (model, virtual)


def test_a_node_without_proc_is_still_described(tmp_path):
    description = Machine(str(tmp_path), procfs=str(tmp_path)).describe()
    assert (description["cpu_model"], description["ram_bytes"]) == ("unknown", 0)


def test_packages_that_firmware_numbers_oddly_count_from_0(tmp_path):
    FakeNode(tmp_path).cpus(sockets=2, cpus=4, model="Grace", package_ids=[36, 2364])
    assert Machine(str(tmp_path)).socket_cpus == {0: [0, 2], 1: [1, 3]}


def test_a_tree_that_describes_its_own_processor_and_memory_is_believed(tmp_path):
    FakeNode(tmp_path).cpus(model=MI300A, gib=512)
    machine = Machine(str(tmp_path))
    assert (machine.cpu_model, machine.ram_bytes) == (MI300A, 512 * 2**30)


@pytest.mark.parametrize(
    ("cgroup", "cpusets", "allowed"),
    [
        (
            "0::/slurmstepd.scope/job_7/step_0/user/task_1",
            {
                "cpuset.cpus.effective": "0-7",
                "slurmstepd.scope/job_7/cpuset.cpus.effective": "0-2,6",
                "slurmstepd.scope/job_7/step_0/cpuset.cpus.effective": "0-1",
                "slurmstepd.scope/job_7/step_0/user/task_1/cpuset.cpus.effective": "1",
            },
            4,
        ),
        (
            "4:memory:/other\n3:cpu,cpuset:/slurm/uid_5/job_7/step_batch\n0::/",
            {
                "cpuset/slurm/uid_5/job_7/cpuset.effective_cpus": "2-4",
                "cpuset/slurm/uid_5/job_7/step_batch/cpuset.effective_cpus": "2",
            },
            3,
        ),
        ("0::/pbs/7.server/leaf", {"pbs/7.server/cpuset.cpus.effective": "4-5"}, 2),
        ("0::/user.slice", {"cpuset.cpus.effective": "0-63"}, 8),
        ("0::/user.slice", {}, 8),
        ("nonsense", {"cpuset.cpus.effective": "nonsense"}, 8),
    ],
)
def test_allowed_cpus_are_the_jobs_and_not_the_ranks(make_machine, cgroup, cpusets, allowed):
    files = {f"sys/fs/cgroup/{path}": cpus for path, cpus in cpusets.items()}
    assert make_machine(cores=8, files=files | {"proc/self/cgroup": cgroup}).allowed_cpus == allowed
