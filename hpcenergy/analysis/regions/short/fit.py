"""Fitting one power to each column of a schedule, by least squares through the sensor's response.

The response. A reading r follows true power P after a delay d, through an exponential:

    tau dr/dt = P(t - d) - r(t)

So with a = exp(-(t[n] - t[n-1]) / tau), the part of one reading that is left in the next,

    y[n] = (r[n] - a r[n-1]) / (1 - a)

is a weighted mean of true power over row n alone. Later moments weigh more: the last s seconds of the
row have the weight (1 - exp(-s / tau)) / (1 - a).

The model. Column c draws w[c] watts, and each block has a level of its own, which takes up drift:

    y[n] = sum over c of w[c] X[c, n] + level[block of n] + noise

The design matrix X (columns, rows) holds the weight of the moments of row n at which column c ran.
Subtracting each block's mean from X and y removes the levels. Only differences between columns are
then left to fit, and X and y below are these centred ones.

The solution. With noise of variance v, and columns that are expected to differ by ``spread_watts``:

    ridge = v / spread_watts^2 I        A = (X X' + ridge)^-1        w = A X y

The error has a random part, the largest of several covariances of w, and a systematic part, the shifts
of w under assumptions that may be wrong. ``fit`` gives both. docs/short-kernels.md has the reasons.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hpcenergy.analysis.arrays import places, ranges
from hpcenergy.analysis.power.response import Response, Samples
from hpcenergy.analysis.regions.short.schedule import Schedule
from hpcenergy.model.recording import ROOT, Floats, Ints, Mask

_SIGMAS = 1.96
#: No sensor is taken to be quieter than this part of its reading.
_LEAST_NOISE = 0.002
#: Beyond its delay's error, an edge's effect is taken to be smeared by this many seconds, since no
#: real response has the sharp onset of the model's.
_SMEAR = 0.0002
#: The most of the time that may be left out of the fit as slivers.
_SLIVERS = 0.01


@dataclass
class Fit:
    """The fitted powers, and what is needed to give the error of any weighted sum of them."""

    #: Each column's power, up to a constant that they all share: (columns,).
    watts: Floats
    #: The covariances of the watts under the noise, by each way of reckoning it: (columns, columns) each.
    covariances: list[Floats]
    #: How the watts move if the response, or the slivers' power, is as wrong as it may be: (columns,) each.
    shifts: list[Floats]
    #: Each block's mean power, less what the columns explain: (blocks,).
    levels: Floats
    #: The standard deviation of a row about the fit.
    noise_watts: float

    def error(self, weights: Floats) -> Floats:
        """Return the 95% half-width of ``weights @ watts``, for ``weights`` (sums, columns), as (sums,).

        For each row u it is sqrt(1.96^2 max over covariances C of u C u' + sum over shifts s of (u s)^2).
        """
        variance = np.max(
            [((weights @ covariance) * weights).sum(axis=1) for covariance in self.covariances], axis=0
        )
        moved = sum((weights @ shift) ** 2 for shift in self.shifts)
        return np.asarray(np.sqrt(_SIGMAS**2 * np.maximum(variance, 0) + moved))


class _Rows:
    """The rows of some blocks: their readings, and the edges that bear on them.

    ``sizes`` and ``firsts`` (blocks,) give each block's rows, and ``trust`` (rows,) each row's weight.
    ``near`` has the edges in or close to the blocks.
    """

    def __init__(self, schedule: Schedule, samples: Samples, blocks: Ints) -> None:
        rows = ranges(*blocks.T)
        self.sizes = np.diff(blocks)[:, 0]
        self.trust = np.ones(len(rows))
        self.firsts = np.cumsum(self.sizes) - self.sizes
        self._ends, self._lengths = (
            samples.seconds[rows + 1],
            samples.seconds[rows + 1] - samples.seconds[rows],
        )
        self._previous, self._watts = samples.watts[rows], samples.watts[rows + 1]

        # An edge that is far from every row only sets the state in which the next one begins.
        response = samples.response
        reach = 5 * (response.delay_error + _SMEAR)
        first, after = np.searchsorted(
            schedule.seconds, samples.seconds[blocks.T] - response.delay + [[-reach], [reach]]
        )
        near = np.zeros(len(schedule.seconds), bool)
        near[ranges(first, after)] = True
        self.near, far = schedule.subset(near), schedule.subset(~near)
        self._steps = far.scatter(places(self._ends - response.delay, far.seconds), None, len(rows) + 2)
        self._steps[ROOT, 0] += 1

    def true_watts(self, response: Response) -> Floats:
        """Take the response out of the readings, which gives y (rows,) before it is centred."""
        remembered = response.remembered(self._lengths)
        return (self._watts - remembered * self._previous) / (1 - remembered)

    def design(self, response: Response, jitter: Floats | float = 0.0) -> Floats:
        """Return the design matrix X (columns, rows), before it is centred.

        An edge counts in its own row by the weight of the time that is left of that row, and fully in all
        later rows. ``jitter`` (near edges,) moves each edge by so many seconds.
        """
        count = len(self._ends)
        felt = self.near.seconds + response.delay + jitter
        row = np.searchsorted(self._ends, felt)
        inside = np.minimum(row, count - 1)
        since = np.clip(self._ends[inside] - felt, 0, self._lengths[inside])
        part = (1 - response.remembered(since)) / (1 - response.remembered(self._lengths))[inside]
        steps = (
            self._steps
            + self.near.scatter(row, part, count + 2)
            + self.near.scatter(row + 1, 1 - part, count + 2)
        )
        return np.cumsum(steps, axis=1, out=steps)[:, :count]

    def slivers(self, design: Floats, ranks: int) -> Mask:
        """Mark the columns (columns,) that hold next to no time, in stays too brief for the response.

        Such is a loop's exclusive time between its kernels. Fitted, it would soak up any error in the delay,
        as a huge power at every edge, and take that from the kernels.
        """
        shares = design.mean(axis=1)
        stays = np.bincount(self.near.after, minlength=len(design))
        brief = np.where(shares * self._lengths.sum() * ranks < _SMEAR * stays, shares, 1)
        order = np.argsort(brief)
        return np.isin(np.arange(len(design)), order[np.cumsum(brief[order]) < _SLIVERS])

    def means(self, values: Floats) -> Floats:
        """Return each block's weighted mean of ``values`` (..., rows), as (..., blocks)."""
        weights = self.trust**2
        return np.asarray(
            np.add.reduceat(values * weights, self.firsts, axis=-1) / np.add.reduceat(weights, self.firsts)
        )

    def centred(self, values: Floats) -> Floats:
        """Subtract each block's mean from ``values`` (..., rows), and weigh each row by its trust."""
        return (values - np.repeat(self.means(values), self.sizes, axis=-1)) * self.trust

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
        return True


class _Solution:
    """The ridge solution w = A X y, found in turns with the noise variance v that its ridge depends on.

    ``centred`` is X (columns, rows). ``gram`` is X X', and ``inverse`` is A; they and ``ridge`` are
    (columns, columns). ``watts`` is w (columns,), ``residuals`` is y - w X (rows,), and ``variance`` is v.
    """

    def __init__(self, rows: _Rows, design: Floats, readings: Floats, spread_watts: float) -> None:
        self.centred, target = rows.centred(design), rows.centred(readings)
        self.gram, moment = self.centred @ self.centred.T, self.centred @ target
        self.variance = least_variance = float(_LEAST_NOISE * readings.mean()) ** 2
        for _ in range(3):
            self.ridge = self.variance / spread_watts**2 * np.eye(len(design))
            self.inverse = np.linalg.inv(self.gram + self.ridge)
            self.watts = self.inverse @ moment
            self.residuals = target - self.watts @ self.centred
            freedom = max(len(target) - len(rows.sizes) - (self.inverse * self.gram).sum(), 0)
            # With no readings to spare the residuals say nothing, and the readings' own spread stands in.
            squares = self.residuals @ self.residuals + target @ target / len(target) / (1 + freedom)
            self.variance = max(float(squares / (freedom + 1)), least_variance)


def fit(schedule: Schedule, samples: Samples, blocks: Ints, spread_watts: float) -> Fit:
    """Fit each column's power to the readings in ``blocks`` (blocks, 2), and work out its errors.

    ``spread_watts`` is how far columns are expected to differ. What the readings say nothing about stays
    at no difference, with an error of that size.

    The covariances are v A; the scatter between blocks, S S' with S[:, b] = A X_b residuals_b; and v A2
    for each of three doubts about the response. A doubt gives another design X2 and other readings y2,
    which are fitted to the same sums that the solution used:

        C = X X2'        W = C' (X X')^-1        A2 = (W C + ridge)^-1        shift = A2 W X y2 - w

    One more shift is what the slivers would add to w if they drew 1.96 ``spread_watts``.
    """
    rows, response = _Rows(schedule, samples, blocks), samples.response
    design, readings = rows.design(response), rows.true_watts(response)
    slivers = rows.slivers(design, schedule.ranks)
    in_slivers = design[slivers].sum(axis=0)
    design[slivers] = 0
    best = _Solution(rows, design, readings, spread_watts)
    if rows.distrust_late_stamps(best.residuals):
        best = _Solution(rows, design, readings, spread_watts)

    # Block by block, this also holds a column whose power differs from one time to another.
    scores = best.inverse @ np.add.reduceat(best.centred * best.residuals, rows.firsts, axis=1)
    covariances = [best.variance * best.inverse, scores @ scores.T * len(blocks) / max(len(blocks) - 1, 1)]

    # What would these same sums imply, were the response off? In a cycle that is quicker than the
    # sensor they then imply next to nothing, however small the residuals.
    later = replace(response, delay=response.delay + response.delay_error)
    slower = replace(response, tau=response.tau + response.tau_error)
    jitter = np.random.default_rng(0).normal(0, response.delay_error + _SMEAR, len(rows.near.seconds))
    probe = best.centred * rows.trust
    doubts = [
        (probe @ rows.design(later).T, readings),
        (probe @ rows.design(slower).T, rows.true_watts(slower)),
        (probe @ (rows.design(response, jitter) + rows.design(response, -jitter)).T / 2, readings),
    ]
    whitened = np.linalg.inv(best.gram + best.ridge / 100)
    shifts = [best.inverse @ (probe @ in_slivers) * _SIGMAS * spread_watts]
    for cross, other_readings in doubts:
        cross[:, slivers] = 0
        weighed = cross.T @ whitened
        inverse = np.linalg.inv(weighed @ cross + best.ridge)
        shifts.append(inverse @ weighed @ (probe @ other_readings) - best.watts)
        covariances.append(best.variance * inverse)
    return Fit(
        best.watts, covariances, shifts, rows.means(readings - best.watts @ design), best.variance**0.5
    )
