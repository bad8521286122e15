"""What a calibration has found of a GPU model or of a processor."""

from __future__ import annotations

from typing import TypedDict


class _ResponseErrors(TypedDict, total=False):
    #: The 95% half-width of the delay.
    delay_error_ms: float
    #: The 95% half-width of the time constant.
    tau_error_ms: float


class ResponseFigures(_ResponseErrors):
    """A reading follows true power after a delay, through an exponential."""

    #: The delay.
    delay_ms: float
    #: The exponential's time constant.
    tau_ms: float


class QuantityFigures(ResponseFigures, total=False):
    """What a calibration found for one kind of reading. A shipped profile has only the response."""

    #: The time between two fresh values.
    period_ms: float
    #: The length of the plain mean that matches the readings best.
    window_ms: float
    #: The root mean square of what the fit leaves.
    residual_watts: float
    #: The shortest region in which the reading settles and gives two values.
    shortest_once_ms: float
    #: The shortest region to trust in a fixed cycle.
    shortest_repeated_ms: float


class Profile(TypedDict, total=False):
    """What ``hpcenergy calibrate`` prints and saves. A shipped one has only the first two keys."""

    #: The power with a program holding the GPU and doing nothing.
    idle_watts: float | None
    #: By "power", "power_instant" or "power_average".
    quantities: dict[str, QuantityFigures]
    #: "hpcenergy-profile".
    format: str
    #: The version of this layout.
    format_version: int
    #: The GPU's name, by which jobs find the profile.
    model: str
    #: The GPU that was calibrated.
    uuid: str
    #: Its driver's version.
    driver: str | None
    #: When, in UTC.
    date: str
    #: The sample buffer's energy over the energy counter's.
    buffer_over_counter: float | None
    #: What may have skewed the figures.
    warnings: list[str]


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
