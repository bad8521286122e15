"""Rows that may be too many for memory: blocks that know their times, and how to read themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from hpcenergy.model.recording import Ints, Rows

#: The most rows in a block that stays on disk, and about as many as are worked on at once.
BLOCK_ROWS, PIECE_ROWS = 1 << 13, 1 << 18


class Block(NamedTuple):
    rows: int
    earliest_ns: int
    latest_ns: int
    read: Callable[[], Rows]

    @classmethod
    def of(cls, rows: Rows, read: Callable[[], Rows] | None = None) -> Block:
        """Describe some rows. Without a way to read them again, they stay in memory."""
        return cls(len(rows), int(rows["time_ns"].min()), int(rows["time_ns"].max()), read or (lambda: rows))


def joined(pieces: list[Rows], dtype: np.dtype[np.void]) -> Rows:
    """Put rows one after another. NumPy is several times as fast at that if it sees no columns."""
    if len(pieces) < 2:
        return pieces[0] if pieces else np.empty(0, dtype)
    return np.concatenate([piece.view(f"V{dtype.itemsize}") for piece in pieces]).view(dtype)


def _changed(change: Callable[[Rows], Rows], read: Callable[[], Rows]) -> Rows:
    return change(read())


class Column:
    """Rows with a ``time_ns``, in their stored order. What it returns must not be changed."""

    def __init__(self, dtype: np.dtype[np.void], blocks: Iterable[Block] = ()) -> None:
        self.dtype, self.blocks = dtype, list(blocks)

    @classmethod
    def of(cls, rows: Rows) -> Column:
        return cls(rows.dtype, [Block.of(rows)] if len(rows) else [])

    def __len__(self) -> int:
        return sum(block.rows for block in self.blocks)

    def __add__(self, other: Column) -> Column:
        return Column(self.dtype, self.blocks + other.blocks)

    def whole(self) -> Rows:
        return self._read(range(len(self.blocks)))

    def head(self) -> Rows:
        """Return the first row, if there is one."""
        return self._read(range(min(len(self.blocks), 1)))[:1].copy()

    def pieces(self) -> Iterator[Rows]:
        first = rows = 0
        for after, block in enumerate(self.blocks, 1):
            rows += block.rows
            if rows >= PIECE_ROWS or after == len(self.blocks):
                yield self._read(range(first, after))
                first, rows = after, 0

    def mapped(self, change: Callable[[Rows], Rows], shift_ns: int = 0) -> Column:
        """Change each row as it is read. ``shift_ns`` is what the change adds to its time."""
        return Column(
            change(np.empty(0, self.dtype)).dtype,
            (
                Block(rows, earliest + shift_ns, latest + shift_ns, partial(_changed, change, read))
                for rows, earliest, latest, read in self.blocks
            ),
        )

    def after(self, time_ns: int) -> Column:
        """Keep the rows that are later than this."""
        kept: list[Block] = []
        for block in (block for block in self.blocks if block.latest_ns > time_ns):
            if block.earliest_ns <= time_ns:
                rows = block.read()
                block = Block.of(rows[rows["time_ns"] > time_ns])
            kept.append(block)
        return Column(self.dtype, kept)

    def between(self, begin_ns: int, end_ns: int) -> Rows:
        """Return the rows from one time up to, and not at, another."""
        earliest, latest = self._times
        pieces = []
        for block in map(self.blocks.__getitem__, np.flatnonzero((latest >= begin_ns) & (earliest < end_ns))):
            rows = block.read()
            if block.earliest_ns < begin_ns or block.latest_ns >= end_ns:
                rows = rows.compress((rows["time_ns"] >= begin_ns) & (rows["time_ns"] < end_ns))
            pieces.append(rows)
        return joined(pieces, self.dtype)

    def around(self, begin_ns: int, end_ns: int, more: int) -> Rows:
        """Return the rows of a span and so many ``more`` on each side, of a column that is in time order."""
        earliest, latest = self._times
        first, after = int((latest < begin_ns).sum()), int((earliest <= end_ns).sum())
        rows = self._read(range(max(first - 1, 0), min(after + 1, len(self.blocks))))
        first, after = int((rows["time_ns"] < begin_ns).sum()), int((rows["time_ns"] <= end_ns).sum())
        return rows[max(first - more, 0) : after + more]

    def first_time_from(self, time_ns: int) -> int | None:
        """Return the earliest time of any row that is not before this one."""
        earliest, latest = self._times
        candidates = earliest[earliest >= time_ns]
        for number in np.flatnonzero((earliest < time_ns) & (latest >= time_ns)):
            times = self.blocks[number].read()["time_ns"]
            candidates = np.append(candidates, times[times >= time_ns].min())
        return int(candidates.min()) if len(candidates) else None

    @cached_property
    def _times(self) -> Ints:
        return np.array([block[1:3] for block in self.blocks], np.int64).reshape(-1, 2).T

    def _read(self, numbers: range) -> Rows:
        return joined([self.blocks[number].read() for number in numbers], self.dtype)
