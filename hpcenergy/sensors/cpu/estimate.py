"""Estimates of CPU package and RAM power from load. docs/estimates.md explains the numbers."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, NamedTuple

from hpcenergy.model.sensor import Domain, PowerModel, Sensor
from hpcenergy.sensors.base import Found, Reading
from hpcenergy.sensors.cpu import tdp
from hpcenergy.sensors.cpu.load import Ticks, busy_fraction, read_ticks

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "estimate"
INTERVAL_SECONDS = 1.0
# Ticks that stand still for this long never move, as in some sandboxes.
_STUCK_NS = 500_000_000


class Range(NamedTuple):
    """A likeliest value, with the lowest and highest that are plausible."""

    value: float
    low: float
    high: float

    def scaled(self, factor: float) -> Range:
        return Range(self.value * factor, self.low * factor, self.high * factor)

    def times(self, other: Range) -> Range:
        return Range(self.value * other.value, self.low * other.low, self.high * other.high)


# Fractions of the TDP, by the fraction of the cores that are busy.
_CPU_CURVE = {
    0.0: Range(0.22, 0.05, 0.50),
    0.25: Range(0.45, 0.15, 0.80),
    0.5: Range(0.62, 0.25, 1.00),
    1.0: Range(0.85, 0.40, 1.05),
}
_ALL_THREADS_BUSY = Range(0.90, 0.45, 1.05)
# How far the true rating may be from ours.
_EXACT = Range(1.0, 1.0, 1.0)
_ROUGH = Range(1.0, 0.6, 1.2)
_GUESSED = Range(1.0, 0.5, 1.6)
_WATTS_PER_VCPU = Range(3.5, 1.2, 5.5)

_RAM_WATTS_PER_GIB = {0.0: Range(0.10, 0.04, 0.25), 1.0: Range(0.20, 0.07, 0.40)}
_USUAL_SOCKET_GIB = 256
_GIVEN_RAM = Range(1.0, 0.8, 1.2)


def probe(machine: Machine) -> Found:
    """Offer an estimate for each socket's package and memory. It needs no hardware."""
    return Found(readers=[LoadReader(machine)])


class LoadReader:
    """Reads how busy each socket is, for the sensors that estimate power from that."""

    key = SOURCE
    interval_seconds = INTERVAL_SECONDS

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._sensors = {socket: _sensors(machine, socket) for socket in machine.sockets}
        self.sensors = [sensor for sensors in self._sensors.values() for sensor in sensors]
        self._ticks: Ticks = {}
        self._ticks_ns: int | None = None
        self._loads: dict[int, float] = {}

    def read(self, last: bool) -> list[Reading]:
        ticks, now_ns = read_ticks(self._machine.procfs), time.monotonic_ns()
        # The first reading has no previous one, and gives the load since boot.
        before = self._ticks or dict.fromkeys(ticks, (0, 0))
        loads = {
            socket: busy_fraction(before, ticks, cpus) for socket, cpus in self._machine.socket_cpus.items()
        }
        recent = self._ticks_ns is not None and now_ns - self._ticks_ns < _STUCK_NS
        if not (recent and any(map(math.isnan, loads.values()))):
            self._ticks, self._ticks_ns, self._loads = ticks or self._ticks, now_ns, loads
        elif not last:
            return []  # too soon: the next reading covers this moment, and a last one repeats
        return [
            Reading(sensor, "load", now_ns, self._loads[socket])
            for socket, sensors in self._sensors.items()
            for sensor in sensors
        ]


def _sensors(machine: Machine, socket: int) -> list[Sensor]:
    parts: list[tuple[Domain, str, PowerModel | None]] = [
        ("cpu", machine.cpu_model, _cpu_model(machine, socket)),
        ("ram", "DRAM", _ram_model(machine)),
    ]
    return [
        Sensor(
            id=machine.part_id(domain, socket),
            domain=domain,
            source=SOURCE,
            covers=[f"{domain}:{socket}"],
            name=name,
            period_seconds={"load": INTERVAL_SECONDS},
            model=model,
        )
        for domain, name, model in parts
        if model
    ]


def _cpu_model(machine: Machine, socket: int) -> PowerModel:
    """Build the curve of a package's power against its load."""
    watts, method = _rating(machine, len(machine.socket_cpus[socket]) or machine.cpus)
    # The scheduler fills idle cores before second threads, so every core is busy well before load 1.
    curve = {cores / machine.threads_per_core: share for cores, share in _CPU_CURVE.items()}
    curve.setdefault(1.0, _ALL_THREADS_BUSY)
    return _model({load: share.times(watts) for load, share in curve.items()}, f"load x {method}")


def _rating(machine: Machine, threads: int) -> tuple[Range, str]:
    """Find the TDP of as much of a package as this node has, and a phrase that says where it is from."""
    if given := machine.options.get("tdp_watts"):
        return _EXACT.scaled(given), f"{given:g} W TDP (given)"
    # Of a site's names that fit, the longest is the most exact.
    table = machine.options.get("tdp_table", {})
    if name := max(
        (name for name in table if name.lower() in machine.cpu_model.lower()), key=len, default=""
    ):
        return _EXACT.scaled(table[name]), f"{table[name]:g} W TDP (site's settings)"
    chip = tdp.look_up(machine.cpu_model)
    if machine.virtual:
        return _virtual_rating(chip, threads, machine.threads_per_core)
    cores = max(threads // machine.threads_per_core, 1)
    if chip is None:
        watts = min(15 * cores, 110 + 3 * cores)
        return _GUESSED.scaled(watts), f"~{watts} W TDP (guess from {_count(cores, 'core')})"
    if chip.exact:
        return _EXACT.scaled(chip.watts), f"{chip.watts:g} W TDP ({chip.name})"
    # A family has smaller members, and some Arm firmware shows one chip as several packages.
    part = chip.watts * min(cores / (chip.cores or cores), 1.0)
    return _ROUGH.scaled(part), f"~{part:.0f} W TDP ({chip.name})"


def _virtual_rating(chip: tdp.Chip | None, vcpus: int, threads_per_core: int) -> tuple[Range, str]:
    """Estimate a virtual machine's share of a package's TDP, with a phrase that says how."""
    if chip is None or not chip.threads:
        return _WATTS_PER_VCPU.scaled(vcpus), f"~{_WATTS_PER_VCPU.value} W x {_count(vcpus, 'vCPU')} (guess)"
    share = vcpus / chip.threads
    # A guest that sees no second threads may have been given whole cores.
    most = max(min(vcpus / chip.cores, 1.0), share) if threads_per_core == 1 else share
    watts = (_EXACT if chip.exact else _ROUGH).scaled(chip.watts).times(Range(share, share, most))
    return watts, f"{vcpus}/{chip.threads} of {'' if chip.exact else '~'}{chip.watts:g} W ({chip.name})"


def _ram_model(machine: Machine) -> PowerModel | None:
    """Build the curve of the power of a socket's memory. Return None if its size is unknown."""
    sockets = len(machine.sockets)
    if given := machine.options.get("ram_watts"):
        return _model(dict.fromkeys([0.0, 1.0], _GIVEN_RAM.scaled(given / sockets)), f"{given:g} W (given)")
    if not machine.ram_bytes:
        return None
    node_gib = machine.ram_bytes / 2**30
    gib = node_gib / sockets
    if not machine.virtual:
        # Power follows the number of modules more than their size. A guest has only a slice of them.
        gib = math.sqrt(gib * _USUAL_SOCKET_GIB)
    curve = {load: watts.scaled(gib) for load, watts in _RAM_WATTS_PER_GIB.items()}
    return _model(curve, f"size ({node_gib:.{int(node_gib < 10)}f} GiB) and load")


def _model(curve: dict[float, Range], method: str) -> PowerModel:
    return {
        "load": list(curve),
        "value": [round(watts.value, 4) for watts in curve.values()],
        "low": [round(watts.low, 4) for watts in curve.values()],
        "high": [round(watts.high, 4) for watts in curve.values()],
        "method": method,
    }


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
