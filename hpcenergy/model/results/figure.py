"""A number with its range and with how it is known, and the other pieces that all results share."""

from __future__ import annotations

from typing import Literal, TypedDict

#: Read from a sensor, taken from a model, or some of each.
Basis = Literal["measured", "estimated", "mixed"]
#: Whether the sensor is quick enough for a region: by itself, by a fit over many calls, by replays, or not.
Resolution = Literal["measured", "fitted", "replayed", "unresolved"]
#: From best to worst.
RESOLUTIONS: list[Resolution] = ["measured", "fitted", "replayed", "unresolved"]

#: What a share of the energy was drawn by. The shares sum to the total.
EnergyDomain = Literal["gpu", "cpu", "ram", "combined", "other"]
DOMAINS: list[EnergyDomain] = ["gpu", "cpu", "ram", "combined", "other"]
BreakdownKey = Literal["total", EnergyDomain]
BREAKDOWN_KEYS: list[BreakdownKey] = ["total", *DOMAINS]


class Marks(TypedDict, total=False):
    """How a figure is known."""

    #: Present if the figure rests on energy.
    basis: Basis
    #: Present if the figure is of a region.
    resolution: Resolution


class Figure(Marks):
    """A number, with a range that holds the truth about 95% of the time."""

    #: The best value.
    value: float
    #: The lower end of the range.
    low: float
    #: The upper end of the range.
    high: float


class Rate(Marks):
    """A figure that has another as its divisor, such as work per kilojoule."""

    #: The best value.
    value: float
    #: The lower end of the range.
    low: float
    #: The upper end, or None if the divisor's range reaches 0. JSON has no infinity.
    high: float | None


class Breakdown(TypedDict):
    """Joules or watts by what drew them. None is unknown or absent, and never 0."""

    #: The sum of the others.
    total: Figure | None
    #: The GPUs.
    gpu: Figure | None
    #: The CPU packages.
    cpu: Figure | None
    #: The main memory.
    ram: Figure | None
    #: What one sensor reads across a CPU and a GPU.
    combined: Figure | None
    #: The rest of the node, where it has a meter.
    other: Figure | None


class Message(TypedDict):
    """A warning, or the words of a finding."""

    #: A short name that scripts can test. It does not change between releases.
    code: str
    #: Whole sentences for people. The wording may change.
    message: str
