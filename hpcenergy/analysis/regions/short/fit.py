"""One power for each column of a schedule, by least squares through the sensor's response.

Taking out the response turns each reading into a weighted mean of true power since the one
before. Each block has a level of its own, so only differences between columns are fitted, and
drift does not disturb them. docs/short-kernels.md has the reasoning.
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
    watts: Floats
    #: The covariances of the watts under the noise, by each way of reckoning it.
    covariances: list[Floats]
    #: How the watts move if the response is as wrong as it may be, in each of three ways, or the slivers.
    shifts: list[Floats]
    #: Each block's mean power, less what the columns explain.
    levels: Floats
    noise_watts: float

    def error(self, weights: Floats) -> Floats:
        """The 95% half-width of each row of ``weights @ watts``."""
        variance = np.max(
            [((weights @ covariance) * weights).sum(axis=1) for covariance in self.covariances], axis=0
        )
        moved = sum((weights @ shift) ** 2 for shift in self.shifts)
        return np.asarray(np.sqrt(_SIGMAS**2 * np.maximum(variance, 0) + moved))


class _Rows:
    """The readings of some blocks, and the edges that bear on them."""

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
        remembered = response.remembered(self._lengths)
        return (self._watts - remembered * self._previous) / (1 - remembered)

    def design(self, response: Response, jitter: Floats | float = 0.0) -> Floats:
        """For each column, its weight in each of ``true_watts``."""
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
        """Columns that hold next to no time, in stays shorter than any response is known to. Such is a
        loop's own time between its kernels. Fitted, it would soak up any error in the delay, as a huge
        power at every edge, and take that from the kernels."""
        shares = design.mean(axis=1)
        stays = np.bincount(self.near.after, minlength=len(design))
        brief = np.where(shares * self._lengths.sum() * ranks < _SMEAR * stays, shares, 1)
        order = np.argsort(brief)
        return np.isin(np.arange(len(design)), order[np.cumsum(brief[order]) < _SLIVERS])

    def means(self, values: Floats) -> Floats:
        weights = self.trust**2
        return np.asarray(
            np.add.reduceat(values * weights, self.firsts, axis=-1) / np.add.reduceat(weights, self.firsts)
        )

    def centred(self, values: Floats) -> Floats:
        return (values - np.repeat(self.means(values), self.sizes, axis=-1)) * self.trust

    def distrust_late_stamps(self, residuals: Floats) -> bool:
        """A busy driver stamps some readings late. They count less, as far as they fit worse. Going by
        the stamps, and not by each residual, leaves a column's unusual calls their full weight."""
        period = np.median(self._lengths)
        late = abs(self._lengths - period) > 0.05 * period
        if min(late.sum(), (~late).sum()) < 20:
            return False
        self.trust[late] = np.clip(residuals[~late].std() / max(residuals[late].std(), 1e-9), 0.1, 1)
        return True


class _Solution:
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
    """``spread_watts`` is how far columns are expected to differ. What the readings say nothing
    about stays at no difference, with an error of that size."""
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
