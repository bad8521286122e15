"""Stretches of time, against the same worked out on a grid of whole seconds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcenergy.analysis.intervals import Pieces, common, in_turns, union, without

MOMENTS = np.arange(60) + 0.5
ROWS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=25).map(
    lambda rows: np.array([(begin, begin + length) for begin, length in rows], float).reshape(-1, 2)
)


def holds(rows):
    """Whether each row holds each moment."""
    return (rows[:, :1] < MOMENTS) & (rows[:, 1:] > MOMENTS)


def numbered(rows):
    return Pieces(rows[:, 0], rows[:, 1], np.arange(len(rows)))


@given(ROWS, ROWS)
def test_union_common_and_without_give_sorted_spans_of_the_right_moments(first, second):
    one, other = holds(first).any(axis=0), holds(second).any(axis=0)
    for spans, expected in [
        (union(first, second), one | other),
        (common(union(first), union(second)), one & other),
        (without(union(first), second), one & ~other),
    ]:
        assert (np.diff(spans.ravel()) > 0).all()
        assert (holds(spans).any(axis=0) == expected).all()


@given(ROWS, ROWS)
def test_within_keeps_each_piece_s_time_in_the_spans(rows, spans):
    cut = numbered(rows).within(union(spans))
    expected = (holds(rows) & holds(spans).any(axis=0)).sum(axis=1)
    assert np.bincount(cut.labels, cut.lengths, len(rows)).tolist() == expected.tolist()


@given(ROWS)
def test_turns_do_not_overlap_and_give_equal_parts_of_every_moment(rows):
    turns, running = in_turns(numbered(rows)), holds(rows)
    assert (turns.begins[1:] >= turns.ends[:-1] - 1e-9).all()
    assert turns.within(union(rows)).lengths.sum() == pytest.approx(running.any(axis=0).sum())
    expected = (running / np.maximum(running.sum(axis=0), 1)).sum(axis=1)
    assert np.bincount(turns.labels, turns.lengths, len(rows)) == pytest.approx(expected)


def test_thousands_that_all_overlap_take_few_turns_each():
    begins = np.arange(5000.0)
    turns = in_turns(numbered(np.c_[begins, begins + 5000]))
    assert len(turns.labels) < 6 * 5000
    assert turns.lengths.sum() == pytest.approx(9999)
