"""Fitting one power to each column of a schedule, by ridge least squares.

The rows obey y = w X + u Z + noise, of variance v. The comment above ``Fit`` says what these stand for. Each
unknown has an expected size s, and a ridge v / s^2 that holds it at 0 where the readings say nothing.

Whatever the terms could explain is first taken out of X, which leaves the probe P. The powers w rest
only on that, so their errors grow where a column and the terms are hard to tell apart:

    B = (Z Z' + ridge)^-1        P = X - X Z' B Z
    A = (P X' + ridge)^-1        w = A P y        u = B Z (y - w X)
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.fit.design import SMEAR, Rows, Terms
from hpcenergy.analysis.fit.schedule import Schedule, seconds_in
from hpcenergy.analysis.power.curve import Response, Samples
from hpcenergy.model.recording import Floats, Ints, Mask

#: How far power may wander inside a stay, with each watt in this range taken as equally likely.
_WANDER_WATTS = np.geomspace(2, 300, 40)
#: The wander with which the noise is first reckoned.
_FIRST_WANDER_WATTS = 120


@dataclass
class Solution:
    """The result of ``solve``. The letters are those of the equations above."""

    #: w (columns,) and u (terms,).
    watts: Floats
    term_watts: Floats
    #: y - w X - u Z (rows,), and v.
    residuals: Floats
    variance: float
    #: P (columns, rows).
    probe: Floats
    #: P X', the columns' ridge, and A: (columns, columns) each.
    gram: Floats
    ridge: Floats
    inverse: Floats


@dataclass
class Problem:
    """A least-squares problem whose rows are already centred and weighed."""

    #: X, then the steps of Z, then the rest of Z: (columns + terms, rows).
    design: Floats
    #: y (rows,), and the degrees of freedom that centring has left it.
    target: Floats
    freedom: int
    columns: int
    #: The expected size of each step for one watt of wander (steps,), and that of every other unknown.
    step_sizes: Floats
    spread_watts: float
    least_variance: float


def solve(problem: Problem) -> Solution:
    """Solve for the powers, after learning from the same rows how large the noise and the steps are."""
    design, target, count = problem.design, problem.target, problem.columns
    gram, moment = design @ design.T, design @ target
    is_step = np.zeros(len(gram), bool)
    is_step[count : count + len(problem.step_sizes)] = True
    sizes = np.full(len(gram), problem.spread_watts)
    sizes[is_step] = _FIRST_WANDER_WATTS * problem.step_sizes

    # The ridge depends on the noise, and the noise on the solution.
    variance = _noise(problem, gram, moment, problem.least_variance / sizes**2)
    variance = _noise(problem, gram, moment, variance / sizes**2)
    if is_step.any():
        sizes[is_step] = _wander(problem, gram, moment, is_step, variance) * problem.step_sizes
        variance = _noise(problem, gram, moment, variance / sizes**2)

    columns, terms, ridges = slice(count), slice(count, None), np.diag(variance / sizes**2)
    term_inverse = np.linalg.inv(gram[terms, terms] + ridges[terms, terms])
    explained = gram[columns, terms] @ term_inverse
    reduced = gram[columns, columns] - explained @ gram[terms, columns]
    inverse = np.linalg.inv(reduced + ridges[columns, columns])
    watts = inverse @ (moment[columns] - explained @ moment[terms])
    term_watts = term_inverse @ (moment[terms] - gram[terms, columns] @ watts)
    return Solution(
        watts,
        term_watts,
        residuals=target - np.append(watts, term_watts) @ design,
        variance=variance,
        probe=design[columns] - explained @ design[terms],
        gram=reduced,
        ridge=ridges[columns, columns],
        inverse=inverse,
    )


def _noise(problem: Problem, gram: Floats, moment: Floats, ridges: Floats) -> float:
    """Estimate v from the residuals of a solution with these ``ridges`` (columns + terms,)."""
    inverse, target = np.linalg.inv(gram + np.diag(ridges)), problem.target
    solution, total = inverse @ moment, target @ target
    squares = total - solution @ (2 * moment - gram @ solution)
    freedom = max(problem.freedom - (inverse * gram).sum(), 0)
    # With no readings to spare the residuals say nothing, and the readings' own spread stands in.
    squares += total / len(target) / (1 + freedom)
    return max(float(squares / (freedom + 1)), problem.least_variance)


def _wander(problem: Problem, gram: Floats, moment: Floats, is_step: Mask, variance: float) -> float:
    """Estimate how many watts power wanders inside a stay, from the steps that the readings do show.

    With the other unknowns taken out, the steps have independent directions, each with an eigenvalue e
    and a moment m. For a wander s, m has the variance e (v + s^2 e), which gives the likelihood of s.
    The result is the root mean square of s under it: large, unless the readings rule that out.
    """
    rest, sizes = ~is_step, problem.step_sizes
    cross = gram[is_step][:, rest]
    ridge = variance / problem.spread_watts**2 * np.eye(rest.sum())
    explained = np.linalg.solve(gram[rest][:, rest] + ridge, cross.T).T
    reduced = (gram[is_step][:, is_step] - explained @ cross.T) * np.outer(sizes, sizes)
    eigenvalues, directions = np.linalg.eigh(reduced)
    moments = ((moment[is_step] - explained @ moment[rest]) * sizes) @ directions

    squares = _WANDER_WATTS[:, None] ** 2
    totals = variance + squares * np.maximum(eigenvalues, 0)
    log_likelihood = (moments**2 * squares / (variance * totals) - np.log(totals)).sum(axis=1) / 2
    weights = np.exp(log_likelihood - log_likelihood.max()) * _WANDER_WATTS
    return float(np.sqrt(weights @ _WANDER_WATTS**2 / weights.sum()))


# Fitting one power to each column of a schedule, by least squares through the sensor's response.
#
# The response. A reading r follows true power P after a delay d, through an exponential:
#
#     tau dr/dt = P(t - d) - r(t)
#
# So with a = exp(-(t[n] - t[n-1]) / tau), the part of one reading that is left in the next,
#
#     y[n] = (r[n] - a r[n-1]) / (1 - a)
#
# is a weighted mean of true power over row n alone. Later moments weigh more: the last s seconds of the
# row have the weight (1 - exp(-s / tau)) / (1 - a).
#
# The model. Column c draws w[c] watts on average. Term k adds u[k] watts in a part of one column's time,
# so that power may vary within and between calls; see design.py. Each block has a level of its own,
# which takes up drift:
#
#     y[n] = sum over c of w[c] X[c, n] + sum over k of u[k] Z[k, n] + level[block of n] + noise
#
# The design matrix X (columns, rows) holds the weight of the moments of row n at which column c ran.
# Z (terms, rows) holds the same for the terms, less their mean over their column's time, which keeps w
# the mean power. Subtracting each block's mean from X, Z and y removes the levels, so only differences
# between columns are left to fit.
#
# The error has a random part, the largest of several covariances of w, and a systematic part, the shifts
# of w under assumptions that may be wrong. ``fit`` gives both. docs/short-kernels.md has the reasons.

_SIGMAS = 1.96
#: No sensor is taken to be quieter than this part of its reading.
_LEAST_NOISE = 0.002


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
    #: The terms and their watts (terms,), and each column's power without its overtime (columns,).
    terms: Terms
    term_watts: Floats
    usual_watts: Floats

    def error(self, weights: Floats) -> Floats:
        """Return the 95% half-width of ``weights @ watts``, for ``weights`` (sums, columns), as (sums,).

        For each row g it is sqrt(1.96^2 max over covariances C of g C g' + sum over shifts s of (g s)^2).
        """
        variance = np.max(
            [((weights @ covariance) * weights).sum(axis=1) for covariance in self.covariances], axis=0
        )
        moved = sum((weights @ shift) ** 2 for shift in self.shifts)
        return np.asarray(np.sqrt(_SIGMAS**2 * np.maximum(variance, 0) + moved))


def fit(schedule: Schedule, samples: Samples, blocks: Ints, shares: Floats, spread_watts: float) -> Fit:
    """Fit each column's power to the readings in ``blocks`` (blocks, 2), and work out its errors.

    ``shares`` (columns, blocks) is each column's share of the device as each block begins.
    ``spread_watts`` is how far columns are expected to differ. What the readings say nothing about stays
    at no difference, with an error of that size.

    The covariances are v A; the scatter between blocks, S S' with S[:, b] = A P_b residuals_b; and v A2
    for each of three doubts about the response. A doubt gives another design X2 and other readings y2,
    which are fitted to the same sums that the solution used:

        C = P X2'        W = C' (P X')^-1        A2 = (W C + ridge)^-1        shift = A2 W P y2 - w

    One more shift is what the slivers would add to w if they drew 1.96 ``spread_watts``.
    """
    rows, response = Rows(schedule, samples, blocks, shares), samples.response
    design, readings = rows.design(response), rows.true_watts(response)
    slivers = rows.slivers(design, schedule.ranks)
    in_slivers = design[slivers].sum(axis=0)
    design[slivers] = 0

    stays, size = rows.stays, len(design)
    stay_seconds = seconds_in(rows.spans, stays.begins, stays.ends)
    seconds = sums_by(stays.columns, stay_seconds, size) * ~slivers
    terms = Terms.choose(stays, seconds)
    both = np.vstack([design, _term_design(rows, response, terms, design, seconds)])
    best = _solve(rows, both, terms, readings, spread_watts)
    if rows.distrust_late_stamps(best.residuals):
        best = _solve(rows, both, terms, readings, spread_watts)
    overtime_joules = terms.overtime_watts(stays, best.term_watts) * stay_seconds
    usual_watts = best.watts - sums_by(stays.columns, overtime_joules, size) / np.maximum(seconds, 1e-12)

    # Block by block, this also holds a column whose power differs from one time to another.
    scores = best.inverse @ np.add.reduceat(best.probe * best.residuals, rows.firsts, axis=1)
    covariances = [best.variance * best.inverse, scores @ scores.T * len(blocks) / max(len(blocks) - 1, 1)]

    # What would these same sums imply, were the response off? In a cycle that is quicker than the
    # sensor they then imply next to nothing, however small the residuals.
    later = replace(response, delay=response.delay + response.delay_error)
    slower = replace(response, tau=response.tau + response.tau_error)
    jitter = np.random.default_rng(0).normal(0, response.delay_error + SMEAR, len(rows.near.seconds))
    probe = best.probe * rows.trust
    doubts = [
        (probe @ rows.design(later).T, readings),
        (probe @ rows.design(slower).T, rows.true_watts(slower)),
        (probe @ rows.design(response, jitter, -jitter).T, readings),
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
        best.watts,
        covariances,
        shifts,
        rows.means(readings - best.watts @ design),
        best.variance**0.5,
        terms,
        best.term_watts,
        usual_watts,
    )


def _term_design(rows: Rows, response: Response, terms: Terms, design: Floats, seconds: Floats) -> Floats:
    """Return Z (terms, rows), given X and each column's ``seconds`` in the blocks (columns,)."""
    pieces, columns = terms.pieces(rows.stays), terms.columns
    held = sums_by(pieces.terms, seconds_in(rows.spans, pieces.begins, pieces.ends), len(columns))
    weights = rows.term_design(pieces, len(columns), response)
    weights -= (held / seconds[columns])[:, None] * design[columns]
    return weights


def _solve(rows: Rows, both: Floats, terms: Terms, readings: Floats, spread_watts: float) -> Solution:
    """Centre and weigh the rows, and solve. ``both`` is X above Z."""
    return solve(
        Problem(
            design=rows.centred(both),
            target=rows.centred(readings),
            freedom=len(readings) - len(rows.sizes),
            columns=len(terms.steps),
            step_sizes=terms.step_sizes,
            spread_watts=spread_watts,
            least_variance=float(_LEAST_NOISE * readings.mean()) ** 2,
        )
    )
