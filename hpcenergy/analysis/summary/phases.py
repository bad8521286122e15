"""The energy of each phase, which is a span of the whole job's time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpcenergy.analysis.figures import breakdown, figure, scaled
from hpcenergy.analysis.intervals import Intervals, union_of
from hpcenergy.analysis.ledger import RESOLVED
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.occupancy import Occupancy, divide
from hpcenergy.analysis.power.curve import VALUE
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import some_of
from hpcenergy.model import roles
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import PHASE_KIND, Floats, Node, Rank
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, Breakdown, BreakdownKey, EnergyDomain, Figure
from hpcenergy.model.results.summary import RegionEntry

if TYPE_CHECKING:
    from hpcenergy.analysis.node.result import NodeResult

MPI_PHASE = "MPI_Init to MPI_Finalize"
_NEVER_NS = 2**62


class _Call(NamedTuple):
    """One interval of a phase. Buffered output comes late, so each edge also has its earliest time."""

    name: str
    begin_ns: int
    end_ns: int
    earliest_begin_ns: int
    earliest_end_ns: int


@dataclass
class PhaseTotals:
    #: When the job was in it, when it surely was, and when it may have been.
    spans: Intervals = field(default_factory=Intervals.of)
    surely: Intervals = field(default_factory=Intervals.of)
    perhaps: Intervals = field(default_factory=Intervals.of)
    #: A key for each of its intervals, which is the same on every node.
    calls: set[object] = field(default_factory=set)
    #: For each domain: the curves' value, low and high, and how far the edges may move them down and up.
    joules: dict[EnergyDomain, Floats] = field(default_factory=dict)

    def merge(self, other: PhaseTotals) -> None:
        for name in ("spans", "surely", "perhaps"):
            setattr(self, name, getattr(self, name).union(getattr(other, name)))
        self.calls |= other.calls
        for domain, joules in other.joules.items():
            self.joules[domain] = self.joules.get(domain, 0) + joules


def _calls(node: Node, settings: AnalysisSettings) -> Iterator[tuple[object, _Call]]:
    for index in sorted({rank.input_index for rank in node.ranks}):
        job = settings.inputs[index].metadata
        starts, last_ns = job.get("phase_starts", []), job.get("end_epoch_ns", _NEVER_NS)
        ends = [*((one["time_ns"], one["earliest_ns"]) for one in starts[1:]), (last_ns, last_ns)]
        for number, (one, end) in enumerate(zip(starts, ends, strict=False)):
            yield (index, number), _Call(one["name"], one["time_ns"], end[0], one["earliest_ns"], end[1])
    launches: dict[roles.Launch, list[Rank]] = {}
    for rank in (rank for rank in node.ranks if rank.notes.keys() & {"mpi_begin_ns", "mpi_first_call_ns"}):
        launches.setdefault(roles.launch_of(rank), []).append(rank)
    for launch, ranks in launches.items():
        begun = [ns for rank in ranks for ns in rank.notes.get("mpi_begin_ns", [])]
        called = [ns for rank in ranks for ns in rank.notes.get("mpi_first_call_ns", [])]
        ended = [ns for rank in ranks for ns in rank.notes.get("mpi_end_ns", [])]
        if first_ns := min(begun + called, default=0):
            end_ns = max(ended or [rank.end_ns for rank in ranks])
            earliest_ns = first_ns if first_ns in begun else min(rank.begin_ns for rank in ranks)
            yield launch, _Call(MPI_PHASE, first_ns, end_ns, earliest_ns, end_ns)


def phase_edges_ns(node: Node, settings: AnalysisSettings) -> list[int]:
    return [edge for _, call in _calls(node, settings) for edge in call[1:]]


def phase_totals(energy: NodeEnergy, settings: AnalysisSettings) -> dict[str, PhaseTotals]:
    by_name: dict[str, dict[object, _Call]] = {}
    for key, call in _calls(energy.node, settings):
        if settings.window is None or Intervals.of([call[1:3]]).within(settings.window):
            by_name.setdefault(call.name, {})[key] = call
    found = {}
    for name, calls in by_name.items():
        times = [
            union_of(edges).within(energy.spans)
            for edges in (
                [(one.begin_ns, one.end_ns) for one in calls.values()],
                [(one.begin_ns, one.earliest_end_ns) for one in calls.values()],
                [(one.earliest_begin_ns, one.end_ns) for one in calls.values()],
            )
        ]
        totals = found[name] = PhaseTotals(times[0], times[1], times[2], set(calls))
        for one in energy.contributions:
            usual, least, most = (divide(one.curve, Occupancy.of(energy.seconds(own)))[:, 0] for own in times)
            seen = one.curve.seen_watts[1] - one.curve.seen_watts[0]
            lag = min(len(times[0]) * one.curve.period / 2, times[0].seconds) * seen
            moved = np.array([usual[VALUE] - least[VALUE], most[VALUE] - usual[VALUE]]) + lag
            totals.joules[one.domain] = totals.joules.get(one.domain, 0) + np.append(usual, moved)
    return found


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


def span_entry(name: str, seconds: float, energy: Breakdown, ranks: int) -> RegionEntry:
    """Make the row of a span of the whole job's time."""
    return RegionEntry(
        path=[name],
        display_name=name,
        kind=PHASE_KIND,
        calls=1,
        seconds=seconds,
        seconds_min=seconds,
        seconds_max=seconds,
        self_seconds=seconds,
        gpu_seconds=None,
        ranks=ranks,
        unclosed=0,
        unfenced=0,
        flops=None,
        bytes=None,
        work=None,
        energy=energy,
        self_energy=energy,
    )


def with_phases(
    regions: list[RegionEntry], outside: Breakdown, totals: NodeResult
) -> tuple[list[RegionEntry], Breakdown]:
    """Return the regions with the phases after them, and what then lies outside.

    Phases and other regions divide the same joules. So phases own theirs only in a job that has nothing else.
    """
    entries = []
    for name, phase in totals.phases.items():
        energy, seconds = _energy(phase, totals), phase.spans.seconds
        none = breakdown({key: scaled(one, 0) for key in BREAKDOWN_KEYS if (one := energy[key])})
        entry = span_entry(name, seconds, energy, totals.completeness.ranks)
        entry["calls"] = len(phase.calls)
        entry["seconds_min"], entry["seconds_max"] = phase.surely.seconds, phase.perhaps.seconds
        if regions:
            entry["self_seconds"], entry["self_energy"] = 0.0, none
        entries.append(entry)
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
            where = job.get("phase_log") or "the job's output"
            advice = "" if job.get("phase_log") else "If it writes a log itself, name that with --phase-log."
            warnings.add("no_phase", f"No line of {where} started the phase {some_of(never)}", advice=advice)
    for name, phase in totals.phases.items():
        blur = phase.perhaps.seconds - phase.surely.seconds
        if blur > max(_BLURRED * phase.spans.seconds, 0.1):
            message = "A phase's start or end is uncertain, which widens its range"
            advice = (
                "Lines arrive late if the program buffers its output." if metadata[0].get("phases") else ""
            )
            warnings.add("blurred_phase", message, f"{name!r} by {blur:.2g} s", advice)
