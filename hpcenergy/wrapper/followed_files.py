"""Reading what a job adds to files, as they grow."""

from __future__ import annotations

import contextlib
import os
import stat

from hpcenergy.system.work import read_at, read_before

PIECE_BYTES = 1 << 17
#: A log that has lost its end, but begins with so much of what it had, is being continued.
_HEAD_BYTES = 4096


class Followed:
    """A file from ``start`` on, or from its present end. If it is replaced or emptied, it is read anew."""

    def __init__(self, path: str, start: int | None = None) -> None:
        self._path, self._inode, self._changed_ns = path, 0, 0
        self._start, self._offset, self._head, self._tail = 0, 0, b"", b""
        self._is_jobs = start is not None
        #: How often the job has overwritten it, and whether it has gone since. Each may have cost some lines.
        self.rewrites, self.is_gone = 0, False
        #: Whether the job dropped the end of an earlier log and went on there, as from a checkpoint.
        self.is_continued = False
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                self._inode, self._head = status.st_ino, read_at(path, 0, _HEAD_BYTES)
                self._go_to(status.st_size if start is None else start)

    def _go_to(self, offset: int) -> None:
        self._start, self._offset, self._tail = offset, offset, read_before(self._path, offset)

    def earlier(self) -> bytes:
        """Return the last of what stands before the job's own lines."""
        with contextlib.suppress(OSError):
            return read_before(self._path, self._start, PIECE_BYTES)
        return b""

    def news(self) -> bytes:
        try:
            status = os.stat(self._path)
            self.is_gone = False
            return self._news(status) if stat.S_ISREG(status.st_mode) else b""
        except OSError:
            self.is_gone = self._is_jobs
            return b""

    def _news(self, status: os.stat_result) -> bytes:
        data = read_at(self._path, self._offset - len(self._tail), PIECE_BYTES + len(self._tail))
        is_emptied = not (status.st_size or self._offset) and self._changed_ns not in (0, status.st_mtime_ns)
        self._changed_ns = status.st_mtime_ns
        if status.st_ino != self._inode or is_emptied or not data.startswith(self._tail):
            has_head = len(self._head) == _HEAD_BYTES and read_at(self._path, 0, _HEAD_BYTES) == self._head
            is_continued = has_head and status.st_ino == self._inode and not self._is_jobs
            self._go_to(min(status.st_size, self._offset) if is_continued else 0)
            self.is_continued |= is_continued
            self.rewrites += self._is_jobs
            self._inode, self._is_jobs = status.st_ino, True
            data = read_at(self._path, self._offset - len(self._tail), PIECE_BYTES + len(self._tail))
        if new := data[len(self._tail) :]:
            self._tail, self._offset, self._is_jobs = data[-64:], self._offset + len(new), True
        return new


class Redirections:
    """The files that the job's programs have as their output: see follow_output in launch/hook/follow.c."""

    def __init__(self, folder: str, followed: list[os.stat_result]) -> None:
        self._folder, self._followed, self._links = folder, followed, set[str]()
        with contextlib.suppress(OSError):
            os.mkdir(folder, 0o700)

    def new(self) -> dict[str, Followed]:
        found = []
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self._folder)) - self._links:
                link = os.path.join(self._folder, name)
                size, _, path = os.readlink(link).partition(" ")
                self._links.add(name)
                if size.isdecimal() and not self._is_followed(path):
                    found.append((os.lstat(link).st_mtime_ns, path, int(size)))
        return {path: Followed(path, size) for _, path, size in sorted(found)}

    def _is_followed(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return any(os.path.samestat(os.stat(path), one) for one in self._followed)
        return False
