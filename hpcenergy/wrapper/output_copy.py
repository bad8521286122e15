"""Copying a job's standard output on unchanged, and feeding a search that never holds it up."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import select
import stat
import struct
import sys
import termios
import time

#: Before each piece for the search stand its time and its length. A length of 0 ends them.
PIECE = struct.Struct("qI")
_PIECE_BYTES = 1 << 16
#: How far the search may fall behind.
_BACKLOG_BYTES = 128 << 20


def can_stand_in() -> bool:
    """A device such as /dev/full refuses writes, and the job must get that error itself."""
    try:
        status = os.fstat(1)
    except OSError:
        return False
    is_device = stat.S_ISCHR(status.st_mode) and not os.isatty(1)
    is_writable = fcntl.fcntl(1, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    return is_writable and (not is_device or status.st_rdev == os.stat(os.devnull).st_rdev)


def channel() -> tuple[int, int]:
    """Make the two ends of what stands in for standard output. A terminal stays a terminal."""
    if not os.isatty(1):
        return os.pipe()
    ours, jobs = os.openpty()
    modes = termios.tcgetattr(jobs)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(jobs, termios.TCSANOW, modes)
    fcntl.ioctl(jobs, termios.TIOCSWINSZ, fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8)))
    return ours, jobs


def ready(fds: list[int], milliseconds: int, event: int = select.POLLIN) -> set[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, event)
    return {fd for fd, _ in poll.poll(milliseconds)}


def unread_bytes(fd: int) -> int:
    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)


def _pass_on(source: int) -> bytes:
    """Copy one piece to standard output. Return nothing at the end, or if its reader has gone."""
    # Only what a pipe takes at once is read, so that a kill finds nothing in our hands.
    ready([1], -1, select.POLLOUT)
    room = _PIECE_BYTES
    with contextlib.suppress(OSError):
        room = max(fcntl.fcntl(1, fcntl.F_GETPIPE_SZ) - unread_bytes(1) - select.PIPE_BUF, select.PIPE_BUF)
    with contextlib.suppress(OSError):
        data = rest = os.read(source, min(room, _PIECE_BYTES))
        while rest:
            try:
                rest = rest[os.write(1, rest) :]
            except BlockingIOError:
                ready([1], -1, select.POLLOUT)
        return data
    return b""


class Feed:
    """The pieces on their way to the search. If that dies or falls too far behind, they are dropped."""

    def __init__(self, fd: int) -> None:
        self._fd, self._pieces, self._bytes = fd, collections.deque[bytes](), 0
        if fd >= 0:
            os.set_blocking(fd, False)

    @property
    def is_behind(self) -> bool:
        return bool(self._pieces)

    def add(self, data: bytes) -> None:
        if self._fd >= 0:
            self._pieces.append(PIECE.pack(time.time_ns(), len(data)) + data)
            self._bytes += len(self._pieces[-1])

    def send(self, milliseconds: int = 0) -> None:
        try:
            while self._pieces and ready([self._fd], milliseconds, select.POLLOUT):
                piece = self._pieces.popleft()
                self._bytes -= (count := os.write(self._fd, piece))
                self._pieces.extendleft([piece[count:]] if piece[count:] else [])
        except OSError:
            self.close()
        if self._bytes > _BACKLOG_BYTES:
            self.close()

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
        self._fd, self._bytes = -1, 0
        self._pieces.clear()


def copy_to_the_end(source: int, stop: int, feed: Feed) -> bool:
    """Pass the output on until ``stop`` can be read, and then what the job has left.

    Return False if the output has ended before, or its reader has gone.
    """
    while stop not in (fds := ready([source, stop], 1 if feed.is_behind else -1)):
        if fds:
            if not (data := _pass_on(source)):
                return False
            feed.add(data)
        feed.send()
    # What the job has left running may print for ever. A terminal counts only some of its bytes.
    left = unread_bytes(source) + _PIECE_BYTES
    while left > 0 and ready([source], 0):
        if not (data := _pass_on(source)):
            return False
        feed.add(data)
        left -= len(data)
    return True


def copy(source: int, stop: int, done: int, feed: Feed) -> None:
    """Be the process that copies. It writes to ``done`` once the job's own output has been passed on."""
    is_open = copy_to_the_end(source, stop, feed)
    if not is_open:
        os.close(source)  # Or the job would not learn that its reader has gone.
    feed.add(b"")
    with contextlib.suppress(OSError):
        os.write(done, b"!")
    while is_open or feed.is_behind:
        if is_open and ready([source], 0 if feed.is_behind else -1) and not _pass_on(source):
            is_open = False
            os.close(source)
        feed.send(1)
