"""CPU, memory, GPU and node power from Variorum 0.7 or 0.8.

The library can crash, exit, hang or print, so only a child process loads it.
"""

from __future__ import annotations

import ctypes
import math
import os
from typing import TYPE_CHECKING

from hpcenergy.model.sensor import REST, Domain, Gpu, Problem, Sensor
from hpcenergy.sensors.base import Found, Reading

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine
    from hpcenergy.sensors.variorum.process import Feed

SOURCE = "variorum"
LIBRARY = "libvariorum.so"

#: The first at which the calls take no more than this share of a core is used.
_INTERVALS_SECONDS, _CORE_SHARE = (0.1, 0.25, 0.5, 1.0), 0.02
_NEEDS = {
    "intel": "a processor that it knows, and access to /dev/cpu/*/msr_safe or msr",
    "amd": "a processor that it knows, and the E-SMI drivers",
    "ibm": "access to /sys/firmware/opal/exports/occ_inband_sensors",
}


def probe(machine: Machine) -> Found:
    """Start Variorum in a child process, if it is installed, and find what it can read."""
    named = machine.options.get("variorum_library")
    if not named and not _on_loader_path():
        return Found()
    # Only now, so that a node without Variorum does not import subprocess and socket.
    from hpcenergy.sensors.variorum.process import Feed, VariorumError

    try:
        feed = Feed(os.fspath(named or LIBRARY))
    except VariorumError as error:
        return Found(problems=[Problem(SOURCE, "node", str(error))])
    try:
        return _Survey(machine, feed).found()
    finally:
        feed.stop_if_unused()


def _on_loader_path() -> bool:
    """Tell whether the loader can find Variorum, without loading it.

    With RTLD_NOLOAD the loader searches but runs nothing, and names only what it did not find.
    """
    try:
        ctypes.CDLL(LIBRARY, os.RTLD_NOLOAD)
    except OSError as error:
        return not str(error).startswith(f"{LIBRARY}:")
    return True


class VariorumReader:
    """Reads some sensors from the samples that all Variorum readers share."""

    def __init__(
        self, key: str, feed: Feed, interval_seconds: float, channels: list[tuple[Sensor, list[str]]]
    ) -> None:
        """Open an inbox on the feed. Each sensor is the sum of its channels."""
        self.key = key
        self.sensors = [sensor for sensor, _ in channels]
        self.interval_seconds = interval_seconds
        self._channels = channels
        self._feed = feed
        feed.open(key)

    def read(self, last: bool) -> list[Reading]:
        gap_seconds = 0.05 if last else 0.75 * self.interval_seconds
        return [
            Reading(sensor, quantity, sample.time_ns, sum(sample.watts.get(name, math.nan) for name in names))
            for sample in self._feed.take(self.key, gap_seconds, last)
            for sensor, names in self._channels
            for quantity in sensor.period_seconds
        ]

    def close(self) -> None:
        self._feed.close(self.key)


class _Survey:
    """Works out from a first sample which physical things Variorum reads."""

    def __init__(self, machine: Machine, feed: Feed) -> None:
        self._machine = machine
        self._feed = feed
        self._platforms = feed.facts["platforms"]
        self._nvidia = feed.facts["gpus"]
        affordable = (s for s in _INTERVALS_SECONDS if feed.newest.cpu_seconds <= s * _CORE_SHARE)
        self._interval = next(affordable, _INTERVALS_SECONDS[-1])

    def found(self) -> Found:
        found = Found(gpus=[Gpu(gpu["uuid"], "cuda", gpu["aliases"]) for gpu in self._nvidia])
        gpus = self._nvidia_gpus() if self._nvidia and "nvidia" in self._platforms else self._accelerators()
        host = self._sockets("cpu") + self._sockets("ram")
        # Elsewhere "node" is the sum of the parts, or on a Juno what lies outside them.
        if "ibm" in self._platforms and self._numbers("node"):
            host.append((self._node([sensor for sensor, _ in gpus]), ["node:0"]))
        groups = {SOURCE: host} | {f"{SOURCE}:{gpu[0].id}": [gpu] for gpu in gpus}
        found.readers = [VariorumReader(key, self._feed, self._interval, g) for key, g in groups.items() if g]

        if "nvidia" in self._platforms and len(gpus) < len(self._nvidia):
            reason = f"Variorum gives the power of {len(gpus)} of {len(self._nvidia)} NVIDIA GPUs"
            found.problems.append(Problem(SOURCE, "gpu", reason))
        elif not found.readers:
            needs = "".join(f"; it needs {_NEEDS[name]}" for name in self._platforms if name in _NEEDS)
            found.problems.append(Problem(SOURCE, "node", f"Variorum gives no power readings{needs}"))
        return found

    def _numbers(self, kind: str) -> list[int]:
        channels = (channel.partition(":") for channel in self._feed.newest.watts)
        return sorted(int(number) for each, _, number in channels if each == kind)

    def _sensor(self, id: str, domain: Domain, covers: list[str], name: str, window: float = 0.0) -> Sensor:
        return Sensor(
            id=id,
            domain=domain,
            source=SOURCE,
            covers=covers,
            name=name,
            period_seconds={"power_average" if window else "power_instant": self._interval},
            average_seconds=window,
            details={"variorum_api": self._feed.facts["api"]},
        )

    def _sockets(self, domain: Domain) -> list[tuple[Sensor, list[str]]]:
        channels: dict[int, list[str]] = {}
        for number in self._numbers(domain):
            channels.setdefault(self._socket(number), []).append(f"{domain}:{number}")
        name = self._machine.cpu_model if domain == "cpu" else "DRAM"
        # Intel's value is the mean since the previous call.
        window = self._interval if "intel" in self._platforms else 0.0
        return [
            (self._sensor(self._machine.part_id(domain, s), domain, [f"{domain}:{s}"], name, window), names)
            for s, names in channels.items()
        ]

    def _socket(self, number: int) -> int:
        """Turn Variorum's number for a socket into the kernel's. A Power9 has sockets 0 and 8."""
        sockets = self._machine.sockets
        if number < len(sockets):
            return sockets[number]
        # A Juno's second "socket" is the little cluster of the same chip.
        return sockets[-1] if "arm" in self._platforms else number

    def _nvidia_gpus(self) -> list[tuple[Sensor, list[str]]]:
        """Describe the NVIDIA GPUs that Variorum reads, each with its channel.

        Variorum uses NVML's indices, but drops the GPUs that do not divide among the sockets.
        """
        numbers = self._numbers("gpu")
        channels = []
        for gpu in self._nvidia:
            # Variorum does not check NVML's status, and passes on whatever its variable held.
            if gpu["index"] in numbers and gpu["has_power"]:
                uuid = gpu["uuid"]
                sensor = self._sensor(uuid, "gpu", [f"gpu:{uuid}"], gpu["name"], float(gpu["averages"]))
                sensor.limit_watts = gpu["limit_watts"]
                sensor.details |= gpu["details"]
                channels.append((sensor, [f"gpu:{gpu['index']}"]))
        return channels

    def _accelerators(self) -> list[tuple[Sensor, list[str]]]:
        """Describe the GPUs that are known only by their position, each with its channel."""
        # A socket's sum cannot be matched with NVML's GPUs, and would count them a second time.
        kind = "gpu" if self._numbers("gpu") or self._nvidia else "socket_gpus"
        numbers = self._numbers(kind)
        # Newer NVIDIA GPUs give a 1 s mean. To assume so claims less resolution.
        window = 1.0 if "nvidia" in self._platforms else 0.0
        channels = []
        for n in numbers:
            sensor = self._sensor(self._machine.part_id("accel", n), "gpu", [f"accel:{n}"], "GPU", window)
            sensor.details["accelerators"] = numbers[-1] + 1
            channels.append((sensor, [f"{kind}:{n}"]))
        return channels

    def _node(self, gpus: list[Sensor]) -> Sensor:
        parts = [f"{domain}:{socket}" for domain in ("cpu", "ram") for socket in self._machine.sockets]
        parts += [f"gpu:{gpu['uuid']}" for gpu in self._nvidia]
        parts += [part for gpu in gpus for part in gpu.covers if part not in parts]
        return self._sensor(f"{self._machine.host}:node", "node", [*parts, REST], "Node")
