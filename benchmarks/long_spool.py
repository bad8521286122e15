"""One busy node's spool, as its sampler would have written it: python benchmarks/long_spool.py FOLDER SECONDS

It has 128 ranks on 4 GPUs. Each goes through 200 regions, 1,000 calls a second, with the default budget.
With a third word, totals are kept for every second, as the first release did.
"""

import sys

import numpy as np
from synthetic_spool import QUANTITIES, START_NS, named, node_records, rows, sensors

from hpcenergy.model.options import DEFAULT_MAX_EVENTS
from hpcenergy.model.recording import Edge, Fencing
from hpcenergy.sampler.ranks import is_due
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.store.spool.format import MAGIC, SUFFIX, VERSION, Frame
from hpcenergy.store.spool.writer import frame_bytes, record_bytes

RANKS, GPUS, REGIONS, CALLS = 128, 4, 200, 1000
_AT_ONCE = 600


def _on_timeline(seconds):
    """The seconds in which the ranks have events, as launch/drain.c releases the budget."""
    first = DEFAULT_MAX_EVENTS // 2 // (2 * CALLS)
    found, left, age = set(range(first)), first, 1
    while age < seconds:
        age *= 1.25
        if age > max(found):
            found.update(range(int(age), int(age) + max(left // 24, 1)))
            left -= max(left // 24, 1)
    return found


def _calls(rng):
    """One second's events, in which each region has an equal share."""
    edges = np.linspace(0, 10**9 - 1, CALLS + 1).astype(np.int64)
    edges[1:-1] += rng.integers(-(10**5), 10**5, CALLS - 1)
    paths = (2 + rng.permutation(CALLS) % REGIONS).repeat(2)
    return rows(
        Frame.EVENTS,
        time_ns=edges.repeat(2)[1:-1],
        path=paths,
        edge=[Edge.BEGIN, Edge.END] * CALLS,
        fencing=Fencing.FENCED,
    )


def _for_each_rank(frame, template):
    for rank in range(RANKS):
        template["rank"] = rank
        yield frame_bytes(frame, template.tobytes())


def _readings(rng, seconds):
    """Each second's frame."""
    for first in range(0, seconds, _AT_ONCE):
        after = min(first + _AT_ONCE, seconds)
        every = np.concatenate(
            [
                rows(
                    Frame.READINGS,
                    time_ns=times,
                    value=values,
                    series=n * len(QUANTITIES) + QUANTITIES.index(name),
                )
                for n, (_, series) in enumerate(sensors(rng, GPUS, after, first))
                for name, (times, values) in series.items()
            ]
        )
        every = every[np.argsort(every["time_ns"], kind="stable")]
        ticks = START_NS + np.arange(first + 1, after) * 10**9
        for piece in np.split(every, np.searchsorted(every["time_ns"], ticks)):
            yield frame_bytes(Frame.READINGS, piece.tobytes())


def _frames(seconds, every_second):
    rng, timeline = np.random.default_rng(1), _on_timeline(seconds)
    paused, appended_ns, state = 0, 0, rows(Frame.TOTALS, path=[0, *range(2, 2 + REGIONS)])
    for tick, readings in enumerate(_readings(rng, seconds)):
        yield readings
        begin_ns, now_ns, is_last = (
            START_NS + tick * 10**9,
            START_NS + (tick + 1) * 10**9,
            tick == seconds - 1,
        )
        events = [_calls(rng)] if tick in timeline else []
        if (tick in timeline) != (tick - 1 in timeline):
            edge = Edge.BEGIN if not tick else Edge.RESUME if events else Edge.PAUSE
            events.insert(0, rows(Frame.EVENTS, path=[1], edge=edge))
        if events:
            (events := np.concatenate(events))["time_ns"] += begin_ns
            yield from _for_each_rank(Frame.EVENTS, events)
        paused += tick not in timeline
        if paused and (every_second or is_last or is_due(appended_ns, now_ns - START_NS, state.nbytes)):
            state["time_ns"], state["own_ns"][1:] = now_ns, paused * 10**9 // REGIONS
            state["calls"][1:] = state["fenced_calls"][1:] = paused * CALLS // REGIONS
            appended_ns = now_ns - START_NS
            yield from _for_each_rank(Frame.TOTALS, state)
        if is_last:
            status = rows(
                Frame.STATUS, begin_ns=[START_NS], end_ns=now_ns, exited=True, over_budget=paused > 0
            )
            yield from _for_each_rank(Frame.STATUS, status)
        yield frame_bytes(Frame.CLOCK, rows(Frame.CLOCK, time_ns=now_ns).tobytes())


def write(path, seconds, every_second=False):
    """Returns the spool's size in bytes, and that of one rank's totals."""
    SpoolFolder(path).create({"command": ["synthetic"], "launcher": "srun", "exit_code": 0})
    records = named(node_records(RANKS, GPUS, REGIONS), 0, RANKS)
    totals = 0
    with open(f"{path}/node0.1.1{SUFFIX}", "wb") as file:
        file.write(MAGIC + bytes([VERSION]) + b"".join(map(record_bytes, records)))
        for frame in _frames(seconds, every_second):
            totals += file.write(frame) * (frame[8] == Frame.TOTALS)
        file.write(frame_bytes(Frame.END))
        return file.tell(), totals // RANKS


if __name__ == "__main__":
    print(*write(sys.argv[1], int(sys.argv[2]), bool(sys.argv[3:])))
