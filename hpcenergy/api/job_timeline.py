"""How a job went over time, gathered for drawing in one pass over its nodes."""

from __future__ import annotations

from typing import NamedTuple

from hpcenergy.analysis.downsample.call_bars import CallBars, call_bars
from hpcenergy.analysis.downsample.power_bands import Power, PowerSeries
from hpcenergy.api.open import StoredJob
from hpcenergy.model.recording import RegionTree
from hpcenergy.model.results.summary import Summary


class JobTimeline(NamedTuple):
    power: Power
    #: The calls of the lowest rank that has any.
    bars: CallBars | None
    regions: RegionTree


def job_timeline(job: StoredJob, summary: Summary) -> JobTimeline:
    """Gather the counted power and one rank's calls, in the scope of this summary of the job."""
    begin_ns = round((summary["job"]["begin_epoch_seconds"] or 0) * 1e9)
    power, bars, regions = PowerSeries(begin_ns, summary["job"]["seconds"]), None, job.recording.regions
    window = None
    if summary["window"]:
        window = (
            begin_ns,
            begin_ns + round((summary["window"]["end_seconds"] - summary["window"]["begin_seconds"]) * 1e9),
        )
    for node in job.measured_nodes(summary["scope"], window=window):
        power.add(node.stretches())
        ranks = node.stored.ranks
        numbers = [one.rank.number for one in ranks if len(one.events)] + ([bars.rank] if bars else [])
        lowest = min(numbers, key=lambda number: (number < 0, number), default=None)
        if lowest is not None and (bars is None or lowest != bars.rank):
            steps = [
                one.whole() if one.rank.gpu_tracks else one.with_events()
                for one in ranks
                if one.rank.number == lowest
            ]
            bars = call_bars(steps, regions, begin_ns, window)
        del node, ranks  # before the next is read
    return JobTimeline(power.result(), bars, regions)
