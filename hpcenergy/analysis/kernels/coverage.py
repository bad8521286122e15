"""What was traced on a GPU, and when."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.intervals import NEVER, Intervals, union_of
from hpcenergy.model.recording import GpuTrace, Rank, Rows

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
    track: GpuTrace
    calls: Rows


@dataclass
class Coverage:
    """A GPU's time in five sets of spans that do not overlap, in the curves' seconds."""

    #: Every process on it was being traced, so what is not a kernel is idle time.
    traced: Intervals
    #: Between windows. What ran here is extrapolated.
    gaps: Intervals
    #: Tracing failed, or a rank that is not traced was running. Nothing is assumed of this time.
    untraced: Intervals
    #: Before the first kernel, and after the last.
    outside: Intervals
    #: The job was paused for a replay, here or on another GPU.
    replays: Intervals
    #: For each source, from its first call until it is known to have run no more.
    active: Intervals
    #: The time in which any source had started CUDA and not yet ended.
    lives: Intervals


def sources_on(gpus: list[str], ranks: list[Rank]) -> list[Source]:
    """List the processes that were traced on any of these GPUs."""
    return [
        Source(position, track, calls)
        for position, rank in enumerate(ranks)
        for number, track in enumerate(rank.gpu_traces)
        if track.gpu in gpus and len(calls := rank.gpu_calls[rank.gpu_calls["track"] == number])
    ]


def find_coverage(
    sources: list[Source], held: Intervals, blind: Intervals, pauses: Intervals, origin_ns: int
) -> Coverage:
    """Divide the time for which the job ``held`` a GPU. In the ``blind`` time, untraced ranks used it."""
    active, gaps, lost, replays = [], [], [blind], held.within(pauses)
    calls = [Intervals(one.calls["time_ns"], one.calls["end_ns"]).since(origin_ns) for one in sources]
    for source, own in zip(sources, calls, strict=True):
        life_end = (source.track.life[1] - origin_ns) / 1e9
        windows = Intervals.of(source.track.windows).since(origin_ns)
        active.append((own.begins[0], max(own.ends.max(), _last_unseen(windows, life_end))))
        replays = replays.without(own) if replays else replays
        gaps.append(Intervals.of(active[-1:]).without(_on_the_gpu(windows, own)))
        lost.append(Intervals.of(source.track.lost).since(origin_ns))
    # A process that ran only in the gaps of others has no sample, and the others' would be a wrong one.
    any_gap = NEVER.union(*gaps)
    lost += [
        any_gap.within(span)
        for own, span in zip(calls, active, strict=True)
        if any_gap.contains(own.begins).all()
    ]
    replays = replays.subset(replays.lengths > _WAITING_SECONDS)
    held = held.without(replays)
    untraced = held.within(NEVER.union(*lost))
    known = held.within(union_of(active)).without(untraced)
    outside = held.without(known, untraced)
    lives = union_of(source.track.life for source in sources).since(origin_ns)
    traced, between = known.without(any_gap), known.within(any_gap)
    return Coverage(traced, between, untraced, outside, replays, Intervals.of(active), lives)


def _last_unseen(windows: Intervals, life_end: float) -> float:
    """Return the last moment at which a process may have launched work that no window saw."""
    if windows and life_end - windows.ends[-1] > _END_SECONDS:
        return life_end
    return float(windows.begins[-1]) if len(windows) > 1 else -np.inf


def _on_the_gpu(windows: Intervals, calls: Intervals) -> Intervals:
    """Move windows from the host's time to the GPU's, which runs work some time after its launch."""
    begins, ends = windows.begins + _QUEUE_SECONDS, windows.ends.copy()
    firsts = np.searchsorted(calls.begins, np.append(windows.begins - _SKEW_SECONDS, np.inf))
    for n in np.flatnonzero(firsts[1:] > firsts[:-1]):
        begins[n] = min(begins[n], calls.begins[firsts[n]])
        ends[n] = max(ends[n], calls.ends[firsts[n] : firsts[n + 1]].max())
    begins[:1] = np.minimum(begins[:1], calls.begins[0])  # Nothing ran before the first.
    return Intervals(begins, ends)
