"""A machine's rooflines, from what each device did and drew at each point."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Literal, TypeVar

import numpy as np

from hpcenergy.analysis.figures import add_figures, inverse, joint_basis, scaled
from hpcenergy.analysis.wording import plural
from hpcenergy.model.recording import Floats
from hpcenergy.model.results import SCHEMA
from hpcenergy.model.results.figure import Figure, Message, Rate
from hpcenergy.model.results.summary import JobFacts
from hpcenergy.roofline.points import IDLE, REFERENCES, Key, Unit
from hpcenergy.roofline.result import (
    DeviceExtremes,
    Ends,
    EnergyRoofline,
    ExtremeKey,
    Extremes,
    LinePoint,
    Losses,
    PointLoss,
    PowerFit,
    RooflineJob,
    Rooflines,
    Series,
    Speeds,
    Spread,
    SweepPoint,
    TimeRoofline,
)

#: With one point left out for cross-validation, more remain than there are terms.
LEAST_POINTS = 5
#: Beyond this, the points cannot tell the terms apart.
_MOST_CONDITION = 300.0


def _non_negative(design: Floats) -> Floats:
    """Solve ``design @ terms = 1`` by non-negative least squares, trying each subset of the three terms."""
    candidates = [np.zeros(3)]
    for free in itertools.product([False, True], repeat=3):
        if any(free):
            terms = np.zeros(3)
            terms[list(free)] = np.linalg.lstsq(design[:, list(free)], np.ones(len(design)), rcond=None)[0]
            candidates += [terms] if (terms >= 0).all() else []
    return min(candidates, key=lambda terms: float(np.square(design @ terms - 1).sum()))


def fit_power(gflops: Floats, gbytes: Floats, watts: Floats) -> PowerFit | None:
    """Fit power to the rates of flops and bytes, or return None if the points do not settle all terms.

    This is non-negative least squares on relative errors, so that a point of low power weighs as much as any:

        watts = constant + a * gflops + b * gbytes,    minimising the sum of (predicted / watts - 1)^2

    The error of an unseen point comes from leave-one-out cross-validation.
    """
    if len(watts) < LEAST_POINTS:
        return None
    design = np.column_stack([np.ones(len(watts)), gflops, gbytes]) / watts[:, None]
    sizes = np.linalg.norm(design, axis=0)
    if not sizes.all():
        return None
    design /= sizes
    singular = np.linalg.svd(design, compute_uv=False)
    if singular[0] > _MOST_CONDITION * singular[-1]:
        return None
    terms = _non_negative(design)
    unseen = np.abs([row @ _non_negative(np.delete(design, n, axis=0)) - 1 for n, row in enumerate(design)])
    constant, per_gflop, per_gbyte = (terms / sizes).tolist()
    return {
        "constant_watts": constant,
        "pj_per_flop": per_gflop * 1e3,
        "pj_per_byte": per_gbyte * 1e3,
        "points": len(watts),
        "residual": float(np.sqrt(np.square(design @ terms - 1).mean())),
        "unseen_error_typical": float(np.median(unseen)),
        "unseen_error_worst": float(unseen.max()),
    }


def predicted_watts(fitted: PowerFit, gflops: float, gbytes: float) -> float:
    dynamic = (fitted["pj_per_flop"] * gflops + fitted["pj_per_byte"] * gbytes) / 1e3
    return float(fitted["constant_watts"] + dynamic)


_Figure = TypeVar("_Figure", Figure, Rate)


def per_joule(amount: float, joules: Figure | None) -> Rate | None:
    return inverse(amount, joules) if joules and joules["value"] > 0 else None


def time_roof(roofs: Speeds, intensity: float) -> float:
    """Return the most GFLOP/s that the roofs allow at this many flops per byte."""
    return min(roofs["gflops_per_second"], intensity * roofs["gbytes_per_second"])


def value_of(quantity: Figure | Rate | float) -> float:
    return quantity["value"] if isinstance(quantity, dict) else quantity


def _mean_watts(units: list[Unit], key: Key) -> Figure | None:
    figures = [unit.readings[key].watts for unit in units if key in unit.readings]
    watts = add_figures(figures)
    return scaled(watts, 1 / len(figures)) if watts else None


def _points(units: list[Unit], name: str, is_joint: bool) -> list[SweepPoint]:
    """Return a series' points, as means over the devices. ``is_joint`` is one sensor across two of them."""
    points = []
    for key in sorted({key for unit in units for key in unit.readings if key.series == name}):
        readings = [unit.readings[key] for unit in units if key in unit.readings]
        gflops, watts = fmean(reading.gflops for reading in readings), _mean_watts(units, key)
        points.append(
            SweepPoint(
                intensity=key.intensity,
                load=key.load,
                seconds=fmean(reading.seconds for reading in readings),
                gflops_per_second=gflops,
                gbytes_per_second=fmean(reading.gbytes for reading in readings),
                watts=watts,
                gflops_per_joule=None if is_joint else per_joule(gflops, watts),
                capped=any(reading.capped for reading in readings),
                predicted_watts=None,
            )
        )
    return points


def _highest(figures: Sequence[_Figure | None]) -> _Figure | None:
    return max((one for one in figures if one), key=value_of, default=None)


def _extremes(points: list[SweepPoint]) -> Extremes:
    return Extremes(
        gbytes_per_second=max(point["gbytes_per_second"] for point in points),
        gflops_per_second=max(point["gflops_per_second"] for point in points),
        watts=_highest([point["watts"] for point in points]),
        gflops_per_joule=_highest([point["gflops_per_joule"] for point in points]),
    )


def _time_roofline(points: list[SweepPoint], units: list[Unit], precision: str) -> TimeRoofline:
    best, name = _extremes(points), REFERENCES[units[0].device]
    bandwidth, peak = best["gbytes_per_second"], best["gflops_per_second"]
    references = [unit.readings[Key(name)].gbytes for unit in units if Key(name) in unit.readings]
    peaks = [unit.fma_peaks[precision] for unit in units if precision in unit.fma_peaks]
    reference, fma_peak = (fmean(found) if found else None for found in (references, peaks))
    return TimeRoofline(
        gbytes_per_second=bandwidth,
        gflops_per_second=peak,
        ridge=peak / bandwidth if peak and bandwidth else None,
        reference=name,
        reference_gbytes_per_second=reference,
        fraction_of_reference=bandwidth / reference if reference else None,
        fma_peak_gflops_per_second=fma_peak,
        fraction_of_fma_peak=peak / fma_peak if fma_peak else None,
    )


def _fit(points: list[SweepPoint], is_joint: bool) -> tuple[PowerFit | None, str | None]:
    """Fit the points' power, and fill in their ``predicted_watts``. Return the fit, or why there is none."""
    known = [(point, watts) for point in points if (watts := point["watts"]) and watts["value"] > 0]
    measured = [(point, watts) for point, watts in known if watts["basis"] == "measured"]
    if not measured:
        return None, "its power is estimated" if known else "its power is unknown"
    if is_joint:
        return None, "one sensor covers both devices, and its power is not split"
    usable = [(p, watts) for p, watts in measured if not p["capped"] and watts["resolution"] == "measured"]
    if len(usable) < LEAST_POINTS:
        return None, f"it needs {LEAST_POINTS} uncapped, resolved points and has {len(usable)}"
    rows = [(p["gflops_per_second"], p["gbytes_per_second"], watts["value"]) for p, watts in usable]
    fit = fit_power(*np.array(rows).T)
    if not fit:
        return None, "its uncapped points cannot tell flops, bytes and constant power apart"
    for point, _ in usable:
        point["predicted_watts"] = predicted_watts(
            fit, point["gflops_per_second"], point["gbytes_per_second"]
        )
    return fit, None


def _energy_roofline(
    points: list[SweepPoint], roofs: TimeRoofline, fit: PowerFit | None
) -> EnergyRoofline | None:
    """Follow the fit along the time roofline or, without a fit, take the best point at each intensity."""
    known = [
        (point["intensity"], rate)
        for point in points
        if (rate := point["gflops_per_joule"]) and point["intensity"] and point["gflops_per_second"]
    ]
    if not known or not roofs["ridge"]:
        return None
    known.sort(key=lambda pair: pair[1]["value"])
    line = {intensity: rate["value"] for intensity, rate in known}
    if fit:
        octaves = np.arange(math.floor(math.log2(min(line))) - 1, math.ceil(math.log2(max(line))) + 1.1, 0.25)
        speeds = {i: time_roof(roofs, i) for i in [*np.exp2(octaves).tolist(), roofs["ridge"]]}
        line = {i: gflops / predicted_watts(fit, gflops, gflops / i) for i, gflops in speeds.items()}
    return EnergyRoofline(
        best=known[-1][1],
        best_intensity=known[-1][0],
        source="fit" if fit else "points",
        basis="measured" if fit else joint_basis(rate["basis"] for _, rate in known),
        line=[LinePoint(intensity=i, gflops_per_joule=value) for i, value in sorted(line.items())],
    )


def _spread(devices: list[DeviceExtremes]) -> Spread | None:
    def ends(key: ExtremeKey) -> Ends | None:
        known = [(quantity, device["ranks"]) for device in devices if (quantity := device[key])]
        known.sort(key=lambda pair: value_of(pair[0]))
        return Ends(least=known[0][0], most=known[-1][0], least_ranks=known[0][1]) if len(known) > 1 else None

    if len(devices) < 2:
        return None
    return Spread(
        gbytes_per_second=ends("gbytes_per_second"),
        gflops_per_second=ends("gflops_per_second"),
        watts=ends("watts"),
        gflops_per_joule=ends("gflops_per_joule"),
    )


def _series(name: str, units: list[Unit]) -> Series:
    device, precision, memory, data, company = name.split()
    sensors = sorted({domain for unit in units for domain in unit.sensors})
    is_joint = "combined" in sensors and company == "together"
    points = _points(units, name, is_joint)
    roofs = _time_roofline(points, units, precision)
    fit, no_fit = _fit(points, is_joint)
    devices: list[DeviceExtremes] = [
        {"node": unit.node, "ranks": unit.ranks, **_extremes(_points([unit], name, is_joint))}
        for unit in units
    ]
    return Series(
        name=name,
        device=device,
        precision=precision,
        memory=memory,
        data=data,
        company=company,
        sensors=sensors,
        gpus_per_device=max(unit.gpus for unit in units),
        limit_watts=min(filter(None, (unit.limit_watts for unit in units)), default=None),
        idle_watts=_mean_watts(units, Key(IDLE)),
        points=points,
        time_roofline=roofs,
        fit=fit,
        no_fit=no_fit,
        energy_roofline=_energy_roofline(points, roofs, fit),
        devices=devices,
        spread=_spread(devices),
    )


def _losses(series: list[Series]) -> Iterator[Losses]:
    """Compare each series that ran together with its twin that ran alone, at the points that both have."""
    by_name = {one["name"]: one for one in series}
    for together in series:
        alone = by_name.get(together["name"].removesuffix("together") + "alone")
        if not alone:
            continue
        before = {(point["intensity"], point["load"]): point for point in alone["points"]}
        points = []
        for point in together["points"]:
            base = before.get((point["intensity"], point["load"]))
            key: Literal["gbytes_per_second", "gflops_per_second"] = (
                "gbytes_per_second" if point["gbytes_per_second"] else "gflops_per_second"
            )
            if base and base[key]:
                points.append(
                    PointLoss(
                        intensity=point["intensity"], load=point["load"], loss=1 - point[key] / base[key]
                    )
                )
        fullest = max((one["load"] for one in points), default=None)
        if full := [one["loss"] for one in points if one["load"] == fullest]:
            yield Losses(
                series=together["name"],
                streaming_loss=full[0],
                compute_loss=full[-1],
                worst_loss=max(full),
                points=points,
            )


def _failures(units: list[Unit]) -> Iterator[Message]:
    failed: dict[str, set[Key]] = {}
    for key in (key for unit in units for key in unit.failed):
        failed.setdefault(key.series, set()).add(key)
    for name, found in failed.items():
        message = f"{plural(len(found), 'point')} of {name} failed or did not finish, and cannot count."
        yield Message(code="failed_points", message=message)


def rooflines(units: list[Unit], job: JobFacts, skipped: list[str], warnings: list[Message]) -> Rooflines:
    """Build the rooflines of all the devices of a sweep. ``job`` is from that recording's summary."""
    groups: dict[str, list[Unit]] = {}
    for unit in units:
        for name in dict.fromkeys(key.series for key in unit.readings):
            if name not in (IDLE, *REFERENCES.values()):
                groups.setdefault(name, []).append(unit)
    series = [_series(name, group) for name, group in groups.items()]
    series.sort(key=lambda one: (one["device"] != "gpu", one["company"]))
    return Rooflines(
        schema=SCHEMA,
        job=RooflineJob(
            label=job["label"],
            hardware=job["hardware"],
            nodes=job["nodes"],
            ranks=job["ranks"],
            gpus=job["gpus"],
            seconds=job["seconds"],
            complete=job["complete"],
        ),
        series=series,
        together=list(_losses(series)),
        placed=None,
        skipped=list(dict.fromkeys(skipped)),
        warnings=[*warnings, *_failures(units)],
    )
