"""Each kernel's energy per call in several groups of runs.

A call is what compares: runs that --replay-exit ended make different numbers of them. One run of each version
is enough for a verdict, as its figure already rests on many calls and has its own range.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpcenergy.analysis.comparison import statistics
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.comparison.statistics import MIN_RUNS, Repeats
from hpcenergy.analysis.figures import joint_marks
from hpcenergy.model.results.comparison import KernelMedians
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import KernelEntry


def _repeats(figures: Sequence[Figure | None]) -> Repeats | None:
    known = [one for one in figures if one and one["value"] > 0]
    if not known:
        return None
    values, *bounds = np.array([(one["value"], one["low"], one["high"]) for one in known]).T
    return Repeats(values, np.median(bounds / values, axis=1), marks=joint_marks(known))


def kernel_medians(groups: Sequence[Sequence[RunSummary]]) -> list[list[KernelMedians]]:
    """List the same kernels for each group, ranked by the most energy that they took in any run."""
    found: dict[str, list[list[KernelEntry]]] = {}
    entries = [
        (n, entry) for n, runs in enumerate(groups) for run in runs for entry in run.summary["kernels"]
    ]
    for number, entry in sorted(entries, key=lambda pair: -(pair[1]["share"] or 0)):
        if entry["calls"]:
            found.setdefault(entry["name"], [[] for _ in groups])[number].append(entry)

    tables: list[list[KernelMedians]] = [[] for _ in groups]
    for name, by_group in found.items():
        per_call = [_repeats([entry["joules_per_call"] for entry in own]) for own in by_group]
        for number, (own, runs) in enumerate(zip(by_group, per_call, strict=True)):
            tables[number].append(
                KernelMedians(
                    name=name,
                    runs=len(own),
                    calls=float(np.median([entry["calls"] or 0 for entry in own])) if own else None,
                    joules_per_call=statistics.with_quartiles(runs),
                    change=statistics.change(runs, per_call[0], MIN_RUNS) if number else None,
                )
            )
    return tables
