"""HPE Cray's pm_counters: the node and its parts, measured by the blade's controller."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hpcenergy.model.sensor import REST, Domain, Problem, Sensor
from hpcenergy.sensors.base import Found, Reading
from hpcenergy.sensors.sysfs import Channel, FileReader, entries, read_int, read_text, readable

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "cray"

_USUAL_HZ = 10
_TRIES = 3
_LONGEST_WAIT_SECONDS = 0.15
#: After this many periods with no update the old values are recorded, to show that they are stuck.
_STUCK_PERIODS = 5
_FILE = re.compile(r"(?:(cpu\d*|memory|accel\d*)_)?(energy|power)")
_STAMP = re.compile(r"(\d+) us$")


class CrayReader:
    """Reads the counters, and records each update once.

    It polls at twice the controller's rate, since polling at the same rate would miss some updates.
    """

    key = SOURCE

    def __init__(self, folder: str, period_seconds: float, channels: list[Channel]) -> None:
        self.interval_seconds = period_seconds / 2
        self._files = FileReader(SOURCE, period_seconds, channels)
        self.sensors = self._files.sensors
        self._freshness_path = f"{folder}/freshness"
        self._stamp_path = channels[0][2]
        self._stuck_ns = _STUCK_PERIODS * period_seconds * 1e9
        self._freshness: int | None = None
        self._stamp_ns: int | None = None
        self._polled_ns = self._recorded_ns = 0

    def read(self, last: bool) -> list[Reading]:
        readings = self._poll()
        if last and self._freshness is not None:
            deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
            while not (update := self._poll()) and time.monotonic() < deadline:
                time.sleep(0.01)
            readings += update
        return readings

    def _poll(self) -> list[Reading]:
        """Read the counters if they have been updated, or have been stuck for a while."""
        since_ns, self._polled_ns = self._polled_ns, time.monotonic_ns()
        freshness = read_int(self._freshness_path)
        updated = freshness != self._freshness
        if freshness is not None and not updated and self._polled_ns - self._recorded_ns < self._stuck_ns:
            return []
        # The files belong to one update only if freshness is the same before and after.
        for _ in range(_TRIES):
            readings = self._files.read(False)
            stamp = _STAMP.search(read_text(self._stamp_path))
            before, freshness = freshness, read_int(self._freshness_path)
            if freshness == before:
                break
        stamp_ns = int(stamp[1]) * 1000 if stamp else None
        time_ns = self._time_of_update(since_ns, stamp_ns) if updated else self._polled_ns
        self._freshness, self._stamp_ns, self._recorded_ns = freshness, stamp_ns, time_ns
        return [reading._replace(time_ns=time_ns) for reading in readings]

    def _time_of_update(self, since_ns: int, stamp_ns: int | None) -> int:
        """Estimate when the latest update came, on our clock.

        It came after the previous poll. The stamps are from another clock, but their spacing is right.
        """
        now_ns = time.monotonic_ns()
        if stamp_ns is None or self._stamp_ns is None:
            # At the first poll, the values are half a period old on average.
            guess_ns = max((since_ns + now_ns) // 2, now_ns - int(self.interval_seconds * 1e9))
        else:
            guess_ns = self._recorded_ns + stamp_ns - self._stamp_ns
        return min(max(guess_ns, since_ns + 1, self._recorded_ns + 1), now_ns)


def probe(machine: Machine) -> Found:
    """Find the node's pm_counters."""
    folder = f"{machine.sysfs}/cray/pm_counters"
    matches = list(filter(None, map(_FILE.fullmatch, entries(folder))))
    if not matches:
        return Found()
    files: dict[str, dict[str, str]] = {}
    for match in matches:
        if readable(path := f"{folder}/{match[0]}"):
            quantity = "energy" if match[2] == "energy" else "power_instant"
            files.setdefault(match[1] or "node", {})[quantity] = path
    period_seconds = 1 / (read_int(f"{folder}/raw_scan_hz") or _USUAL_HZ)
    channels = []
    parts = {match[1] or "node" for match in matches}
    sensors = {part: sensor for part, sensor in _sensors(machine, parts) if part in parts}
    for part, sensor in sensors.items():
        for quantity, path in files.get(part, {}).items():
            sensor.period_seconds[quantity] = period_seconds
            channels.append((sensor, quantity, path, 1.0))
    if not channels:
        return Found(problems=[Problem(SOURCE, "node", "Cray pm_counters cannot be read")])
    problems = [
        Problem(SOURCE, sensor.domain, f"the pm_counters of {part} cannot be read")
        for part, sensor in sensors.items()
        if not sensor.period_seconds
    ]
    return Found([CrayReader(folder, period_seconds, channels)], problems=problems)


def _sensors(machine: Machine, parts: set[str]) -> Iterator[tuple[str, Sensor]]:
    """Yield the sensors that the node may have, each with the prefix of its files."""
    # An XC node has one accelerator, with no number.
    accelerators = _numbered(parts, "accel") or ({0: "accel"} if "accel" in parts else {})
    cpus = _numbered(parts, "cpu")
    sockets = sorted({*machine.sockets, *cpus})

    def sensor(suffix: str, domain: Domain, covers: list[str], name: str) -> Sensor:
        made = Sensor(f"{machine.host}:{suffix}", domain, SOURCE, covers, name)
        if any(part.kind == "accel" for part in made.parts):
            made.details["accelerators"] = max(accelerators) + 1
        return made

    everything = _parts(["cpu", "ram"], sockets) + _parts(["accel"], sorted(accelerators))
    yield "node", sensor("node", "node", [*everything, REST], "Cray node")

    if "MI300A" in machine.cpu_model and accelerators:
        # Each APU holds a socket's cores, its GPU and the memory of both.
        for n, part in accelerators.items():
            yield part, sensor(f"accel{n}", "combined", _parts(["cpu", "ram", "accel"], [n]), "MI300A")
        return

    # A GH200 node has no memory counter. Its CPU figure is taken to be NVIDIA's "Grace power",
    # which includes the LPDDR, and its accelerator to be the GPU alone, as CSCS reads it.
    kinds = ["cpu", "ram"] if machine.is_grace and "memory" not in parts else ["cpu"]
    if len(cpus) == len(sockets) or "cpu" not in parts:
        for n, part in cpus.items():
            yield part, sensor(f"cpu{n}", "cpu", _parts(kinds, [n]), machine.cpu_model)
    else:
        yield "cpu", sensor("cpus", "cpu", _parts(kinds, sockets), machine.cpu_model)
    yield "memory", sensor("ram", "ram", _parts(["ram"], sockets), "DRAM")
    for n, part in accelerators.items():
        yield part, sensor(f"accel{n}", "gpu", [f"accel:{n}"], "Accelerator")


def _numbered(parts: set[str], kind: str) -> dict[int, str]:
    return dict(sorted((int(n), part) for part in parts if (n := part.removeprefix(kind)).isdigit()))


def _parts(kinds: list[str], numbers: list[int]) -> list[str]:
    return [f"{kind}:{n}" for kind in kinds for n in numbers]
