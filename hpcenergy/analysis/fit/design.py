"""The design matrix of the fit: its rows, and the ways in which a column's power may vary.

A region is seldom one steady kernel. Were it fitted with one power and nothing else, whatever that
left unexplained would go to its neighbours in a cycle. So a column also gets terms. A term is some
watts more during some pieces of the column's stays, and is of one of two kinds:

    step      from a fixed fraction of every stay to its end. A few of them follow a ramp, or a
              sequence of kernels, that is the same in each call.
    overtime  the time by which a stay is longer than a usual one. The GPU is often idle for it, while
              a message is awaited or a kernel is compiled. One term puts this time at the start of
              the stay, and a second at its end.

Overtime is reckoned twice: beyond the column's shortest ordinary stay, and in a stall, beyond its
median stay. One stall then says nothing about the ordinary stays, even if those differ in length.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import ranges, sums_by
from hpcenergy.analysis.fit.schedule import Schedule, Stays
from hpcenergy.analysis.power.curve import Response, Samples
from hpcenergy.model.recording import ROOT, Floats, Ints, Mask

#: What happens inside a briefer stay, or in less overtime, does not show in the readings.
LEAST_STAY_SECONDS = 0.001
_LEAST_OVERTIME_SECONDS = 0.0001
#: Only so many columns, those with the most time, get steps; and so many get overtime.
_MOST_WITH_STEPS, _MOST_WITH_OVERTIME = 12, 64
#: Steps cut a stay into at most this many equal parts.
_MOST_PARTS = 8
#: The quantiles that give a column's shortest ordinary stay and its median. Each stay counts by its
#: length, but only up to a limit, so that one long stall cannot pass for the usual thing.
_QUANTILES, _MOST_WEIGHT_SECONDS = (0.03, 0.5), 0.02
#: Stays repeat a pattern only if they are alike: the median is less than this many times the shortest.
_ALIKE = 1.7
#: A stall is longer than this many times the median. It is rare: one stay, and this part of them more.
_STALL, _RARE = 3, 0.02


class Pieces(NamedTuple):
    """The stretches of time in which terms apply. Each array has the shape (pieces,)."""

    terms: Ints
    begins: Floats
    ends: Floats


@dataclass
class Terms:
    """The terms of all the columns, numbered first through the steps and then through the overtime."""

    #: Each column's number of steps: (columns,).
    steps: Ints
    #: The shortest ordinary stay and the median, beyond which time is overtime: (2, columns).
    usual_seconds: Floats
    #: A stay has overtime if it is longer than this, which is infinite for no terms: (2, columns).
    limit_seconds: Floats

    @classmethod
    def choose(cls, stays: Stays, seconds: Floats) -> Terms:
        """Choose terms to suit the stays, given each column's ``seconds`` (columns,), or 0 for no terms."""
        size = len(seconds)
        shortest, median = usual = _quantiles(stays, size)
        place = np.where(seconds > 0, np.argsort(np.argsort(-seconds, kind="stable")), np.inf)

        parts = np.clip(2 * median / LEAST_STAY_SECONDS, 1, _MOST_PARTS).astype(int)
        counts = np.bincount(stays.columns, minlength=size)
        repeats = (median < _ALIKE * shortest) & (counts > 2)
        steps = (parts - 1) * (repeats & (place < _MOST_WITH_STEPS))

        limits = np.maximum([shortest + _LEAST_OVERTIME_SECONDS, _STALL * median], LEAST_STAY_SECONDS)
        overruns, stalls = (
            sums_by(stays.columns, stays.lengths > limit[stays.columns], size) for limit in limits
        )
        # Where the two usual stays are the same, the terms for stalls would repeat the others.
        stalled = (
            (stalls > 0) & (stalls <= 1 + _RARE * counts) & (median > shortest + _LEAST_OVERTIME_SECONDS)
        )
        wanted = np.array([overruns > 0, stalled]) & (place < _MOST_WITH_OVERTIME)
        return cls(steps, usual, np.where(wanted, limits, np.inf))

    @property
    def columns(self) -> Ints:
        """The column that each term belongs to: (terms,)."""
        _, with_overtime = np.nonzero(np.isfinite(self.limit_seconds))
        return np.append(np.arange(len(self.steps)).repeat(self.steps), with_overtime.repeat(2))

    @property
    def step_sizes(self) -> Floats:
        """Each step's expected size (steps,), if power wanders at random by one watt over a whole stay."""
        return np.repeat((self.steps + 1.0) ** -0.5, self.steps)

    def pieces(self, stays: Stays) -> Pieces:
        """Find where in these stays each term applies."""
        counts = self.steps[stays.columns]
        cut = stays.subset(np.arange(len(counts)).repeat(counts))
        step = ranges(np.zeros_like(counts), counts)
        step_terms = (np.cumsum(self.steps) - self.steps)[cut.columns] + step
        step_begins = cut.begins + cut.lengths * (step + 1) / (self.steps[cut.columns] + 1)

        which, at_start, overtime = self._overtime(stays)
        long = stays.subset(which)
        return Pieces(
            np.concatenate([step_terms, at_start, at_start + 1]),
            np.concatenate([step_begins, long.begins, long.ends - overtime]),
            np.concatenate([cut.ends, long.begins + overtime, long.ends]),
        )

    def overtime_watts(self, stays: Stays, term_watts: Floats) -> Floats:
        """Return what overtime adds to each stay's mean power (stays,), given ``term_watts`` (terms,)."""
        which, at_start, overtime = self._overtime(stays)
        joules = (term_watts[at_start] + term_watts[at_start + 1]) * overtime
        return sums_by(which, joules / stays.lengths[which], len(stays.lengths))

    def _overtime(self, stays: Stays) -> tuple[Ints, Ints, Floats]:
        """List each case of overtime: its stay, the first of its two terms, and its seconds."""
        found = [np.flatnonzero(stays.lengths > limits[stays.columns]) for limits in self.limit_seconds]
        cells = np.append(stays.columns[found[0]], stays.columns[found[1]] + len(self.steps))
        firsts = self.steps.sum() + 2 * (np.cumsum(np.isfinite(self.limit_seconds)) - 1)
        which = np.concatenate(found)
        return which, firsts[cells], stays.lengths[which] - self.usual_seconds.take(cells)


def _quantiles(stays: Stays, size: int) -> Floats:
    """Return each column's shortest ordinary stay and its median stay (2, size), or 0 if it has none."""
    # One sort orders the stays by column and then by length.
    stride = stays.lengths.max(initial=0) + 1
    keys = np.sort(stays.columns * stride + stays.lengths)
    ordered = keys - np.repeat(np.arange(size) * stride, np.bincount(stays.columns, minlength=size))
    totals = sums_by(stays.columns, np.minimum(stays.lengths, _MOST_WEIGHT_SECONDS), size)
    wanted = totals.cumsum() - np.outer(1 - np.array(_QUANTILES), totals)
    found = np.searchsorted(np.minimum(ordered, _MOST_WEIGHT_SECONDS).cumsum(), wanted)
    return np.where(totals > 0, np.append(ordered, 0)[found], 0)


# The rows of a fit: the readings with the response taken out, and what ran during each.
#
# least_squares.py has the equations that the letters y, X and Z come from.

#: Beyond its delay's error, an edge's effect is taken to be smeared by this many seconds, since no
#: real response has the sharp onset of the model's.
SMEAR = 0.0002
#: The most of the time that may be left out of the fit as slivers.
_SLIVERS = 0.01


class Rows:
    """The rows of some blocks: their readings, and the edges that bear on them.

    ``sizes`` and ``firsts`` (blocks,) give each block's rows, and ``trust`` (rows,) each row's weight.
    ``spans`` (blocks, 2) has the blocks' times, ``near`` the edges in or close to them, and ``stays``
    the stays that reach into them. ``shares`` (columns, blocks) says what runs as each block begins.
    """

    def __init__(self, schedule: Schedule, samples: Samples, blocks: Ints, shares: Floats) -> None:
        rows = ranges(*blocks.T)
        self.sizes = np.diff(blocks)[:, 0]
        self.trust, self._distrusts = np.ones(len(rows)), False
        self.firsts = np.cumsum(self.sizes) - self.sizes
        self._ends, self._lengths = (
            samples.seconds[rows + 1],
            samples.seconds[rows + 1] - samples.seconds[rows],
        )
        self._previous, self._watts = samples.watts[rows], samples.watts[rows + 1]

        reach = 5 * (samples.response.delay_error + SMEAR)
        self.spans = samples.seconds[blocks] - samples.response.delay
        first, after = np.searchsorted(schedule.seconds, self.spans.T + np.array([[-reach], [reach]]))
        near = np.zeros(len(schedule.seconds), bool)
        near[ranges(first, after)] = True
        self.near = schedule.subset(np.flatnonzero(near))
        self.stays = schedule.stays(np.flatnonzero(near | (schedule.lengths > reach))).reaching(self.spans)
        # The other edges only set the shares with which each block begins.
        far_shares = shares - self.near.shares(self.spans[:, 0])
        far_shares[ROOT] += 1
        self._far_steps = np.diff(far_shares, prepend=0)

    def true_watts(self, response: Response) -> Floats:
        """Take the response out of the readings, which gives y (rows,) before it is centred."""
        remembered = response.remembered(self._lengths)
        return (self._watts - remembered * self._previous) / (1 - remembered)

    def design(self, response: Response, *jitters: Floats) -> Floats:
        """Return the design matrix X (columns, rows), before it is centred.

        Each of ``jitters`` (near edges,) moves the edges by so many seconds, and X is then their mean.
        """
        near = self.near
        steps, height = np.zeros((len(near.regions), len(self._ends) + 2)), 1 / near.ranks
        steps[:, self.firsts] = self._far_steps
        moved = [near.seconds + jitter for jitter in jitters] or [near.seconds]
        for seconds in moved:
            row, part = self._place(seconds, response)
            _add_steps(steps, near.after, row, part, height / len(moved))
            _add_steps(steps, near.before, row, part, -height / len(moved))
        return np.cumsum(steps, axis=1, out=steps)[:, :-2]

    def term_design(self, pieces: Pieces, terms: int, response: Response) -> Floats:
        """Return the weight of each term's pieces in each row, as (terms, rows)."""
        steps, height = np.zeros((terms, len(self._ends) + 2)), 1 / self.near.ranks
        _add_steps(steps, pieces.terms, *self._place(pieces.begins, response), height)
        _add_steps(steps, pieces.terms, *self._place(pieces.ends, response), -height)
        return np.cumsum(steps, axis=1, out=steps)[:, :-2]

    def _place(self, seconds: Floats, response: Response) -> tuple[Ints, Floats]:
        """Return the row in which a change at each of ``seconds`` first shows, and its weight there.

        That is the weight of the time that is left of the row. In all later rows it counts fully.
        """
        felt = seconds + response.delay
        row = np.searchsorted(self._ends, felt)
        lengths = self._lengths.take(row, mode="clip")
        since = np.minimum(np.maximum(self._ends.take(row, mode="clip") - felt, 0), lengths)
        return row, (1 - response.remembered(since)) / (1 - response.remembered(lengths))

    def slivers(self, design: Floats, ranks: int) -> Mask:
        """Mark the columns (columns,) that hold next to no time, in stays too brief for the response.

        Such is a loop's exclusive time between its kernels. Fitted, it would soak up any error in the delay,
        as a huge power at every edge, and take that from the kernels.
        """
        shares = design.mean(axis=1)
        stays = np.bincount(self.near.after, minlength=len(design))
        brief = np.where(shares * self._lengths.sum() * ranks < SMEAR * stays, shares, 1)
        order = np.argsort(brief)
        return np.isin(np.arange(len(design)), order[np.cumsum(brief[order]) < _SLIVERS])

    def means(self, values: Floats) -> Floats:
        """Return each block's weighted mean of ``values`` (..., rows), as (..., blocks)."""
        weights = self.trust**2
        weighed = values * weights if self._distrusts else values
        return np.asarray(
            np.add.reduceat(weighed, self.firsts, axis=-1) / np.add.reduceat(weights, self.firsts)
        )

    def centred(self, values: Floats) -> Floats:
        """Subtract each block's mean from ``values`` (..., rows), and weigh each row by its trust."""
        centred = np.repeat(-self.means(values), self.sizes, axis=-1)
        centred += values
        return centred * self.trust if self._distrusts else centred

    def distrust_late_stamps(self, residuals: Floats) -> bool:
        """Lower the trust in readings that were stamped late, and say whether there were enough to do so.

        A busy driver stamps some late. They count less, as far as they fit worse. Going by the stamps, and
        not by each of the ``residuals`` (rows,), leaves a column's unusual calls their full weight.
        """
        period = np.median(self._lengths)
        late = abs(self._lengths - period) > 0.05 * period
        if min(late.sum(), (~late).sum()) < 20:
            return False
        self.trust[late] = np.clip(residuals[~late].std() / max(residuals[late].std(), 1e-9), 0.1, 1)
        self._distrusts = True
        return True


def _add_steps(steps: Floats, lines: Ints, row: Ints, part: Floats, height: float) -> None:
    """Add changes of this ``height`` to ``steps`` (lines, rows + 2), whose running sum is a design matrix.

    Each change is in one of ``lines``. A ``part`` of it comes in its ``row``, and the rest in the next.
    """
    cells, first = row + np.multiply(lines, steps.shape[1], dtype=np.intp), part * height
    np.add.at(steps.ravel(), cells, first)
    np.add.at(steps.ravel()[1:], cells, height - first)
