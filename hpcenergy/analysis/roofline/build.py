"""A machine's rooflines: the JSON that ``hpcenergy roofline`` prints. Figures are for one GPU or one
node's CPUs, and are means where several were mapped."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from hpcenergy.analysis.figures import Figure, figure, inverse, scaled
from hpcenergy.analysis.roofline import fit as roofline_fit
from hpcenergy.analysis.roofline.points import IDLE, REFERENCES, SERIES_WORDS, Key, Unit
from hpcenergy.analysis.summary.breakdowns import RESOLUTIONS
from hpcenergy.analysis.wording import plural

SCHEMA = 1

Entry = dict[str, Any]

_SPREAD = ("gbytes_per_second", "gflops_per_second", "watts", "gflops_per_joule")


def total(figures: Sequence[Figure | None]) -> Figure | None:
    """With the worst of their marks. It is unknown if any of them is."""
    known = [one for one in figures if one]
    if not known or len(known) < len(figures):
        return None
    sums = (sum(one[key] for one in known) for key in ("value", "low", "high"))
    worst = max((one["resolution"] for one in known), key=RESOLUTIONS.index)
    return figure(sums, (one["basis"] for one in known)) | {"resolution": worst}


def per_joule(amount: float, joules: Figure | None) -> Figure | None:
    return inverse(amount, joules) if joules and joules["value"] > 0 else None


def time_roof(roofs: Entry, intensity: float) -> float:
    return float(min(roofs["gflops_per_second"], intensity * roofs["gbytes_per_second"]))


def _mean_watts(units: list[Unit], key: Key) -> Figure | None:
    figures = [unit.readings[key].watts for unit in units if key in unit.readings]
    watts = total(figures)
    return watts and scaled(watts, 1 / len(figures))


def _points(units: list[Unit], name: str, is_joint: bool) -> list[Entry]:
    points = []
    for key in sorted({key for unit in units for key in unit.readings if key.series == name}):
        readings = [unit.readings[key] for unit in units if key in unit.readings]
        gflops, watts = fmean(reading.gflops for reading in readings), _mean_watts(units, key)
        points.append(
            {
                "intensity": key.intensity,
                "load": key.load,
                "seconds": fmean(reading.seconds for reading in readings),
                "gflops_per_second": gflops,
                "gbytes_per_second": fmean(reading.gbytes for reading in readings),
                "watts": watts,
                "gflops_per_joule": None if is_joint else per_joule(gflops, watts),
                "capped": any(reading.capped for reading in readings),
                "predicted_watts": None,
            }
        )
    return points


def _extremes(points: list[Entry]) -> Entry:
    def most(key: str) -> Figure | None:
        return max((point[key] for point in points if point[key]), key=lambda f: f["value"], default=None)

    return {key: max(point[key] for point in points) for key in _SPREAD[:2]} | {
        key: most(key) for key in _SPREAD[2:]
    }


def _time_roofline(points: list[Entry], units: list[Unit], precision: str) -> Entry:
    best, name = _extremes(points), REFERENCES[units[0].device]
    bandwidth, peak = best["gbytes_per_second"], best["gflops_per_second"]
    references = [unit.readings[Key(name)].gbytes for unit in units if Key(name) in unit.readings]
    peaks = [unit.fma_peaks[precision] for unit in units if precision in unit.fma_peaks]
    reference, fma_peak = (fmean(found) if found else None for found in (references, peaks))
    return {
        "gbytes_per_second": bandwidth,
        "gflops_per_second": peak,
        "ridge": peak / bandwidth if peak and bandwidth else None,
        "reference": name,
        "reference_gbytes_per_second": reference,
        "fraction_of_reference": bandwidth / reference if reference else None,
        "fma_peak_gflops_per_second": fma_peak,
        "fraction_of_fma_peak": peak / fma_peak if fma_peak else None,
    }


def _fit(points: list[Entry], is_joint: bool) -> tuple[Entry | None, str | None]:
    """The fit, or why there is none."""
    known = [point for point in points if point["watts"] and point["watts"]["value"] > 0]
    measured = [point for point in known if point["watts"]["basis"] == "measured"]
    if not measured:
        return None, "its power is estimated" if known else "its power is unknown"
    if is_joint:
        return None, "one sensor covers both devices, and its power is not split"
    usable = [p for p in measured if not p["capped"] and p["watts"]["resolution"] == "measured"]
    rows = [(p["gflops_per_second"], p["gbytes_per_second"], p["watts"]["value"]) for p in usable]
    if len(rows) < roofline_fit.LEAST_POINTS:
        return None, f"it needs {roofline_fit.LEAST_POINTS} uncapped, resolved points and has {len(rows)}"
    fit = roofline_fit.fit(*np.array(rows).T)
    if not fit:
        return None, "its uncapped points cannot tell flops, bytes and constant power apart"
    for point, (gflops, gbytes, _) in zip(usable, rows, strict=True):
        point["predicted_watts"] = roofline_fit.predicted_watts(fit, gflops, gbytes)
    return fit, None


def _energy_roofline(points: list[Entry], roofs: Entry, fit: Entry | None) -> Entry | None:
    """The fit along the time roofline or, without a fit, the best point at each intensity."""
    known = [p for p in points if p["gflops_per_joule"] and p["intensity"] and p["gflops_per_second"]]
    if not known or not roofs["ridge"]:
        return None
    known.sort(key=lambda point: point["gflops_per_joule"]["value"])
    line = {point["intensity"]: point["gflops_per_joule"]["value"] for point in known}
    if fit:
        octaves = np.arange(math.floor(math.log2(min(line))) - 1, math.ceil(math.log2(max(line))) + 1.1, 0.25)
        rates = {i: time_roof(roofs, i) for i in [*np.exp2(octaves).tolist(), roofs["ridge"]]}
        line = {i: rate / roofline_fit.predicted_watts(fit, rate, rate / i) for i, rate in rates.items()}
    bases = {point["gflops_per_joule"]["basis"] for point in known}
    return {
        "best": known[-1]["gflops_per_joule"],
        "best_intensity": known[-1]["intensity"],
        "source": "fit" if fit else "points",
        "basis": "measured" if fit else bases.pop() if len(bases) == 1 else "mixed",
        "line": [{"intensity": i, "gflops_per_joule": value} for i, value in sorted(line.items())],
    }


def _spread(entries: list[Entry]) -> Entry | None:
    def ends(key: str) -> Entry | None:
        known = [entry for entry in entries if entry[key]]
        known.sort(key=lambda entry: entry[key]["value"] if isinstance(entry[key], dict) else entry[key])
        if len(known) < 2:
            return None
        return {"least": known[0][key], "most": known[-1][key], "least_ranks": known[0]["ranks"]}

    return {key: ends(key) for key in _SPREAD} if len(entries) > 1 else None


def _series(name: str, units: list[Unit]) -> Entry:
    words = dict(zip(SERIES_WORDS, name.split(), strict=True))
    sensors = sorted({domain for unit in units for domain in unit.sensors})
    is_joint = "combined" in sensors and words["company"] == "together"
    points = _points(units, name, is_joint)
    roofs = _time_roofline(points, units, words["precision"])
    fit, no_fit = _fit(points, is_joint)
    each = [{"node": u.node, "ranks": u.ranks, **_extremes(_points([u], name, is_joint))} for u in units]
    return {
        "name": name,
        **words,
        "sensors": sensors,
        "gpus_per_device": max(unit.gpus for unit in units),
        "limit_watts": min(filter(None, (unit.limit_watts for unit in units)), default=None),
        "idle_watts": _mean_watts(units, Key(IDLE)),
        "points": points,
        "time_roofline": roofs,
        "fit": fit,
        "no_fit": no_fit,
        "energy_roofline": _energy_roofline(points, roofs, fit),
        "devices": each,
        "spread": _spread(each),
    }


def _losses(series: list[Entry]) -> Iterator[Entry]:
    """Point by point, since the two series need not have the same ones."""
    by_name = {one["name"]: one for one in series}
    for together in series:
        alone = by_name.get(together["name"].removesuffix("together") + "alone")
        if not alone:
            continue
        before = {(point["intensity"], point["load"]): point for point in alone["points"]}
        points = []
        for point in together["points"]:
            rate = "gbytes_per_second" if point["gbytes_per_second"] else "gflops_per_second"
            if (base := before.get((point["intensity"], point["load"]))) and base[rate]:
                loss = 1 - point[rate] / base[rate]
                points.append({"intensity": point["intensity"], "load": point["load"], "loss": loss})
        fullest = max((point["load"] for point in points), default=None)
        if full := [point["loss"] for point in points if point["load"] == fullest]:
            ends = {"streaming_loss": full[0], "compute_loss": full[-1], "worst_loss": max(full)}
            yield {"series": together["name"], **ends, "points": points}


def _failures(units: list[Unit]) -> Iterator[dict[str, str]]:
    failed: dict[str, set[Key]] = {}
    for key in (key for unit in units for key in unit.failed):
        failed.setdefault(key.series, set()).add(key)
    for name, found in failed.items():
        message = f"{plural(len(found), 'point')} of {name} failed or did not finish, and cannot count."
        yield {"code": "failed_points", "message": message}


def rooflines(units: list[Unit], job: Entry, skipped: list[str], warnings: list[dict[str, str]]) -> Entry:
    """``job`` is that of the recording's summary."""
    groups: dict[str, list[Unit]] = {}
    for unit in units:
        for name in dict.fromkeys(key.series for key in unit.readings):
            if name not in (IDLE, *REFERENCES.values()):
                groups.setdefault(name, []).append(unit)
    series = [_series(name, group) for name, group in groups.items()]
    series.sort(key=lambda one: (one["device"] != "gpu", one["company"]))
    kept = ("label", "hardware", "nodes", "ranks", "gpus", "seconds", "complete")
    return {
        "schema": SCHEMA,
        "job": {key: job[key] for key in kept},
        "series": series,
        "together": list(_losses(series)),
        "placed": None,
        "skipped": list(dict.fromkeys(skipped)),
        "warnings": [*warnings, *_failures(units)],
    }
