"""Keeping the longest of a rank's calls in a span of time, for a viewer that cannot hold them all."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcenergy.analysis.regions.calls import calls_and_edges
from hpcenergy.model.recording import Ints, Mask, Rank


def _kept(begins_ns: Ints, ends_ns: Ints, span: tuple[int, int], room: int) -> tuple[Mask, int]:
    """Mark the calls that stay, and count those of the span that do not. A call's parents stay if it does."""
    kept = (ends_ns >= span[0]) & (begins_ns <= span[1])
    lengths, inside = ends_ns - begins_ns, int(kept.sum())
    if inside > room:
        limit = np.partition(lengths[kept], inside - room - 1)[inside - room - 1]
        ties = np.flatnonzero(kept & (lengths == limit))
        kept &= lengths > limit
        kept[ties[: room - kept.sum()]] = True
    return kept, inside - int(kept.sum())


def longest_calls(rank: Rank, span: tuple[int, int], room: int) -> tuple[Rank, int]:
    """Keep calls for about ``room`` events of a trace, and count those of the span that had no room."""
    (found, begins, ends), on_gpus = calls_and_edges(rank), rank.gpu_calls
    for_gpus = min(len(on_gpus), max(room // 2, room - 2 * len(found)))
    kept, lost = _kept(found["begin_ns"], found["end_ns"], span, (room - for_gpus) // 2)
    gpu_kept, gpu_lost = _kept(on_gpus["time_ns"], on_gpus["end_ns"], span, room - 2 * int(kept.sum()))
    events = np.delete(rank.events, np.append(begins[~kept], ends[~kept & (ends >= 0)]))
    return replace(rank, events=events, gpu_calls=on_gpus[gpu_kept]), lost + gpu_lost
