"""Running the collector of launch/stacks, and moving what it prints to the spool.

Nothing here waits for it, so a collector that is killed or stopped costs only stacks.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal

from hpcenergy.model.sensor import STACKS, Problem
from hpcenergy.sampler.ranks import RankReader
from hpcenergy.sensors.sysfs import read_text
from hpcenergy.store.spool.format import Frame, row_struct
from hpcenergy.store.spool.writer import SpoolWriter
from hpcenergy.system.installation import native_path

_SAMPLE = row_struct(Frame.STACKS)
_PIPE_BYTES = 1 << 20
_MOST_STARTS = 4
_KINDS = {"t": "texts", "f": "frames", "s": "stacks"}
#: For each field of a line, the kind of line whose number it is, if any.
_REFERS_TO = {"f": "ttt t ", "s": "sf", "r": "   s    "}
#: As TRACER_FILE in launch/common/process.h.
_TRACER_FILE = "tracer"


def _problem(what: str, detail: str, settings: str) -> Problem:
    """Put one of the collector's reports in words. ``settings`` is the folder of the kernel's."""
    paranoid, scope = (
        read_text(f"{settings}/{name}") for name in ("perf_event_paranoid", "yama/ptrace_scope")
    )
    running, memory = (
        "running threads have no native stacks",
        "blocked threads and Python code have no stacks",
    )
    reason, fix = {
        "perf": (f"{running}, as perf_event_paranoid is {paranoid}", "sysctl kernel.perf_event_paranoid=2")
        if paranoid.isdecimal() and int(paranoid) > 2
        else (f"{running}, as this container or kernel refuses perf_event_open ({detail})", ""),
        "memory": (f"{memory}, as ptrace_scope is {scope}", "sysctl kernel.yama.ptrace_scope=1")
        if scope in ("2", "3")
        else (f"{memory} in some processes, whose memory may not be read ({detail})", ""),
        "blocked": ("blocked threads have no native stacks, as this kernel has no /proc/PID/syscall", ""),
        "locked_memory": (
            f"some {running}, for want of locked memory",
            "sysctl kernel.perf_event_mlock_kb=2048",
        ),
        "libdw": ("native functions have no callers or lines, as libdw is missing", "apt install libdw1"),
        "python": (f"the frames of {detail} cannot be read, as it is no CPython 3.9 to 3.14 with a GIL", ""),
        "profiler": (f"sampling stopped, as the job runs under {detail}", ""),
        "ended": (f"their collector {detail}", ""),
    }[what]
    return Problem(STACKS, "node", reason, fix)


class StackCollector:
    def __init__(self, spool: SpoolWriter, folder: str, procfs: str) -> None:
        self._spool, self._settings = spool, f"{procfs}/sys/kernel"
        self._pid = self._orders = self._output = 0
        self._starts, self._unsent, self._unread = 0, b"", b""
        #: How many texts, frames and stacks the spool has, and had when this collector started.
        self._counts, self._earlier = dict.fromkeys(_KINDS, 0), dict.fromkeys(_KINDS, 0)
        self._ranks: list[RankReader] = []
        # Under Yama, each of the job's processes lets this one and its children read it, and no other.
        if read_text(f"{self._settings}/yama/ptrace_scope") == "1":
            with contextlib.suppress(OSError):
                os.symlink(
                    f"{os.getpid()} {os.stat('/proc/self/ns/pid').st_ino}", draft := f"{folder}/new-tracer"
                )
                os.rename(draft, f"{folder}/{_TRACER_FILE}")

    def _start(self) -> None:
        self._starts, self._unsent, self._unread, self._earlier = (
            self._starts + 1,
            b"",
            b"",
            self._counts.copy(),
        )
        (theirs, self._orders), (self._output, printed) = os.pipe(), os.pipe()
        for fd in (self._orders, self._output):
            os.set_blocking(fd, False)
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._output, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        program, ends = native_path("hpcenergy-stacks"), [(theirs, 0), (printed, 1)]
        # libdw could ask a server for debug information, though not in the calls that we make.
        variables = {name: value for name, value in os.environb.items() if name != b"DEBUGINFOD_URLS"}
        try:
            actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ends]
            self._pid = os.posix_spawn(program, [program], variables, file_actions=actions)
        except OSError as error:
            self._report("ended", f"could not start ({error.strerror})")
        for fd, _ in ends:
            os.close(fd)

    def add(self, rank: RankReader) -> None:
        """Sample a rank with its children. A launcher's are the ranks of a step, which samples its own."""
        facts = rank.facts()
        if rank.pid and (facts.get("role") not in ("launcher", "watcher") or "trouble" in facts):
            if not self._starts:
                self._start()
            self._ranks.append(rank)
            self._announce(rank)

    def _announce(self, rank: RankReader) -> None:
        self._order(f"+ {rank.number} {rank.pid} {rank.name} {rank.facts().get('size', 1)}\n")

    def remove_ended(self) -> None:
        for rank in [rank for rank in self._ranks if rank.end_ns]:
            self._ranks.remove(rank)
            self._order(f"- {rank.number}\n")

    def _order(self, line: str) -> None:
        if self._pid:
            self._unsent += line.encode()
            with contextlib.suppress(OSError):
                self._unsent = self._unsent[os.write(self._orders, self._unsent) :]

    def _restart(self, status: int) -> None:
        """Go on after a crash, as when a binary was overwritten. A collector that was killed stays gone."""
        os.close(self._orders)
        os.close(self._output)
        if status and os.WTERMSIG(status) != signal.SIGKILL and self._starts < _MOST_STARTS:
            self._start()
            for rank in self._ranks:
                self._announce(rank)
        elif status:
            self._report("ended", "was killed or failed before the job's end")

    def _report(self, what: str, detail: str) -> None:
        self._spool.add_record("problem", problem=_problem(what, detail, self._settings)._asdict())

    def write(self) -> None:
        """Move what is new to the spool."""
        if not self._pid:
            return
        self._order("")
        try:
            data = os.read(self._output, _PIPE_BYTES)
        except BlockingIOError:
            return
        if not data:
            status, self._pid = os.waitpid(self._pid, 0)[1], 0
            self._restart(status)
            return
        whole, _, self._unread = (self._unread + data).rpartition(b"\n")
        new: dict[str, list[object]] = {name: [] for name in _KINDS.values()}
        rows = []
        for line in whole.decode(errors="backslashreplace").split("\n") if whole else ():
            kind, *fields = line.split("\t")
            if kind == "m":
                self._report(*fields)
            elif kind == "r":
                rows.append(_SAMPLE.pack(*self._numbers(kind, fields)))
            else:
                new[_KINDS[kind]].append(fields[0] if kind == "t" else self._numbers(kind, fields))
                self._counts[kind] += 1
        if any(new.values()):
            self._spool.add_record("stacks", **new)
        if rows:
            self._spool.add(Frame.STACKS, b"".join(rows))

    def _numbers(self, kind: str, fields: list[str]) -> list[int]:
        pairs = zip(map(int, fields), _REFERS_TO[kind], strict=True)
        return [number and number + self._earlier.get(other, 0) for number, other in pairs]

    def stop(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
