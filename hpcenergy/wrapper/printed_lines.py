"""Finding the starts of phases, and the amount of work, in what a job prints."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from hpcenergy.errors import Error
from hpcenergy.model import matches
from hpcenergy.model.metadata import JobMetadata, PhaseStart
from hpcenergy.model.options import Options
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.system import work
from hpcenergy.wrapper.followed_files import PIECE_BYTES, Followed

#: The sources of lines. A file into which the job has redirected its output goes by its path.
STDOUT, STDERR, PHASE_LOG, WORK_LOG = "stdout", "stderr", "phase log", "work log"
MOST_STARTS = 10_000
#: The phase that follows once the output is searched no longer.
UNWATCHED = "(not watched)"

#: A pattern is given up if one piece takes it this long.
_PATIENCE_SECONDS = 0.5
#: C's usual buffer. So much at once was probably held back.
_BUFFER_BYTES = 4096
_LONGEST_LINE_BYTES = 1 << 16
_WRITE_SECONDS = 1.0
#: How long the search of a log may take once the job has ended.
LOG_SECONDS = 60.0
#: What a shell's ``set -x`` prints is a command, and not its output.
_TRACED = "+ ", "++ ", "+++ "
#: Files whose names differ only in their numbers hold the same kind of output.
_NO_DIGITS = str.maketrans("", "", "0123456789")


@dataclass
class _Source:
    #: When it was last known to hold nothing more.
    before_ns: int
    rest: bytes = b""
    #: The starts in its latest piece, if that had several lines, and when the piece before it came.
    burst: tuple[Sequence[PhaseStart], int] = (), 0
    #: The two longest pauses before a piece of whole lines, since a phase last started.
    pauses_ns: Sequence[int] = ()
    matches: int = 0


class PrintedLines:
    """Takes the output piece by piece, and keeps the spool's note of it up to date."""

    def __init__(self, spool: SpoolFolder, options: Options) -> None:
        self._spool, self._options = spool, options
        self._phases = {name: work.compiled(text, "--phase") for name, text in options.phases.items()}
        self._work = work.compiled(options.work_pattern, "--work-pattern") if options.work_pattern else None
        self._texts = set(map(work.required_text, filter(None, [*self._phases.values(), self._work])))
        #: The sources that are files.
        self.files: dict[str, Followed] = {}
        self._starts: list[PhaseStart] = []
        # Standard error may repeat standard output: a program logs to both, or `| tee` prints into the
        # file of the other. So it counts only for what standard output lacks.
        self._tally, self._of_stderr = matches.empty_tally(), matches.empty_tally()
        self._phases_of_stdout: set[str] = set()
        self._problems: list[str] = []
        self._begin_ns = self._searched_ns = time.time_ns()
        self._sources: dict[str, _Source] = {}
        self._written = 0.0, 0

    def _has(self, source: str, log: str) -> bool:
        """Tell whether a source is searched for what the option of this log is about."""
        is_named = self._options.phase_log if log == PHASE_LOG else self._options.work_from
        return source == log if is_named else source not in (PHASE_LOG, WORK_LOG)

    def follow(self, files: dict[str, Followed], since_ns: int) -> None:
        self.files |= files
        self._sources |= {name: _Source(since_ns) for name in files}

    def look(self) -> bool:
        """Search the next piece of each file, and tell whether any had one."""
        is_new = False
        for name, file in list(self.files.items()):
            is_new |= bool(data := file.news())
            if name.startswith("/") and b"\0" in data and not self._sources[name].matches:
                del self.files[name]  # It holds data, and not lines.
            else:
                self.add(name, data, time.time_ns())
        return is_new

    def add(self, source: str, data: bytes, time_ns: int) -> None:
        """Search a piece that came at this time."""
        if data and (self._phases or self._work):
            self._add(source, data, time_ns)
        if len(self._starts) > self._written[1] and time.monotonic() > self._written[0] + _WRITE_SECONDS:
            self._write({})

    def give_up(self, problem: str) -> None:
        """Search no further. A part of the work must not pass for all of it."""
        if self._phases or not self._options.work_from:  # That log is read once more.
            self._problems.append(f"{problem}, so the later output was not searched")
        self._end_phases(self._searched_ns)
        self._work = None

    def _end_phases(self, time_ns: int) -> None:
        if self._phases:
            time_ns = max([time_ns, *(start["time_ns"] for start in self._starts)])
            self._starts.append(PhaseStart(name=UNWATCHED, time_ns=time_ns, earliest_ns=time_ns))
        self._phases = {}

    def _add(self, name: str, data: bytes, now_ns: int) -> None:
        source = self._sources.setdefault(name, _Source(self._begin_ns))
        text = (source.rest + data).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        whole, newline, rest = text.rpartition(b"\n")
        lines = (
            whole.decode(errors="replace").split("\n")
            if newline and any(one in whole for one in self._texts)
            else []
        )
        source.rest = rest[-_LONGEST_LINE_BYTES:]
        if self._phases and self._has(name, PHASE_LOG):
            count, before_ns = len(self._starts), source.before_ns
            # A log is buffered, so only a line that ends what was written is known to be fresh.
            is_held = len(data) >= _BUFFER_BYTES or bool(rest)
            earliest = [before_ns if is_held or name == PHASE_LOG else now_ns] * (len(lines) - 1)
            earliest.append(before_ns if is_held else now_ns)
            if not self._in_time(partial(self._find_phases, name, lines, earliest, now_ns), "--phase"):
                self._end_phases(now_ns)
            # A program that has been printing line by line, at about this pace, has no buffer to empty.
            is_steady = len(source.pauses_ns) > 1 and now_ns - before_ns < 2 * source.pauses_ns[0]
            source.burst = self._starts[count:] if lines[1:] and not is_steady else [], before_ns
            pauses = [] if is_held or self._starts[count:] else [*source.pauses_ns, now_ns - before_ns]
            source.pauses_ns = sorted(pauses)[-2:]
        is_for_work = self._work and self._has(name, WORK_LOG)
        if is_for_work and not self._in_time(partial(self._find_work, name, lines), "--work-pattern"):
            self._work = None
        if len(data) < PIECE_BYTES:  # Or else more was waiting already.
            source.before_ns = self._searched_ns = now_ns

    def _in_time(self, search: Callable[[], None], option: str) -> bool:
        try:
            with work.time_limit(_PATIENCE_SECONDS, option):
                search()
        except Error as error:
            self._problems.append(f"{error.cause}, so the later output was not searched")
            return False
        return True

    def _find_phases(self, source: str, lines: list[str], earliest: list[int], now_ns: int) -> None:
        if not any(any(map(regex.search, map(str.rstrip, lines))) for regex in self._phases.values()):
            return
        for line, earliest_ns in zip(lines, earliest, strict=False):
            name = next((name for name, regex in self._phases.items() if regex.search(line.rstrip())), None)
            if (
                name is None
                or line.startswith(_TRACED)
                or (source == STDERR and name in self._phases_of_stdout)
            ):
                continue
            if source == STDOUT:
                self._phases_of_stdout.add(name)
            if not (self._starts and self._starts[-1]["name"] == name):
                if len(self._starts) == MOST_STARTS:
                    raise Error(f"--phase matched {MOST_STARTS:,} times")
                self._starts.append(PhaseStart(name=name, time_ns=now_ns, earliest_ns=earliest_ns))

    def _amounts(self, lines: list[str]) -> list[float]:
        assert self._work
        if not any(map(self._work.search, {*lines, *map(str.rstrip, lines)})):
            return []
        where = self._options.work_from or "the job's output"
        own = (line for line in lines if not line.startswith(_TRACED))
        return [amount for line in own for amount in work.works_in_line(self._work, line, where)]

    def _find_work(self, name: str, lines: list[str]) -> None:
        if not (amounts := self._amounts(lines)):
            return
        tally = self._of_stderr if name == STDERR else self._tally
        if not tally["matches"] and name in self.files:
            earlier = self.files[name].earlier().decode(errors="replace").splitlines()
            with contextlib.suppress(Error):
                tally["earlier"] = [0, *self._amounts(earlier)][-1]
        self._sources[name].matches += len(amounts)
        matches.add(tally, amounts)

    def _found_work(self) -> JobMetadata:
        counts = {name: source.matches for name, source in self._sources.items() if source.matches}
        files = {name: self.files[name] for name in counts.keys() - {STDOUT, STDERR}}
        if any(file.is_continued for file in files.values()):
            problem = "The job continued an earlier one's log, whose work --work-pattern may include"
            self._problems.append(f"{problem}. For an efficiency, give this job's own with --work")
            return {"work_was_read": True}
        tally = self._tally if self._tally["matches"] else self._of_stderr
        if not tally["total"]:
            if not self._options.work_from:
                self._problems.append("No line of the job's output gave --work-pattern an amount of work")
            return {}
        tally["is_in_stream"] = len(counts) > len(files)
        tally["files"] = sum(file.rewrites + 1 for file in files.values())
        kinds = {name.translate(_NO_DIGITS) for name in files}
        tally["has_gaps"] = any(
            (file.rewrites or file.is_gone) and counts.get(name) != file.rewrites + 1
            for name, file in self.files.items()
            if name.translate(_NO_DIGITS) in kinds
        )
        return {"work_matches": [tally], "work_was_read": True}

    def finish(self) -> None:
        for name, source in self._sources.items():
            # A buffer is emptied at the program's exit, however little it holds.
            for start in source.burst[0]:
                start["earliest_ns"] = source.burst[1]
            if source.rest:
                self._add(name, b"\n", source.before_ns)
        self._write(self._found_work() if self._work else {})

    def _write(self, found: JobMetadata) -> None:
        self._written = time.monotonic(), len(self._starts)
        # The search of one source may lag behind that of another.
        starts = sorted(self._starts, key=lambda start: start["time_ns"])
        self._spool.note_printed(found | {"phase_starts": starts, "output_problems": self._problems})


def note_unwatched(spool: SpoolFolder, problem: str) -> None:
    """Note that the search has just ended, and may not have written what it found in its last second."""
    starts = (job := spool.job()).get("phase_starts", [])
    if job.get("phases"):
        time_ns = max([time.time_ns() - int(_WRITE_SECONDS * 1e9), *(one["time_ns"] for one in starts[-1:])])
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
        with work.time_limit(LOG_SECONDS, "--work-pattern"):
            works = work.works_in_log(log, job.get("work_pattern") or "", work.bytes_before_job(log, job))
        work.parse_work(sum(works), f"the work in {log},")
        found["work_matches"] = [matches.add(matches.empty_tally(), works)]
    except Error as error:
        found["output_problems"] = [
            *job.get("output_problems", []),
            f"The work is unknown: {error.cause}",
        ]
    spool.note_printed(found)
