"""What each device did and drew at each point of a roofline's recording."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.intervals import Intervals, union_of
from hpcenergy.analysis.ledger import RESOLVED
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.gpu_activity import THROTTLE_BITS, readings_of
from hpcenergy.analysis.power.curve import HIGH, LOW, VALUE
from hpcenergy.analysis.power.meters import Meter
from hpcenergy.analysis.regions.calls import calls
from hpcenergy.model.recording import Rank, RegionTree
from hpcenergy.model.results.figure import EnergyDomain, Figure
from hpcenergy.model.sensor import Part

IDLE, REFERENCES = "idle", {"gpu": "gpu copy", "cpu": "cpu triad"}

_NUMBER = r"(\d+(?:\.\d*)?(?:e[-+]?\d{1,2})?)"
_POINT = re.compile(
    r"roofline/((?:gpu|cpu) fp(?:64|32) (?:device|pinned|managed|system) (?:random|zeros) (?:alone|together))"
    rf"/intensity {_NUMBER} load {_NUMBER}"
)
_NEAR_LIMIT = 0.98


class Key(NamedTuple):
    #: A series' five words, or the name of a reference.
    series: str
    intensity: float = 0.0
    load: float = 0.0


class Reading(NamedTuple):
    seconds: float
    gflops: float
    gbytes: float
    watts: Figure | None
    capped: bool


@dataclass
class Unit:
    """What has a power of its own: a GPU with the ranks on it, or a node's CPUs with all its ranks."""

    device: str
    node: str
    ranks: list[int]
    #: One sensor may cover two dies.
    gpus: int
    #: The domains that its power is the sum of.
    sensors: list[EnergyDomain]
    limit_watts: float | None
    #: In GFLOP/s, by precision.
    fma_peaks: dict[str, float]
    readings: dict[Key, Reading] = field(default_factory=dict)
    failed: list[Key] = field(default_factory=list)


def key_of(path: list[str]) -> Key | None:
    """Return the point that a region's path stands for, or None if it is no part of a roofline."""
    text = "/".join(path)
    if match := _POINT.fullmatch(text):
        return Key(match[1], float(match[2]), float(match[3]))
    return next((Key(n) for n in (IDLE, *REFERENCES.values()) if text == f"roofline/reference/{n}"), None)


def _fma_peaks(rank: Rank, gpus: int) -> dict[str, float]:
    noted = {
        "fp64": rank.notes.get("roofline_peak_gpu_fp64"),
        "fp32": rank.notes.get("roofline_peak_gpu_fp32"),
    }
    peaks = {}
    for precision, values in noted.items():
        if values and 0 < values[-1] * gpus < math.inf:
            peaks[precision] = values[-1] * gpus / 1e9
    return peaks


def units_of(energy: NodeEnergy, regions: RegionTree) -> list[Unit]:
    """Read the sensors that the summary counts over each point's calls, for each of a node's devices.

    The summary's shares would not do, since two devices that run together would each get half of both.
    """
    points = {n: key for n in range(len(regions)) if (key := key_of(regions.path(n)))}
    groups: dict[object, tuple[list[Meter], list[Rank], set[frozenset[Part]]]] = {}
    for position, rank in enumerate(energy.node.ranks):
        parts = frozenset(Part("gpu", gpu) for gpu, use in energy.uses.items() if position in use.ranks)
        meters = [meter for meter in energy.counted if meter.parts & parts]
        _, ranks, gpus = groups.setdefault(tuple(meters) or parts or position, (meters, [], set()))
        ranks.append(rank)
        gpus.add(parts)
    units = [
        _unit(energy, "gpu", meters, ranks, len(gpus), points) for meters, ranks, gpus in groups.values()
    ]
    meters = [meter for meter in energy.counted if meter.sensor.domain != "gpu"]
    # A model of the RAM must not cost measured packages their fit.
    if not any(meter.sensor.model for meter in meters if meter.sensor.domain != "ram"):
        meters = [meter for meter in meters if not meter.sensor.model]
    return [*units, _unit(energy, "cpu", meters, energy.node.ranks, 0, points)]


def _unit(
    energy: NodeEnergy, device: str, meters: list[Meter], ranks: list[Rank], gpus: int, points: dict[int, Key]
) -> Unit:
    limits = [meter.sensor.limit_watts for meter in meters]
    unit = Unit(
        device,
        energy.node.host,
        sorted(rank.number for rank in ranks),
        gpus,
        sorted({one.domain for one in energy.contributions if one.meter in meters}),
        sum(limits) if limits and all(limits) else None,
        _fma_peaks(ranks[0], gpus),
    )
    called = [calls(rank) for rank in ranks]
    for region, key in points.items():
        if key.series != IDLE and not key.series.startswith(device):
            continue
        own = [rows[rows["region"] == region] for rows in called]
        during = union_of((int(c["begin_ns"]), int(c["end_ns"])) for rows in own for c in rows)
        if (seconds := during.seconds) <= 0:
            continue
        declared = [
            rank.declared[rank.declared["region"] == region]
            for rank, rows in zip(ranks, own, strict=True)
            if len(rows)
        ]
        counts = np.array([[rows["flops"].sum(), rows["bytes"].sum()] for rows in declared], float)
        # The power of a rank that failed cannot be told from that of the others on its sensor.
        if key.series != IDLE and not (np.isfinite(counts).all() and counts.any(axis=1).all()):
            unit.failed.append(key)
            continue
        gflops, gbytes = (counts.sum(axis=0) / seconds / 1e9).tolist()
        capped = any(_is_capped(energy, meter, device, during) for meter in meters)
        unit.readings[key] = Reading(seconds, gflops, gbytes, _watts(energy, meters, during), capped)
    return unit


def _watts(energy: NodeEnergy, meters: list[Meter], during: Intervals) -> Figure | None:
    if not meters:
        return None
    seconds = during.seconds
    watts = np.sum([energy.joules(meter.curve, during) for meter in meters], axis=0) / seconds
    result = figure(watts, set().union(*(meter.curve.bases for meter in meters)))
    is_blurred = result["basis"] == "measured" and watts[HIGH] - watts[LOW] > 2 * RESOLVED * watts[VALUE]
    result["resolution"] = "unresolved" if is_blurred else "measured"
    return result


def _is_capped(energy: NodeEnergy, meter: Meter, device: str, during: Intervals) -> bool:
    """Tell whether a limit held the device back, by its power or by the driver's reasons.

    The reasons come once a second, so a short point may have none of them.
    """
    limit = 0.0 if meter.sensor.model else meter.sensor.limit_watts
    if limit and energy.joules(meter.curve, during)[VALUE] >= _NEAR_LIMIT * limit * during.seconds:
        return True
    bits = THROTTLE_BITS["power"] | THROTTLE_BITS["thermal"]
    return device == "gpu" and any(
        (readings_of(record, "throttle_reasons", *span)[1].astype(np.int64) & bits).any()
        for record in energy.node.sensors
        if set(record.sensor.gpus) & set(meter.sensor.gpus)
        for span in during
    )
