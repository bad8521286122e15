"""Sensors, the parts of a node that they cover, and what they can report.

Spools and job files store the fields of these classes under their names, so none can be renamed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NewType, TypedDict

from hpcenergy.model.profiles import LoadCurve, ResponseFigures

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


#: Names one sensor, or one GPU, in the whole job. See ``job_key``.
SensorKey = NewType("SensorKey", str)

#: The part of a node that no other name stands for: fans, disks, the network and so on.
REST = "rest"


def is_uuid(name: str) -> bool:
    """Tell whether a GPU's name is a UUID, which is the same under any host name. AMD's look the same."""
    return name.startswith("GPU-")


def job_key(host: str, name: str) -> SensorKey:
    """Return the job-wide key of a sensor or a GPU that a host knows by this name.

    A PCI address is found on every node, so it gets its host's name in front.
    """
    return SensorKey(name if is_uuid(name) or name.startswith(f"{host}:") else f"{host}:{name}")


class Part(NamedTuple):
    """An entry of ``Sensor.covers``, which is stored as ``KIND:NAME``."""

    #: "cpu", "ram", "gpu", "rest", or "accel" for a GPU that is known only by its position.
    kind: str
    #: A socket's number, a GPU's ID or position, or "" for the rest.
    name: str

    @classmethod
    def parse(cls, text: str) -> Part:
        kind, _, name = text.partition(":")
        return cls(kind, name)

    def __str__(self) -> str:
        return f"{self.kind}:{self.name}" if self.name else self.kind


class PowerModel(LoadCurve):
    """An estimate."""

    #: What it rests on, in a few words.
    method: str


class SensorDetails(TypedDict, total=False):
    """What only some sources know of a sensor."""

    #: What it is known by across runs, if not by its host and ID.
    identity: str
    #: A GPU's PCI address.
    pci_bus_id: str | None
    #: The version of a GPU's driver.
    driver: str | None
    #: NVML's number for a GPU.
    index: int
    #: Whether a GPU is split by MIG.
    mig: bool
    #: The range of a GPU's PCIe counters.
    pcie_wrap_bytes: int
    #: For a sensor that knows a GPU only by its position: how many the node has.
    accelerators: int
    #: Which die of a package it reads.
    die: int
    #: The ID of the package whose dies are added up.
    sum_with: str
    #: How old the energy counter's value may be.
    counter_refresh_seconds: float
    #: The version of Variorum's interface.
    variorum_api: str
    #: Where the response is from: "calibrated", "default" or "prior".
    profile: str
    #: How each quantity follows true power.
    response: dict[str, ResponseFigures]
    #: A GPU's power with a program holding it and doing nothing.
    idle_watts: float | None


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
    #: Makes the sensor an estimate.
    model: PowerModel | None = None
    details: SensorDetails = field(default_factory=lambda: SensorDetails())

    @property
    def parts(self) -> list[Part]:
        return [Part.parse(text) for text in self.covers]

    @property
    def gpus(self) -> list[str]:
        """The IDs of the GPUs that it covers."""
        return [part.name for part in self.parts if part.kind == "gpu"]


class Gpu(NamedTuple):
    """A GPU as this process sees it, for working out what its device variables select."""

    id: str  # the ID in the part gpu:ID
    runtime: str  # whose variables apply: "cuda"
    aliases: list[str]  # other names that select it, such as the UUIDs of its MIG devices


#: The source of the problems of the collector of stacks, which is no sensor.
STACKS = "stacks"


class Problem(NamedTuple):
    """Why something that is there cannot be read."""

    source: str
    domain: Domain
    reason: str  # a short clause: "RAPL counters are readable by root only"
    fix: str = ""  # one shell line for an administrator
