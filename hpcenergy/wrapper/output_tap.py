"""Watching what a job prints, for --phase and --work-pattern, without changing it.

One process searches. It follows files as they grow. A standard output or error that is no file passes through
a process of its own, which only copies, and never waits for the first. If that one is killed, the wrapper
copies in its place.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import math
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
from typing import NamedTuple

from hpcenergy.model.options import Options
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.wrapper.followed_files import Followed, Redirections
from hpcenergy.wrapper.printed_lines import (
    LOG_SECONDS,
    PHASE_LOG,
    STDERR,
    STDOUT,
    WORK_LOG,
    PrintedLines,
    note_unwatched,
)

#: Before each piece for the search stand its time and its length. A length of 0 ends them.
_PIECE_HEAD = struct.Struct("qI")
_PIECE_BYTES = 1 << 16
#: How far the search may fall behind.
_BACKLOG_BYTES = 128 << 20


def can_stand_in(fd: int = 1) -> bool:
    """A device such as /dev/full refuses writes, and the job must get that error itself."""
    try:
        status = os.fstat(fd)
    except OSError:
        return False
    is_device = stat.S_ISCHR(status.st_mode) and not os.isatty(fd)
    is_writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    return is_writable and (not is_device or status.st_rdev == os.stat(os.devnull).st_rdev)


def _channel(fd: int) -> tuple[int, int]:
    """Make the two ends of what stands in for a descriptor. A terminal stays a terminal."""
    if not os.isatty(fd):
        return os.pipe()
    ours, jobs = os.openpty()
    modes = termios.tcgetattr(jobs)
    modes[1] &= ~termios.OPOST
    termios.tcsetattr(jobs, termios.TCSANOW, modes)
    fcntl.ioctl(jobs, termios.TIOCSWINSZ, fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)))
    return ours, jobs


def _ready(fds: list[int], milliseconds: int, event: int = select.POLLIN) -> set[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, event)
    return {fd for fd, _ in poll.poll(milliseconds)}


def _unread_bytes(fd: int) -> int:
    return int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder)


def _pass_on(source: int, target: int) -> bytes:
    """Copy one piece. Return nothing at the end, or if its reader has gone."""
    # Only what a pipe takes at once is read, so that a kill finds nothing in our hands.
    _ready([target], -1, select.POLLOUT)
    room = _PIECE_BYTES
    with contextlib.suppress(OSError):
        room = max(
            fcntl.fcntl(target, fcntl.F_GETPIPE_SZ) - _unread_bytes(target) - select.PIPE_BUF, select.PIPE_BUF
        )
    with contextlib.suppress(OSError):
        data = rest = os.read(source, min(room, _PIECE_BYTES))
        while rest:
            try:
                rest = rest[os.write(target, rest) :]
            except BlockingIOError:
                _ready([target], -1, select.POLLOUT)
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


def _copy_to_the_end(source: int, target: int, stop: int, feed: _Feed) -> bool:
    """Pass the output on until ``stop`` can be read, and then what the job has left.

    Return False if the output has ended before, or its reader has gone.
    """
    while stop not in (fds := _ready([source, stop], 1 if feed.is_behind else -1)):
        if fds:
            if not (data := _pass_on(source, target)):
                return False
            feed.add(data)
        feed.send()
    # What the job has left running may print for ever. A terminal counts only some of its bytes.
    left = _unread_bytes(source) + _PIECE_BYTES
    while left > 0 and _ready([source], 0):
        if not (data := _pass_on(source, target)):
            return False
        feed.add(data)
        left -= len(data)
    return True


def _copy(source: int, target: int, stop: int, done: int, feed: _Feed) -> None:
    """Be the process that copies. It writes to ``done`` once the job's own output has been passed on."""
    is_open = _copy_to_the_end(source, target, stop, feed)
    if not is_open:
        os.close(source)  # Or the job would not learn that its reader has gone.
    feed.add(b"")
    with contextlib.suppress(OSError):
        os.write(done, b"!")
    while is_open or feed.is_behind:
        if is_open and _ready([source], 0 if feed.is_behind else -1) and not _pass_on(source, target):
            is_open = False
            os.close(source)
        feed.send(1)


_LOOK_MS, _LOOKS_APART = 20, 20
#: While the job runs, the search takes at most so many seconds, and this part of the job's time.
_FREE_SECONDS, _MOST_OF_THE_TIME = 5, 0.2
#: How long an interrupted job's end waits for the search, or for a slow reader.
_DRAIN_SECONDS = 10
_STACK_BYTES = 1 << 20
_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}


def reads_output(options: Options) -> bool:
    return bool(
        (options.phases and not options.phase_log) or (options.work_pattern and not options.work_from)
    )


def _is_interactive_shell(command: list[str]) -> bool:
    is_shell = bool(command) and os.path.basename(command[0]) in ("sh", "bash", "dash", "ksh", "zsh", "tcsh")
    return is_shell and all(word.startswith("-") for word in command[1:])


def _read(fd: int, size: int) -> bytes | None:
    """Read so many bytes, unless the pipe ends first."""
    data = b""
    while len(data) < size and (more := os.read(fd, size - len(data))):
        data += more
    return data if len(data) == size else None


def _search(
    lines: PrintedLines, redirections: Redirections | None, feeds: dict[int, str], stop: int, done: int
) -> None:
    """Be the process that searches. ``feeds`` has the pipes from those that copy."""
    begin, looked, deadline = time.monotonic(), 0.0, 0.0
    looked_ns, is_new, needs_wrapper = time.time_ns(), False, bool(lines.files)
    while True:
        if not deadline:
            allowed = _FREE_SECONDS + _MOST_OF_THE_TIME * (time.monotonic() - begin)
            _ready([stop], max(round((time.process_time() - allowed) / _MOST_OF_THE_TIME * 1000), 0))
        pause = 0 if is_new or (deadline and not feeds) else _LOOK_MS
        fds = _ready([*feeds, *([] if deadline else [stop])], pause)
        for fd in fds.intersection(feeds):
            time_ns, size = _PIECE_HEAD.unpack(head) if (head := _read(fd, _PIECE_HEAD.size)) else (0, 1)
            if (piece := _read(fd, size)) is None:
                lines.give_up("The output came faster than it could be searched, or its copying was killed")
            lines.add(feeds[fd] if piece else feeds.pop(fd), piece or b"", time_ns)
        if is_new or deadline or time.monotonic() > looked:
            now = time.monotonic()
            lines.follow(redirections.new() if redirections else {}, looked_ns)
            looked_ns, is_new = time.time_ns(), lines.look()
            # Many files, or a slow file system, are looked at less often.
            looked = now + (0 if is_new else (time.monotonic() - now) * _LOOKS_APART)
        if deadline and not (feeds or is_new):
            break
        if deadline and is_new and time.monotonic() > deadline:
            lines.give_up("The output came faster than it could be searched")
            break
        if stop in fds:
            if needs_wrapper and not _unread_bytes(stop):
                lines.give_up("hpcenergy was killed")
            deadline = time.monotonic() + (LOG_SECONDS if _unread_bytes(stop) == 1 else _DRAIN_SECONDS / 2)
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


class _Copy(NamedTuple):
    """The way of one stream: from ``stand_in`` to ``source``, and on to our own descriptor and the search."""

    name: str
    targets: list[int]
    source: int
    stand_in: int
    searched: int
    fed: int


class Tap:
    """The processes that watch. ``stand_ins`` has what the job must get in place of our 1 and 2."""

    def __init__(self, spool: SpoolFolder, options: Options, log: int | None = None) -> None:
        """Start them. The job's output goes where our own does, or to the file ``log``."""
        self.stand_ins: dict[int, int] = {}
        self._spool, self._searcher = spool, 0
        self._stop = self._stopper = -1
        #: For each of our descriptors that has a stand-in, the end from which that is read.
        self._sources: dict[int, int] = {}
        #: What waits for each process, the searching one last, and does its part if it is killed.
        self._standbys: list[threading.Thread] = []
        if options.phases or options.work_pattern:
            try:
                self._start(options, {STDOUT: 1, STDERR: 2} if log is None else {STDOUT: log})
            except (OSError, termios.error) as error:
                spool.note_printed({"output_problems": [f"The job's output could not be watched ({error})"]})

    def _start(self, options: Options, streams: dict[str, int]) -> None:
        logs = {PHASE_LOG: options.phase_log, WORK_LOG: options.work_from}
        files = {name: Followed(path) for name, path in logs.items() if path}
        followed: list[os.stat_result] = []
        copies: list[_Copy] = []
        streams = {name: fd for name, fd in streams.items() if reads_output(options) and can_stand_in(fd)}
        if os.isatty(2) and _is_interactive_shell(self._spool.job().get("command", [])):
            streams.pop(STDERR, None)  # Its job control needs the real terminal there.
        for name, fd in streams.items():
            if os.path.isfile(path := f"/proc/self/fd/{fd}") and os.access(path, os.R_OK):
                if not (followed and os.path.samestat(followed[0], os.fstat(fd))):
                    files[name] = Followed(path)
                    followed.append(os.fstat(fd))
            elif copies and os.path.sameopenfile(1, fd):
                copies[0].targets.append(fd)  # One stand-in for both keeps their order.
            else:
                copies.append(_Copy(name, [fd], *_channel(fd), *os.pipe()))
        (lines := PrintedLines(self._spool, options)).follow(files, time.time_ns())
        redirections = Redirections(self._spool.outputs_folder, followed) if reads_output(options) else None
        (self._stop, self._stopper), (searched, done) = os.pipe(), os.pipe()
        feeds = {one.searched: one.name for one in copies}
        ends = {fd for one in copies for fd in (one.source, one.stand_in, one.fed)}
        search = partial(_search, lines, redirections, feeds, self._stop, done)
        self._searcher = _fork(search, [self._stopper, *ends])
        _close(done, *feeds)
        self._standbys = [threading.Thread(target=self._await_search, args=[searched], daemon=True)]
        for one in copies:
            (copied, done), target = os.pipe(), one.targets[0]
            # It keeps the stopper open, so that it goes on if the wrapper is killed.
            copy = partial(_copy, one.source, target, self._stop, done, _Feed(one.fed))
            _fork(copy, list((ends | set(streams.values())) - {one.source, one.fed, target}))
            _close(done, one.fed)
            ends.remove(one.fed)
            self._sources[target] = one.source
            self.stand_ins |= dict.fromkeys(one.targets, one.stand_in)
            self._standbys.insert(
                0, threading.Thread(target=self._await_copy, args=[copied, target], daemon=True)
            )
        if copies:
            os.register_at_fork(after_in_child=self._close_sources)

    def _close_sources(self) -> None:
        while self._sources:
            os.close(self._sources.popitem()[1])

    def _await_search(self, searched: int) -> None:
        if not os.read(searched, 1):
            note_unwatched(self._spool, "The search of the output was killed")
        os.close(searched)

    def _await_copy(self, copied: int, target: int) -> None:
        if not os.read(copied, 1):
            _copy_to_the_end(self._sources.get(target, -1), target, self._stop, _Feed(-1))
        _close(self._sources.pop(target, -1))

    def job_has_started(self) -> None:
        _close(*set(self.stand_ins.values()))

    def stand_by(self) -> None:
        """Start the threads that notice if one of the processes is killed."""
        threading.stack_size(_STACK_BYTES)  # and not the program's limit, which may be more than all memory
        try:
            for thread in self._standbys:
                thread.start()
        except RuntimeError:  # No more threads are allowed.
            if not all(thread.ident for thread in self._standbys[:-1]):
                self._close_sources()

    def stop(self, is_hurried: bool = False) -> None:
        """Wait until the job's last lines are passed on, however slow their reader is, and are searched."""
        if not self._standbys:
            return
        os.write(self._stopper, b"!!" if is_hurried else b"!")
        for thread in self._standbys:
            if not thread.ident:
                thread.run()
            is_search, deadline = thread is self._standbys[-1], time.monotonic() + _DRAIN_SECONDS
            latest = deadline + LOG_SECONDS if is_search else math.inf
            while thread.is_alive() and time.monotonic() < deadline:
                thread.join(0.1)
                if not (is_hurried or _ENDING & signal.sigpending()):
                    deadline = min(time.monotonic() + _DRAIN_SECONDS, latest)
            if thread.is_alive():
                note_unwatched(self._spool, "The search of the output did not end in time")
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
