"""A processor's profile: its power against load, as measured at a site. See docs/calibrate.md."""

from __future__ import annotations

from typing import TypedDict


class LoadCurve(TypedDict):
    """A socket's watts against its load, as straight lines between points."""

    #: The busy fractions at the points, from 0 to 1.
    load: list[float]
    #: The likeliest watts at each.
    value: list[float]
    #: The lower end of the range at each.
    low: list[float]
    #: The upper end of the range at each.
    high: list[float]


class CpuCurves(TypedDict):
    """The part of a profile that jobs use."""

    #: The processor's name, by which jobs find the profile.
    model: str
    #: The hardware threads of a socket, which must match too.
    threads: int
    #: The memory of a socket.
    ram_gib: float
    #: When it was measured, in UTC.
    date: str
    #: The package's power.
    package: LoadCurve
    #: The memory's power, or None if it has no counter.
    ram: LoadCurve | None


class CpuMeasurement(TypedDict):
    """One steady load. Watts are the mean of the sockets."""

    #: "idle", "waiting", "memory" or "arithmetic".
    work: str
    #: How many threads of each socket were busy.
    busy_threads: int
    #: The package's power.
    package_watts: float
    #: The memory's power, or None.
    ram_watts: float | None


class CpuProfile(CpuCurves):
    """What ``hpcenergy calibrate --cpu`` prints and saves."""

    #: "hpcenergy-cpu-profile".
    format: str
    #: The version of this layout.
    format_version: int
    #: What the curves were made from.
    measurements: list[CpuMeasurement]
    #: What may have skewed the figures.
    warnings: list[str]
