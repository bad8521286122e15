"""What a log's time stamps show: changes of the clock, and how many GPUs take turns in its rows."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import NamedTuple

import numpy as np

from hpcenergy.model.recording import Floats, Ints, Trace
from hpcenergy.store.importers.log_lines import MOST_GPUS

_MS, _HOUR_NS = 10**6, 3600 * 10**9


def _wall(time_ns: int) -> datetime:
    return datetime.fromtimestamp(time_ns // 10**9, timezone.utc).replace(tzinfo=None)


def _summer_time_step(before_ns: int, after_ns: int) -> int:
    """Return by how much a wall clock was put forward between two readings.

    The logger's zone is unknown. But all zones change by one hour, on the hour, in a weekend's night in
    spring or autumn.
    """
    step_ns = _HOUR_NS if after_ns > before_ns else -_HOUR_NS
    hour_ns = (before_ns // _HOUR_NS + 1) * _HOUR_NS
    when = _wall(hour_ns)
    is_season = when.month in (3, 4, 9, 10, 11) and when.weekday() >= 4 and when.hour <= 4
    return step_ns if is_season and hour_ns <= after_ns - step_ns <= before_ns + _HOUR_NS // 4 else 0


class WallClock:
    """Turns a wall clock's times into times since 1970. The first is taken to be in this machine's zone."""

    def __init__(self, first_ns: int) -> None:
        self._last_ns = first_ns
        self._ahead_ns = (first_ns // 10**9 - int(_wall(first_ns).timestamp())) * 10**9

    def since_1970(self, wall_ns: Ints) -> Ints:
        """Convert the next times, which come in the order in which they were written."""
        before_ns, steps = np.append(self._last_ns, wall_ns[:-1]), np.zeros(len(wall_ns), np.int64)
        for at in np.flatnonzero(abs(wall_ns - before_ns) > _HOUR_NS // 2):
            steps[at] = _summer_time_step(int(before_ns[at]), int(wall_ns[at]))
        ahead_ns = self._ahead_ns + np.cumsum(steps)
        self._last_ns, self._ahead_ns = int(wall_ns[-1]), int(ahead_ns[-1])
        return np.asarray(wall_ns - ahead_ns)


class Queries(NamedTuple):
    """Each query gives a burst of rows, one for each GPU."""

    gpus: int
    #: A longer time between two rows ends a burst.
    pause_ns: float

    def sizes(self, time_ns: Ints) -> Ints:
        firsts = np.flatnonzero(np.append(True, np.diff(time_ns) > self.pause_ns))
        return np.diff(firsts, append=len(time_ns))

    def places(self, time_ns: Ints) -> Ints:
        """Number each row's GPU. A burst that lacks a row cannot be numbered, and gets -1."""
        sizes = self.sizes(time_ns)
        places = np.arange(len(time_ns)) - (np.cumsum(sizes) - sizes).repeat(sizes)
        return np.where((sizes % self.gpus == 0).repeat(sizes), places % self.gpus, -1)


ONE_GPU = Queries(1, np.inf)
#: Enough rows to see a pattern in.
_SAMPLE = 4096
#: The rows of one query are usually less than the first apart, and never more than the second.
_QUICK_NS, _SLOW_NS = 50 * _MS, 250 * _MS
#: A pause that is this many times the rows' spacing, and comes regularly, is no stall.
_CLEAR_PAUSE = 10
#: One GPU that is asked more often than this repeats some of its readings.
_UPDATE_NS = 18 * _MS


def _change(watts: Floats, rows: int) -> float:
    """Return the usual change of power over so many rows."""
    changes = abs(watts[rows:] - watts[:-rows])
    return float(np.median(changes[~np.isnan(changes)])) if np.isfinite(changes).any() else np.nan


def _take_turns(watts: Floats, count: int) -> bool:
    """Tell whether the powers are those of so many GPUs in turn, each near its own last one."""
    return _change(watts, 1) > max(4 * _change(watts, count), 1.0)


def _counts(rows: int) -> range:
    return range(2, min(MOST_GPUS, rows // 2) + 1)


class _Bursts(NamedTuple):
    queries: Queries
    #: The usual time between two rows of one burst, and between two bursts.
    within_ns: float
    between_ns: float

    @property
    def are_clear(self) -> bool:
        return self.within_ns <= min(_SLOW_NS, self.between_ns / _CLEAR_PAUSE)


def _bursts(time_ns: Ints) -> _Bursts | None:
    """Find whether most rows come in bursts of one size."""
    gaps = np.diff(time_ns)
    for count in _counts(len(time_ns)):
        between_ns = float(np.quantile(gaps, 1 - 0.5 / count))
        queries = Queries(count, between_ns / 2)
        if np.mean(queries.sizes(time_ns) == count) > 0.6:
            return _Bursts(queries, float(np.median(gaps[gaps <= queries.pause_ns])), between_ns)
    return None


def spacing_ns(time_ns: Ints) -> float:
    """Return the usual time between one GPU's readings. Those of several loggers at once count as one."""
    gaps, bursts = np.diff(time_ns), _bursts(time_ns[:_SAMPLE])
    if bursts and bursts.are_clear:
        return bursts.between_ns
    return float(np.quantile(gaps[gaps > 0], 0.5, method="lower"))


def find_queries(trace: Trace) -> Queries | None:
    """Tell how many GPUs take turns in rows that name none. Return None if that cannot be told."""
    time_ns, watts = trace.time_ns[:_SAMPLE], trace.values[:_SAMPLE]
    if bursts := _bursts(time_ns):
        queries, within_ns, _ = bursts
        # Rows that only repeat one another are of one GPU.
        if within_ns == 0 and not np.diff(watts)[np.diff(time_ns) == 0].any():
            return ONE_GPU
        if _take_turns(watts, queries.gpus) or bursts.are_clear:
            return queries
        # One GPU's power changes less from row to row than from burst to burst, if it changes at all.
        near, far = _change(watts, 1), _change(watts, queries.gpus)
        if within_ns > _SLOW_NS or near < far / 2 or (near == far == 0 and within_ns > _QUICK_NS / 6):
            return ONE_GPU
        return queries if within_ns < _QUICK_NS else None
    if len(time_ns) < 4:
        return ONE_GPU
    short, usual, long = np.quantile(np.diff(trace.time_ns), [0.2, 0.5, 0.85])
    has_bursts = short < min(_QUICK_NS, long / _CLEAR_PAUSE)
    has_no_pause = usual < _QUICK_NS and any(_take_turns(watts, count) for count in _counts(len(watts)))
    is_too_fresh = usual < _UPDATE_NS and np.mean(np.diff(watts) == 0) < 0.1 and _change(watts, 1) > 1.0
    return None if has_bursts or has_no_pause or is_too_fresh else ONE_GPU


def _spread(values: Ints) -> float:
    return float(np.diff(np.quantile(values, [0.25, 0.75]))[0])


def has_several_loggers(trace: Trace, has_several_headers: bool) -> bool:
    """Tell whether readings that claim to be of one GPU come from several loggers in turn.

    Close bursts prove it. So do any two of: several headers, an uneven beat, and powers that take turns.
    """
    middle = slice(max(len(trace.time_ns) - _SAMPLE, 0) // 2, None)
    time_ns, watts = trace.time_ns[middle][:_SAMPLE], trace.values[middle][:_SAMPLE]
    counts = _counts(len(time_ns) // 2)
    if not counts:
        return False
    gaps, bursts = np.diff(time_ns), _bursts(time_ns)
    # Stamps in whole seconds make bursts of any quicker logger's rows.
    is_fine = bool((time_ns % 10**9).any())
    if bursts and is_fine and bursts.are_clear:
        return True
    uneven = _spread(gaps) if is_fine and _spread(gaps) > max(np.median(gaps) / 20, 2 * _MS) else 0
    has_beat = any(_spread(time_ns[count:] - time_ns[:-count]) < uneven / 4 for count in counts)
    return has_several_headers + has_beat + any(_take_turns(watts, count) for count in counts) >= 2
