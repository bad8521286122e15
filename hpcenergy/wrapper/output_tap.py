"""Watching what a job prints, for --phase and --work-pattern, without changing it.

A file is only followed as it grows. Any other standard output passes through a process of ours, which writes
each piece on before it looks at it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import stat
import termios
import time
from typing import NoReturn

from hpcenergy.spool.folder import SpoolFolder
from hpcenergy.wrapper.options import Options
from hpcenergy.wrapper.printed_lines import LOG, STDOUT, PrintedLines

_LOOK_MS, _PIECE_BYTES = 20, 1 << 16
#: How long the job's end waits for its last output, if the reader of that is slow.
_DRAIN_MS = 10_000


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


def _pass_on(source: int) -> bytes:
    """Copy one piece to standard output. Return nothing at the end, or if its reader has gone."""
    with contextlib.suppress(OSError):
        data = rest = os.read(source, _PIECE_BYTES)
        while rest:
            _ready([1], -1, select.POLLOUT)
            with contextlib.suppress(BlockingIOError):
                rest = rest[os.write(1, rest) :]
        return data
    return b""


def _watch(
    lines: PrintedLines, files: dict[str, _Followed], source: int | None, stop: int, done: int
) -> NoReturn:
    try:
        with contextlib.suppress(Exception):  # Whatever goes wrong here, the output must go on.
            deadline = None
            while deadline is None or time.monotonic() < deadline:
                fds = [*([] if source is None else [source]), *([] if deadline else [stop])]
                ready = _ready(fds, 0 if deadline else _LOOK_MS if files else 500)
                pieces = {name: file.news() for name, file in files.items()}
                if source is not None and source in ready and not pieces.setdefault(STDOUT, _pass_on(source)):
                    os.close(source)
                    source = None
                lines.add(pieces)
                if deadline and not any(pieces.values()):
                    break
                if stop in ready:
                    deadline = time.monotonic() + _DRAIN_MS / 2000
            lines.finish()
        os.close(done)
        # What the job left running may still print.
        while source is not None and _pass_on(source):
            pass
    finally:
        os._exit(0)


class Tap:
    """The process that watches. ``stdout`` is what the job must get as its standard output, if not ours."""

    def __init__(self, spool: SpoolFolder, options: Options, output: int = 1) -> None:
        """Start it. ``output`` is where the job's standard output goes: our own, or a file."""
        self.stdout: int | None = None
        self._pid, self._output = 0, output
        self._ends: list[int] = []
        if options.phases or _reads_stdout(options):
            try:
                self._start(spool, options)
            except (OSError, termios.error) as error:
                self.stdout = None
                spool.note_printed({"output_problems": [f"The job's output could not be watched ({error})"]})

    def _start(self, spool: SpoolFolder, options: Options) -> None:
        files = {LOG: _Followed(options.phase_log)} if options.phases and options.phase_log else {}
        source = None
        if _reads_stdout(options):
            if stat.S_ISREG(os.fstat(self._output).st_mode) and os.access(
                path := f"/proc/self/fd/{self._output}", os.R_OK
            ):
                files[STDOUT] = _Followed(path)
            else:
                source, self.stdout = _channel()
        (stop, stopper), (heard, done) = os.pipe(), os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._pid = os.fork()
            if not self._pid:
                for fd in (stopper, heard, *([] if self.stdout is None else [self.stdout])):
                    os.close(fd)
                _watch(PrintedLines(spool, options), files, source, stop, done)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for fd in (stop, done, *([] if source is None else [source])):
            os.close(fd)
        self._ends = [stopper, heard]

    def job_has_started(self) -> None:
        if self.stdout is not None:
            os.close(self.stdout)

    def stop(self) -> None:
        """Wait until the job's last lines are written on and noted. An early child may hold our pipe too."""
        if self._ends:
            with contextlib.suppress(OSError):
                os.write(self._ends[0], b"!")
            _ready(self._ends[1:], _DRAIN_MS)
            for fd in self._ends:
                os.close(fd)

    def reap(self) -> None:
        """Wait for a process that only followed files, and so ends once it is stopped."""
        if self._pid:
            os.waitpid(self._pid, 0)
