"""Finding the starts of phases, and the amount of work, in what a job prints."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial

from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata, PhaseStart
from hpcenergy.model.options import Options
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system import work

STDOUT, LOG = "stdout", "log"
MOST_STARTS = 10_000
#: The phase that follows once the output is searched no longer.
UNWATCHED = "(not watched)"

#: A pattern is given up if one piece takes it this long, or all take ten times that and this part of the
#: job's time.
_PATIENCE_SECONDS, _MOST_OF_THE_TIME = 0.5, 0.2
#: C's usual buffer. So much at once was probably held back.
_BUFFER_BYTES = 4096
_LONGEST_LINE_BYTES = 1 << 16
_WRITE_SECONDS = 1.0
_LOG_SECONDS = 60.0


class PrintedLines:
    """Takes the output piece by piece, and keeps the spool's note of it up to date."""

    def __init__(self, spool: SpoolFolder, options: Options) -> None:
        self._spool, self._options = spool, options
        self._phase_source = LOG if options.phase_log else STDOUT
        self._phases = {name: work.compiled(text, "--phase") for name, text in options.phases.items()}
        self._work = None
        if options.work_pattern and not options.work_from:
            self._work = work.compiled(options.work_pattern, "--work-pattern")
        self._starts: list[PhaseStart] = []
        self._works: list[float] = []
        self._problems: list[str] = []
        self._rest = dict.fromkeys((STDOUT, LOG), b"")
        self._before_ns = dict.fromkeys((STDOUT, LOG), time.time_ns())
        #: The starts in the latest piece, if it had several lines, and when the piece before it came.
        self._in_a_burst: tuple[list[PhaseStart], int] = [], 0
        #: The two longest pauses before a piece of whole lines, since a phase last started.
        self._pauses_ns: list[int] = []
        self._begin, self._spent, self._written = time.monotonic(), 0.0, (0.0, 0)

    def add(self, source: str, data: bytes, time_ns: int) -> None:
        """Search a piece that came at this time."""
        if data:
            self._add(source, data, time_ns)
        if len(self._starts) > self._written[1] and time.monotonic() > self._written[0] + _WRITE_SECONDS:
            self._write()

    def give_up(self, problem: str) -> None:
        """Search no further. A part of the work must not pass for all of it."""
        self._problems.append(f"{problem}, so the later output was not searched")
        self._end_phases(self._before_ns[self._phase_source])
        self._work, self._works = None, []

    def _end_phases(self, time_ns: int) -> None:
        if self._phases and self._starts:
            self._starts.append(PhaseStart(name=UNWATCHED, time_ns=time_ns, earliest_ns=time_ns))
        self._phases = {}

    def _add(self, source: str, data: bytes, now_ns: int) -> None:
        text = (self._rest[source] + data).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        whole, newline, rest = text.rpartition(b"\n")
        lines = whole.decode(errors="replace").split("\n") if newline else []
        self._rest[source] = rest[-_LONGEST_LINE_BYTES:]
        if source == self._phase_source and self._phases:
            count, before_ns = len(self._starts), self._before_ns[source]
            # A log is buffered, so only a line that ends what was written is known to be fresh.
            is_held = len(data) >= _BUFFER_BYTES or bool(rest)
            earliest = [before_ns if is_held or source == LOG else now_ns] * (len(lines) - 1)
            earliest.append(before_ns if is_held else now_ns)
            if not self._in_time(partial(self._find_phases, lines, earliest, now_ns), "--phase"):
                self._end_phases(now_ns)
            # A program that has been printing line by line, at about this pace, has no buffer to empty.
            is_steady = len(self._pauses_ns) > 1 and now_ns - before_ns < 2 * self._pauses_ns[0]
            self._in_a_burst = self._starts[count:] if lines[1:] and not is_steady else [], before_ns
            pauses = [] if is_held or self._starts[count:] else [*self._pauses_ns, now_ns - before_ns]
            self._pauses_ns = sorted(pauses)[-2:]
        if (
            source == STDOUT
            and self._work
            and not self._in_time(partial(self._find_work, lines), "--work-pattern")
        ):
            self._work, self._works = None, []
        self._before_ns[source] = now_ns

    def _in_time(self, search: Callable[[], None], option: str) -> bool:
        begin = time.monotonic()
        allowed = 10 * _PATIENCE_SECONDS + _MOST_OF_THE_TIME * (begin - self._begin) - self._spent
        try:
            with work.time_limit(min(max(allowed, 0.001), _PATIENCE_SECONDS), option):
                search()
        except Error as error:
            self._problems.append(f"{error.cause}, so the later output was not searched")
            return False
        finally:
            self._spent += time.monotonic() - begin
        return True

    def _find_phases(self, lines: list[str], earliest: list[int], now_ns: int) -> None:
        if not any(any(map(regex.search, map(str.rstrip, lines))) for regex in self._phases.values()):
            return
        for line, earliest_ns in zip(lines, earliest, strict=False):
            name = next((name for name, regex in self._phases.items() if regex.search(line.rstrip())), None)
            if name is not None and not (self._starts and self._starts[-1]["name"] == name):
                if len(self._starts) == MOST_STARTS:
                    raise Error(f"--phase matched {MOST_STARTS:,} times")
                self._starts.append(PhaseStart(name=name, time_ns=now_ns, earliest_ns=earliest_ns))

    def _find_work(self, lines: list[str]) -> None:
        assert self._work
        if not any(map(self._work.search, {*lines, *map(str.rstrip, lines)})):
            return
        found = [
            amount for line in lines for amount in work.works_in_line(self._work, line, "the job's output")
        ]
        if found:
            self._works = [sum(self._works + found) if self._options.work_sum else found[-1]]

    def finish(self) -> None:
        # A buffer is emptied at the program's exit, however little it holds.
        for start in self._in_a_burst[0]:
            start["earliest_ns"] = self._in_a_burst[1]
        for source in (source for source, rest in self._rest.items() if rest):
            self._add(source, b"\n", self._before_ns[source])
        if self._work and not any(self._works):
            self._problems.append("No line of the job's output gave --work-pattern an amount of work")
        self._write()

    def _write(self) -> None:
        self._written = time.monotonic(), len(self._starts)
        found = JobMetadata(phase_starts=self._starts, output_problems=self._problems)
        self._spool.note_printed(found | ({"work": self._works[0]} if any(self._works) else {}))


def note_unwatched(spool: SpoolFolder, problem: str) -> None:
    """Note that the search has just ended, and may not have written what it found in its last second."""
    starts = spool.job().get("phase_starts", [])
    if starts:
        time_ns = max(time.time_ns() - int(_WRITE_SECONDS * 1e9), starts[-1]["time_ns"])
        starts.append(PhaseStart(name=UNWATCHED, time_ns=time_ns, earliest_ns=time_ns))
    spool.note_printed(
        {"phase_starts": starts, "output_problems": [f"{problem}, so the later output was not searched"]}
    )


def note_work_in_log(spool: SpoolFolder) -> None:
    """Read an ended job's work from the log that --work-from named, unless that was done already."""
    job = spool.job()
    if not (log := job.get("work_from")) or "work_was_read" in job:
        return
    found = JobMetadata(work_was_read=True)
    try:
        if os.path.isfile(log) and os.path.getmtime(log) < job.get("begin_epoch_ns", 0) / 1e9 - 2:
            raise Error(f"{log} is older than the job")
        if os.path.exists(log) and not os.path.isfile(log):
            raise Error(f"{log} is not a plain file")
        with work.time_limit(_LOG_SECONDS, "--work-pattern"):
            works = work.works_in_log(log, job.get("work_pattern") or "")
        found["work"] = work.parse_work(
            sum(works) if job.get("work_sum") else works[-1], f"the work in {log},"
        )
    except Error as error:
        found["output_problems"] = [
            *job.get("output_problems", []),
            f"The work is unknown: {error.cause}",
        ]
    spool.note_printed(found)
