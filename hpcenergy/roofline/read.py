"""The rooflines in a job file, and a job's regions on them."""

from __future__ import annotations

import os

import numpy as np

from hpcenergy.analysis.figures import add_figures, joint_basis, scaled_rate
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import some_of
from hpcenergy.api.open import AnyPath, StoredJob
from hpcenergy.errors import Error
from hpcenergy.model.results.figure import Message
from hpcenergy.model.results.summary import RegionEntry, Summary
from hpcenergy.roofline.fit import per_joule, rooflines, time_roof
from hpcenergy.roofline.points import key_of, units_of
from hpcenergy.roofline.result import EnergyRoofline, Placed, PlacedRegion, Roof, Rooflines, Series


def _usual(series: list[Series], device: str) -> list[Series]:
    """Choose, for each precision, the series most like an ordinary run. A job does not say its precision."""
    usable = [one for one in series if one["device"] == device and one["time_roofline"]["ridge"]]
    usable.sort(key=lambda one: (one["company"], one["memory"] != "device", one["data"]))
    firsts = {one["precision"]: one for one in reversed(usable)}
    return [firsts[precision] for precision in sorted(firsts, reverse=True)]


def _energy_roof(roofline: EnergyRoofline, intensity: float) -> float:
    """Return the line's GFLOP/J at an intensity. Left of it a byte keeps its cost; right, a flop does."""
    line = np.log([(point["intensity"], point["gflops_per_joule"]) for point in roofline["line"]])
    at = np.log(intensity)
    return float(np.exp(np.interp(at, *line.T) + min(at - line[0, 0], 0)))


def _region(region: RegionEntry, devices: float, against: list[Series]) -> PlacedRegion:
    flops = region["flops"] or 0
    intensity, gflops = flops / (region["bytes"] or 1), flops / 1e9
    rate = gflops / region["seconds"] / devices
    efficiency = per_joule(
        gflops, add_figures([region["energy"][domain] for domain in against[0]["sensors"]])
    )
    roofs = []
    for series in against:
        in_time, in_energy, of_energy = series["time_roofline"], series["energy_roofline"], None
        if efficiency and in_energy:
            of_energy = scaled_rate(efficiency, 1 / _energy_roof(in_energy, intensity))
            of_energy["basis"] = joint_basis([in_energy["basis"], efficiency["basis"]])
        roofs.append(
            Roof(
                series=series["name"],
                bound="memory" if intensity < (in_time["ridge"] or 0) else "compute",
                fraction_of_time_roof=rate / time_roof(in_time, intensity),
                fraction_of_energy_roof=of_energy,
            )
        )
    return PlacedRegion(
        path=region["path"],
        seconds=region["seconds"],
        intensity=intensity,
        gflops_per_second=rate,
        gbytes_per_second=rate / intensity,
        gflops_per_joule=efficiency,
        roofs=roofs,
    )


def with_job(result: Rooflines, summary: Summary) -> Rooflines:
    """Place a job's regions on the rooflines. One that used GPUs is taken to have worked on them."""
    job, warnings = summary["job"], {}
    device = "gpu" if job["gpus"] else "cpu"
    against = _usual(result["series"], device)
    regions = [r for r in summary["regions"] if r["flops"] and r["bytes"] and r["seconds"]]
    if not against:
        warnings["nothing_placed"] = f"The job ran on the {device.upper()}, which has no roofline here."
    elif not regions:
        warnings["nothing_placed"] = (
            "No region of the job declares both flops and bytes; hpcenergy.add_counts does that."
        )
    elif others := sorted(set(job["hardware"]) - set(result["job"]["hardware"])):
        warnings["other_hardware"] = f"The job ran on other hardware than was mapped: {some_of(others)}."
    if not job["complete"]:
        warnings["placed_incomplete"] = "The recording of the placed job is incomplete."

    placed = []
    if against:
        devices = job["gpus"] / against[0]["gpus_per_device"] if job["gpus"] else job["nodes"]
        placed = [_region(r, max(devices * r["ranks"] / job["ranks"], 1), against) for r in regions]
    if any(all(roof["fraction_of_time_roof"] > 1.1 for roof in one["roofs"]) for one in placed):
        warnings["above_roof"] = (
            "A region lies above the roof. Its bytes may come from a cache, its flops from tensor cores, "
            "or it may end before the device does."
        )
    names = [series["name"] for series in against]
    return {
        **result,
        "placed": Placed(job=job["label"] or job["command"], device=device, series=names, regions=placed),
        "warnings": result["warnings"]
        + [Message(code=code, message=text) for code, text in warnings.items()],
    }


def is_roofline(summary: Summary) -> bool:
    return any(key_of(region["path"]) for region in summary["regions"])


def roofline(path: AnyPath, place: AnyPath | None = None) -> Rooflines:
    """Build a sweep's rooflines, and set on them the regions of the job ``place``, if one is given."""
    job = StoredJob([path])
    summary = job.summary()
    if not is_roofline(summary):
        raise Error(f"{os.fspath(path)} holds no roofline", "hpcenergy roofline records one")
    units, skipped, warnings = [], [], Warnings()
    for node in job.measured_nodes():
        if node.counts:
            energy = node.whole(with_rows=True)
            units += units_of(energy, job.recording.regions)
            warnings.merge(energy.warnings)
        skipped += [text for rank in node.outline.ranks for text in rank.notes.get("roofline_skipped", [])]
    result = rooflines(units, summary["job"], skipped, job.remarks + warnings.as_json())
    return result if place is None else with_job(result, StoredJob([place]).summary())
