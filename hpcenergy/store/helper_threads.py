"""Putting a helper thread's ranges inside the region in which its main thread waits for them.

The main thread is taken to wait if it has no event for the whole of such a range, as during PyTorch's
backward pass. A thread whose region has a name that the main thread uses too is its peer, and is left alone.
"""

from __future__ import annotations

import numpy as np

from hpcenergy.model.recording import ROOT, Edge, Ints, Rank, RegionTree, Rows
from hpcenergy.store.lanes import Claim, claims_at


def has_threads(claims: list[Claim]) -> bool:
    return len({one.lane for one in claims}) > 1


def nest_helper_threads(rank: Rank, claims: list[Claim], regions: RegionTree) -> bool:
    """Change a rank's events, and the regions of the kernels that those ranges launched. False if none is."""
    events = rank.events
    claimed = claims_at(claims, events["lane"], events["time_ns"])
    pids = np.array([*(one.pid for one in claims), 0])[claimed]
    is_main = np.array([*(one.is_main_thread for one in claims), False])[claimed]
    waited_in, lasts = np.zeros(len(events), np.intp), []
    for pid in np.intersect1d(pids[is_main], pids[~is_main]):
        main, helping = events[(pids == pid) & is_main], (pids == pid) & ~is_main
        for lane in np.unique(events["lane"][helping]):
            rows = np.flatnonzero(helping & (events["lane"] == lane))
            firsts, ends, parents = _awaited(events[rows], main, regions)
            steps = np.zeros(len(rows) + 1, np.intp)
            steps[firsts] += parents
            steps[ends + 1] -= parents
            waited_in[rows] = np.cumsum(steps)[:-1]
            lasts += rows[ends].tolist()
    if lasts:
        _move(rank, waited_in, regions)
        # An end leads to the region's parent, and this lane was never in that.
        leaving = events[lasts]
        leaving["region"], leaving["edge"] = ROOT, Edge.RESUME
        rank.events = np.insert(events, np.array(lasts) + 1, leaving)
    return bool(lasts)


def _awaited(lane: Rows, main: Rows, regions: RegionTree) -> tuple[Ints, Ints, Ints]:
    """Return the first and last row of each outermost call that ``main`` waits for, and its region then."""
    parents, is_region = np.array(regions.parents), np.array(regions.kinds) == "region"
    outermost = np.flatnonzero((parents[lane["region"]] == ROOT) | (lane["edge"] == Edge.RESUME))
    firsts, ends = outermost[:-1], outermost[1:]
    after, until = (
        np.searchsorted(main["time_ns"], lane["time_ns"][rows], "right") for rows in (firsts, ends)
    )
    before = main[after - 1]
    is_leaving = np.isin(before["edge"], [Edge.END, Edge.FORCED_END])
    current = np.where(is_leaving, parents[before["region"]], before["region"])
    own_names = {regions.names[region] for region in np.unique(main["region"])}
    is_helpers = is_region & np.array([name not in own_names for name in regions.names])
    chosen = (lane["edge"][firsts] == Edge.BEGIN) & (lane["edge"][ends] == Edge.END)
    chosen &= is_helpers[lane["region"][firsts]] & (after == until) & (after > 0) & is_region[current]
    return firsts[chosen], ends[chosen], current[chosen]


def _move(rank: Rank, waited_in: Ints, regions: RegionTree) -> None:
    def under(parent: int, region: int) -> int:
        if region == ROOT:
            return parent
        return regions.add(
            under(parent, regions.parents[region]), regions.names[region], regions.kinds[region]
        )

    events, calls, moved = rank.events, rank.gpu_calls, np.flatnonzero(waited_in)
    old, launchers = events["region"].copy(), calls["region"].copy()
    pairs, which = np.unique(waited_in[moved] << 32 | old[moved], return_inverse=True)
    events["region"][moved] = np.array([under(pair >> 32, pair % 2**32) for pair in pairs.tolist()])[which]
    for region in np.intersect1d(old[moved], np.append(launchers, rank.declared["region"])):
        begins = np.sort(events[(old == region) & (events["edge"] == Edge.BEGIN)], order="time_ns")
        # A kernel goes with the last call of its region that began before it ran.
        latest = np.searchsorted(begins["time_ns"], calls["time_ns"][launchers == region], "right") - 1
        calls["region"][launchers == region] = begins["region"][latest.clip(0)]
        rank.declared["region"][rank.declared["region"] == region] = begins["region"][-1]
