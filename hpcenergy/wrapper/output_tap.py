"""Watching what a job prints, for --phase and --work-pattern, without changing it.

One process searches. It follows a file as that grows. Any other standard output passes through a second
process, which only copies, and never waits for the first. If that one is killed, the wrapper copies in its
place.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import select
import signal
import stat
import struct
import sys
import termios
import threading
import time
from collections.abc import Callable
from functools import partial

from hpcenergy.model.options import Options
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.wrapper.printed_lines import LOG, STDOUT, PrintedLines, note_unwatched

#: Before each piece for the search stand its time and its length. A length of 0 ends them.
_PIECE_HEAD = struct.Struct("qI")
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


def _channel() -> tuple[int, int]:
    """Make the two ends of what stands in for standard output. A terminal stays a terminal."""
    if not os.isatty(1):
        return os.pipe()
    ours, jobs = os.openpty()
    modes = termios.tcgetattr(jobs)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(jobs, termios.TCSANOW, modes)
    fcntl.ioctl(jobs, termios.TIOCSWINSZ, fcntl.ioctl(1, termios.TIOCGWINSZ, bytes(8)))
    return ours, jobs


def _ready(fds: list[int], milliseconds: int, event: int = select.POLLIN) -> set[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, event)
    return {fd for fd, _ in poll.poll(milliseconds)}


def _unread_bytes(fd: int) -> int:
    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)


def _pass_on(source: int) -> bytes:
    """Copy one piece to standard output. Return nothing at the end, or if its reader has gone."""
    # Only what a pipe takes at once is read, so that a kill finds nothing in our hands.
    _ready([1], -1, select.POLLOUT)
    room = _PIECE_BYTES
    with contextlib.suppress(OSError):
        room = max(fcntl.fcntl(1, fcntl.F_GETPIPE_SZ) - _unread_bytes(1) - select.PIPE_BUF, select.PIPE_BUF)
    with contextlib.suppress(OSError):
        data = rest = os.read(source, min(room, _PIECE_BYTES))
        while rest:
            try:
                rest = rest[os.write(1, rest) :]
            except BlockingIOError:
                _ready([1], -1, select.POLLOUT)
        return data
    return b""


class _Feed:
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
            self._pieces.append(_PIECE_HEAD.pack(time.time_ns(), len(data)) + data)
            self._bytes += len(self._pieces[-1])

    def send(self, milliseconds: int = 0) -> None:
        try:
            while self._pieces and _ready([self._fd], milliseconds, select.POLLOUT):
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


def _copy_to_the_end(source: int, stop: int, feed: _Feed) -> bool:
    """Pass the output on until ``stop`` can be read, and then what the job has left.

    Return False if the output has ended before, or its reader has gone.
    """
    while stop not in (fds := _ready([source, stop], 1 if feed.is_behind else -1)):
        if fds:
            if not (data := _pass_on(source)):
                return False
            feed.add(data)
        feed.send()
    # What the job has left running may print for ever. A terminal counts only some of its bytes.
    left = _unread_bytes(source) + _PIECE_BYTES
    while left > 0 and _ready([source], 0):
        if not (data := _pass_on(source)):
            return False
        feed.add(data)
        left -= len(data)
    return True


def _copy(source: int, stop: int, done: int, feed: _Feed) -> None:
    """Be the process that copies. It writes to ``done`` once the job's own output has been passed on."""
    is_open = _copy_to_the_end(source, stop, feed)
    if not is_open:
        os.close(source)  # Or the job would not learn that its reader has gone.
    feed.add(b"")
    with contextlib.suppress(OSError):
        os.write(done, b"!")
    while is_open or feed.is_behind:
        if is_open and _ready([source], 0 if feed.is_behind else -1) and not _pass_on(source):
            is_open = False
            os.close(source)
        feed.send(1)


_LOOK_MS = 20
#: How long the job's end waits for the search, or an interrupted job's for a slow reader.
_DRAIN_SECONDS = 10
_STACK_BYTES = 1 << 20
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}


def _reads_stdout(options: Options) -> bool:
    return bool(
        (options.phases and not options.phase_log) or (options.work_pattern and not options.work_from)
    )


class _Followed:
    """A file from its present end on. If it is replaced or emptied, it is read from its start."""

    def __init__(self, path: str) -> None:
        self._path, self._inode, self._offset = path, 0, 0
        with contextlib.suppress(OSError):
            status = os.stat(path)
            self._inode, self._offset = status.st_ino, status.st_size
        self._tail = self._read_before(self._offset)

    def _read(self, offset: int, size: int) -> bytes:
        # Opened anew each time, or NFS would not show what another node wrote.
        fd = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.pread(fd, size, offset)
        finally:
            os.close(fd)

    def _read_before(self, offset: int) -> bytes:
        with contextlib.suppress(OSError):
            return self._read(max(offset - 64, 0), min(offset, 64))
        return b""

    def news(self) -> bytes:
        with contextlib.suppress(OSError):
            inode, data = os.stat(self._path).st_ino, self._read(self._offset - len(self._tail), 1 << 20)
            if inode != self._inode or not data.startswith(self._tail):
                self._inode, self._offset, self._tail, data = inode, 0, b"", self._read(0, 1 << 20)
            new, self._tail = data[len(self._tail) :], data[-64:]
            self._offset += len(new)
            return new
        return b""


def _read(fd: int, size: int) -> bytes | None:
    """Read so many bytes, unless the pipe ends first."""
    data = b""
    while len(data) < size and (more := os.read(fd, size - len(data))):
        data += more
    return data if len(data) == size else None


def _search(lines: PrintedLines, files: dict[str, _Followed], feeds: list[int], stop: int, done: int) -> None:
    """Be the process that searches. ``feeds`` has the pipe from the one that copies, if there is one."""
    deadline, news = 0.0, {STDOUT: b""}
    while True:
        pause = 0 if any(news.values()) or (deadline and not feeds) else _LOOK_MS if files else 500
        fds = _ready([*feeds, *([] if deadline else [stop])], pause)
        news = {name: file.news() for name, file in files.items()}
        for name, data in (news or {STDOUT: b""}).items():
            lines.add(name, data, time.time_ns())
        if fds.intersection(feeds):
            time_ns, size = (
                _PIECE_HEAD.unpack(head) if (head := _read(feeds[0], _PIECE_HEAD.size)) else (0, 1)
            )
            if (piece := _read(feeds[0], size)) is None:
                lines.give_up("The output came faster than it could be searched, or its copying was killed")
            lines.add(STDOUT, piece or b"", time_ns)
            feeds = feeds if piece else []
        if deadline and not (feeds or any(news.values())):
            break
        if deadline and any(news.values()) and time.monotonic() > deadline:
            lines.give_up("The output came faster than it could be searched")
            break
        if stop in fds:
            if files and not _unread_bytes(stop):
                lines.give_up("hpcenergy was killed")
            deadline = time.monotonic() + _DRAIN_SECONDS / 2
    lines.finish()
    os.write(done, b"!")


def _fork(work: Callable[[], None], others: list[int]) -> int:
    """Do work in a child that ignores the job's signals, and does not hold these descriptors."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if pid := os.fork():
            return pid
        try:
            for fd in others:
                os.close(fd)
            work()
        finally:
            os._exit(0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Tap:
    """The processes that watch. ``stdout`` is what the job must get as its standard output, if not ours."""

    def __init__(self, spool: SpoolFolder, options: Options, output: int = 1) -> None:
        """Start them. ``output`` is where the job's standard output goes: our own, or a file."""
        self.stdout: int | None = None
        self._spool, self._searcher = spool, 0
        self._stop = self._stopper = self._source = -1
        #: What waits for each process, the copying one first, and does its part if it is killed.
        self._standbys: list[threading.Thread] = []
        if options.phases or _reads_stdout(options):
            try:
                self._start(options, output)
            except (OSError, termios.error) as error:
                spool.note_printed({"output_problems": [f"The job's output could not be watched ({error})"]})

    def _start(self, options: Options, output: int) -> None:
        files = {LOG: _Followed(options.phase_log)} if options.phases and options.phase_log else {}
        feed: list[int] = []
        if _reads_stdout(options):
            if stat.S_ISREG(os.fstat(output).st_mode) and os.access(
                path := f"/proc/self/fd/{output}", os.R_OK
            ):
                files[STDOUT] = _Followed(path)
            elif can_stand_in():
                source, stdout = _channel()
                feed = [*os.pipe(), source, stdout]
            else:
                raise OSError("it is no file, pipe or terminal that can be written to")
        (self._stop, self._stopper), (searched, done) = os.pipe(), os.pipe()
        search = partial(_search, PrintedLines(self._spool, options), files, feed[:1], self._stop, done)
        self._searcher = _fork(search, [self._stopper, *feed[1:]])
        _close(done, *feed[:1])
        self._standbys = [threading.Thread(target=self._await_search, args=[searched], daemon=True)]
        if feed:
            copied, done = os.pipe()
            # It keeps the stopper open, so that it goes on if the wrapper is killed.
            _fork(partial(_copy, source, self._stop, done, _Feed(feed[1])), [stdout])
            _close(done, feed[1])
            self._source, self.stdout = source, stdout
            os.register_at_fork(after_in_child=self._close_source)
            self._standbys.insert(0, threading.Thread(target=self._await_copy, args=[copied], daemon=True))

    def _close_source(self) -> None:
        source, self._source = self._source, -1
        _close(source)

    def _await_search(self, searched: int) -> None:
        if not os.read(searched, 1):
            note_unwatched(self._spool, "The search of the output was killed")
        os.close(searched)

    def _await_copy(self, copied: int) -> None:
        if not os.read(copied, 1):
            _copy_to_the_end(self._source, self._stop, _Feed(-1))
        self._close_source()

    def job_has_started(self) -> None:
        if self.stdout is not None:
            os.close(self.stdout)

    def stand_by(self) -> None:
        """Start the threads that notice if one of the processes is killed."""
        threading.stack_size(_STACK_BYTES)  # and not the program's limit, which may be more than all memory
        try:
            for thread in self._standbys:
                thread.start()
        except RuntimeError:  # No more threads are allowed.
            if not self._standbys[0].ident:
                self._close_source()

    def stop(self, is_hurried: bool = False) -> None:
        """Wait until the job's last lines are passed on, however slow their reader is, and are searched."""
        if not self._standbys:
            return
        os.write(self._stopper, b"!")
        for thread in self._standbys:
            if not thread.ident:
                thread.run()
            deadline = time.monotonic() + _DRAIN_SECONDS
            while thread.is_alive() and time.monotonic() < deadline:
                thread.join(0.1)
                if thread is not self._standbys[-1] and not (is_hurried or _ENDING & signal.sigpending()):
                    deadline = time.monotonic() + _DRAIN_SECONDS
            if thread.is_alive():
                return

    def reap(self) -> None:
        """Wait for a process that only followed files, and so ends once it is stopped."""
        if self._searcher:
            os.waitpid(self._searcher, 0)
            _close(self._stop, self._stopper)


def _close(*fds: int) -> None:
    for fd in fds:
        if fd >= 0:
            os.close(fd)
