"""Users' regular expressions, which may be wrong, or take for ever."""

from __future__ import annotations

import contextlib
import re
import signal
import warnings
from collections.abc import Iterator

from hpcenergy.errors import Error


def compiled(pattern: str, option: str) -> re.Pattern[str]:
    if found := re.search(r"\[:[a-z]+:\]", pattern):
        raise Error(f"{option} has {found[0]}, which Python's patterns lack; write \\d, \\s or \\w")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python remarks on what a later version may read differently.
            return re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise Error(
            f"{option} is not a regular expression ({error}); put \\ before a ( or [ of the text"
        ) from None


@contextlib.contextmanager
def time_limit(seconds: float, option: str) -> Iterator[None]:
    """Stop a search after so much CPU time. This is for the main thread of a process of our own."""

    def stop(*_: object) -> None:
        raise Error(f"{option} took too long to match; use a simpler pattern")

    signal.signal(signal.SIGVTALRM, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGVTALRM})
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
