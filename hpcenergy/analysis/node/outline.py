"""A long node with just the rows that say who used it when, and what its GPUs were mostly doing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcenergy.analysis.power.integrate import POWER_QUANTITIES
from hpcenergy.model import roles
from hpcenergy.model.column import Column, joined
from hpcenergy.model.recording import Ints, Node, Rank, Trace
from hpcenergy.model.stored import READING, StoredNode, StoredRank, trace_of

MOST_READINGS = 20_000
#: Only the stretches have these.
_OF_ENERGY = {*POWER_QUANTITIES, "energy", "load"}
#: A reading of these is what was counted since the one before.
_SUMS = {"pcie_tx", "pcie_rx"}


def outline(node: StoredNode) -> Node:
    begins_ns = np.array([one.rank.begin_ns for one in node.ranks], np.int64)
    sensors = [
        replace(
            one.record,
            traces={
                quantity: _thinned(readings, begins_ns, quantity in _SUMS)
                for quantity, readings in one.traces.items()
                if quantity not in _OF_ENERGY
            },
        )
        for one in node.sensors
    ]
    return replace(node.node, ranks=list(map(_rank, node.ranks)), sensors=sensors)


def _rank(one: StoredRank) -> Rank:
    """Keep the first of each kind of row. Only a rank that stands back while others work needs them all."""
    if roles.is_script(one.rank) or roles.is_parent(one.rank):
        return one.whole()
    return replace(
        one.rank, events=one.events.head(), totals=one.totals.head(), gpu_calls=one.gpu_calls.head()
    )


def _thinned(readings: Column, begins_ns: Ints, is_sum: bool) -> Trace:
    """Keep evenly spaced readings, and those after each rank's start that show whether it used the GPU."""
    step, pieces = max(len(readings) // MOST_READINGS, 1), []
    for rows in readings.pieces():
        kept = [np.arange(len(rows) - 1, -1, -step)]
        for marked, count in ((np.isfinite(rows["value"]), 2), (rows["value"] > 0, 1)):
            places = np.flatnonzero(marked)
            firsts = np.searchsorted(rows["time_ns"][places], begins_ns, "right")
            chosen = (firsts[:, None] + np.arange(count)).ravel()
            kept.append(places[chosen[chosen < len(places)]])
        places = np.unique(np.concatenate(kept))
        pieces.append(rows[places])
        if is_sum:
            pieces[-1]["value"] = np.diff(np.nancumsum(rows["value"])[places], prepend=0)
    return trace_of(joined(pieces, READING))
