"""Intervals and their occupancy, against the same worked out on a grid of whole seconds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.occupancy import Occupancy, divide
from hpcenergy.analysis.power.curve import Curve

MOMENTS = np.arange(60) + 0.5
SOME = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=25).map(
    lambda rows: Intervals.of(
        [(float(begin), begin + length) for begin, length in rows], np.arange(len(rows))
    )
)


def holds(some):
    """Whether each interval holds each moment."""
    return (some.begins[:, None] < MOMENTS) & (some.ends[:, None] > MOMENTS)


def by_label(some, size):
    return np.bincount(some.labels, some.lengths, size)


@given(SOME, SOME)
def test_union_within_and_without_give_disjoint_intervals_of_the_right_moments(first, second):
    one, other = holds(first).any(axis=0), holds(second).any(axis=0)
    for found, expected in [
        (first.union(second), one | other),
        (first.union().within(second.union()), one & other),
        (first.union().without(second), one & ~other),
    ]:
        assert (np.diff(found.edges) > 0).all()
        assert (found.contains(MOMENTS) == expected).all()


@given(SOME, SOME)
def test_within_keeps_the_time_of_each_label_in_the_bounds(some, bounds):
    expected = (holds(some) & holds(bounds).any(axis=0)).sum(axis=1)
    assert by_label(some.within(bounds.union()), len(some)).tolist() == expected.tolist()


@given(SOME)
def test_each_label_has_a_union_of_its_own(some):
    some = some.labelled(some.labels % 3)
    expected = [holds(some.subset(some.labels == label)).any(axis=0).sum() for label in range(3)]
    assert by_label(some.union_by_label(), 3).tolist() == expected


@given(SOME)
def test_turns_do_not_overlap_and_give_equal_parts_of_every_moment(some):
    turns, running = some.in_turns(), holds(some)
    assert (turns.begins[1:] >= turns.ends[:-1] - 1e-9).all()
    assert turns.within(some.union()).lengths.sum() == pytest.approx(running.any(axis=0).sum())
    assert by_label(turns, len(some)) == pytest.approx((running / running.sum(axis=0).clip(1)).sum(axis=1))


def test_thousands_that_all_overlap_take_few_turns_each():
    begins = np.arange(5000.0)
    turns = Intervals(begins, begins + 5000, np.arange(5000)).in_turns()
    assert len(turns) < 6 * 5000
    assert turns.seconds == pytest.approx(9999)


@given(SOME, st.lists(st.integers(0, 700), min_size=60, max_size=60))
def test_holders_get_equal_parts_of_the_energy_of_every_moment(some, watts):
    joules = np.append(0.0, np.cumsum(watts))[None]
    curve, running = Curve(np.arange(61.0), joules, 1, (0, 700), (0, 700), np.zeros(60, bool)), holds(some)
    expected = (running * watts / running.sum(axis=0).clip(1)).sum(axis=1)
    assert divide(curve, Occupancy.of(some, len(some)))[0] == pytest.approx(expected, abs=1e-6)
