"""The rows of a fit: the readings with the response taken out, and what ran during each.

fit.py has the equations that the letters y, X and Z come from.
"""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis.arrays import ranges
from hpcenergy.analysis.power.response import Response, Samples
from hpcenergy.analysis.regions.short.schedule import Schedule
from hpcenergy.analysis.regions.short.variation import Pieces
from hpcenergy.model.recording import ROOT, Floats, Ints, Mask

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
