"""Which replay stands for each of a program's calls, and what that call then draws."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.replay.powers import KernelPower
from hpcenergy.model.recording import Floats, Ints, Mask

#: A call is of a replay's kind if its grid and its time are within these parts, and so many seconds.
#: launch/hook/replay/plan.c cuts the kinds, a little more finely in time.
_GRID_PART, _TIME_PART, _TIME_SECONDS = 0.12, 0.18, 1e-6


class CallPowers(NamedTuple):
    """Each array has the shape (calls,), and is 0 where no replay stands for the call."""

    is_known: Mask
    is_capped: Mask
    repeat_seconds: Floats
    watts: Floats
    down_watts: Floats
    up_watts: Floats


def match_calls(
    powers: list[KernelPower],
    idle_watts: float,
    names: Ints,
    blocks: Ints,
    seconds: Floats,
    is_interrupted: Mask,
) -> CallPowers:
    """Give calls the powers of their kinds.

    The ``seconds`` of a call that another process has interrupted hold the switches between the two, so it
    goes by its grid, and has the nearest kind's power as it is.
    """
    chosen, nearest = np.full(len(names), len(powers)), np.full(len(names), np.inf)
    order = np.argsort(names, kind="stable")
    for number, power in enumerate(powers):
        first, after = np.searchsorted(names, [power.name, power.name + 1], sorter=order)
        own, loop_seconds = order[first:after], power.replay.call_ns / 1e9
        apart = np.abs(seconds[own] - loop_seconds)
        fits = np.abs(blocks[own] - power.replay.blocks) <= _GRID_PART * power.replay.blocks
        fits &= (apart <= _TIME_PART * loop_seconds + _TIME_SECONDS) | is_interrupted[own]
        fits &= apart < nearest[own]
        chosen[own[fits]], nearest[own[fits]] = number, apart[fits]

    table = [(one.repeat_seconds, one.watts, one.down_watts, one.up_watts, one.is_capped) for one in powers]
    repeat_seconds, watts, down, up, is_capped = np.array([*table, (0,) * 5], float)[chosen].T
    is_known = chosen < len(powers)
    # A call that takes another time than a repeat may draw the same power, or the same energy.
    ratio = np.minimum(repeat_seconds / np.maximum(seconds, 1e-9), 1 + 2 * _TIME_PART)
    change = (watts - idle_watts) * (np.sqrt(ratio) - 1) * (is_known & ~is_interrupted)
    return CallPowers(
        is_known, is_capped > 0, repeat_seconds, watts + change, np.hypot(down, change), np.hypot(up, change)
    )
