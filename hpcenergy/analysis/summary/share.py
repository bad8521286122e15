"""Whose energy a summary's figures are, and how far the sensors themselves may be off.

JSON keeps the energy of the whole hardware. On hardware that was shared, all that people read goes by the
job's share of it.
"""

from __future__ import annotations

from typing import Any, cast

from hpcenergy.analysis.figures import add_figures, breakdown, figure, scaled
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, DOMAINS, Breakdown, BreakdownKey, Figure
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.sensor import Sensor

#: NVIDIA gives 5%, and we take the same where a maker gives none. RAPL's figure for RAM is usually within
#: 20% of a meter (Desrochers, Paradis and Weaver, MEMSYS 2016).
_TOLERANCE, _OF_RAM = 0.05, 0.2


def tolerance_of(sensor: Sensor) -> float:
    """Return the part by which all of a sensor's readings may be off. A model has its own range."""
    if sensor.model:
        return 0.0
    return _OF_RAM if sensor.domain == "ram" and sensor.source in ("rapl", "perf") else _TOLERANCE


def carried_over(part: Figure, whole: Figure | None, changed: Figure | None) -> Figure:
    """Change a part's value and each end of its range by the factor by which its whole has changed."""
    if not (whole and changed and whole["value"]):
        return part
    value = part["value"] * changed["value"] / whole["value"]
    low = part["low"] * changed["low"] / whole["low"] if whole["low"] else 0.0
    marks = {"basis": changed["basis"]} if changed["basis"] != whole["basis"] else {}
    return cast(
        Figure, {**part, **figure([value, low, part["high"] * changed["high"] / whole["high"]]), **marks}
    )


def parts_carried_over(part: Breakdown, whole: Breakdown, changed: Breakdown) -> Breakdown:
    """Do so for each domain. The total changes by the sum of their changes."""
    figures: dict[BreakdownKey, Figure | None] = {
        domain: carried_over(one, whole[domain], changed[domain])
        for domain in DOMAINS
        if (one := part[domain])
    }
    before, after = add_figures([part[key] for key in figures]), add_figures(list(figures.values()))
    if (total := part["total"]) and before and after:
        ends = [total[end] + after[end] - before[end] for end in ("value", "low", "high")]
        figures["total"] = {**total, **figure(ends, [after["basis"]])}
    return breakdown(figures)


def headline(summary: Summary) -> Breakdown:
    """Return the energy that is the job's. The wider scopes ask for the whole hardware."""
    return (summary["job_share"] if summary["scope"] == "job" else None) or summary["energy"]


def as_shown(summary: Summary) -> Summary:
    """Make all rows parts of the headline. ``job_share`` then holds the whole hardware's energy instead."""
    whole, own = summary["energy"], headline(summary)
    if own is whole:
        return {**summary, "job_share": None}
    # A row keeps its own range. That of the share is common to all rows.
    ratios = breakdown(
        {
            key: {**scaled(one, share["value"] / one["value"]), "basis": share["basis"]}
            for key in BREAKDOWN_KEYS
            if (one := whole[key]) and one["value"] and (share := own[key])
        }
    )

    def changed(value: Any, key: BreakdownKey) -> Any:
        if isinstance(value, list):
            return [changed(one, key) for one in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == whole.keys():
            return parts_carried_over(cast(Breakdown, value), whole, ratios) if value != whole else own
        own_key: BreakdownKey = value.get("domain", key)
        return {
            name: carried_over(one, whole[own_key], ratios[own_key])
            if one and name in ("joules", "mpi_joules", "idle_joules", "joules_per_call", "watts")
            else changed(one, own_key)
            for name, one in value.items()
        }

    rows = ["outside_regions", "regions", "steps", "outside_steps", "ranks", "programs", "above_idle"]
    rows += ["stages", "stacks", "functions", "lines", "libraries", "kernels"]
    parts = {name: changed(summary[name], "gpu" if name == "kernels" else "total") for name in rows}  # type: ignore[literal-required]
    return cast(Summary, {**summary, **parts, "energy": own, "job_share": whole})
