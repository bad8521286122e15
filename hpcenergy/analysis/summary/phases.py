"""Phases as entries in the summary's list of regions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpcenergy.analysis import spans
from hpcenergy.analysis.figures import breakdown, figure, scaled
from hpcenergy.analysis.node.phases import PhaseTotals
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.regions.attribute import RESOLVED
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import some_of
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import PHASE_KIND, Floats
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, Breakdown, BreakdownKey, Figure
from hpcenergy.model.results.summary import RegionEntry

#: Edges that are unsure by more than this part of a phase's time get a warning.
_BLURRED = 0.05


def _energy(phase: PhaseTotals, totals: NodeResult) -> Breakdown:
    rows: dict[BreakdownKey, Floats] = {name: phase.joules.get(name, np.zeros(5)) for name in totals.domains}
    if rows:
        rows["total"] = np.sum(list(rows.values()), axis=0)
    figures = {}
    for key, (value, low, high, down, up) in rows.items():
        bases = totals.total_bases if key == "total" else totals.domains[key].bases
        figures[key] = figure(
            (value, low * (1 - min(down / value, 1)), high * (1 + up / value)) if value else (0, 0, up), bases
        )
        figures[key]["resolution"] = "unresolved" if (down + up) / 2 > RESOLVED * value else "measured"
    return breakdown(figures)


def _rest(outside: Figure, owned: list[Figure | None]) -> Figure:
    value = max(outside["value"] - sum(one["value"] for one in owned if one), 0)
    return scaled(outside, value / outside["value"] if outside["value"] else 0)


def with_phases(
    regions: list[RegionEntry], outside: Breakdown, totals: NodeResult
) -> tuple[list[RegionEntry], Breakdown]:
    """Return the regions with the phases after them, and what then lies outside.

    Phases and other regions divide the same joules. So phases own theirs only in a job that has nothing else.
    """
    entries = []
    for name, phase in totals.phases.items():
        energy, seconds = _energy(phase, totals), spans.seconds(phase.spans)
        if not phase.perhaps:
            continue
        none = breakdown({key: scaled(one, 0) for key in BREAKDOWN_KEYS if (one := energy[key])})
        entries.append(
            RegionEntry(
                path=[name],
                display_name=name,
                kind=PHASE_KIND,
                calls=len(phase.stays),
                seconds=seconds,
                seconds_min=spans.seconds(phase.surely),
                seconds_max=spans.seconds(phase.perhaps),
                self_seconds=0.0 if regions else seconds,
                gpu_seconds=None,
                ranks=totals.completeness.ranks,
                unclosed=0,
                unfenced=0,
                flops=None,
                bytes=None,
                energy=energy,
                self_energy=none if regions else energy,
            )
        )
    if entries and not regions:
        owned = {key: [one["energy"][key] for one in entries] for key in BREAKDOWN_KEYS}
        outside = breakdown({key: _rest(whole, owned[key]) for key in owned if (whole := outside[key])})
    return regions + entries, outside


def check_phases(totals: NodeResult, metadata: Sequence[JobMetadata], warnings: Warnings) -> None:
    for job in metadata:
        for problem in job.get("output_problems", []):
            warnings.add("output_pattern", problem)
        begun = {one["name"] for one in job.get("phase_starts", [])}
        if "exit_code" in job and (
            never := [repr(name) for name in job.get("phases", {}) if name not in begun]
        ):
            where = job.get("phase_log") or "the job's standard output"
            advice = "" if job.get("phase_log") else "If it prints to a file, name that with --phase-log."
            warnings.add("no_phase", f"No line of {where} started the phase {some_of(never)}", advice=advice)
    for name, phase in totals.phases.items():
        blur = spans.seconds(phase.perhaps) - spans.seconds(phase.surely)
        if blur > max(_BLURRED * spans.seconds(phase.spans), 0.1):
            message = "A phase's start or end is uncertain, which widens its range"
            advice = "Lines arrive late if the program buffers its output."
            warnings.add(
                "blurred_phase",
                message,
                f"{name!r} by {blur:.2g} s",
                advice * bool(metadata[0].get("phases")),
            )
