"""Medians over repeats and ratios of them, with 95% ranges that cover measurement and scatter."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from hpcenergy.analysis.figures import figure, joint_marks, with_marks
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.comparison import Change, Median, Verdict
from hpcenergy.model.results.figure import Figure, Marks

#: With fewer runs on either side there is no verdict.
MIN_RUNS = 3

_TAIL = 0.025
_SEED = 2025
_RESAMPLES = 4000
#: Student's t at 97.5%, by the number of runs.
_T = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}
#: Beyond this many pairs of runs, the rank statistic is as good as normal.
_EXACT_PAIRS = 900
#: Stands in for a bound of 0, which has no logarithm.
TINY = 1e-6

#: Another machine state: this many runs in a row, each off by this many deviations and this fraction.
_BLOCK, _FAR_DEVIATIONS, _FAR_FRACTION = 3, 4.0, 0.03


@dataclass(frozen=True)
class Repeats:
    """One quantity in each repeat. Errors are the factors that lead from a value to its two bounds."""

    values: Floats
    sensor_error: Floats = field(default_factory=lambda: np.ones(2))
    model_error: Floats = field(default_factory=lambda: np.ones(2))
    #: Samples that name the same model are taken to be wrong in the same direction.
    model: object = None
    #: The basis and the resolution, which pass to each figure made from this.
    marks: Marks = field(default_factory=lambda: Marks())
    #: For each physical sensor, the part by which its tolerance may move the values. It does so in every run.
    tolerances: dict[object, float] = field(default_factory=dict)

    @functools.cached_property
    def error(self) -> Floats:
        return np.maximum(self.sensor_error + self.model_error - 1, TINY)

    def times(self, factors: Floats | float) -> Repeats:
        return replace(self, values=self.values * factors)

    def into(self, amounts: Floats) -> Repeats:
        """Divide amounts by these values."""
        errors = {"sensor_error": 1 / self.sensor_error[::-1], "model_error": 1 / self.model_error[::-1]}
        total = 1 / self.error[::-1]
        # The two errors must still add up to the whole.
        scale = (total - 1) / np.where((parts := sum(errors.values()) - 2) == 0, 1, parts)
        sensor_error, model_error = (1 + (error - 1) * scale for error in errors.values())
        return replace(self, values=amounts / self.values, sensor_error=sensor_error, model_error=model_error)


def _quantile(ordered: list[float], fraction: float) -> float:
    """Like NumPy's, which for a few values is far slower. A job may have 30,000 regions."""
    below, part = divmod(fraction * (len(ordered) - 1), 1)
    low, high = ordered[int(below)], ordered[int(below) + (part > 0)]
    return low + (high - low) * part


def _middle(values: Floats) -> float:
    return _quantile(sorted(values.tolist()), 0.5)


def _log_variance_of_mean(values: Floats) -> float:
    return float(np.log(values).var(ddof=1)) / len(values) if len(values) > 1 else 0.0


def _scatter(values: Floats) -> tuple[float, float]:
    """Return the range in which the true median lies. Order statistics reach 95% only from six runs on."""
    ordered, count = np.sort(values), len(values)
    if count in _T and ordered[0] > 0:
        centre, reach = _middle(values), math.exp(_T[count] * math.sqrt(_log_variance_of_mean(values)))
        return min(ordered[0], centre / reach), max(ordered[-1], centre * reach)
    below = itertools.accumulate(math.comb(count, k) / 2**count for k in range(count))
    skipped = max(sum(1 for _ in itertools.takewhile(lambda chance: chance <= _TAIL, below)) - 1, 0)
    return ordered[skipped], ordered[-1 - skipped]


def median(repeats: Repeats) -> Figure:
    value = _middle(repeats.values)
    scatter = _scatter(repeats.values) if len(repeats.values) > 1 else (value, value)
    ends = zip(scatter, repeats.error.tolist(), strict=True)
    down, up = (math.hypot(end - value, value * (error - 1)) for end, error in ends)
    if 0 < scatter[0] < value:
        # Downwards they are added as factors, or two wide errors would reach 0.
        down = value * (1 - math.exp(-math.hypot(math.log(scatter[0] / value), math.log(repeats.error[0]))))
    tolerance = sum(repeats.tolerances.values())
    return with_marks(
        figure((value, (value - down) * (1 - tolerance), (value + up) * (1 + tolerance))), repeats.marks
    )


def quartiles(repeats: Repeats) -> list[float]:
    return [_quantile(sorted(repeats.values.tolist()), fraction) for fraction in (0.25, 0.75)]


def with_quartiles(repeats: Repeats | None) -> Median | None:
    return {**median(repeats), "quartiles": quartiles(repeats)} if repeats else None


@functools.cache
def _resampled_middles(count: int, side: int) -> NDArray[np.int64]:
    """Draw the ranks of each resample's two middle runs. They do not depend on the values."""
    draws = np.sort(np.random.default_rng([_SEED, count, side]).integers(count, size=(_RESAMPLES, count)))
    return draws[:, [(count - 1) // 2, count // 2]].T.copy()


def _bootstrap(values: Floats, base: Floats) -> Floats:
    above, below = (
        np.sort(runs)[_resampled_middles(len(runs), side)].sum(axis=0)
        for side, runs in enumerate([values, base])
    )
    outside = int(_TAIL * _RESAMPLES)
    bounds: Floats = np.log(np.sort(above / below)[[outside, -1 - outside]])
    return bounds


@functools.cache
def _rank_cut(n: int, m: int) -> int:
    """Return the greatest Mann-Whitney U that chance gives at most 2.5% of the time, or -1."""
    if n * m > _EXACT_PAIRS:
        return math.floor(n * m / 2 - 0.5 - 1.96 * math.sqrt(n * m * (n + m + 1) / 12))
    # The number of orders with each U is a coefficient of the Gaussian binomial.
    ways = [1] + [0] * (n * m)
    for i in range(1, n + 1):
        for u in range(n * m, m + i - 1, -1):
            ways[u] -= ways[u - m - i]
        for u in range(i, n * m + 1):
            ways[u] += ways[u - i]
    return sum(total <= _TAIL * math.comb(n + m, n) for total in itertools.accumulate(ways)) - 1


def _guard(values: Floats, base: Floats, centre: float) -> Floats:
    """Return a second interval for the logarithm of the ratio, which holds for few runs too.

    A bootstrap of three runs a side is wrong one time in ten. The Mann-Whitney interval keeps to 5%
    whatever the noise. Where there are too few runs for it, Student's interval stands in, with the degrees
    of freedom of the smaller side.
    """
    fewest, cut = min(len(values), len(base)), _rank_cut(len(values), len(base))
    if fewest >= MIN_RUNS and cut >= 0:
        bounds: Floats = np.log(np.sort(np.divide.outer(values, base), axis=None)[[cut, -1 - cut]])
        return bounds
    reach = _T[max(fewest, 2)] * math.sqrt(_log_variance_of_mean(values) + _log_variance_of_mean(base))
    return np.array([centre - reach, centre + reach])


def _measurement(repeats: Repeats, base: Repeats) -> Floats:
    """Return how far down and up, in logarithms, sensors and models may move the ratio."""
    if repeats.model is None or repeats.model != base.model:
        return np.hypot(np.log(repeats.error), np.log(base.error[::-1]))
    sensors = np.hypot(np.log(repeats.sensor_error), np.log(base.sensor_error[::-1]))
    shifts = np.log(repeats.model_error / base.model_error)
    return np.hypot(sensors, [min(shifts.min(), 0), max(shifts.max(), 0)])


def ratio(repeats: Repeats, base: Repeats) -> Figure | None:
    """Divide one median by the other. None if a run has 0, which is too little to have been measured."""
    if min(repeats.values.min(), base.values.min()) <= 0:
        return None
    value = _middle(repeats.values) / _middle(base.values)
    centre = math.log(value)
    bounds = [centre]
    if len(repeats.values) > 1 or len(base.values) > 1:
        bounds += [*_bootstrap(repeats.values, base.values), *_guard(repeats.values, base.values, centre)]
    down, up = np.hypot([centre - min(bounds), max(bounds) - centre], _measurement(repeats, base))
    # A sensor's tolerance cancels as far as both sides rest on that sensor.
    cards = repeats.tolerances.keys() | base.tolerances.keys()
    apart = math.hypot(*(repeats.tolerances.get(card, 0) - base.tolerances.get(card, 0) for card in cards))
    down, up = np.hypot([down, up], apart)
    low, high = value * math.exp(-min(down, 100)), value * math.exp(min(up, 100))
    return with_marks(figure((value, low, high)), joint_marks([repeats.marks, base.marks]))


def verdict(quotient: Figure, fewest_runs: int) -> Verdict:
    """Say what a ratio shows. Rounding in sums of floats is no difference."""
    if quotient.get("resolution") == "unresolved":
        return "unresolved"
    if fewest_runs < MIN_RUNS:
        return "too_few_runs"
    if quotient["low"] > 1 + 1e-9:
        return "higher"
    return "lower" if quotient["high"] < 1 - 1e-9 else "indistinguishable"


def change(repeats: Repeats | None, base: Repeats | None, counts_as_runs: int = 0) -> Change | None:
    """Return the change from the base, with its verdict. Each side counts as so many runs at least."""
    if not (repeats and base and (quotient := ratio(repeats, base))):
        return None
    fewest = max(min(len(repeats.values), len(base.values)), counts_as_runs)
    value, low, high = quotient["value"] - 1, quotient["low"] - 1, quotient["high"] - 1
    return {**quotient, "value": value, "low": low, "high": high, "verdict": verdict(quotient, fewest)}


def outlying_blocks(values: Floats) -> list[int]:
    """Find stretches of values, given in order of time, that lie far to one side of the rest."""
    count = len(values)
    if count <= 2 * _BLOCK or values.min() <= 0:
        return []
    offsets = np.log(values / np.median(values))
    reach = max(_FAR_DEVIATIONS * 1.4826 * float(np.median(np.abs(offsets))), _FAR_FRACTION)
    sides = np.sign(offsets) * (np.abs(offsets) > reach)
    found = []
    for side, stretch in itertools.groupby(range(count), key=lambda n: sides[n]):
        places, far = list(stretch), int((sides == side).sum())
        # Where far runs are strewn all over, a few fall side by side by chance.
        by_chance = count * math.comb(far, len(places)) / math.comb(count, len(places))
        if side and len(places) >= _BLOCK and (len(places) == far or by_chance < 0.05):
            found += places
    return found
