"""Which source a sampler was calling when it died, for the sampler that takes its place."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os

_BYTES = 4096
#: The likely culprits, since the other sources only read files.
_VENDOR_LIBRARIES = {"nvml", "amdsmi", "variorum"}


class CrashLog:
    """Counts each source's crashes, in a mapped file that outlives the sampler.

    The file has a count for each source, then a byte for each thread that names the source it is in.
    """

    def __init__(self, path: str, names: list[str]) -> None:
        self._names = names
        self._bytes: mmap.mmap | bytearray = bytearray(_BYTES)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            fd = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            stack.callback(os.close, fd)
            os.posix_fallocate(fd, 0, _BYTES)
            self._bytes = mmap.mmap(fd, _BYTES)
        self._slots = itertools.cycle(range(len(names), _BYTES))
        # Sources are called side by side, so several may be marked. One takes the blame each time.
        if suspects := sorted(mark - 1 for mark in set(self._bytes[len(names) :]) if mark):
            self._bytes[min(suspects, key=lambda source: names[source] not in _VENDOR_LIBRARIES)] += 1
        self._bytes[len(names) :] = bytes(_BYTES - len(names))

    def count(self, name: str) -> int:
        """Return how many crashes a source has been blamed for."""
        return self._bytes[self._names.index(name)]

    def forgive(self, name: str) -> None:
        """Set a source's count back to 0."""
        self._bytes[self._names.index(name)] = 0

    def new_slot(self) -> int:
        """Reserve the byte that one thread uses in ``enter`` and ``leave``."""
        return next(self._slots)

    def enter(self, name: str, slot: int) -> None:
        """Note that a thread is about to call a source."""
        self._bytes[slot] = self._names.index(name) + 1

    def leave(self, slot: int) -> None:
        """Note that the thread's call has returned."""
        self._bytes[slot] = 0
