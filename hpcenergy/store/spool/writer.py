"""Appending frames to one sampler's spool file, and mending a spool that lies in the job's own folder.

The job may delete the spool, move it away, or put an older copy in its place. Its files only grow, so a
sampler writes the missing tail from copies on its node. Two samplers that do so at once write the same bytes.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
import zlib

from hpcenergy.store.spool.format import (
    END_BYTES,
    FRAME,
    MAGIC,
    SUFFIX,
    VERSION,
    Frame,
    latest_path,
    row_struct,
)

#: /tmp may be memory. What comes later than this cannot be mended.
_MOST_BYTES = 256 << 20
_PIECE_BYTES = 1 << 20
#: The wrapper replaces its other files whole, and again at the job's end.
_ONLY_GROW = (SUFFIX, ".launch", "hpcenergy-job.json")


class Copies:
    """The copies, as pieces of one file that has no name."""

    def __init__(self, spool: str) -> None:
        self._spool, self._used, self._fd, self._above = spool, 0, -1, -1
        #: The offset and length of each file's pieces, and their sum.
        self._pieces: dict[str, list[tuple[int, int]]] = {}
        self._sizes: dict[str, int] = {}
        self._finished: set[str] = set()
        with contextlib.suppress(OSError):
            self._above = os.open(os.path.dirname(spool), os.O_PATH)
            path = f"/tmp/hpcenergy-{os.urandom(8).hex()}"
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(path)

    def folder(self) -> str:
        """Return the spool, made anew if it is gone. If the job has moved its own folder, follow that."""
        above, name = os.path.split(self._spool)
        spool = self._spool if os.path.isdir(above) else f"/proc/self/fd/{self._above}/{name}"
        if not os.path.isdir(spool):
            with contextlib.suppress(FileExistsError):
                os.mkdir(spool)
        return spool

    def add(self, name: str, offset: int, data: bytes | bytearray) -> bool:
        """Keep a file's next bytes, and tell whether there was room."""
        with contextlib.suppress(OSError):
            fits = offset == self._sizes.get(name, 0) and self._used + len(data) <= _MOST_BYTES
            if fits and os.pwrite(self._fd, data, self._used) == len(data):
                self._pieces.setdefault(name, []).append((self._used, len(data)))
                self._sizes[name] = offset + len(data)
                self._used += len(data)
                return True
        return False

    def restore(self, name: str, fd: int) -> None:
        """Write what an open file lacks."""
        if (size := os.fstat(fd).st_size) < self._sizes.get(name, 0):
            at = 0
            for offset, length in self._pieces[name]:
                if at + length > size and os.pwrite(fd, os.pread(self._fd, length, offset), at) < length:
                    raise OSError("the disk is full")
                at += length

    def guard(self, own: str, check_all: bool) -> None:
        """Copy and mend the files of others, which may have ended. ``own`` is this sampler's file."""
        with contextlib.suppress(OSError):
            folder = self.folder()
            names = {name for name in os.listdir(folder) if name.endswith(_ONLY_GROW)}
            finished = set() if check_all else self._finished & names
            for name in (names | self._sizes.keys()) - finished - {own}:
                fd = os.open(os.path.join(folder, name), os.O_RDWR | os.O_CREAT, 0o600)
                try:
                    self._guard_file(name, fd)
                finally:
                    os.close(fd)

    def _guard_file(self, name: str, fd: int) -> None:
        self.restore(name, fd)
        self._sizes.setdefault(name, 0)
        while data := os.pread(fd, _PIECE_BYTES, self._sizes[name]):
            if not self.add(name, self._sizes[name], data):
                break
            if data.endswith(END_BYTES):
                self._finished.add(name)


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
