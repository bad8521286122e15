"""What the worker tells the user on stderr, and notes in the job file."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from hpcenergy.annotate import _hook
from hpcenergy.errors import Error

_LOG_SECONDS = 10.0
_CLEAR_LINE = "\r\033[K"


def note(key: str, value: str) -> None:
    """Store a fact about this rank in the job file."""
    if hook := _hook():
        hook.hpcenergy_hook_note(key.encode(), value.encode(errors="replace"))


class Progress:
    """One rank's messages. Only the first rank shows progress, and every rank says what it skips."""

    def __init__(self, rank: int, quiet: bool) -> None:
        self._prefix = f"hpcenergy: rank {rank}: " if rank else "hpcenergy: "
        self._shows_progress = not rank and not quiet
        self._on_terminal = os.isatty(2)
        self._heading, self._due = "", 0.0

    def _write(self, text: str) -> None:
        if self._on_terminal:
            text = _CLEAR_LINE + text
        with contextlib.suppress(OSError):
            os.write(2, text.encode(errors="replace"))

    def tell(self, text: str) -> None:
        """Print a line, if this rank shows progress."""
        if self._shows_progress:
            self._write(f"{self._prefix}{text}\n")

    def progress(self, heading: str, detail: str) -> None:
        """Show how far the run is.

        A terminal gets one changing line. A log gets a line for each heading, and one now and then.
        """
        if self._shows_progress and self._on_terminal:
            self._write(f"{heading}: {detail}"[:79])
        elif heading != self._heading or time.monotonic() >= self._due:
            self._heading, self._due = heading, time.monotonic() + _LOG_SECONDS
            self.tell(f"{heading}: {detail}")

    def finish(self) -> None:
        """Clear the changing line."""
        self._write("")

    def skip(self, what: str, why: str) -> None:
        """Say what is left out and why, both to the user and in the job file."""
        note("roofline_skipped", f"{what}: {why}")
        self._write(f"{self._prefix}skipped {what}: {why}\n")

    @contextlib.contextmanager
    def skipping(self, what: str) -> Iterator[None]:
        """Report any failure in the block as a skip, and go on.

        CuPy's errors, from the driver, the runtime and the compiler, share no base class.
        """
        try:
            yield
        except Error as error:
            self.skip(what, str(error))
        except Exception as error:
            self.skip(what, " ".join(f"{type(error).__name__}: {error}".split())[:400])
