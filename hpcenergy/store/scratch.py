"""A place for rows that are too many for memory: a file with no name, which no crash leaves behind."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, TypeVar

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model import stored
from hpcenergy.model.recording import Rows
from hpcenergy.model.stored import Block, Column

_T = TypeVar("_T")


class Scratch:
    """Keeps what it is given in a folder's file system, or with no folder, in memory."""

    def __init__(self, folder: str | None = None) -> None:
        self._file: IO[bytes] | None = None
        self._size = 0
        if folder is not None:
            self._folder = folder if os.access(folder, os.W_OK) else tempfile.gettempdir()
            self._file = self._checked(lambda: tempfile.TemporaryFile("w+b", 0, dir=self._folder))  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def column(self, dtype: np.dtype[np.void], pieces: Iterable[Rows]) -> Column:
        return Column(dtype, (block for rows in pieces for block in self.blocks(rows)))

    def blocks(self, rows: Rows) -> Iterator[Block]:
        if not self._file:
            yield from Column.of(rows).blocks
            return
        offset = self._write(np.ascontiguousarray(rows).view(np.uint8).data)
        for first in range(0, len(rows), stored.BLOCK_ROWS):
            part = rows[first : first + stored.BLOCK_ROWS]
            yield Block.of(part, partial(self._rows, offset + first * rows.itemsize, part.nbytes, rows.dtype))

    def keep(self, data: bytes) -> Callable[[], bytes]:
        """Return the way to get some bytes back."""
        return partial(self._read, self._write(memoryview(data)), len(data)) if self._file else lambda: data

    def _write(self, data: memoryview) -> int:
        assert self._file
        offset, self._size = self._size, self._size + len(data)
        while data:
            data = data[self._checked(partial(self._file.write, data)) :]
        return offset

    def _read(self, offset: int, size: int) -> bytes:
        assert self._file
        return os.pread(self._file.fileno(), size, offset)

    def _rows(self, offset: int, size: int, dtype: np.dtype[np.void]) -> Rows:
        return np.frombuffer(self._read(offset, size), dtype)

    def _checked(self, call: Callable[[], _T]) -> _T:
        try:
            return call()
        except OSError as error:
            raise Error(
                f"cannot keep a temporary copy of a node's recording in {self._folder}: {error.strerror}",
                "make room there, and try again",
            ) from None
