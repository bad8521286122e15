"""A rank's events, paired into calls.

While a lane is paused its calls are only in the totals. Here a call lasts only as far as it is known: one
that began in a pause is left out, and one whose end fell in a pause is cut at that pause. ``slices``
follows the same rule, and then adds the ancestors that trace viewers need.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hpcenergy.analysis.arrays import rows
from hpcenergy.model.recording import ROOT, Edge, Ints, Rank, RegionTree, Rows

CALL = np.dtype([("begin_ns", "<i8"), ("end_ns", "<i8"), ("region", "<u4"), ("lane", "<u2")])


def calls(rank: Rank | None) -> Rows:
    """Return a rank's calls in order of their start."""
    return np.empty(0, CALL) if rank is None else calls_and_edges(rank)[0]


def calls_and_edges(rank: Rank) -> tuple[Rows, Ints, Ints]:
    """Also return where each call's begin and end are among the events. An end that is not there is -1."""
    events = rank.events
    # A region cannot be open twice in one lane, so there its begins and ends alternate.
    order = np.lexsort((events["region"], events["lane"]))
    order = order[events["edge"][order] <= Edge.FORCED_END]
    edges = events[order]
    begins = np.flatnonzero(edges["edge"] == Edge.BEGIN)
    begun, following = edges[begins], edges[np.minimum(begins + 1, len(edges) - 1)]
    ended = (following["edge"] != Edge.BEGIN) & (following["region"] == begun["region"])
    ended &= following["lane"] == begun["lane"]

    rows = np.empty(len(begins), CALL)
    rows["begin_ns"], rows["region"], rows["lane"] = begun["time_ns"], begun["region"], begun["lane"]
    rows["end_ns"] = np.where(ended, following["time_ns"], np.maximum(rank.end_ns, begun["time_ns"]))
    pauses = events[events["edge"] == Edge.PAUSE]
    for lane in np.unique(pauses["lane"]):
        times = np.append(pauses["time_ns"][pauses["lane"] == lane], rank.end_ns)
        cut = ~ended & (rows["lane"] == lane)
        rows["end_ns"][cut] = times[np.minimum(np.searchsorted(times, rows["begin_ns"][cut]), len(times) - 1)]
    by_start, ends = np.argsort(order[begins]), np.where(ended, order.take(begins + 1, mode="clip"), -1)
    return rows[by_start], order[begins][by_start], ends[by_start]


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
