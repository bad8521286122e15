"""A study's standard input, which each of its runs reads from the same start."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import stat
import tempfile
import time
from collections.abc import Iterator

from hpcenergy.errors import Error

_PIPE_BYTES, _PATIENCE_SECONDS = 1 << 16, 1.0


def _piped_text() -> bytes:
    """Copy what a pipe holds once its writer has ended, as with a here-document.

    The pipe keeps its text, since that may be meant for a shell's loop around the study.
    """
    poll, deadline = select.poll(), time.monotonic() + _PATIENCE_SECONDS
    poll.register(0, select.POLLIN)
    while (events := dict(poll.poll(0)).get(0, 0)) in (0, select.POLLIN) and time.monotonic() < deadline:
        time.sleep(0.02)
    if events == select.POLLIN:
        raise Error(
            "the standard input is a pipe that does not end, so the runs cannot each read it",
            "give a file, as in < input.txt, or < /dev/null for none",
        )
    if not events & select.POLLIN:
        return b""
    reader, writer = os.pipe()
    with open(reader, "rb") as copy:
        ctypes.CDLL(None).tee(0, writer, ctypes.c_size_t(_PIPE_BYTES), 0)
        os.close(writer)
        return copy.read()


class StandardInput:
    """A file or a short piped text. A terminal gives the runs nothing."""

    def __init__(self) -> None:
        #: The file's name, if it has one.
        self.path: str | None = None
        self._fd: int | None = None
        self._offset = 0
        with contextlib.suppress(OSError):
            if stat.S_ISREG(mode := os.fstat(0).st_mode):
                self._fd, self._offset = 0, os.lseek(0, 0, os.SEEK_CUR)
                self.path = path if os.path.exists(path := os.readlink("/proc/self/fd/0")) else None
            elif stat.S_ISFIFO(mode) and (text := _piped_text()):
                with tempfile.TemporaryFile(buffering=0) as file:
                    file.write(text)
                    self._fd = os.dup(file.fileno())

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """Open it anew. An editor may have replaced the file, so its name comes first."""
        path = self.path or (os.devnull if self._fd is None else f"/proc/self/fd/{self._fd}")
        try:
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise Error(f"cannot read the input {path}: {error.strerror}", "put it back") from None
        with file:
            file.seek(self._offset)
            yield file.fileno()

    def text(self) -> bytes:
        with self.opened() as fd, open(fd, "rb", closefd=False) as file:
            return file.read()
