"""How a job went over time, gathered for drawing in one pass over its nodes."""

from __future__ import annotations

from typing import NamedTuple

from hpcenergy.analysis.downsample.call_bars import CallBars, call_bars
from hpcenergy.analysis.downsample.power_bands import Power, PowerSeries
from hpcenergy.analysis.node.result import Ledger
from hpcenergy.analysis.summary.build import Summary
from hpcenergy.api.job import Job
from hpcenergy.model.recording import RegionTree


class JobTimeline(NamedTuple):
    power: Power
    #: Of the lowest rank that has regions.
    bars: CallBars | None
    regions: RegionTree


def job_timeline(job: Job, summary: Summary) -> JobTimeline:
    ledger = Ledger.of(job._parts[0].job, summary["scope"])
    begin_ns = round((summary["job"]["begin_epoch_seconds"] or 0) * 1e9)
    power, bars = PowerSeries(ledger, begin_ns, summary["job"]["seconds"]), None
    for node in job._whole.nodes():
        power.add(node)
        lowest = min((rank.number for rank in node.ranks if len(rank.events)), default=None)
        if lowest is not None and (bars is None or lowest < bars.rank):
            bars = call_bars([r for r in node.ranks if r.number == lowest], job._whole.regions, begin_ns)
        del node  # before the next is read
    return JobTimeline(power.result(), bars, job._whole.regions)
