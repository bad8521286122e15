"""What follows from a job's energy: its efficiency, its footprint, and the energy above idle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from hpcenergy.analysis.figures import add_figures, breakdown, figure, inverse, scaled
from hpcenergy.analysis.intervals import NEVER
from hpcenergy.analysis.names import in_full
from hpcenergy.analysis.node.energy import Contribution, NodeEnergy
from hpcenergy.analysis.node.gpu_activity import readings_of
from hpcenergy.analysis.summary.completeness import NO_EFFICIENCY, no_efficiency
from hpcenergy.analysis.summary.phases import span_entry
from hpcenergy.analysis.summary.share import headline, parts_carried_over
from hpcenergy.analysis.wording import some_of
from hpcenergy.errors import Error
from hpcenergy.model.option_values import Factors
from hpcenergy.model.recording import PHASE_KIND, Floats, SensorRecord
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, DOMAINS, Basis, Breakdown, EnergyDomain
from hpcenergy.model.results.summary import STAGES, AboveIdle, Efficiency, Footprint, RegionEntry, Summary

if TYPE_CHECKING:
    from hpcenergy.analysis.node.result import NodeResult


def _ends_in(region: RegionEntry, name: str) -> bool:
    return "/".join(["", *region["path"]]).endswith("/" + name)


def find_regions(summary: Summary, name: str) -> list[RegionEntry]:
    """Find the region with this path, or else all that end in this name, but none inside another.

    Failing that, it may be any part of one name, as it was recorded or as it is shown, or else a stage.
    """
    regions = summary["regions"]
    found = [region for region in regions if "/".join(region["path"]) == name]
    found = found or [region for region in regions if _ends_in(region, name)]
    found = found or [region for region in regions if region["display_name"] == name]
    found = found or _by_part(regions, name)
    found = found or [
        span_entry(name, stage["seconds"], stage["energy"], summary["job"]["ranks"])
        for stage in summary["stages"]
        if stage["name"] == name
    ]
    if not found and name in STAGES:
        raise Error(f"the job has no steady loop, and so no {name}", "choose a time with --from and --to")
    if not found:
        known = list(dict.fromkeys(repr(region["display_name"][:40]) for region in regions))
        known += [repr(stage["name"]) for stage in summary["stages"]]
        advice = f"it has {some_of(known, 8)}" if known else "omit --region"
        raise Error(f"the job has no region {name!r}", advice)
    paths = {tuple(region["path"]) for region in found}
    return [r for r in found if not any(tuple(r["path"][:n]) in paths for n in range(1, len(r["path"])))]


def matches(text: str, name: str, display_name: str) -> bool:
    """Tell whether a text is part of a name in any of its forms, whatever the letter case."""
    return any(text.casefold() in form.casefold() for form in (display_name, name, in_full(name)))


def _by_part(regions: list[RegionEntry], text: str) -> list[RegionEntry]:
    found = [one for one in regions if text and matches(text, one["path"][-1], one["display_name"])]
    if len(names := list(dict.fromkeys(repr(one["display_name"][:60]) for one in found))) > 1:
        raise Error(
            f"{text!r} is part of {len(names)} regions' names", f"give more of one: {some_of(names, 5)}"
        )
    return found


def whole_name(summaries: Sequence[Summary], text: str | None) -> str | None:
    """Return the name that a text is only a part of, if it is the same in all jobs, or else the text."""
    if not text:
        return text
    found = [region for summary in summaries for region in find_regions(summary, text)]
    names = {region["display_name"] for region in found}
    is_whole = any(_ends_in(region, text) for region in found)
    return names.pop() if len(names) == 1 and not is_whole else text


def cost_as_read(summary: Summary, region: str | None) -> tuple[float, Breakdown]:
    """Return the seconds of the job or of the regions of one name, and their part of ``energy_as_read``."""
    if region is None:
        return summary["job"]["seconds"], summary["energy_as_read"]
    found = find_regions(summary, region)
    energy = {key: add_figures([one["energy"][key] for one in found]) for key in BREAKDOWN_KEYS}
    return sum(one["seconds"] for one in found), breakdown(energy)


def cost(summary: Summary, region: str | None) -> tuple[float, Breakdown]:
    """Return the same seconds, and their part of the headline."""
    seconds, energy = cost_as_read(summary, region)
    own = headline(summary)
    return seconds, own if region is None else parts_carried_over(energy, summary["energy_as_read"], own)


def has_mean_power(region: RegionEntry) -> bool:
    """Tell whether all of a region's energy was drawn in its ``seconds``.

    One that launched traced kernels is timed on the GPU, but has the host's energy of the host's time.
    """
    return not (region["gpu_seconds"] and any(region["energy"][key] for key in DOMAINS if key != "gpu"))


def _work_in(summary: Summary, given: float | None, region: str | None) -> float | None:
    """Return the work of the job or of a region. Raise Error if there is some, but it cannot be told."""
    job = summary["job"]
    if given is not None or not job["work_is_added"]:
        work = job["work"] if given is None else given
        if work and not (job["succeeded"] or summary["window"]):
            raise Error(
                "the job failed or is incomplete, and may not have done all of its work",
                "for a part that it did, give --work with --from or --to",
            )
        return work
    if region is None:
        return job["work"]
    if added := sum(one["work"] or 0 for one in find_regions(summary, region)):
        return added
    raise Error(
        f"no add_work was recorded inside {whole_name([summary], region)!r}",
        f"if it did all of the job's work, give --work {job['work']:.12g}",
    )


def with_efficiency(summary: Summary, work: float | None, unit: str | None, region: str | None) -> Summary:
    """Return the summary with its efficiency, where that is known. The arguments outrank the job's own."""
    seconds, energy = cost(summary, region)
    summary, total = {**summary, "efficiency": None}, energy["total"]
    if work is not None:
        summary["warnings"] = [one for one in summary["warnings"] if one["code"] != NO_EFFICIENCY]
    try:
        work = _work_in(summary, work, region)
    except Error as error:
        others = [one for one in summary["warnings"] if one["code"] != NO_EFFICIENCY]
        return {**summary, "warnings": [*others, no_efficiency(error)]}
    if summary["job"]["perturbed"] or not (work and work > 0 and seconds and total and total["value"]):
        return summary
    # Only a phase's time has a range: its edges may be unsure.
    found = [one for one in find_regions(summary, region) if one["kind"] == PHASE_KIND] if region else []
    least = seconds - sum(one["seconds"] - one["seconds_min"] for one in found)
    most = seconds + sum(one["seconds_max"] - one["seconds"] for one in found)
    efficiency = Efficiency(
        work=work,
        unit=unit or summary["job"]["work_unit"] or "CI",
        region=whole_name([summary], region),
        per_second=figure([work / seconds, work / most, work / max(least, seconds / 1000)]),
        per_kilojoule=inverse(work * 1000, total),
    )
    return {**summary, "efficiency": efficiency}


#: Readings from before the job show its idle power if there are so many, and they vary this little.
_LEAST_READINGS, _STEADY = 25, 0.1
#: A GPU keeps a clock above this, and half as much power again, for a while after a program has closed it.
_WARM_MHZ = 1000
#: What cards of these models drew with no program on them. One card differs from another by about this much.
_IDLE_WATTS, _BETWEEN_CARDS = {"NVIDIA H100 80GB HBM3": 73.0, "NVIDIA H200": 79.0}, 0.2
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
    is_warm = (readings_of(record, "clock", 0, begin_ns)[1] > _WARM_MHZ).any()
    if len(watts) < _LEAST_READINGS or is_warm or not all(len(seen) and not seen.any() for seen in in_use):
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
    if sensor.domain == "gpu" and (known := _IDLE_WATTS.get(sensor.name)):
        return known * np.array(
            [1, 1 - _BETWEEN_CARDS, 1 + _BETWEEN_CARDS]
        ), "from another card of this model"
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
    if is_partial:
        parts.append("hardware that could not be read")
    return [*parts, "the rest of each node (fans, disks, network, power supplies)"]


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
                joules=figure(
                    own.joules - idle[[0, 2, 1]] + own.widening * max(1 - idle[0] / (own.joules[0] or 1), 0),
                    own.bases | bases,
                ),
                idle_joules=figure(idle, bases),
                method=" or ".join(methods),
            )
        )
    return entries
