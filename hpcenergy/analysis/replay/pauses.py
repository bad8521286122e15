"""Taking the pauses for replays out of the regions that stood waiting in them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcenergy.analysis.arrays import running_sum
from hpcenergy.analysis.regions.tree import TreeIndex
from hpcenergy.analysis.spans import Spans
from hpcenergy.model.recording import ROOT, Edge, Ints, Rank, Rows


def without_pauses(rank: Rank, pauses: Spans, tree: TreeIndex) -> Rank:
    """Return the rank as if it had left all regions for each pause, from its last event in that pause on."""
    if not len(rank.events):
        return rank
    spans = np.array(pauses, np.int64).clip(rank.begin_ns, rank.end_ns)
    lanes = [rank.events[rank.events["lane"] == lane] for lane in np.unique(rank.events["lane"])]
    events = np.concatenate([_cut_lane(lane, spans, rank.end_ns, tree) for lane in lanes])
    return replace(rank, events=events, totals=_cut_totals(rank, spans))


def _cut_lane(events: Rows, spans: Ints, end_ns: int, tree: TreeIndex) -> Rows:
    lasts = np.searchsorted(events["time_ns"], spans[:, 1], "right") - 1
    before = events[lasts]
    is_leaving = np.isin(before["edge"], [Edge.END, Edge.FORCED_END])
    regions = np.where(is_leaving, tree.parents[before["region"]], before["region"])
    is_cut = (lasts >= 0) & (regions != ROOT) & (before["edge"] != Edge.PAUSE)

    pairs = before[:, None].repeat(2, axis=1)
    pairs["edge"] = Edge.RESUME
    pairs["time_ns"] = np.c_[np.maximum(spans[:, 0], before["time_ns"]), spans[:, 1]]
    # What was open when we ended the job stays closed.
    pairs["region"] = np.c_[np.zeros_like(regions), regions * (spans[:, 1] < end_ns)]
    return np.insert(events, (lasts[is_cut] + 1).repeat(2), pairs[is_cut].ravel())


def _cut_totals(rank: Rank, spans: Ints) -> Rows:
    """Shorten the times in each bin by the part of it that was paused."""
    totals = rank.totals.copy()
    ends_ns, bins = np.unique(totals["time_ns"], return_inverse=True)
    bounds, edges = np.append(0, ends_ns - rank.begin_ns), (spans - rank.begin_ns).ravel()
    paused = np.interp(bounds, edges, running_sum(np.diff(edges) * (1.0 - np.arange(len(edges) - 1) % 2)))
    totals["own_ns"] = totals["own_ns"] * (1 - np.diff(paused) / np.maximum(np.diff(bounds), 1))[bins]
    return totals
