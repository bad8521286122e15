"""What was traced on a GPU, and when."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.intervals import common, lie_in, union, without
from hpcenergy.model.recording import Floats, GpuTrack, Rank, Rows

#: A queue of work from before a window has surely ended so long after it opens.
_QUEUE_SECONDS = 1.0
#: CUPTI's clock may differ from ours by this much.
_SKEW_SECONDS = 0.001
#: A window that closes so soon before its process's end was closed by that end.
_END_SECONDS = 0.01
#: A GPU that stands idle for so long in a pause is waiting for it to end.
_WAITING_SECONDS = 0.005


class Source(NamedTuple):
    """One process's work on the GPU."""

    #: The rank's position in ``Node.ranks``.
    position: int
    track: GpuTrack
    calls: Rows


@dataclass
class Coverage:
    """A GPU's time in five sets of spans that do not overlap, in the curves' seconds."""

    #: Every process on it was being traced, so what is not a kernel is idle time.
    traced: Floats
    #: Between windows. What ran here is extrapolated.
    gaps: Floats
    #: Tracing failed, or a rank that is not traced was running. Nothing is assumed of this time.
    untraced: Floats
    #: Before the first kernel, and after the last.
    outside: Floats
    #: The job was paused for a replay, here or on another GPU.
    replays: Floats
    #: For each source, from its first call until it is known to have run no more: (sources, 2).
    active: Floats


def sources_on(gpus: list[str], ranks: list[Rank]) -> list[Source]:
    """List the processes that were traced on any of these GPUs."""
    return [
        Source(position, track, calls)
        for position, rank in enumerate(ranks)
        for number, track in enumerate(rank.gpu_tracks)
        if track.gpu in gpus and len(calls := rank.gpu_calls[rank.gpu_calls["track"] == number])
    ]


def find_coverage(
    sources: list[Source], held: Floats, blind: Floats, pauses: Floats, origin_ns: int
) -> Coverage:
    """Divide the spans for which the job ``held`` a GPU. In the ``blind`` ones, untraced ranks used it."""
    active, gaps, lost, replays = [], [], [blind], common(held, pauses)
    for source in sources:
        life_end = (source.track.life[1] - origin_ns) / 1e9
        begins, ends = ((source.calls[name] - origin_ns) / 1e9 for name in ("time_ns", "end_ns"))
        windows = (np.array(source.track.windows, np.int64).reshape(-1, 2) - origin_ns) / 1e9
        active.append(np.array([[begins[0], max(ends.max(), _last_unseen(windows, life_end))]]))
        replays = without(replays, np.c_[begins, ends]) if len(replays) else replays
        gaps.append(without(active[-1], _on_the_gpu(windows, begins, ends)))
        lost.append((np.array(source.track.lost, np.int64).reshape(-1, 2) - origin_ns) / 1e9)
    # A process that ran only in the gaps of others has no sample, and the others' would be a wrong one.
    any_gap = union(*gaps)
    for source, span in zip(sources, active, strict=True):
        if lie_in((source.calls["time_ns"] - origin_ns) / 1e9, any_gap).all():
            lost.append(common(span, any_gap))
    replays = replays[np.diff(replays)[:, 0] > _WAITING_SECONDS]
    held = without(held, replays)
    untraced = common(held, union(*lost))
    known = without(common(held, union(*active)), untraced)
    outside = without(held, known, untraced)
    return Coverage(
        without(known, any_gap), common(known, any_gap), untraced, outside, replays, np.vstack(active)
    )


def _last_unseen(windows: Floats, life_end: float) -> float:
    """Return the last moment at which a process may have launched work that no window saw."""
    if len(windows) and life_end - windows[-1, 1] > _END_SECONDS:
        return life_end
    return float(windows[-1, 0]) if len(windows) > 1 else -np.inf


def _on_the_gpu(windows: Floats, begins: Floats, ends: Floats) -> Floats:
    """Move windows from the host's time to the GPU's, which runs work some time after its launch."""
    windows = windows.copy()
    firsts = np.searchsorted(begins, np.append(windows[:, 0] - _SKEW_SECONDS, np.inf))
    for window, first, after in zip(windows, firsts[:-1], firsts[1:], strict=True):
        window[0] += _QUEUE_SECONDS
        if after > first:
            window[:] = min(window[0], begins[first]), max(window[1], ends[first:after].max())
    if len(windows):
        # Nothing ran before the first.
        windows[0, 0] = min(windows[0, 0], begins[0])
    return windows
