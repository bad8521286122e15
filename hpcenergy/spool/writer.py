"""Appending frames to one sampler's spool file."""

from __future__ import annotations

import contextlib
import json
import os
import time
import zlib

from hpcenergy.spool.format import FRAME, MAGIC, SUFFIX, VERSION, Frame, latest_path, row_struct

_BACKLOG_BYTES = 4 << 20
_CLOCK = row_struct(Frame.CLOCK)


def frame_bytes(frame: Frame, payload: bytes = b"") -> bytes:
    """Encode one frame, with its header and checksum."""
    return FRAME.pack(len(payload), zlib.crc32(payload, frame), frame) + payload


def record_bytes(record: dict[str, object]) -> bytes:
    """Encode a JSON object as a RECORD frame."""
    return frame_bytes(Frame.RECORD, json.dumps(record, separators=(",", ":")).encode())


class SpoolWriter:
    """Collects frames, and appends them to a new spool file at each flush.

    What a full disk refuses is kept, and tried again at the next flush. The file is locked for as long as
    this process lives, where the file system has locks.
    """

    def __init__(self, folder: str, host: str) -> None:
        name = f"{host.replace('/', '_')}.{os.getpid()}.{time.time_ns()}{SUFFIX}"
        self._path = os.path.join(folder, name)
        self._fd: int | None = None
        self._pending = bytearray(MAGIC + bytes([VERSION]))
        self._states: list[bytes] = []
        self._latest, self._latest_fd = b"", -1
        #: Why the backlog ran out of room, if it has.
        self.overflow: str | None = None

    @property
    def has_room(self) -> bool:
        """Whether bulk data may be added. It may not once failed writes have filled the backlog."""
        return len(self._pending) < _BACKLOG_BYTES

    def add(self, frame: Frame, payload: bytes = b"") -> None:
        self._pending += frame_bytes(frame, payload)

    def add_record(self, kind: str, **fields: object) -> None:
        self._pending += record_bytes({"type": kind, **fields})

    def add_state(self, frames: bytes, keep: bool) -> None:
        """Add frames that the next tick's will outdate. Unless they are kept, those overwrite them."""
        if keep:
            self._pending += frames
        elif frames:
            self._states.append(frames)

    def end_tick(self) -> None:
        clock = frame_bytes(Frame.CLOCK, _CLOCK.pack(time.monotonic_ns(), time.time_ns()))
        self._pending += clock
        # A reader stops at the zeros, before what is left of a longer tick.
        self._latest = b"".join([clock, *self._states, bytes(FRAME.size)]) if self._states else b""
        self._states = []

    def flush(self) -> None:
        """Write as much of the backlog as the disk takes. A failure raises nothing."""
        try:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                with contextlib.suppress(OSError):
                    os.lockf(self._fd, os.F_TLOCK, 0)
            while self._pending:
                del self._pending[: os.write(self._fd, self._pending)]
            if latest := self._latest:
                self._latest = b""
                if self._latest_fd < 0:
                    self._latest_fd = os.open(latest_path(self._path), os.O_WRONLY | os.O_CREAT, 0o666)
                os.pwrite(self._latest_fd, latest, 0)
        except OSError as error:
            if not self.has_room:
                self.overflow = error.strerror
