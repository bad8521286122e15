"""Appending frames to one sampler's spool file."""

from __future__ import annotations

import contextlib
import json
import os
import time
import zlib

from hpcenergy.spool.format import FRAME, MAGIC, SUFFIX, VERSION, Frame, latest_path, row_struct
from hpcenergy.spool.mending import Copies

_BACKLOG_BYTES = 4 << 20
#: A backlog in a node's folder is named by this, its offset in the spool file, and that file.
_HANDED_OVER = "backlog-"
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
    this process lives, where the file system has locks. But in a spool that ``is_exposed`` to the job, it is
    open only during a flush: on NFS, a folder with an open file cannot be removed.
    """

    def __init__(self, folder: str, host: str, is_exposed: bool = False) -> None:
        self._folder, self._name = folder, f"{host.replace('/', '_')}.{os.getpid()}.{time.time_ns()}{SUFFIX}"
        self._copies = Copies(folder) if is_exposed else None
        self._fds: dict[str, int] = {}
        self._size = 0
        self._pending = bytearray(MAGIC + bytes([VERSION]))
        self._states: list[bytes] = []
        self._latest = b""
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

    def _open(self, name: str) -> int:
        if name not in self._fds:
            folder = self._copies.folder() if self._copies else self._folder
            self._fds[name] = os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT, 0o666)
            with contextlib.suppress(OSError):
                os.lockf(self._fds[name], os.F_TLOCK, 0)
        return self._fds[name]

    def flush(self) -> None:
        """Write as much of the backlog as the disk takes. A failure raises nothing."""
        try:
            fd = self._open(self._name)
            if self._copies:
                self._copies.restore(self._name, fd)
            while self._pending:
                count = os.pwrite(fd, self._pending, self._size)
                if self._copies:
                    self._copies.add(self._name, self._size, self._pending[:count])
                self._size += count
                del self._pending[:count]
            if latest := self._latest:
                self._latest = b""
                os.pwrite(self._open(latest_path(self._name)), latest, 0)
        except OSError as error:
            if not self.has_room:
                self.overflow = error.strerror
        while self._copies and self._fds:
            with contextlib.suppress(OSError):
                os.close(self._fds.popitem()[1])

    def guard_the_others(self, check_all: bool) -> None:
        """In an exposed spool, keep the files of the wrapper and of other samplers whole too."""
        if self._copies:
            self._copies.guard(self._name, check_all)

    def hand_over(self, node_folders: list[str]) -> None:
        """Leave what a full disk has refused to a sampler that lives longer, in that one's node folder."""
        for folder in node_folders[:1] if self._pending else []:
            with contextlib.suppress(OSError):
                with open(draft := f"{folder}/draft-{self._name}", "wb") as file:
                    file.write(self._pending)
                os.rename(draft, f"{folder}/{_HANDED_OVER}{self._size}-{self._name}")

    def take_over(self, node_folder: str, names: list[str]) -> None:
        """Write the backlogs that were handed over, if the disk now has room."""
        for name in (name for name in names if name.startswith(_HANDED_OVER)):
            _, offset, target = name.split("-", 2)
            with contextlib.suppress(OSError):
                fd = os.open(os.path.join(self._folder, target), os.O_WRONLY | os.O_CREAT, 0o666)
                with open(fd, "wb") as file, open(os.path.join(node_folder, name), "rb") as backlog:
                    file.seek(int(offset))
                    file.write(backlog.read())
                os.unlink(os.path.join(node_folder, name))
