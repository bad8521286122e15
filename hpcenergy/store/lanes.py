"""Which of a rank's processes had each lane when."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hpcenergy.model.recording import TOTAL, Ints

#: A row of totals that still says whose it is.
LANE_TOTAL = np.dtype([*TOTAL.descr, ("lane", "<u2")])


class Claim(NamedTuple):
    """A process takes a lane, and keeps it up to the next claim."""

    time_ns: int
    pid: int
    lane: int
    #: Its rank and device variables, as lines of NAME=VALUE.
    identity: str
    is_main_thread: bool


def claims_at(claims: list[Claim], lanes: Ints, times_ns: Ints) -> Ints:
    """Return the position of the claim that holds for each lane and time, or -1. They are in time order."""
    found, of_claims = np.full(len(lanes), -1), np.array([(one.lane, one.time_ns) for one in claims])
    for lane in np.unique(lanes) if claims else ():
        own, rows = np.flatnonzero(of_claims[:, 0] == lane), np.flatnonzero(lanes == lane)
        found[rows] = np.append(-1, own)[np.searchsorted(of_claims[own, 1], times_ns[rows], "right")]
    return found
