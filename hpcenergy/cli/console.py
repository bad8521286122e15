"""Our words go to stderr; results go to stdout."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")

_PATIENCE_SECONDS = 2.0
_LOG_SECONDS = 10.0


def tell(text: str) -> None:
    """Print to stderr. If that is closed or full, it must not stop a merge or change a job's exit status."""
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr:
            print(text, file=sys.stderr, flush=True)


def say(message: str) -> None:
    tell("hpcenergy: " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in message))


def progress(items: Sequence[_Item], what: str) -> Iterator[_Item]:
    """Go through items: silently at first, then with a bar on a terminal or a line now and then in a log."""
    due = time.monotonic() + _PATIENCE_SECONDS
    for done, item in enumerate(items):
        if time.monotonic() >= due:
            if sys.stderr and sys.stderr.isatty():
                from rich.console import Console
                from rich.progress import track

                yield from track(items[done:], what, console=Console(stderr=True), transient=True)
                return
            say(f"{what}: {done} of {len(items)}")
            due = time.monotonic() + _LOG_SECONDS
        yield item
