"""Sensors, the parts of a node that they cover, and what they can report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Domain = Literal["gpu", "cpu", "ram", "combined", "node"]
#: Every quantity that a sensor can report, with its unit. The names are stored in job files.
UNITS = {
    "power": "W",  # evenly spaced samples that leave nothing out, such as NVML's buffer
    "power_instant": "W",  # polled glimpses, which can alias
    "power_average": "W",  # polled means over a trailing window
    "energy": "J",  # a raw counter, which wraps at Sensor.wrap_joules
    "load": "1",  # the busy fraction since the previous reading, for Sensor.model
    "utilization": "%",
    "clock": "MHz",
    "temperature": "degC",
    "throttle_reasons": "bit mask",
    "pcie_tx": "B",  # bytes since the previous reading
    "pcie_rx": "B",
    "processes": "1",  # how many processes hold the GPU
    "pcie_tx_rate": "B/s",  # spot checks over 20 ms, which do not wrap
    "pcie_rx_rate": "B/s",
}


@dataclass
class Sensor:
    """One physical thing, as one source reads it."""

    #: The same for every source that reads this thing: a GPU's UUID, or ``HOST:cpu0``.
    id: str
    domain: Domain
    source: str
    #: The parts of the node whose energy it includes: ``cpu:SOCKET``, ``ram:SOCKET``,
    #: ``gpu:ID`` and ``rest``. Sensors that share a part are never added up.
    covers: list[str]
    name: str = ""
    #: For each power, energy or load quantity, the seconds between two fresh recorded values.
    period_seconds: dict[str, float] = field(default_factory=dict)
    #: The length of the window behind ``power_average``.
    average_seconds: float = 0.0
    #: The range of the ``energy`` counter, or 0 if it does not wrap.
    wrap_joules: float = 0.0
    #: Whether the counter starts anew in each process that opens it.
    counts_from_open: bool = False
    #: The most that the part can draw, if known. It bounds what happened between readings.
    limit_watts: float = 0.0
    #: Makes the sensor an estimate: watts against ``load`` as straight lines between points,
    #: ``{"load": [...], "value": [...], "low": [...], "high": [...], "method": "short text"}``.
    model: dict[str, Any] | None = None
    #: Facts for the record, such as a driver version. Plain JSON.
    details: dict[str, Any] = field(default_factory=dict)


class Gpu(NamedTuple):
    """A GPU as this process sees it, for working out what its device variables select."""

    id: str  # the ID in the part gpu:ID
    runtime: str  # whose variables apply: "cuda"
    aliases: list[str]  # other names that select it, such as the UUIDs of its MIG devices


class Problem(NamedTuple):
    """Why something that is there cannot be read."""

    source: str
    domain: Domain
    reason: str  # a short clause: "RAPL counters are readable by root only"
    fix: str = ""  # one shell line for an administrator
