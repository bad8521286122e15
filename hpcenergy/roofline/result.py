"""What ``hpcenergy roofline --format json`` prints.

Figures are for one GPU or one node's CPUs, and are means where several were mapped.
"""

from __future__ import annotations

from typing import Literal, TypedDict

from hpcenergy.model.results.figure import Basis, EnergyDomain, Figure, Message, Rate

ExtremeKey = Literal["gbytes_per_second", "gflops_per_second", "watts", "gflops_per_joule"]


class RooflineJob(TypedDict):
    """The recording of the sweep, as its summary describes it."""

    #: What --label gave.
    label: str | None
    #: The names of the GPU and CPU models.
    hardware: list[str]
    #: How many nodes were mapped.
    nodes: int
    #: How many ranks ran.
    ranks: int
    #: How many GPUs were mapped.
    gpus: int
    #: How long it took.
    seconds: float
    #: Whether it was recorded whole.
    complete: bool


class Speeds(TypedDict):
    """How fast something ran."""

    #: Gigabytes moved per second.
    gbytes_per_second: float
    #: Billions of floating-point operations per second.
    gflops_per_second: float


class Extremes(Speeds):
    """The highest of each quantity over some points."""

    #: The highest power.
    watts: Figure | None
    #: The best efficiency.
    gflops_per_joule: Rate | None


class SweepPoint(Speeds):
    """One kernel at one load."""

    #: Flops per byte.
    intensity: float
    #: The part of the device that was put to work.
    load: float
    #: How long it ran.
    seconds: float
    #: Its mean power.
    watts: Figure | None
    #: None also where one sensor covers two devices that ran together.
    gflops_per_joule: Rate | None
    #: Whether a power limit or heat held it back.
    capped: bool
    #: What the fit gives, if this point is in the fit.
    predicted_watts: float | None


class TimeRoofline(Speeds):
    """The most bytes and flops per second that any point reached."""

    #: The intensity at which the two roofs meet.
    ridge: float | None
    #: The plain kernel that the bandwidth is checked against.
    reference: str
    #: That kernel's bandwidth.
    reference_gbytes_per_second: float | None
    #: Our bandwidth over that.
    fraction_of_reference: float | None
    #: The peak that the GPU's clock and units allow.
    fma_peak_gflops_per_second: float | None
    #: Our peak over that.
    fraction_of_fma_peak: float | None


class PowerFit(TypedDict):
    """Power as a constant, plus an energy for each flop and each byte. Errors are fractions."""

    #: The power with no work.
    constant_watts: float
    #: Picojoules per flop.
    pj_per_flop: float
    #: Picojoules per byte.
    pj_per_byte: float
    #: How many points it rests on.
    points: int
    #: The root mean square of what it leaves.
    residual: float
    #: The median error at a point that was left out of the fit.
    unseen_error_typical: float
    #: The worst such error.
    unseen_error_worst: float


class LinePoint(TypedDict):
    """A corner of the energy roofline."""

    #: Flops per byte.
    intensity: float
    #: The efficiency there.
    gflops_per_joule: float


class EnergyRoofline(TypedDict):
    """The best efficiency at each intensity."""

    #: The best that any point reached.
    best: Rate
    #: That point's intensity.
    best_intensity: float
    #: What the line is drawn from.
    source: Literal["fit", "points"]
    #: How the line's power is known.
    basis: Basis
    #: By rising intensity.
    line: list[LinePoint]


class DeviceExtremes(Extremes):
    """One GPU, or one node's CPUs."""

    #: Its host.
    node: str
    #: The ranks that ran on it.
    ranks: list[int]


class Ends(TypedDict):
    """How one quantity differs between devices."""

    #: The lowest device's.
    least: Figure | Rate | float
    #: The highest device's.
    most: Figure | Rate | float
    #: The ranks on the lowest device.
    least_ranks: list[int]


class Spread(TypedDict):
    """Each is None if fewer than two devices have that quantity."""

    #: In bandwidth.
    gbytes_per_second: Ends | None
    #: In peak speed.
    gflops_per_second: Ends | None
    #: In highest power.
    watts: Ends | None
    #: In best efficiency.
    gflops_per_joule: Ends | None


class Series(TypedDict):
    """One sweep, and the rooflines drawn from it."""

    #: The next five words, joined by spaces.
    name: str
    #: "gpu" or "cpu".
    device: str
    #: "fp64" or "fp32".
    precision: str
    #: "device", "pinned", "managed" or "system".
    memory: str
    #: "random" or "zeros".
    data: str
    #: "alone", or "together" with the other kind of device.
    company: str
    #: The domains that its power is the sum of.
    sensors: list[EnergyDomain]
    #: One sensor may cover two dies.
    gpus_per_device: int
    #: The device's power limit.
    limit_watts: float | None
    #: Its power with nothing to do.
    idle_watts: Figure | None
    #: By intensity, and then by load.
    points: list[SweepPoint]
    #: The roofs in time.
    time_roofline: TimeRoofline
    #: The model of its power.
    fit: PowerFit | None
    #: Why there is no fit, if there is none.
    no_fit: str | None
    #: The roof in energy, if its power is known.
    energy_roofline: EnergyRoofline | None
    #: Each device by itself.
    devices: list[DeviceExtremes]
    #: None for a single device.
    spread: Spread | None


class PointLoss(TypedDict):
    """What one point lost by running beside the other device."""

    #: Flops per byte.
    intensity: float
    #: The part of the device that was put to work.
    load: float
    #: The fraction of its speed.
    loss: float


class Losses(TypedDict):
    """The fractions of speed that a series lost at full load by running beside the other device."""

    #: The series' name.
    series: str
    #: At the lowest intensity.
    streaming_loss: float
    #: At the highest intensity.
    compute_loss: float
    #: At any intensity.
    worst_loss: float
    #: At every intensity and load.
    points: list[PointLoss]


class Roof(TypedDict):
    """A region against one series."""

    #: The series' name.
    series: str
    #: Which roof is above the region.
    bound: Literal["memory", "compute"]
    #: Its speed over that roof.
    fraction_of_time_roof: float
    #: Its efficiency over the energy roofline.
    fraction_of_energy_roof: Rate | None


class PlacedRegion(Speeds):
    """A region that declared flops and bytes. Speeds are for one device."""

    #: Its name, after those of the regions that enclose it.
    path: list[str]
    #: Its time.
    seconds: float
    #: Flops per byte.
    intensity: float
    #: Its efficiency.
    gflops_per_joule: Rate | None
    #: One for each precision, since a job does not say which it used.
    roofs: list[Roof]


class Placed(TypedDict):
    """Another job's regions on these rooflines."""

    #: That job's label or command.
    job: str
    #: "gpu" if it used any, else "cpu".
    device: str
    #: The names of the series that it is set against.
    series: list[str]
    #: In the order of its summary.
    regions: list[PlacedRegion]


class Rooflines(TypedDict):
    """A machine's speed and power, from streaming to compute."""

    #: The version of this layout.
    schema: int
    #: The recording of the sweep.
    job: RooflineJob
    #: GPUs first.
    series: list[Series]
    #: One for each series that ran both alone and together.
    together: list[Losses]
    #: None without --place.
    placed: Placed | None
    #: What did not run, and why.
    skipped: list[str]
    #: What limits the figures.
    warnings: list[Message]
