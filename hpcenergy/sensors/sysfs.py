"""Reading the kernel's one-value files, where any failure means "not known"."""

from __future__ import annotations

import math
import os
from contextlib import suppress

ROOT = "/sys"


def read_text(path: str) -> str:
    """Read a file's text without surrounding space. Return "" if it cannot be read."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def read_int(path: str) -> int | None:
    try:
        return int(read_text(path))
    except ValueError:
        return None


def entries(folder: str) -> list[str]:
    """List the names in a folder, sorted. The list is empty if the folder cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def cpu_list(text: str) -> list[int]:
    """Expand a list of CPUs such as ``0-3,64``. Any other text gives an empty list."""
    try:
        spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
    except ValueError:
        return []
    return [cpu for span in spans for cpu in range(span[0], span[-1] + 1)]


class NumberFile:
    """A file that starts with an integer and is read many times a second.

    Creating one raises OSError if the file cannot be read: modes do not tell, as a driver or a
    security module may refuse only the read itself.
    """

    def __init__(self, path: str) -> None:
        self._descriptor: int | None = None
        self._path = path
        # The kernel makes the text anew at each read from offset 0. Elsewhere the file may be
        # replaced, and an open descriptor would keep showing the old one.
        self._keep_open = path.startswith(ROOT + "/")
        self._bytes()

    def read(self) -> float:
        """Read the number. Return NaN if the read failed or gave none."""
        try:
            return float(int(self._bytes().split()[0]))
        except (OSError, ValueError, IndexError):
            return math.nan

    def _bytes(self) -> bytes:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        try:
            return os.pread(self._descriptor, 64, 0)
        except OSError:
            # A zone that goes away and returns, as with CPU hotplug, needs a new descriptor.
            self.close()
            raise
        finally:
            if not self._keep_open:
                self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    __del__ = close
