"""A rank's events as calls that nest strictly and have all their ancestors, as trace viewers need."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hpcenergy.analysis.arrays import rows
from hpcenergy.model.recording import ROOT, Edge, Rank, RegionTree


@dataclass(slots=True)
class Slice:
    lane: int
    region: int
    #: The position of the slice that encloses it, or -1.
    parent: int
    begin_ns: int
    end_ns: int
    #: None if it began in a pause, so that the call is counted in the rank's totals.
    fencing: int | None
    #: None if it ended in a pause, or never.
    ending: int | None = None


def slices(rank: Rank, regions: RegionTree) -> list[Slice]:
    """Return a rank's calls lane by lane, in order of their start.

    What is open at both ends of a pause spans it.
    """
    found: list[Slice] = []
    by_lane = rank.events[np.argsort(rank.events["lane"], kind="stable")]
    for events in np.split(by_lane, np.flatnonzero(np.diff(by_lane["lane"])) + 1):
        stack: list[int] = []
        before_ns = 0
        for time_ns, region, lane, edge, fencing in rows(
            *(events[name] for name in events.dtype.names or ())
        ):
            innermost = regions.parents[region] if edge == Edge.BEGIN else region
            if edge != Edge.PAUSE and innermost != (found[stack[-1]].region if stack else ROOT):
                path = _ancestry(innermost, regions)
                while stack and found[stack[-1]].region not in path:
                    found[stack.pop()].end_ns = before_ns
                for missing in path[len(stack) :]:
                    found.append(Slice(lane, missing, stack[-1] if stack else -1, time_ns, time_ns, None))
                    stack.append(len(found) - 1)
            if edge == Edge.BEGIN:
                found.append(Slice(lane, region, stack[-1] if stack else -1, time_ns, time_ns, fencing))
                stack.append(len(found) - 1)
            elif edge <= Edge.FORCED_END and stack:
                ended = found[stack.pop()]
                ended.end_ns, ended.ending = time_ns, edge
            before_ns = time_ns
        for position in stack:
            paused = events["edge"][-1] == Edge.PAUSE
            found[position].end_ns = before_ns if paused else max(rank.end_ns, before_ns)
    return found


def _ancestry(region: int, regions: RegionTree) -> list[int]:
    path = []
    while region != ROOT:
        path.append(region)
        region = regions.parents[region]
    return path[::-1]
