"""A job's hardware settings, idle power and footprint, as a paper asks for them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from hpcenergy.analysis.figures import figure, scaled
from hpcenergy.analysis.intervals import NEVER
from hpcenergy.analysis.node.energy import Contribution, NodeEnergy
from hpcenergy.analysis.node.gpu_activity import readings_of
from hpcenergy.model.option_values import Factors
from hpcenergy.model.recording import Floats, SensorRecord
from hpcenergy.model.results.figure import DOMAINS, Basis, Breakdown, EnergyDomain
from hpcenergy.model.results.summary import AboveIdle, Footprint

if TYPE_CHECKING:
    from hpcenergy.analysis.node.result import NodeResult

#: Readings from before the job show its idle power if there are so many, and they vary this little.
_LEAST_READINGS, _STEADY = 25, 0.1
#: One card of a model idles about this much above or below another.
_BETWEEN_CARDS = 0.3
#: How long a running job's present power is averaged over.
_PRESENT_NS = 3 * 10**9

BEFORE_THE_JOB = "measured just before the job"


@dataclass
class Setup:
    gpu_drivers: set[str] = field(default_factory=set)
    gpu_limits_watts: set[float] = field(default_factory=set)
    #: The highest clock of any GPU while it was in use.
    gpu_clock_mhz: float = 0.0
    cpu_limits_mhz: set[float] = field(default_factory=set)
    #: For each domain: its joules had it been idle, and how that is known. None stands for "not known".
    idle_joules: dict[EnergyDomain, Floats] = field(default_factory=dict)
    idle_methods: dict[EnergyDomain, set[str | None]] = field(default_factory=dict)
    #: Value, low and high, of the nodes on which ranks have not ended.
    present_watts: Floats = field(default_factory=lambda: np.zeros(3))

    def merge(self, other: Setup) -> None:
        self.gpu_drivers |= other.gpu_drivers
        self.gpu_limits_watts |= other.gpu_limits_watts
        self.gpu_clock_mhz = max(self.gpu_clock_mhz, other.gpu_clock_mhz)
        self.cpu_limits_mhz |= other.cpu_limits_mhz
        for domain, joules in other.idle_joules.items():
            self.idle_joules[domain] = self.idle_joules.get(domain, 0) + joules
            self.idle_methods.setdefault(domain, set()).update(other.idle_methods[domain])
        self.present_watts = self.present_watts + other.present_watts


def _before_the_job(record: SensorRecord, one: Contribution, begin_ns: int) -> Floats | None:
    """NVIDIA's buffer holds the seconds before the first read."""
    before = one.meter.curve.seconds < 0
    watts = np.diff(one.meter.curve.joules[0, before]) / np.maximum(
        np.diff(one.meter.curve.seconds[before]), 1e-9
    )
    in_use = [readings_of(record, name, 0, begin_ns)[1] for name in ("utilization", "processes")]
    if len(watts) < _LEAST_READINGS or not all(len(seen) and not seen.any() for seen in in_use):
        return None
    low, usual, high = np.percentile(watts, [5, 50, 95])
    return np.array([usual, low, high]) if high - low < _STEADY * usual else None


def _idle_watts(
    energy: NodeEnergy, one: Contribution, record: SensorRecord | None
) -> tuple[Floats, str | None]:
    sensor = one.meter.sensor
    if model := sensor.model:
        return np.array(
            [model["value"][0], model["low"][0], model["high"][0]]
        ), "the estimate's model at no load"
    if record and (watts := _before_the_job(record, one, energy.origin_ns)) is not None:
        return watts, BEFORE_THE_JOB
    if profiled := sensor.details.get("idle_watts"):
        is_own = sensor.details.get("profile") == "calibrated"
        method = "from hpcenergy calibrate" if is_own else "from another card of this model"
        return profiled * np.array([1, 1 - _BETWEEN_CARDS, 1 + _BETWEEN_CARDS]), method
    return np.zeros(3), None


def setup_of(energy: NodeEnergy) -> Setup:
    node, found, end_ns = energy.node, Setup(), energy.spans[-1][1]
    records = {(record.sensor.id, record.sensor.source): record for record in node.sensors}
    found.cpu_limits_mhz = set(filter(None, [node.machine.get("cpu_limit_mhz")]))
    is_running = any(rank.counts.get("unseen_end") for rank in node.ranks)
    present = energy.spans.within((end_ns - _PRESENT_NS, end_ns)) if is_running else NEVER
    for one in energy.contributions:
        sensor, record = one.meter.sensor, records.get((one.meter.id, one.meter.sensor.source))
        watts, method = _idle_watts(energy, one, record)
        found.merge(
            Setup(
                idle_joules={one.domain: watts * one.spans.seconds},
                idle_methods={one.domain: {method}},
            )
        )
        if present:
            found.present_watts += one.curve.during(energy.seconds(present)) / present.seconds
        if sensor.gpus and record:
            found.gpu_drivers.update(filter(None, [sensor.details.get("driver")]))
            found.gpu_limits_watts.update(filter(None, [sensor.limit_watts]))
            if one.ranks and len(clocks := readings_of(record, "clock", energy.origin_ns, end_ns)[1]) > 2:
                found.gpu_clock_mhz = float(np.max(clocks, initial=found.gpu_clock_mhz))
    return found


JOULES_PER_KWH = 3.6e6


def left_out(totals: NodeResult, scope: str, is_partial: bool) -> list[str]:
    """Name the parts of the nodes that the total lacks."""
    counted = [one for one in totals.sensors if one["counted"]]
    kinds = {part.partition(":")[0] for one in counted for part in one["covers"]}
    if (
        {one["node"] for one in counted}
        == {one["node"] for one in counted if one["domain"] == "node"}
        != set()
    ):
        return []
    parts = [name for kind, name in (("cpu", "the CPU packages"), ("ram", "the RAM")) if kind not in kinds]
    in_total = {one["id"] for one in counted}
    if scope == "job" and any(one["domain"] == "gpu" and one["id"] not in in_total for one in totals.sensors):
        parts.append("the GPUs that the job did not use")
    return [
        *parts,
        *["hardware that could not be read"] * is_partial,
        "the rest of each node (fans, disks, network, power supplies)",
    ]


def footprint(energy: Breakdown, factors: Factors, lacking: list[str]) -> Footprint | None:
    """Without a PUE, the emissions and the cost are those of the counted energy alone."""
    if not (total := energy["total"]):
        return None
    kwh = scaled(total, 1 / JOULES_PER_KWH)
    facility = scaled(kwh, factors["pue"]) if "pue" in factors else None
    return Footprint(
        kwh=kwh,
        facility_kwh=facility,
        co2e_grams=scaled(facility or kwh, factors["carbon"]) if "carbon" in factors else None,
        cost=scaled(facility or kwh, factors["price"]) if "price" in factors else None,
        pue=factors.get("pue"),
        carbon=factors.get("carbon"),
        price=factors.get("price"),
        left_out=lacking,
    )


def above_idle(totals: NodeResult) -> list[AboveIdle]:
    """List the domains in which the idle power of every counted sensor is known."""
    entries = []
    for domain in (domain for domain in DOMAINS if None not in totals.setup.idle_methods.get(domain, {None})):
        own, idle = totals.domains[domain], totals.setup.idle_joules[domain]
        methods = sorted(filter(None, totals.setup.idle_methods[domain]))
        bases: set[Basis] = {"measured" if methods == [BEFORE_THE_JOB] else "estimated"}
        entries.append(
            AboveIdle(
                domain=domain,
                joules=figure(own.joules - idle[[0, 2, 1]], own.bases | bases),
                idle_joules=figure(idle, bases),
                method=" or ".join(methods),
            )
        )
    return entries
