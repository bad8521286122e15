"""What kind of node this is: its sockets, processor and memory."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from functools import cached_property

from hpcenergy.model.metadata import MachineFacts
from hpcenergy.model.sensor import REST, Domain, Sensor
from hpcenergy.sensors.cpu import estimate
from hpcenergy.sensors.sysfs import ROOT, cpu_list, entries, read_int, read_text, zones
from hpcenergy.system.sampler_settings import MachineOptions


def _folders(root: str, procfs: str, controller: str) -> Iterator[str]:
    """Yield the job's group and those above it.

    Version 1 has a tree for each controller. Version 2 has one tree, listed with no controller.
    """
    paths: dict[str, str] = {}
    for line in read_text(f"{procfs}/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        paths |= dict.fromkeys(controllers.split(","), path)
    # Below the job, Slurm has narrower groups for a step and a task.
    levels = paths.get(controller, "").partition("/step_")[0].split("/")
    for depth in range(len(levels), 0, -1):
        yield "/".join([root, controller, *levels[:depth]])


def job_cpus(root: str, procfs: str) -> list[int]:
    """List the CPUs in the job's cpuset. The list is empty if there is no cpuset."""
    for controller, name in (("cpuset", "cpuset.effective_cpus"), ("", "cpuset.cpus.effective")):
        for folder in _folders(root, procfs, controller):
            if cpus := cpu_list(read_text(f"{folder}/{name}")):
                return cpus
    return []


def cpu_quota(root: str, procfs: str) -> float:
    """Return how many CPUs' worth of time the job may use, as in a container. It may be infinite."""
    limits = [read_text(f"{folder}/cpu.max").split() for folder in _folders(root, procfs, "")]
    limits += [
        [read_text(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")]
        for folder in _folders(root, procfs, "cpu")
    ]
    given = [[int(word) for word in words if word.isdecimal()] for words in limits]
    return min((pair[0] / pair[1] for pair in given if len(pair) == 2 and all(pair)), default=math.inf)


# On Arm, /proc/cpuinfo has no model name, only the core's implementer and part.
_ARM_CORES = {
    ("0x41", "0xd0c"): "Neoverse N1",
    ("0x41", "0xd40"): "Neoverse V1",
    ("0x41", "0xd49"): "Neoverse N2",
    ("0x41", "0xd4f"): "Neoverse V2",
    ("0x43", "0x0af"): "ThunderX2",
    ("0x46", "0x001"): "A64FX",
    ("0x48", "0xd01"): "Kunpeng 920",
    ("0xc0", "0xac3"): "AmpereOne",
    ("0xc0", "0xac4"): "AmpereOne",
}
_GRAVITONS = {"Neoverse N1": "Graviton2", "Neoverse V1": "Graviton3", "Neoverse V2": "Graviton4"}
_GRACE_SOC_ID = "jep106:036b:0241"
_HYPERVISORS = ("qemu", "kvm", "vmware", "virtual", "xen", "google compute engine", "openstack")


class Machine:
    """The node that this process runs on.

    Each fact is read when first asked for, since most samplers need only the host name.
    """

    def __init__(
        self, sysfs: str = ROOT, options: MachineOptions | None = None, *, procfs: str = "/proc"
    ) -> None:
        self.host = os.uname().nodename
        self.sysfs = os.path.abspath(sysfs)
        self.procfs = procfs
        self.options: MachineOptions = options or {}

    def part_id(self, domain: str, socket: int) -> str:
        """Make the sensor ID that every source gives to a socket's package or memory."""
        return f"{self.host}:{domain}{socket}"

    def socket_sensor(self, source: str, domain: Domain, socket: int, periods: dict[str, float]) -> Sensor:
        """Describe a meter of one socket's package or memory."""
        name, covers = self.cpu_model if domain == "cpu" else "DRAM", [f"{domain}:{socket}"]
        return Sensor(self.part_id(domain, socket), domain, source, covers, name, period_seconds=periods)

    def node_sensor(self, source: str, name: str) -> Sensor:
        """Describe a meter of the whole node, which does not know the GPUs inside it."""
        parts = [f"{kind}:{socket}" for kind in ("cpu", "ram") for socket in self.sockets]
        return Sensor(f"{self.host}:node", "node", source, [*parts, REST], name)

    @cached_property
    def socket_cpus(self) -> dict[int, list[int]]:
        """The online CPUs of each socket. One that only powercap names has none."""
        sockets: dict[int, list[int]] = {zone.socket: [] for zone in zones(self.sysfs)}
        packages = sorted(set(self._packages.values()))
        # powercap uses the kernel's numbers. Other sources count from 0, whereas Arm firmware may
        # name a package by its offset in an ACPI table: a Grace has had 36 and 2364.
        each = 1 if sockets else self._packages_per_chip(len(packages))
        numbers = {package: package if sockets else n // each for n, package in enumerate(packages)}
        for cpu, package in self._packages.items():
            sockets.setdefault(numbers[package], []).append(cpu)
        return dict(sorted(sockets.items()))

    def _packages_per_chip(self, packages: int) -> int:
        """Some Arm firmware shows each group of cores as a package, so that one A64FX looks like six."""
        is_arm = "CPU implementer" in self._cpuinfo and not self.is_grace
        chip = estimate.look_up(self.cpu_model) if is_arm and packages > 2 else None
        if not chip or not chip.cores:
            return 1
        chips = max(round(self.cpus / self.threads_per_core / chip.cores), 1)
        return packages // chips if packages % chips == 0 else 1

    def cores_first(self, socket: int) -> list[int]:
        """List a socket's CPUs in the order in which the scheduler fills them: second threads come last."""
        return sorted(self.socket_cpus[socket], key=lambda cpu: sum(n < cpu for n in self._siblings(cpu)))

    @property
    def sockets(self) -> list[int]:
        return list(self.socket_cpus)

    @property
    def cpus(self) -> int:
        """How many hardware threads are online, whatever this process is bound to."""
        return len(self._packages)

    @cached_property
    def _allowed(self) -> set[int]:
        in_cpuset = self._packages.keys() & job_cpus(f"{self.sysfs}/fs/cgroup", self.procfs)
        return in_cpuset or set(self._packages)

    @property
    def allowed_cpus(self) -> int:
        """How many hardware threads the whole job may use, whatever this rank is bound to."""
        return len(self._allowed)

    @cached_property
    def held_cpus(self) -> int:
        """How many hardware threads are the job's: all those of its cores, up to any quota of time."""
        threads = set(self._allowed)
        if len(threads) < self.cpus:
            threads.update(*map(self._siblings, self._allowed))
        return math.ceil(min(len(threads), cpu_quota(f"{self.sysfs}/fs/cgroup", self.procfs)))

    @property
    def process_folder(self) -> str:
        """Where the processes are listed. A tree that stands for another machine has only its own."""
        return self.procfs if self.sysfs == ROOT else f"{self.sysfs}/proc"

    @cached_property
    def threads_per_core(self) -> int:
        return len(self._siblings(min(self._packages))) or 1

    def _siblings(self, cpu: int) -> list[int]:
        return cpu_list(read_text(f"{self._cpu_folder}/cpu{cpu}/topology/thread_siblings_list"))

    @property
    def is_at_aws(self) -> bool:
        return self._dmi("sys_vendor") == "Amazon EC2"

    @property
    def is_laptop(self) -> bool:
        """Whether the firmware names one of SMBIOS's portable kinds of chassis."""
        return self._dmi("chassis_type") in {"8", "9", "10", "14", "31", "32"}

    @cached_property
    def is_grace(self) -> bool:
        return read_text(f"{self._hardware}/devices/soc0/soc_id") == _GRACE_SOC_ID

    @cached_property
    def cpu_model(self) -> str:
        info = self._cpuinfo
        core = _ARM_CORES.get((info.get("CPU implementer", ""), info.get("CPU part", "")))
        if core is None:
            # POWER calls it "cpu": "POWER9, altivec supported".
            name = info.get("model name") or info.get("cpu", "").partition(",")[0]
            return " ".join(name.split()) or "unknown"
        if self.is_grace:
            return "Grace"
        if self.is_at_aws:
            return _GRAVITONS.get(core, core)
        return core

    @cached_property
    def ram_bytes(self) -> int:
        """The memory that the kernel manages, or 0 if unknown."""
        total = _first_block(self._description("meminfo")).get("MemTotal", "").removesuffix(" kB")
        return int(total) * 1024 if total.isdigit() else 0

    @property
    def socket_gib(self) -> float:
        return self.ram_bytes / 2**30 / len(self.sockets)

    @cached_property
    def virtual(self) -> bool:
        if "flags" in self._cpuinfo:
            return "hypervisor" in self._cpuinfo["flags"].split()
        # Only x86 has that flag. Elsewhere the firmware's names have to do.
        vendor, product = self._dmi("sys_vendor"), self._dmi("product_name")
        if self.is_at_aws:
            return "metal" not in product
        return any(name in f"{vendor} {product}".lower() for name in _HYPERVISORS)

    def describe(self) -> MachineFacts:
        """Collect the facts that a job file keeps about the node."""
        system = os.uname()
        limit_khz = read_int(f"{self._cpu_folder}/cpu{min(os.sched_getaffinity(0))}/cpufreq/scaling_max_freq")
        facts: MachineFacts = {
            "cpu_model": self.cpu_model,
            "sockets": len(self.sockets),
            "cpus": self.cpus,
            "threads_per_core": self.threads_per_core,
            "allowed_cpus": self.allowed_cpus,
            "held_cpus": self.held_cpus,
            "ram_bytes": self.ram_bytes,
            "virtual": self.virtual,
            "kernel": system.release,
            "arch": system.machine,
        }
        return facts | {"cpu_limit_mhz": limit_khz / 1000} if limit_khz else facts

    @cached_property
    def _hardware(self) -> str:
        """The root that describes the processors: the user's may hold nothing but sensors."""
        return self.sysfs if entries(f"{self.sysfs}/devices/system/cpu") else ROOT

    @property
    def _cpu_folder(self) -> str:
        return f"{self._hardware}/devices/system/cpu"

    @cached_property
    def _packages(self) -> dict[int, int]:
        """The package of each online CPU."""
        packages = {}
        for name in entries(self._cpu_folder):
            if name.startswith("cpu") and name[3:].isdigit():
                # An offline CPU has no topology, and firmware that names no package gives -1.
                package = read_int(f"{self._cpu_folder}/{name}/topology/physical_package_id")
                if package is not None:
                    packages[int(name[3:])] = max(package, 0)
        return dict(sorted(packages.items())) or dict.fromkeys(range(os.cpu_count() or 1), 0)

    @cached_property
    def _cpuinfo(self) -> dict[str, str]:
        return _first_block(self._description("cpuinfo"))

    def _description(self, name: str) -> str:
        """Return the path of a file of /proc. A tree that stands for another machine may bring its own."""
        own = f"{self.sysfs}/proc/{name}"
        return own if os.path.exists(own) else f"{self.procfs}/{name}"

    def _dmi(self, name: str) -> str:
        return read_text(f"{self._hardware}/class/dmi/id/{name}")


def _first_block(path: str) -> dict[str, str]:
    """Read the ``key: value`` lines up to the first blank one. All of cpuinfo is slow on a large node."""
    block = {}
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            for line in file:
                if not line.strip():
                    break
                key, _, value = line.partition(":")
                block[key.strip()] = value.strip()
    except OSError:
        pass
    return block
