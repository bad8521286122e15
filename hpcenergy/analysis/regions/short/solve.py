"""The linear algebra of the fit: ridge least squares with terms that are not of interest themselves.

The rows obey y = w X + u Z + noise, of variance v. fit.py says what these stand for. Each unknown has
an expected size s, and a ridge v / s^2 that holds it at 0 where the readings say nothing.

Whatever the terms could explain is first taken out of X, which leaves the probe P. The powers w rest
only on that, so their errors grow where a column and the terms are hard to tell apart:

    B = (Z Z' + ridge)^-1        P = X - X Z' B Z
    A = (P X' + ridge)^-1        w = A P y        u = B Z (y - w X)
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hpcenergy.model.recording import Floats, Mask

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
