"""What the exports of calls share: their names, and when GPU calls were traced."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from hpcenergy.analysis.intervals import union_of
from hpcenergy.analysis.names import kernel_name, short_name
from hpcenergy.model.recording import GPU_COPY_KIND, GpuTrace, Rank, RegionTree
from hpcenergy.render.text.cells import shorten


def numbered(names: Iterable[str]) -> list[int]:
    """Count, for each name, how many equal ones came before it."""
    seen: Counter[str] = Counter()
    numbers = []
    for name in names:
        numbers.append(seen[name])
        seen[name] += 1
    return numbers


#: A C++ kernel's name can have thousands of characters, which is too many to repeat for each call.
_LONGEST_NAME = 100
#: A process that exits closes its last window, and marks its end within this time.
_EXIT_NS = 10_000_000

TRACED, UNTRACED, LOST = "traced", "untraced", "lost"
STATE_NAMES = {TRACED: "traced", UNTRACED: "not traced", LOST: "trace lost"}


class CallName(NamedTuple):
    #: No other kernel of the job has the same.
    short: str
    full: str
    #: "kernel" or "copy".
    kind: str


class CallNames:
    """Names a job's GPU calls. ``of`` takes a call's region and name."""

    def __init__(self, regions: RegionTree) -> None:
        self._regions = regions
        self._short: dict[str, str] = {}
        self._taken: set[str] = set()
        self._numbers: Counter[str] = Counter()
        self.of = functools.cache(self._of)

    def _of(self, region: int, name: int) -> CallName:
        full = kernel_name(self._regions, region, name)
        if full not in self._short:
            short = stem = full if len(full) <= _LONGEST_NAME else shorten(short_name(full), _LONGEST_NAME)
            while short in self._taken:
                self._numbers[stem] += 1
                short = f"{stem} #{self._numbers[stem] + 1}"
            self._short[full] = short
            self._taken.add(short)
        return CallName(
            self._short[full], full, "copy" if self._regions.kinds[name] == GPU_COPY_KIND else "kernel"
        )


def trace_states(trace: GpuTrace) -> list[tuple[str, int, int]]:
    """Divide a trace's life into intervals, each with its state, begin and end. A loss overrides a window."""
    life = trace.life
    if trace.windows and 0 < life[1] - trace.windows[-1][1] < _EXIT_NS:
        life = life[0], trace.windows[-1][1]
    lost, traced = union_of(trace.lost), union_of(trace.windows)
    times = {LOST: lost, TRACED: traced.without(lost), UNTRACED: union_of([life]).without(traced, lost)}
    states = [(state, begin, end) for state, own in times.items() for begin, end in own if end > begin]
    return sorted(states, key=lambda one: one[1])


class TracedTime:
    """Sums how long ranks were traced, to tell the user if calls are missing."""

    def __init__(self) -> None:
        self._ns: Counter[str] = Counter()

    def add(self, rank: Rank) -> None:
        for trace in rank.gpu_traces:
            for state, begin_ns, end_ns in trace_states(trace):
                self._ns[state] += end_ns - begin_ns

    def notes(self, where: str) -> list[str]:
        """Say for how much of the time calls are missing, if any. ``where`` says what marks that time."""
        if not (missing_ns := self._ns[UNTRACED] + self._ns[LOST]):
            return []
        percent = 100 * missing_ns / self._ns.total()
        share = "under 1%" if percent < 1 else "over 99%" if percent > 99 else f"{percent:.0f}%"
        return [f"GPU calls were not traced for {share} of the time; {where}"]
