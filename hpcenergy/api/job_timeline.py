"""How a job went over time, gathered for drawing in one pass over its nodes."""

from __future__ import annotations

from typing import NamedTuple

from hpcenergy.analysis.downsample.call_bars import Strip, call_strip
from hpcenergy.analysis.downsample.power_bands import Power, PowerSeries
from hpcenergy.analysis.node.result import Ledger
from hpcenergy.analysis.summary.build import Summary
from hpcenergy.api.job import Job
from hpcenergy.model.recording import RegionTree


class Course(NamedTuple):
    power: Power
    #: Of the lowest rank that has regions.
    strip: Strip | None
    regions: RegionTree


def course(job: Job, summary: Summary) -> Course:
    ledger = Ledger.of(job._parts[0].job, summary["scope"])
    begin_ns = round((summary["job"]["begin_epoch_seconds"] or 0) * 1e9)
    power, strip = PowerSeries(ledger, begin_ns, summary["job"]["seconds"]), None
    for node in job._whole.nodes():
        power.add(node)
        lowest = min((rank.number for rank in node.ranks if len(rank.events)), default=None)
        if lowest is not None and (strip is None or lowest < strip.rank):
            strip = call_strip([r for r in node.ranks if r.number == lowest], job._whole.regions, begin_ns)
        del node  # before the next is read
    return Course(power.result(), strip, job._whole.regions)
