"""A rank's events paired into calls.

While a lane is paused its calls are only in the totals. Here a call lasts only as far as it is known: one
that began in a pause is left out, and one whose end fell in a pause is cut at that pause. ``slices``
follows the same rule, and then adds the ancestors that trace viewers need.
"""

from __future__ import annotations

import numpy as np

from hpcenergy.model.recording import Edge, Ints, Rank, Rows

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
