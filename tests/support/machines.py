"""Builders for the sysfs tree of a node of known power.

    with FakeNode(root).cpus(sockets=4, model="Grace").cray(node=2400, accel0=400) as node:
        run(..., env=node.env)

A FakeRapl may share the root.
"""

import os
from pathlib import Path

from hpcenergy.sensors.cpu.perf import open_event
from hpcenergy.sensors.machine import Machine
from support.hardware import MovingFiles, replace_text

MI300A = "AMD Instinct MI300A Accelerator"
XEON = "Intel(R) Xeon(R) Platinum 8480+"
EPYC = "AMD EPYC 7763 64-Core Processor"

_START_JOULES = 1000
# The kernel's software events: cpu-clock counts nanoseconds, and dummy never counts.
_SOFTWARE_PMU, _CPU_CLOCK, _DUMMY = 1, 0, 9


class FakeNode(MovingFiles):
    """Each builder returns the node. Counters advance inside a ``with`` block."""

    def __init__(self, root):
        self.root = Path(root).absolute()
        self.env = {"HPCENERGY_SYSFS": str(self.root)}
        self.sockets = 1
        self._cpu_count = 1
        self._chips = self._nvidia_gpus = 0
        self._moving = {}
        self._shown = {}

    def write(self, path, content):
        """``content`` is a value, a function of the seconds elapsed, or None for a file that is refused."""
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir()  # no mode would keep root from reading a file
        elif callable(content):
            self._moving[path] = content
            self._show(path, content(0.0))
        else:
            path.write_text(f"{content}\n")
        return self

    def cpus(self, sockets=1, cpus=8, *, threads=1, model=EPYC, gib=256, virtual=False, package_ids=None):
        """``cpus`` hardware threads in all, dealt to the sockets in turn: CPU n is on socket n."""
        self.sockets, self._cpu_count = sockets, cpus
        for cpu in range(cpus):
            topology, cores = f"devices/system/cpu/cpu{cpu}/topology", cpus // threads
            self.write(f"{topology}/physical_package_id", (package_ids or range(sockets))[cpu % sockets])
            self.write(f"{topology}/thread_siblings_list", _listed(range(cpu % cores, cpus, cores)))
        self.write("proc/meminfo", f"MemTotal: {gib * 2**20} kB")
        if model == "A64FX":
            return self.write("proc/cpuinfo", "CPU implementer\t: 0x46\nCPU part\t: 0x001")
        if model == "Grace":
            self.write("devices/soc0/soc_id", "jep106:036b:0241")
            return self.write("proc/cpuinfo", "CPU implementer\t: 0x41\nCPU part\t: 0xd4f")
        return self.write("proc/cpuinfo", f"model name\t: {model}\nflags\t: fpu{' hypervisor' * virtual}")

    def job_cpus(self, count):
        """Confine the job to the first CPUs, as on a shared node."""
        return self.write("fs/cgroup/cpuset.cpus.effective", f"0-{count - 1}")

    def hwmon(self, name, files, *, pci=None, in_device=False):
        """A chip with these files. ``in_device`` puts them in its parent, as older drivers do."""
        chip, self._chips = f"hwmon{self._chips}", self._chips + 1
        device = self.root / (f"bus/pci/devices/{pci}" if pci else f"devices/platform/{name}.{chip}")
        folder = device / "hwmon" / chip
        folder.mkdir(parents=True)
        (folder / "device").symlink_to(device)
        (self.root / "class/hwmon").mkdir(parents=True, exist_ok=True)
        (self.root / "class/hwmon" / chip).symlink_to(folder)
        for file, content in {"name": name, **files}.items():
            self.write((device if in_device else folder) / file, content)
        return self

    def amd_energy(self, socket_watts, *, root_only=False):
        counters = {f"Ecore{n:03}": 2 for n in range(self._cpu_count)}
        counters |= {f"Esocket{n}": socket_watts for n in range(self.sockets)}
        files = {}
        for n, (label, watts) in enumerate(counters.items(), 1):
            files[f"energy{n}_label"] = label
            files[f"energy{n}_input"] = None if root_only else microjoules(watts)
        return self.hwmon("amd_energy", files)

    def power_meter(self, label, watts, *, interval_ms=50, in_device=True):
        files = {
            "power1_oem_info": label,
            "power1_average": round(watts * 1e6),
            "power1_average_interval": interval_ms,
        }
        return self.hwmon("power_meter", files, in_device=in_device)

    def hsmp(self, *socket_watts):
        for watts in socket_watts:
            self.hwmon("amd_hsmp_hwmon", {"power1_input": round(watts * 1e6), "power1_cap": 400 * 10**6})
        return self

    def occ(self, labelled_watts):
        """A power and an energy for each label."""
        files = {}
        for n, (label, watts) in enumerate(labelled_watts.items(), 1):
            files |= {f"power{n}_label": label, f"power{n}_input": round(watts * 1e6)}
            files |= {f"energy{n}_label": label, f"energy{n}_input": microjoules(watts) if watts else 0}
        return self.hwmon("ibmpowernv", files)

    def grace(self, grace_watts, module_watts=None, *, gpus_per_module=1, **options):
        """The meters of every socket and, with a module, its GPUs on the PCI bus."""
        for n in range(self.sockets):
            meters = {"Grace": grace_watts, "CPU": grace_watts / 2, "SysIO": grace_watts / 10}
            if module_watts is not None:
                meters["Module"] = module_watts
                for _ in range(gpus_per_module):
                    self.nvidia_gpu(socket=n)
            for name, watts in meters.items():
                self.power_meter(f"{name} Power Socket {n}", watts, **options)
        return self

    def nvidia_gpu(self, socket=None, address=None):
        """A GPU on the PCI bus, by default where FakeNvml has its next one."""
        device = f"bus/pci/devices/{address or f'0000:{0x10 + self._nvidia_gpus:02x}:00.0'}"
        self._nvidia_gpus += 1
        near = range(self._cpu_count) if socket is None else range(socket, self._cpu_count, self.sockets)
        self.write(f"{device}/vendor", "0x10de").write(f"{device}/class", "0x030200")
        return self.write(f"{device}/local_cpulist", _listed(near))

    def intel_gpu(self, address, watts, *, tiles=1, driver="i915", card_counter=True):
        """The tiles, or xe's package, draw 80% of the card's watts."""
        files = {"energy1_input": microjoules(watts)} if card_counter else {}
        if driver == "xe":
            files["energy2_input"] = microjoules(0.8 * watts)
        self.hwmon(driver, files, pci=address)
        for n in range(tiles):
            if driver == "xe":
                (self.root / f"bus/pci/devices/{address}/tile{n}").mkdir()
            else:
                self.hwmon(f"i915_gt{n}", {"energy1_input": microjoules(0.8 * watts / tiles)}, pci=address)
        return self

    def cray(self, *, counters=True, stamps=True, **part_watts):
        """pm_counters for parts such as ``node``, ``cpu``, ``cpu0``, ``memory`` and ``accel0``."""

        def updates(seconds):
            return int(seconds * 10)

        def line(text, seconds):
            return f"{text} {10**15 + updates(seconds) * 10**5} us" if stamps else text

        for part, watts in part_watts.items():
            prefix = f"cray/pm_counters/{'' if part == 'node' else f'{part}_'}"
            self.write(f"{prefix}power", lambda s, w=watts: line(f"{w:.0f} W", s))
            self.write(f"{prefix}power_cap", "0 W")
            if counters:
                self.write(
                    f"{prefix}energy",
                    lambda s, w=watts: line(f"{_START_JOULES + w * updates(s) // 10:.0f} J", s),
                )
        return self.write("cray/pm_counters/raw_scan_hz", 10).write("cray/pm_counters/freshness", updates)

    def perf(self, *, cpumask=None, **event_watts):
        """A power PMU with events such as ``pkg``, ``ram`` and ``psys``; one of 0 W is dead.

        The real system call opens it, so see ``can_open_perf``. The watts are for each socket.
        """
        pmu = "bus/event_source/devices/power"
        self.write(f"{pmu}/type", _SOFTWARE_PMU).write(
            f"{pmu}/cpumask", cpumask or _listed(range(self.sockets))
        )
        for event, watts in event_watts.items():
            self.write(f"{pmu}/events/energy-{event}", f"event={_CPU_CLOCK if watts else _DUMMY:#04x}")
            self.write(f"{pmu}/events/energy-{event}.scale", f"{(watts or 1) / 1e9:e}")
        return self

    def set_elapsed(self, seconds):
        """Show the counters as they are after so long. For use without the thread."""
        for path, content in self._moving.items():
            self._show(path, content(seconds))

    def _show(self, path, value):
        if self._shown.get(path) != value:
            self._shown[path] = value
            replace_text(path, f"{value}\n")


def microjoules(watts):
    """The content of a hwmon energy counter."""
    return lambda seconds: round((_START_JOULES + watts * seconds) * 1e6)


def can_open_perf(sockets=1):
    """Whether FakeNode.perf works here: it takes the privilege, and a real CPU for each socket."""
    try:
        os.close(open_event(_SOFTWARE_PMU, _CPU_CLOCK, sockets - 1))
    except OSError:
        return False
    return True


def probe_node(source, node):
    return source.probe(Machine(str(node.root)))


def short_id(sensor):
    return sensor.id.removeprefix(f"{os.uname().nodename}:")


def sensors_of(found):
    return {short_id(sensor): sensor for reader in found.readers for sensor in reader.sensors}


def counter_watts(source, node):
    """What each of a source's counters gains in one second."""
    (reader,) = probe_node(source, node).readers

    def joules():
        return {short_id(r.sensor): r.value for r in reader.read(False) if r.quantity == "energy"}

    before = joules()
    node.set_elapsed(1.0)
    return {name: round(value - before[name], 3) for name, value in joules().items()}


def _listed(numbers):
    return ",".join(map(str, numbers))
