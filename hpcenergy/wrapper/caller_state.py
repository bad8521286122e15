"""The environment and signals that we were started with, which are the job's.

Python changes both as it starts. The hpcenergy command, launch/command.c, notes them beforehand.
"""

from __future__ import annotations

import contextlib
import os
import signal

_NOTE = b"HPCENERGY_CALLER_"
_SIGNALS = _NOTE + b"SIGNALS"
_IGNORED, _BLOCKED = 1, 2


def _entries() -> list[bytes]:
    if _SIGNALS in os.environb:
        noted: list[bytes] = []
        while (entry := os.environb.get(b"%s%d" % (_NOTE, len(noted)))) is not None:
            noted.append(entry)
        return noted
    # Started as `python -m hpcenergy`. In the C locale, os.environ has gained LC_CTYPE.
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        return file.read().split(b"\0")
    return [b"=".join(item) for item in os.environb.items()]


def environment() -> dict[bytes, bytes]:
    """Return the environment as it was before Python started."""
    return {name: value for name, _, value in (entry.partition(b"=") for entry in _entries()) if name}


def _noted_signals(state: int) -> set[int]:
    digits = os.environb.get(_SIGNALS, b"").decode()
    return {number for number, digit in enumerate(digits, 1) if int(digit) & state} & signal.valid_signals()


def restore_signals(mask: set[int]) -> None:
    """Put the signals' handlers and mask back as they were before Python started.

    ``mask`` is this process's own from before it blocked any.
    """
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if callable(signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    for number in _noted_signals(_IGNORED):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask | _noted_signals(_BLOCKED))
