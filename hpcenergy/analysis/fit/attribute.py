"""Dividing a GPU's energy among regions that are shorter than its sensor can see.

In each block the measured energy is first shared by time. The fit then moves energy between the
regions of the block, and never into or out of it. If the fitted powers w, with each stay's overtime,
give the device the power p(t), a region gains

    the integral, over its time, of p(t) - (the mean of p over the block)

Summed over the blocks, the columns gain about ``transfer @ w`` joules, so the errors of w give the errors
of the joules. schedule.py explains the words column, edge, stay, row, block and span.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcenergy.analysis.arrays import places, running_sum, sums_by
from hpcenergy.analysis.fit import schedule as schedules
from hpcenergy.analysis.fit.design import LEAST_STAY_SECONDS
from hpcenergy.analysis.fit.least_squares import Fit, fit
from hpcenergy.analysis.fit.schedule import LONG_PERIODS, Schedule
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.ledger import (
    DOWN,
    EXCLUSIVE,
    INCLUSIVE,
    RESOLVED,
    UP,
    Ledger,
    attribute,
    left_unresolved,
)
from hpcenergy.analysis.occupancy import Occupancy
from hpcenergy.analysis.power.curve import VALUE, Curve, Samples
from hpcenergy.analysis.regions.timeline import Timeline, TreeIndex
from hpcenergy.model.recording import ROOT, Floats, Ints, Mask

#: A first fit takes about this many blocks, which is usually plenty; a second, the larger number.
_BLOCKS = 40, 600
_BLOCKS_FOR_EACH_COLUMN = 4
_MOST_EDGES = 150_000
#: A long job is fitted in pieces, to bound the memory.
_BLOCKS_AT_ONCE = 8192


def attribute_short_regions(curve: Curve, timelines: list[Timeline], sharers: Occupancy) -> Ledger | None:
    """Divide a curve's energy among the regions of the ranks that share it, fitting the short ones.

    ``sharers`` has the life of every rank that shares the curve. Returns None if
    nothing is short, or if the sensor's response is not known.
    """
    samples = curve.samples
    if samples is None or len(samples.seconds) < 3:
        return None
    schedule, modelled = schedules.build(timelines, len(sharers))
    bounds = samples.seconds - samples.response.delay
    usable = (np.diff(bounds) > curve.period / 4) & (np.diff(bounds) < 2.5 * curve.period)
    usable &= np.diff(curve.unread_up_to(bounds)) == 0
    # A GPU's curve has no energy outside the steps that use it. A block there would spread theirs over that.
    is_off = np.concatenate([[False], np.diff(curve.joules[VALUE]) == 0, [False]])[
        curve.seconds.searchsorted(bounds)
    ]
    usable &= ~(is_off[:-1] | is_off[1:])
    for timeline in timelines:
        for first, after in zip(
            *(bounds.searchsorted(edge) for edge in (timeline.pauses.begins, timeline.pauses.ends)),
            strict=True,
        ):
            usable[max(first - 1, 0) : after] = False
    blocks = schedules.blocks(schedule, bounds, usable, curve.period)
    if not len(blocks) or len(schedule.regions) < 2:
        return None

    tree = timelines[0].tree
    pieces = [
        _Piece(schedule, samples, curve, blocks[first : first + _BLOCKS_AT_ONCE], tree)
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE)
    ]
    spans = bounds[blocks]
    anchors = ~_within(spans, curve.seconds)
    knots = np.sort(np.concatenate([curve.seconds[anchors], spans.ravel()]), kind="stable")
    coarse = replace(curve, seconds=knots, joules=curve.at(knots), unread=curve.unread_at(knots))
    rank_share = sharers.one_share(coarse)

    result, moved, held = Ledger.empty(tree.size), np.zeros(tree.size), np.zeros(tree.size)
    # A parent shares its column with any child that has none.
    pure = modelled & (tree.of_children(tree.with_descendants(~modelled & _entered(timelines))) == 0)
    for timeline in timelines:
        # A segment's end is the next one's start, but for a lane's last, which no fit needs.
        starts = _within(spans, timeline.starts).view(np.int8)
        unfitted = 1 - (starts + np.append(starts[1:], np.int8(0))) * pure[timeline.regions] / 2
        result += attribute(
            rank_share, timeline, sharers.holders_during(timeline.begin, timeline.end), unfitted
        )
        steps = np.diff(sum(piece.moved(timeline.knots) for piece in pieces))
        holders = 1.0 if len(sharers) == 1 else sharers.holders_at(timeline.knots[:-1])
        moved += timeline.divide(steps / holders)
        held += timeline.divide(np.diff(timeline.knots) / holders)
    moved[ROOT] = -moved.sum()

    during = Intervals.of([sharers.knots[[0, -1]]])
    held[ROOT] = max(during.seconds - held.sum(), 0)
    is_short = _short_regions(timelines, curve.period)
    result = _apply_fit(
        result, moved, held, pieces, tree, curve.during(during)[VALUE], curve, is_short[EXCLUSIVE]
    )
    own = result.joules[VALUE]
    result.fitted[:] = (
        own * (modelled & is_short[EXCLUSIVE]),
        tree.with_descendants(own) * is_short[INCLUSIVE],
    )
    return result


def _entered(timelines: list[Timeline]) -> Mask:
    """Mark the regions (regions,) in which any rank spent exclusive time."""
    return np.asarray(np.any([timeline.own_seconds > 0 for timeline in timelines], axis=0))


def _within(spans: Floats, seconds: Floats) -> Mask:
    """Mark those of ``seconds`` that lie in one of the sorted ``spans`` (spans, 2)."""
    return np.asarray(places(spans.ravel(), seconds) & 1, bool)


class _Piece:
    """Fits the powers over some blocks, and gives the joules that they move and each region's error."""

    def __init__(
        self, schedule: Schedule, samples: Samples, curve: Curve, blocks: Ints, tree: TreeIndex
    ) -> None:
        self._spans = (samples.seconds - samples.response.delay)[blocks]
        self._lengths = np.diff(self._spans)[:, 0]
        #: Each column's seconds in each block: (columns, blocks).
        self._occupancy, shares = schedule.occupancy(self._spans)
        self._measured_watts = np.diff(curve.at(self._spans.ravel())[VALUE])[::2] / self._lengths
        self._period = curve.period
        seconds = self._occupancy.sum(axis=1)
        joules = self._occupancy @ self._measured_watts
        regions, members = _members(schedule.regions, tree)

        # A watt more in one column moves these joules to each of the others: (columns, columns).
        transfer = _meetings(schedule, self._spans) - (self._occupancy / self._lengths) @ self._occupancy.T
        np.fill_diagonal(transfer, 0)
        np.fill_diagonal(transfer, -transfer.sum(axis=1))

        spread_watts = (curve.possible_watts[1] - curve.possible_watts[0]) / 12**0.5 * schedule.ranks
        edges = np.diff(np.searchsorted(schedule.seconds, self._spans))[:, 0]
        chosen: Ints = np.zeros(0, int)
        for count in _BLOCKS:
            earlier, chosen = chosen, self._choose(count, edges)
            if len(chosen) <= len(earlier):
                break
            found = fit(schedule, samples, blocks[chosen], shares[:, chosen], spread_watts)
            self._sampled = chosen
            exclusive = self._error(found, transfer, np.eye(len(transfer)))
            unsure = exclusive > RESOLVED / 2 * (joules + transfer @ found.watts)
            if not (unsure & (seconds > 0.002 * seconds.sum())).any():
                break

        #: Each region's seconds in the blocks (regions,), and the 95% half-widths of its exclusive and
        #: inclusive joules (2, regions).
        self.seconds, self.errors = np.zeros(tree.size), np.zeros((2, tree.size))
        self.seconds[schedule.regions] = np.maximum(seconds, 0)
        self.errors[EXCLUSIVE, schedule.regions] = exclusive
        self.errors[INCLUSIVE, regions] = self._error(found, transfer, members)

        long = np.flatnonzero(schedule.lengths > LEAST_STAY_SECONDS)
        overtime_watts = found.terms.overtime_watts(schedule.stays(long), found.term_watts)
        first, after = np.searchsorted(schedule.seconds, self._spans.ravel()[[0, -1]])
        power = schedule.power(found.usual_watts, long, overtime_watts)[first : after + 1]
        self._knots = np.concatenate([self._spans[0, :1], schedule.seconds[first:after], self._spans[-1, 1:]])
        power *= np.diff(self._knots)
        #: The fitted model's joules up to each knot.
        self._model = running_sum(power)

    def _choose(self, count: int, edges: Ints) -> Ints:
        """Pick about ``count`` blocks to fit, given the number of ``edges`` in each (blocks,).

        They are spread evenly. A column that they would miss adds the blocks in which it is busiest.
        """
        count = min(count, len(edges), max(int(_MOST_EDGES / max(edges.mean(), 1)), 10))
        evenly = np.linspace(0, len(edges) - 1, count).round().astype(int)
        rare = self._occupancy[:, evenly].sum(axis=1) < 0.5 * self._occupancy.sum(axis=1) * count / len(edges)
        busiest = np.argsort(-self._occupancy[rare], axis=1)[:, :_BLOCKS_FOR_EACH_COLUMN]
        return np.union1d(evenly, busiest)

    def _error(self, found: Fit, transfer: Floats, members: Floats) -> Floats:
        """Return the 95% half-width of the joules of some sums of columns, as (sums,).

        ``members`` (sums, columns) says which columns each sum holds, and ``transfer`` is (columns, columns).
        The error is the fit's, with that of the blocks' measured energies.
        """
        occupancy = members @ self._occupancy
        # The readings weigh the moments between them unevenly, which the fit knows and a plain
        # integral does not.
        sampled = self._sampled
        explained = found.watts @ self._occupancy[:, sampled] / self._lengths[sampled]
        mismatch = self._measured_watts[sampled] - explained - found.levels
        rows = self._lengths / self._period
        scatter = occupancy**2 @ (found.noise_watts**2 / rows + mismatch.var())
        bias = occupancy.sum(axis=1) * np.average(mismatch, weights=self._lengths[sampled])
        return np.asarray(np.sqrt(found.error(members @ transfer) ** 2 + 1.96**2 * scatter + bias**2))

    def moved(self, seconds: Floats) -> Floats:
        """Return the joules that the fit has moved up to each of ``seconds``: 0 at every block's ends."""
        bounds = self._spans.ravel()
        level = np.interp(seconds, bounds, np.interp(bounds, self._knots, self._model))
        return np.asarray(
            (np.interp(seconds, self._knots, self._model) - level) * _within(self._spans, seconds)
        )


def _members(columns: Ints, tree: TreeIndex) -> tuple[Ints, Floats]:
    """List the columns' regions and their ancestors (sums,), and the columns in each (sums, columns)."""
    chain = [columns]
    while chain[-1].any():
        chain.append(tree.parents[chain[-1]])
    regions, rows = np.unique(chain, return_inverse=True)
    members = np.zeros((len(regions), len(columns)))
    members[rows.reshape(len(chain), -1), np.arange(len(columns))] = 1
    return regions, members


def _meetings(schedule: Schedule, spans: Floats) -> Floats:
    """Estimate for how long each two columns held the device together, as (columns, columns).

    It is the integral of the product of their shares, judged from random moments in the ``spans``.
    """
    if schedule.ranks == 1:
        return np.zeros((len(schedule.regions),) * 2)
    elapsed = running_sum(np.diff(spans)[:, 0])
    picks = np.sort(np.random.default_rng(0).uniform(0, elapsed[-1], 8192))
    block = np.searchsorted(elapsed, picks, "right") - 1
    moments = spans[block, 0] + picks - elapsed[block]
    shares = schedule.shares(moments)
    return np.asarray(shares @ shares.T * elapsed[-1] / len(moments))


def _apply_fit(
    result: Ledger,
    moved: Floats,
    held: Floats,
    pieces: list[_Piece],
    tree: TreeIndex,
    total: float,
    curve: Curve,
    is_short: Mask,
) -> Ledger:
    """Refine the shares by time in ``result`` with the fit's joules and errors.

    Short regions that the fit cannot resolve keep their time's share, and divide by time what it moved to or
    from them all. ``moved`` (regions,) has the joules that each region gains, and ``held`` (regions,)
    its exclusive share of the device's time. ``total`` is the device's joules.
    """
    seconds, errors = sum(piece.seconds for piece in pieces), sum(piece.errors for piece in pieces)
    result = result.copy()
    by_time = result.joules[VALUE].copy()
    by_time[ROOT] = max(total - by_time.sum(), 0)
    fitted = np.array([by_time + moved, tree.with_descendants(by_time + moved)])
    unresolved = errors + result.errors.mean(axis=1) > RESOLVED * fitted

    group = tree.nearest(~unresolved[INCLUSIVE])
    pooled = unresolved[EXCLUSIVE] & (seconds > 0) & is_short
    watts = sums_by(group, moved * pooled, tree.size) / np.maximum(
        sums_by(group, seconds * pooled, tree.size), 1e-12
    )
    least = np.minimum(held * curve.possible_watts[0], by_time) * pooled
    exclusive = np.maximum(by_time + np.where(pooled, watts[group] * seconds, moved), least)
    exclusive *= total / max(exclusive.sum(), 1e-12)

    shown = np.array([exclusive, tree.with_descendants(exclusive)])
    # However little the fit knows, the device drew something that it can.
    times = np.array([held, tree.with_descendants(held)])
    room_down = np.maximum(shown - times * curve.possible_watts[0], 0)
    room_up = np.maximum(times * curve.possible_watts[1] - shown, 0)
    # What the fit cannot resolve may also have had just its time's share.
    plain = np.where(unresolved & pooled, [by_time, tree.with_descendants(by_time)], shown)
    result.errors[:, DOWN] += np.minimum(np.maximum(shown - np.minimum(fitted - errors, plain), 0), room_down)
    result.errors[:, UP] += np.minimum(np.maximum(np.maximum(fitted + errors, plain) - shown, 0), room_up)
    # A value that is only a share must not pass for a fit, however narrow the bounds have made it.
    result.unresolved[:] = left_unresolved(result.errors, np.where(unresolved & pooled, shown / 2, 0))
    exclusive -= by_time
    exclusive[ROOT] = 0
    result.joules[:] += exclusive
    return result


def _short_regions(timelines: list[Timeline], period: float) -> Mask:
    """Mark the regions whose stays are too short to measure directly: [EXCLUSIVE or INCLUSIVE][region]."""
    tree = timelines[0].tree
    calls, own_seconds, seconds = (
        np.sum([getattr(t, name) for t in timelines], axis=0) for name in ("calls", "own_seconds", "seconds")
    )
    long = LONG_PERIODS * period
    return np.array([own_seconds < long * (calls + tree.of_children(calls)), seconds < long * calls])
