"""Mending a spool that lies in the job's own folder, from copies that a sampler keeps on its node.

The job may delete the spool, move it away, or put an older copy in its place. Its files only grow, so in each
case it is enough to write a missing tail. Two samplers that do so at once write the same bytes.
"""

from __future__ import annotations

import contextlib
import os

from hpcenergy.spool.format import END_BYTES, SUFFIX

#: /tmp may be memory. What comes later than this cannot be mended.
_MOST_BYTES = 256 << 20
_PIECE_BYTES = 1 << 20
#: The wrapper replaces its other files whole, and again at the job's end.
_ONLY_GROW = (SUFFIX, ".launch", "hpcenergy-job.json")


class Copies:
    """The copies, as pieces of one file that has no name."""

    def __init__(self, spool: str) -> None:
        self._spool, self._used, self._fd, self._above = spool, 0, -1, -1
        #: The offset and length of each file's pieces, and their sum.
        self._pieces: dict[str, list[tuple[int, int]]] = {}
        self._sizes: dict[str, int] = {}
        self._finished: set[str] = set()
        with contextlib.suppress(OSError):
            self._above = os.open(os.path.dirname(spool), os.O_PATH)
            path = f"/tmp/hpcenergy-{os.urandom(8).hex()}"
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(path)

    def folder(self) -> str:
        """Return the spool, made anew if it is gone. If the job has moved its own folder, follow that."""
        above, name = os.path.split(self._spool)
        spool = self._spool if os.path.isdir(above) else f"/proc/self/fd/{self._above}/{name}"
        if not os.path.isdir(spool):
            with contextlib.suppress(FileExistsError):
                os.mkdir(spool)
        return spool

    def add(self, name: str, offset: int, data: bytes | bytearray) -> bool:
        """Keep a file's next bytes, and tell whether there was room."""
        with contextlib.suppress(OSError):
            fits = offset == self._sizes.get(name, 0) and self._used + len(data) <= _MOST_BYTES
            if fits and os.pwrite(self._fd, data, self._used) == len(data):
                self._pieces.setdefault(name, []).append((self._used, len(data)))
                self._sizes[name] = offset + len(data)
                self._used += len(data)
                return True
        return False

    def restore(self, name: str, fd: int) -> None:
        """Write what an open file lacks."""
        if (size := os.fstat(fd).st_size) < self._sizes.get(name, 0):
            at = 0
            for offset, length in self._pieces[name]:
                if at + length > size and os.pwrite(fd, os.pread(self._fd, length, offset), at) < length:
                    raise OSError("the disk is full")
                at += length

    def guard(self, own: str, check_all: bool) -> None:
        """Copy and mend the files of others, which may have ended. ``own`` is this sampler's file."""
        with contextlib.suppress(OSError):
            folder = self.folder()
            names = {name for name in os.listdir(folder) if name.endswith(_ONLY_GROW)}
            finished = set() if check_all else self._finished & names
            for name in (names | self._sizes.keys()) - finished - {own}:
                fd = os.open(os.path.join(folder, name), os.O_RDWR | os.O_CREAT, 0o600)
                try:
                    self._guard_file(name, fd)
                finally:
                    os.close(fd)

    def _guard_file(self, name: str, fd: int) -> None:
        self.restore(name, fd)
        self._sizes.setdefault(name, 0)
        while data := os.pread(fd, _PIECE_BYTES, self._sizes[name]):
            if not self.add(name, self._sizes[name], data):
                break
            if data.endswith(END_BYTES):
                self._finished.add(name)
