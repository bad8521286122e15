"""The RAPL counters through perf events, which some sites open to users where powercap is closed."""

from __future__ import annotations

import errno
import math
import os
import re
import struct
import time
from typing import TYPE_CHECKING, NamedTuple

from hpcenergy.model.sensor import REST, Domain, Problem, Sensor
from hpcenergy.sensors.base import Found, Reading
from hpcenergy.sensors.sysfs import cpu_list, read_int, read_text

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "perf"
INTERVAL_SECONDS = 0.1
# A virtual machine may offer counters that stay at 0, which are not worth ten wakings a second.
_TRIAL_SECONDS, _DEAD_INTERVAL_SECONDS = 2.0, 30.0

# The package contains "energy-cores" and "energy-gpu".
_EVENTS: dict[str, Domain] = {"energy-pkg": "cpu", "energy-ram": "ram", "energy-psys": "node"}
_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241, "ppc64le": 319}
_FLAG_FD_CLOEXEC = 8
# The first version of perf_event_attr: type, size, config. RAPL refuses any of the other settings.
_ATTRIBUTES = struct.Struct("IIQ48x")


class Counter(NamedTuple):
    sensor: Sensor
    descriptor: int
    joules_per_count: float

    def joules(self) -> float:
        try:
            count: int = struct.unpack("Q", os.read(self.descriptor, 8))[0]
        except (OSError, struct.error):
            return math.nan
        return count * self.joules_per_count


class PerfReader:
    """Reads the open counters, and slows down if they all stay at 0."""

    key = SOURCE

    def __init__(self, counters: list[Counter]) -> None:
        self._counters = counters
        self.sensors = [counter.sensor for counter in counters]
        self.interval_seconds = INTERVAL_SECONDS
        self._judged_at = time.monotonic() + _TRIAL_SECONDS
        for sensor in self.sensors:
            sensor.period_seconds = {"energy": self.interval_seconds}

    def read(self, last: bool) -> list[Reading]:
        readings = [Reading(c.sensor, "energy", time.monotonic_ns(), c.joules()) for c in self._counters]
        dead = time.monotonic() > self._judged_at and not any(reading.value for reading in readings)
        self.interval_seconds = _DEAD_INTERVAL_SECONDS if dead else INTERVAL_SECONDS
        return readings


def probe(machine: Machine) -> Found:
    """Open the RAPL events that the kernel offers."""
    pmu = f"{machine.sysfs}/bus/event_source/devices/power"
    pmu_type = read_int(f"{pmu}/type")
    if pmu_type is None:
        return Found()
    cpus = cpu_list(read_text(f"{pmu}/cpumask"))
    found, counters = Found(), []
    for name, domain in _EVENTS.items():
        config = re.fullmatch(r"event=(0x[0-9a-f]+)", read_text(f"{pmu}/events/{name}"))
        if not config:
            continue
        try:
            scale = float(read_text(f"{pmu}/events/{name}.scale"))
        except ValueError:
            found.problems.append(Problem(SOURCE, domain, f"the perf event {name} has no unit"))
            continue
        opened: list[Counter] = []
        try:
            for cpu, sensor in _sensors(machine, domain, cpus).items():
                opened.append(Counter(sensor, open_event(pmu_type, int(config[1], 16), cpu), scale))
        except OSError as error:
            # Some of a socket's dies would pass for the whole socket.
            for counter in opened:
                os.close(counter.descriptor)
            found.problems = found.problems or [_problem(domain, error)]
        else:
            counters += opened
    if counters:
        found.readers.append(PerfReader(counters))
    return found


def open_event(pmu_type: int, config: int, cpu: int) -> int:
    """Open a perf event that counts for all processes from now on, and return its descriptor."""
    import ctypes  # only now, so that a node without these events does not pay for it

    number = _PERF_EVENT_OPEN.get(os.uname().machine)
    if number is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    attributes = ctypes.create_string_buffer(_ATTRIBUTES.pack(pmu_type, _ATTRIBUTES.size, config))
    any_process = no_group = -1
    arguments = map(ctypes.c_long, (any_process, cpu, no_group, _FLAG_FD_CLOEXEC))
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), attributes, *arguments)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _problem(domain: Domain, error: OSError) -> Problem:
    if isinstance(error, PermissionError):
        fix = "sudo sysctl kernel.perf_event_paranoid=0"
        return Problem(SOURCE, domain, "RAPL perf events are closed to ordinary users", fix)
    return Problem(SOURCE, domain, f"RAPL perf events cannot be opened ({error.strerror})")


def _sensors(machine: Machine, domain: Domain, cpus: list[int]) -> dict[int, Sensor]:
    """Describe a domain's sensors, by the CPU to open each on.

    The kernel offers one CPU of each package, or of each die.
    """
    if domain == "node":
        covers = [f"{part}:{socket}" for part in ("cpu", "ram") for socket in machine.sockets]
        return {cpu: _sensor(f"{machine.host}:node", domain, [*covers, REST], "psys") for cpu in cpus[:1]}
    sensors = {}
    name = machine.cpu_model if domain == "cpu" else "DRAM"
    for socket, members in machine.socket_cpus.items():
        dies = [cpu for cpu in cpus if cpu in members]
        if "Intel" not in machine.cpu_model:
            dies = dies[:1]  # AMD has one counter a package, which some kernels offer on every die
        for die, cpu in enumerate(dies):
            sensor = _sensor(machine.part_id(domain, socket), domain, [f"{domain}:{socket}"], name)
            if len(dies) > 1:
                sensor.details = {"die": die, "sum_with": sensor.id}
                sensor.id += f".die{die}"
            sensors[cpu] = sensor
    return sensors


def _sensor(sensor_id: str, domain: Domain, covers: list[str], name: str) -> Sensor:
    return Sensor(sensor_id, domain, SOURCE, covers, name, counts_from_open=True)
