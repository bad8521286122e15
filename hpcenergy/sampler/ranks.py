"""The ranks of this run on this node, and reading their files through launch/drain.c."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import select
import time
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint16, c_uint64, c_void_p

from hpcenergy.store.spool.format import COUNTS_KIND, STATUS_COUNTS, STATUS_FLAGS, Frame, row_struct
from hpcenergy.store.spool.writer import SpoolWriter, frame_bytes, record_bytes
from hpcenergy.system.installation import native_path

_STATUS = row_struct(Frame.STATUS)
_TOTAL_BYTES = row_struct(Frame.TOTALS).size
#: For each of a rank's rings, the frame of its rows and the function of launch/drain.c that takes them out.
_RINGS = {Frame.EVENTS: "events", Frame.GPU: "gpu_rows", Frame.EDGES: "edges"}
_PATHS_PER_RECORD = 1000
#: One ring's worth, so that a rank that fills its ring as fast as we drain it cannot hold us.
_BUFFERS_PER_TURN = 8
#: A rank's totals, counts and status are appended each time that it has run longer by their bytes over this.
#: So each doubling of its time adds at most this much to the spool, however many regions it has.
_GROWTH_BYTES = 1_200_000
_buffer = ctypes.create_string_buffer(512 << 10)


class _Status(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ["pid", "alive", "begin_ns", "end_ns", *STATUS_FLAGS, *STATUS_COUNTS]),
        ("work", c_double),
        *((name, c_int64) for name in ["is_traced", "is_between_windows", "launches"]),
    )


class _Path(ctypes.Structure):
    _fields_ = (
        ("text", c_void_p),
        *((name, c_int64) for name in ["length", "number", "parent", "kind", "lane"]),
    )


@functools.cache
def _library() -> ctypes.PyDLL:
    library = ctypes.PyDLL(native_path("libhpcenergy-drain.so"))
    for name, result, *arguments in (
        ("open", c_void_p, c_char_p),
        ("close", None, c_void_p),
        ("facts", c_size_t, c_void_p, POINTER(c_void_p)),
        ("status", None, c_void_p, c_int, POINTER(_Status)),
        ("reap", None, c_void_p),
        ("open_window", None, c_void_p),
        ("request_trace", None, c_void_p, c_int64),
        ("path", c_int, c_void_p, c_int, POINTER(_Path)),
        ("claim", c_int, c_void_p, c_void_p),
        *((name, c_size_t, c_void_p, c_int, c_uint64, c_void_p, c_size_t) for name in _RINGS.values()),
        ("totals", c_size_t, c_void_p, c_int64, c_int, c_uint16, c_void_p, c_size_t),
        ("counts", None, c_void_p, c_size_t, c_void_p),
        ("forget", None, c_void_p),
    ):
        function = getattr(library, f"drain_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _text(address: int | None, length: int) -> str:
    return ctypes.string_at(address or 0, length).decode(errors="backslashreplace")


def is_due(appended_at_age_ns: int, age_ns: int, state_bytes: int) -> bool:
    return (age_ns - appended_at_age_ns) * _GROWTH_BYTES >= appended_at_age_ns * state_bytes


class RankReader:
    """Moves one rank's events, totals and status from its mapped file to the spool."""

    def __init__(self, path: str, number: int) -> None:
        self.name = os.path.basename(path)
        self.number = number
        #: When the rank ended, by its own word or as we noticed it; 0 while it runs.
        self.end_ns = 0
        self._drain = _library()
        self._handle = self._drain.drain_open(os.fsencode(path))
        if not self._handle:
            raise OSError(f"cannot map {path}")
        self._status = _Status()
        self._sent_status = b""
        self._counts: dict[int, list[float]] = {}
        self._appended_ns = self._state_bytes = 0
        self._drain.drain_status(self._handle, False, byref(self._status))
        #: 0 for a rank in another pid namespace.
        self.pid: int = self._status.pid

    def facts(self) -> dict[str, str]:
        """Read what the shim noted about the rank when it started."""
        text = c_void_p()
        length = self._drain.drain_facts(self._handle, byref(text))
        return dict(line.partition("=")[::2] for line in _text(text.value, length).splitlines())

    def refresh(self, check_alive: bool) -> None:
        """Read the rank's status again, and notice if it has ended."""
        self._drain.drain_status(self._handle, check_alive, byref(self._status))
        if not self.end_ns:
            self.end_ns = self._status.end_ns or (0 if self._status.alive else time.monotonic_ns())

    @property
    def is_traced(self) -> bool:
        return bool(self._status.is_traced)

    @property
    def is_between_windows(self) -> bool:
        return bool(self._status.is_between_windows)

    @property
    def launches(self) -> int:
        """A count that grows with its GPU launches, whether or not they are traced."""
        return int(self._status.launches + self._status.kernels)

    def request_trace(self, change_ns: int) -> None:
        """Have it open a window of tracing, unless it has been asked to since that time."""
        self._drain.drain_request_trace(self._handle, change_ns)

    def _new_status(self, keep: bool) -> bytes:
        status = self._status
        row = _STATUS.pack(
            status.begin_ns,
            self.end_ns,
            *(getattr(status, name) for name in STATUS_COUNTS),
            *(bool(getattr(status, name)) for name in STATUS_FLAGS),
            status.end_ns != 0,
            status.work,
            self.number,
        )
        if row == self._sent_status:
            return b""
        self._sent_status = row if keep else self._sent_status
        return frame_bytes(Frame.STATUS, row)

    def send_events(self, spool: SpoolWriter) -> None:
        """Move the rank's new paths, events and GPU rows to the spool.

        What the spool has no room for stays in the ring, and the hook turns to totals.
        """
        last = self.end_ns != 0
        self._send_paths(spool, last)
        for frame, name in _RINGS.items():
            self._send_ring(spool, last, frame, getattr(self._drain, f"drain_{name}"))

    def _send_ring(self, spool: SpoolWriter, last: bool, frame: Frame, drain: Callable[..., int]) -> None:
        row_bytes = row_struct(frame).size
        room = len(_buffer) // row_bytes
        for _ in range(_BUFFERS_PER_TURN):
            if not (spool.has_room or last):
                return
            count = drain(self._handle, last, self.number, _buffer, room)
            if not count:
                return
            spool.add(frame, ctypes.string_at(_buffer, count * row_bytes))
            self._drain.drain_forget(self._handle)
            if count < room:
                return
            spool.flush()

    def send_all(self, spool: SpoolWriter) -> None:
        """Move the rank's new events to the spool, and with them its totals, counts and status.

        Each tick outdates those three, so they overwrite the last tick's until they are due to be appended.
        """
        self._drain.drain_reap(self._handle)
        self._drain.drain_open_window(self._handle)
        self.send_events(spool)
        self._send_claims(spool)
        time_ns = self.end_ns or time.monotonic_ns()
        age_ns = time_ns - self._status.begin_ns
        keep = bool(self.end_ns) or is_due(self._appended_ns, age_ns, self._state_bytes)
        state = self._new_counts(keep) + self._new_totals(time_ns, keep) + self._new_status(keep)
        spool.add_state(state, keep)
        if keep:
            self._state_bytes, self._appended_ns = len(state), age_ns
        else:
            # An idle tick must not shorten the wait, or a rank that works in bursts would append each one.
            self._state_bytes = max(self._state_bytes, len(state))

    def _new_totals(self, time_ns: int, keep: bool) -> bytes:
        count = room = len(_buffer) // _TOTAL_BYTES
        frames = b""
        while count == room:
            if count := self._drain.drain_totals(self._handle, time_ns, keep, self.number, _buffer, room):
                frames += frame_bytes(Frame.TOTALS, ctypes.string_at(_buffer, count * _TOTAL_BYTES))
                self._drain.drain_forget(self._handle)
        return frames

    def _send_claims(self, spool: SpoolWriter) -> None:
        """Write who has taken lanes: rows of time, pid, lane, identity and whether it is a main thread."""
        row = (c_int64 * 5)()
        claims: list[list[int]] = []
        while len(claims) < _PATHS_PER_RECORD * 2 and self._drain.drain_claim(self._handle, row):
            claims.append(list(row))
        if claims:
            spool.add_record("claims", rank=self.number, claims=claims)

    def _new_counts(self, keep: bool) -> bytes:
        counts, changed = (c_double * 3)(), []
        for number, sent in self._counts.items():
            self._drain.drain_counts(self._handle, number, counts)
            if list(counts) != sent and math.isfinite(sum(counts)):
                sent[:] = counts if keep else sent
                changed.append([number, *counts])
        return record_bytes({"type": "counts", "rank": self.number, "counts": changed}) if changed else b""

    def _send_paths(self, spool: SpoolWriter, last: bool) -> None:
        path = _Path()
        while True:
            rows: list[tuple[int, int, int, str, int]] = []
            while len(rows) < _PATHS_PER_RECORD and self._drain.drain_path(self._handle, last, byref(path)):
                rows.append((path.number, path.parent, path.kind, _text(path.text, path.length), path.lane))
            if not rows:
                return
            self._counts.update({row[0]: [] for row in rows if row[2] == COUNTS_KIND})
            spool.add_record("paths", rank=self.number, paths=rows)

    def close(self) -> None:
        self._drain.drain_close(self._handle)


class RankTracker:
    """Follows the ranks on this node from their start to their end.

    It registers a descriptor for each rank with ``poll``, so that a rank's death wakes the sampler.
    """

    def __init__(self, folder: str, poll: select.poll) -> None:
        self._folder = folder
        self._poll = poll
        self._known: set[str] = set()
        #: The name of each rank's file, by its pid.
        self.names: dict[int, str] = {}
        self._pidfds: dict[RankReader, int] = {}
        #: Running ranks, and ended ones until ``forget_ended``.
        self.ranks: list[RankReader] = []

    @property
    def any_running(self) -> bool:
        return any(not rank.end_ns for rank in self.ranks)

    @property
    def must_poll(self) -> bool:
        """Whether some rank's death would not wake the sampler, as before Linux 5.3, which has no pidfd."""
        return len(self._pidfds) < len(self.ranks)

    def update(self, names: list[str], readable: set[int]) -> list[RankReader]:
        """Look at every rank, given the folder's listing, and return the new ones."""
        for rank in self.ranks:
            rank.refresh(check_alive=rank not in self._pidfds or self._pidfds[rank] in readable)
        new = []
        for name in sorted(name for name in names if name.startswith("rank-") and name not in self._known):
            self._known.add(name)
            with contextlib.suppress(OSError):
                new.append(self._add(name))
        return new

    def _add(self, name: str) -> RankReader:
        rank = RankReader(os.path.join(self._folder, name), len(self._known) - 1)
        self.ranks.append(rank)
        self.names[rank.pid] = name
        with contextlib.suppress(OSError, AttributeError):
            self._pidfds[rank] = os.pidfd_open(rank.pid)
            self._poll.register(self._pidfds[rank], select.POLLIN)
        rank.refresh(check_alive=True)
        return rank

    def end_all(self, time_ns: int) -> None:
        """Take all ranks that still run to have ended then."""
        for rank in self.ranks:
            rank.end_ns = rank.end_ns or time_ns

    def forget_ended(self) -> None:
        """Close the ranks that have ended, and drop them from ``ranks``."""
        for rank in [rank for rank in self.ranks if rank.end_ns]:
            self.ranks.remove(rank)
            rank.close()
            if rank in self._pidfds:
                self._poll.unregister(self._pidfds[rank])
                os.close(self._pidfds.pop(rank))
