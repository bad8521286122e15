"""What each of a node's GPUs was doing, in the few numbers that findings rest on."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.power import gpu_identity
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.analysis.power.gpu_use import UseEvidence
from hpcenergy.model import roles
from hpcenergy.model.recording import Floats, Ints, Rank, SensorRecord
from hpcenergy.model.sensor import SensorKey, job_key

#: Anything briefer is mostly start-up, and too few readings to judge by.
LEAST_SECONDS = 8.0
#: Where the main loop is not known, this first part of a run is taken to be its start-up.
START_UP = 1 / 3

_IDLE_PERCENT, _IDLE_CPUS = 1.0, 0.5
#: A 32-bit counter that is read once a second cannot show more than this.
_WRAP_BYTES_PER_SECOND = 2.0**32
_TRICKLE_BYTES_PER_SECOND = 0.5e9
# NVML's reasons: the power cap and the power brake; the two thermal slowdowns.
THROTTLE_BITS = {"power": 0x04 | 0x80, "thermal": 0x20 | 0x40}


@dataclass
class Traffic:
    direction: str
    bytes_per_second: float
    #: From the counters, which may have wrapped, and not from spot checks.
    lower_bound: bool


@dataclass
class Activity:
    """The fields from ``busy_percent`` on are for the main loop, or else for its work after start-up."""

    id: str
    host: str
    seconds: float
    joules: float | None
    limit_watts: float
    idle: bool
    available: bool
    allocated: bool
    #: Whether its energy is in the total.
    is_counted: bool
    #: The ranks that are known to have held it at one time.
    ranks: list[int]
    busy_percent: float | None = None
    watts: float | None = None
    traffic: Traffic | None = None
    #: For each cause, the part of the readings in which it slowed the clock.
    throttled: dict[str, float] = field(default_factory=dict)
    clock_mhz: float | None = None
    celsius: float | None = None


def summarize_activity(energy: NodeEnergy, loop: tuple[float, float] | None) -> dict[SensorKey, Activity]:
    """Describe what each GPU did in the longest job step."""
    node, uses, origin_ns = energy.node, energy.observed_uses, energy.origin_ns
    meters = energy.counted + energy.preferred
    begin_ns, end_ns = max(energy.spans, key=lambda span: span[1] - span[0])
    curves = {meter.id: meter.curve for meter in reversed(meters) if meter.sensor.domain == "gpu"}
    variables = {name for names in gpu_identity.VARIABLES.values() for name in names} | {"SLURM_JOB_ID"}
    # On a workstation every GPU is available to every program, and none was asked for.
    granted = not variables.isdisjoint(node.ranks[0].facts)
    found: dict[str, Activity] = {}
    for record in node.sensors:
        if "utilization" not in record.traces:
            continue
        name = record.sensor.id
        dies = [uses[gpu] for gpu in record.sensor.gpus]
        time_ns, percent = readings_of(record, "utilization", begin_ns, end_ns)
        if name in found or not _long_enough(time_ns) or any(use.has_foreign_processes for use in dies):
            continue
        holders = [
            [node.ranks[n] for n in use.ranks] for use in dies if use.evidence is not UseEvidence.IN_DOUBT
        ]
        available = any(use.ranks or use.evidence is UseEvidence.UNUSED for use in dies)
        activity = found[name] = Activity(
            name,
            node.host,
            (end_ns - begin_ns) / 1e9,
            _joules(curves.get(name), begin_ns - origin_ns, end_ns - origin_ns),
            record.sensor.limit_watts,
            idle=bool(percent.mean() < _IDLE_PERCENT),
            available=available,
            allocated=any(holders) or (available and granted),
            is_counted=any(meter.id == name for meter in energy.counted),
            ranks=max(map(_together, holders), key=len, default=[]),
        )
        working_ns = time_ns[percent > 0]
        if any(use.ranks for use in dies) and not activity.idle and (loop or _long_enough(working_ns)):
            first, last = int(working_ns[0]), int(working_ns[-1])
            first += int((last - first) * START_UP)
            if loop:
                first, last = (origin_ns + round(edge * 1e9) for edge in loop)
            _observe_work(activity, record, first, last)
            if joules := _joules(curves.get(name), first - origin_ns, last - origin_ns):
                activity.watts = joules / (last - first) * 1e9
    return {job_key(node.host, name): activity for name, activity in found.items()}


def does_nothing(energy: NodeEnergy) -> bool:
    """Tell whether a node's CPUs and GPUs were at rest for all of a time that is long enough to judge."""
    begin_ns, end_ns = energy.origin_ns, energy.spans[-1][1]
    loads, busy = (
        [read for one in energy.node.sensors if len(read := readings_of(one, name, begin_ns, end_ns)[1])]
        for name in ("load", "utilization")
    )
    cpus = sum(one.mean() for one in loads) / max(len(loads), 1) * energy.node.machine.get("cpus", 1)
    is_known = bool(loads) and energy.spans.seconds >= LEAST_SECONDS
    return is_known and cpus < _IDLE_CPUS and all(one.mean() < _IDLE_PERCENT for one in busy)


def _long_enough(time_ns: Ints) -> bool:
    return len(time_ns) >= LEAST_SECONDS / 2 and (time_ns[-1] - time_ns[0]) / 1e9 >= LEAST_SECONDS


def readings_of(record: SensorRecord, quantity: str, begin_ns: int, end_ns: int) -> tuple[Ints, Floats]:
    """Return the times and values of a quantity's good readings in a span."""
    if quantity not in record.traces:
        return np.zeros(0, np.int64), np.zeros(0)
    time_ns, values = record.traces[quantity]
    during = slice(*time_ns.searchsorted((begin_ns, end_ns), "right"))
    read = np.isfinite(values[during])
    return time_ns[during][read], values[during][read]


def _joules(curve: Curve | None, begin_ns: int, end_ns: int) -> float | None:
    if curve is None:
        return None
    before, after = np.interp((begin_ns / 1e9, end_ns / 1e9), curve.seconds, curve.joules[VALUE])
    return float(after - before)


def _together(ranks: list[Rank]) -> list[int]:
    """Return the ranks alive half way through the longest life. Those of successive steps never meet."""
    ranks = [rank for rank in ranks if not roles.is_parent(rank)]
    if not ranks:
        return []
    longest = max(ranks, key=lambda rank: rank.end_ns - rank.begin_ns)
    middle_ns = (longest.begin_ns + longest.end_ns) // 2
    return sorted(rank.number for rank in ranks if rank.begin_ns <= middle_ns < rank.end_ns)


def _observe_work(activity: Activity, record: SensorRecord, begin_ns: int, end_ns: int) -> None:
    def mean(quantity: str) -> float | None:
        values = readings_of(record, quantity, begin_ns, end_ns)[1]
        return float(values.sum() / len(values)) if len(values) else None

    activity.busy_percent = mean("utilization")
    both = (_traffic(record, direction, begin_ns, end_ns) for direction in ("rx", "tx"))
    activity.traffic = max(filter(None, both), key=lambda traffic: traffic.bytes_per_second, default=None)
    reasons = readings_of(record, "throttle_reasons", begin_ns, end_ns)[1].astype(np.int64)
    for cause, bits in THROTTLE_BITS.items():
        if count := np.count_nonzero(reasons & bits):
            activity.throttled[cause] = int(count) / len(reasons)
    if activity.throttled:
        activity.clock_mhz, activity.celsius = mean("clock"), mean("temperature")


def _traffic(record: SensorRecord, direction: str, begin_ns: int, end_ns: int) -> Traffic | None:
    """Return a GPU's PCIe traffic in one direction, or None unless it was sustained."""
    time_ns, moved = readings_of(record, f"pcie_{direction}", begin_ns, end_ns)
    moved, seconds = moved[1:], (time_ns[1:] - time_ns[:-1]) / 1e9
    sustained = len(moved) and 2 * seconds[moved > seconds * _TRICKLE_BYTES_PER_SECOND].sum() >= seconds.sum()
    # A spot check lasts 20 ms and may hit a rare burst, so it speaks only where the counters cannot.
    spots = readings_of(record, f"pcie_{direction}_rate", begin_ns, end_ns)[1]
    if np.count_nonzero(spots > _WRAP_BYTES_PER_SECOND) >= 2 and spots.mean() > _WRAP_BYTES_PER_SECOND:
        return Traffic(direction, float(spots.mean()), lower_bound=False)
    return Traffic(direction, float(moved.sum() / seconds.sum()), lower_bound=True) if sustained else None
