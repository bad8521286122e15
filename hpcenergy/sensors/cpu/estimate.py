"""Estimates of CPU package and RAM power from load. docs/estimates.md explains the numbers."""

from __future__ import annotations

import math
import os
import re
import time
from typing import TYPE_CHECKING, Literal, NamedTuple

from hpcenergy.model.profiles import CpuCurves, LoadCurve
from hpcenergy.model.sensor import Domain, PowerModel, Sensor
from hpcenergy.sensors.base import Found, Reading
from hpcenergy.sensors.sysfs import read_int, zones

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine


_TABLE = os.path.join(os.path.dirname(__file__), "tdp.csv")
_EPYC = re.compile(r"\bEPYC (\d\w\w\d)([A-Z]*)\b", re.IGNORECASE)
XEON = re.compile(r"\bXeon\b.*? (E5-\d{4}|\d{4})([A-Z]*\+?(?: v\d)?)(?![\w.])", re.IGNORECASE)


class Chip(NamedTuple):
    """A processor in the table of ratings."""

    name: str
    watts: float
    cores: int  # 0 if unknown, as is threads
    threads: int
    #: False for a figure that stands for a family, comes from a sibling or was never published.
    exact: bool


def look_up(cpu_model: str) -> Chip | None:
    """Find a processor, or a close relative of it, in the table."""
    chips = _chips()
    for family, pattern in (("EPYC", _EPYC), ("Xeon", XEON)):
        if match := pattern.search(cpu_model):
            stem = f"{family} {match[1].upper()}"
            name = stem + match[2].upper().replace(" V", " v")
            if name in chips:
                return chips[name]
            # Parts made for one customer, such as the 8480C, are close to the listed one.
            sibling = chips.get(stem) or chips.get(f"{stem}+")
            return sibling and sibling._replace(name=name, exact=False)
    return chips.get(cpu_model)


def _chips() -> dict[str, Chip]:
    with open(_TABLE, encoding="ascii") as file:
        rows = [line.strip().split(",") for line in file if not line.startswith("#")]
    return {
        name: Chip(name, float(watts.lstrip("~")), int(cores or 0), int(threads or 0), watts[0] != "~")
        for name, watts, cores, threads in rows
    }


class Range(NamedTuple):
    """A likeliest value, with the lowest and highest that are plausible."""

    value: float
    low: float
    high: float

    def scaled(self, factor: float) -> Range:
        return Range(self.value * factor, self.low * factor, self.high * factor)

    def times(self, other: Range) -> Range:
        return Range(self.value * other.value, self.low * other.low, self.high * other.high)


#: Points by load, with straight lines between them.
Curve = dict[float, Range]
#: A Xeon up to Scalable 2; an EPYC or a later Xeon; or one that was not measured.
Family = Literal["older", "recent", "other"]


class PackageFit(NamedTuple):
    """Each tuple is for: nothing busy, a quarter of the cores, every core, and every thread."""

    #: Fractions of the TDP.
    older: tuple[float, ...]
    recent: tuple[float, ...]
    #: Multiplies them for a small chip.
    small: float
    #: For the ends of the range: one multiplies the chip's own fractions, and the other the recent ones.
    low: tuple[float, ...]
    high: tuple[float, ...]


class RamFit(NamedTuple):
    """The power of a socket's memory."""

    #: With ``USUAL_SOCKET_GIB``, at load 0 and load 1.
    idle_watts: float
    busy_watts: float
    #: Power grows as this power of the size.
    size_exponent: float
    #: Multiply it for the ends of the range.
    low: float
    high: float


# As benchmarks/cpu_estimate.py prints them.
PACKAGE = PackageFit(
    older=(0.17, 0.35, 0.72, 0.92),
    recent=(0.42, 0.57, 0.84, 0.92),
    small=0.64,
    low=(0.55, 0.49, 0.58, 0.65),
    high=(1.36, 1.18, 1.22, 1.42),
)
RAM = RamFit(idle_watts=8.55, busy_watts=14.44, size_exponent=0.57, low=0.35, high=2.39)

USUAL_SOCKET_GIB = 128
_SMALL_BELOW_WATTS = 120


def family(cpu_model: str) -> Family:
    if "EPYC" in cpu_model.upper():
        return "recent"
    if re.search(r"\bXeon\b.* E[357]-", cpu_model, re.IGNORECASE):
        return "older"
    number = XEON.search(cpu_model)
    if not number:
        return "other"
    # The second digit is the generation.
    return "recent" if number[1][1] >= "3" else "older"


def is_small(cpu_model: str, tdp_watts: float) -> bool:
    """Tell whether this is one of the small server chips, which stay far below their rating."""
    return tdp_watts < _SMALL_BELOW_WATTS and family(cpu_model) != "other"


def package_curve(kind: Family, small: bool, threads_per_core: int, fit: PackageFit = PACKAGE) -> Curve:
    """Return a package's power as a fraction of its TDP."""
    # The scheduler fills idle cores before second threads. Without SMT, the last point replaces the third.
    loads = [0.0, 0.25 / threads_per_core, 1 / threads_per_core, 1.0]
    curve = {}
    for load, older, recent, low, high in zip(loads, fit.older, fit.recent, fit.low, fit.high, strict=True):
        # A family that was never measured lies between the two, and its range holds both.
        both = [older, recent] if kind == "other" else [recent if kind == "recent" else older] * 2
        # An older chip draws less only while it may sleep deeply, which a site can turn off.
        share = Range(math.sqrt(both[0] * both[1]), min(both) * low, recent * high)
        curve[load] = share.scaled(fit.small if small else 1.0)
    return curve


def ram_curve(socket_gib: float, fit: RamFit = RAM) -> Curve:
    """Return the watts of a socket's memory."""
    spread = Range(1.0, fit.low, fit.high).scaled((socket_gib / USUAL_SOCKET_GIB) ** fit.size_exponent)
    return {0.0: spread.scaled(fit.idle_watts), 1.0: spread.scaled(fit.busy_watts)}


#: For each CPU, the ticks that it was busy and all its ticks.
Ticks = dict[int, tuple[int, int]]

# With fewer, whether one tick happened to land decides the answer.
_FEWEST_TICKS = 2


def read_ticks(procfs: str) -> Ticks:
    """Read every CPU's tick counts. The result is empty if they cannot be read."""
    ticks = {}
    try:
        with open(f"{procfs}/stat", "rb") as file:
            for line in file:
                if not line.startswith(b"cpu"):
                    break
                name, *counts = line.split()
                if name != b"cpu":
                    # Guest time, which follows, is already part of user time.
                    user, nice, system, idle, iowait, irq, softirq, steal = map(int, counts[:8])
                    busy = user + nice + system + irq + softirq
                    ticks[int(name[3:])] = busy, busy + idle + iowait + steal
    except (OSError, ValueError):
        return {}
    return ticks


def busy_fraction(before: Ticks, after: Ticks, cpus: list[int]) -> float:
    """Compute the load on these CPUs, or on all if none of them is listed.

    It is NaN if too few ticks passed.
    """
    both = before.keys() & after.keys()
    chosen = both.intersection(cpus) or both
    busy = sum(after[cpu][0] - before[cpu][0] for cpu in chosen)
    total = sum(after[cpu][1] - before[cpu][1] for cpu in chosen)
    if not chosen or total < _FEWEST_TICKS * len(chosen):
        return math.nan
    # The kernel's iowait count can go backwards.
    return min(max(busy / total, 0.0), 1.0)


SOURCE = "estimate"
INTERVAL_SECONDS = 1.0
# Ticks that stand still for this long never move, as in some sandboxes.
_STUCK_NS = 500_000_000

# How far the true rating may be from ours.
_EXACT = Range(1.0, 1.0, 1.0)
_ROUGH = Range(1.0, 0.6, 1.2)
_GUESSED = Range(1.0, 0.5, 1.6)
_LAPTOP_WATTS = 30
_WATTS_PER_VCPU = Range(3.5, 1.2, 5.5)

#: A guest is taken to have a slice of a socket with this much memory.
_HOST_SOCKET_GIB = 256
#: Two nodes whose sizes differ by less than this have the same memory modules.
_SAME_MEMORY = 0.1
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


def _calibration(machine: Machine) -> CpuCurves | None:
    """Find the profile of this processor. Of several, take the one whose node had the nearest memory size."""
    ours = machine.cpu_model.split(), machine.cpus // len(machine.sockets)
    fitting = (
        one
        for one in machine.options.get("cpu_profiles", [])
        if (one["model"].split(), one["threads"]) == ours
    )
    return min(fitting, key=lambda one: abs(one["ram_gib"] - machine.socket_gib), default=None)


def _calibrated(curve: LoadCurve, profile: CpuCurves) -> PowerModel:
    return {
        "load": curve["load"],
        "value": curve["value"],
        "low": curve["low"],
        "high": curve["high"],
        "method": f"load and the calibration of {profile['date'][:10]}",
    }


def _cpu_model(machine: Machine, socket: int) -> PowerModel:
    """Build the curve of a package's power against its load."""
    if not machine.options.get("tdp_watts") and (profile := _calibration(machine)):
        return _calibrated(profile["package"], profile)
    watts, method = _rating(machine, len(machine.socket_cpus[socket]) or machine.cpus)
    # A guest has a slice of a chip, and the slice's rating says nothing of the chip's size.
    small = not machine.virtual and is_small(machine.cpu_model, watts.value)
    curve = package_curve(family(machine.cpu_model), small, machine.threads_per_core)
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
    chip = look_up(machine.cpu_model)
    if machine.virtual:
        return _virtual_rating(chip, threads, machine.threads_per_core)
    if chip and chip.exact:
        return _EXACT.scaled(chip.watts), f"{chip.watts:g} W TDP ({chip.name})"
    if stated := _stated_watts(machine):
        return _EXACT.scaled(stated), f"{stated:g} W TDP (as the processor states)"
    cores = max(threads // machine.threads_per_core, 1)
    if chip is None and machine.is_laptop:
        return _GUESSED.scaled(_LAPTOP_WATTS), f"~{_LAPTOP_WATTS} W TDP (guess for a laptop)"
    if chip is None:
        watts = min(15 * cores, 110 + 3 * cores)
        return _GUESSED.scaled(watts), f"~{watts} W TDP (guess from {_count(cores, 'core')})"
    # A family has smaller members.
    part = chip.watts * min(cores / (chip.cores or cores), 1.0)
    if chip.name == "Grace":  # Its rating includes the memory, which has an estimate of its own.
        part -= min(ram_curve(machine.socket_gib)[1.0].value, part / 2)
    return _ROUGH.scaled(part), f"~{part:.0f} W TDP ({chip.name})"


def _stated_watts(machine: Machine) -> float:
    """Return the TDP that an Intel package states, or 0. Unlike its counter, every user may read that."""
    packages = (zone for zone in zones(machine.sysfs) if zone.domain == "cpu" and zone.die is None)
    return next(((read_int(f"{zone.folder}/constraint_0_max_power_uw") or 0) / 1e6 for zone in packages), 0)


def _virtual_rating(chip: Chip | None, vcpus: int, threads_per_core: int) -> tuple[Range, str]:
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
    gib, profile = machine.socket_gib, _calibration(machine)
    if profile and profile["ram"] and math.isclose(profile["ram_gib"], gib, rel_tol=_SAME_MEMORY):
        return _calibrated(profile["ram"], profile)
    whole_gib = max(gib, _HOST_SOCKET_GIB) if machine.virtual else gib
    curve = ram_curve(whole_gib)
    node_gib = gib * sockets
    return _model(
        {load: watts.scaled(gib / whole_gib) for load, watts in curve.items()},
        f"size ({node_gib:.{int(node_gib < 10)}f} GiB) and load",
    )


def _model(curve: Curve, method: str) -> PowerModel:
    return {
        "load": list(curve),
        "value": [round(watts.value, 4) for watts in curve.values()],
        "low": [round(watts.low, 4) for watts in curve.values()],
        "high": [round(watts.high, 4) for watts in curve.values()],
        "method": method,
    }


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
