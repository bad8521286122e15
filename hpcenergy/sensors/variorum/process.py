"""The sampler's side of the Variorum child: starting it, asking it, and outliving it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    from hpcenergy.sensors.variorum.child import LibraryFacts

#: Without persistence mode, NVML takes seconds a GPU to start.
START_SECONDS = 30.0
CALL_SECONDS = 5.0
RESTARTS = 3
_BACKLOG_SAMPLES = 100


class VariorumError(Exception):
    """A failure of Variorum or its process. The text is a clause for a Problem."""


class Sample(NamedTuple):
    """What one call to Variorum gave."""

    time_ns: int
    watts: dict[str, float]  # by the channels of child.parse; empty if the call failed
    cpu_seconds: float = 0.0


class Child:
    """One process that has loaded Variorum. After a VariorumError it is gone."""

    def __init__(self, library: str) -> None:
        script = os.path.join(os.path.dirname(os.path.abspath(__file__)), "child.py")
        # -I would also ignore a PYTHONHOME that this very interpreter needs.
        isolation = "-s" if "PYTHONHOME" in os.environ else "-I"
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, isolation, "-S", script, json.dumps(sys.path), library],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
            except OSError as error:
                self._socket.close()
                raise VariorumError(f"no process for Variorum could start: {error}") from error
        first = self._exchange(b"", START_SECONDS)
        if "error" in first:
            self.stop()
            raise VariorumError(f"Variorum does not load: {first['error']}")
        self.facts = cast("LibraryFacts", first)
        if "intel" in self.facts["platforms"]:
            time.sleep(0.05)  # RAPL moves once a millisecond, so a shorter first window is noise.

    def sample(self) -> Sample:
        return Sample(**self._exchange(b"?", CALL_SECONDS))

    def stop(self) -> None:
        self._socket.close()
        # It has the sampler's signals blocked, and cannot die at all while stuck in a driver.
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1.0)

    def _exchange(self, request: bytes, seconds: float) -> dict[str, Any]:
        """Send a request and read one line of JSON.

        If none comes, stop the process and raise VariorumError.
        """
        self._socket.settimeout(seconds)
        line = b""
        try:
            if request:
                self._socket.sendall(request, socket.MSG_NOSIGNAL)
            while not line.endswith(b"\n") and (more := self._socket.recv(65536)):
                line += more
            answer: dict[str, Any] = json.loads(line)
        except TimeoutError:
            self.stop()
            raise VariorumError("Variorum hung") from None
        except (OSError, ValueError):
            self.stop()
            status = self._process.returncode or 0
            how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
            raise VariorumError(f"Variorum {how}") from None
        return answer


class Feed:
    """Shares one child among readers, since a call reads everything.

    Every inbox gets every sample: on Intel, one that went missing would take its window with it.
    """

    def __init__(self, library: str) -> None:
        self._library = library
        self._lock = threading.Lock()
        self._inboxes: dict[str, deque[Sample]] = {}
        self._restarts_left = RESTARTS
        self._fatal: VariorumError | None = None
        child = Child(library)
        self._child: Child | None = child
        self.facts = child.facts
        self.newest = child.sample()

    def open(self, key: str) -> None:
        """Give a reader an inbox, which starts with the newest sample."""
        self._inboxes[key] = deque([self.newest], _BACKLOG_SAMPLES)

    def close(self, key: str) -> None:
        """Remove a reader's inbox, and stop the child if that was the last."""
        self._inboxes.pop(key, None)
        self.stop_if_unused()

    def stop_if_unused(self) -> None:
        if not self._inboxes:
            with self._lock:
                if self._child:
                    self._child.stop()
                self._child, self._restarts_left = None, 0

    def take(self, key: str, gap_seconds: float, last: bool) -> list[Sample]:
        """Return the samples that ``key`` has not had, taking a new one if it is time.

        Calls to Variorum are at least ``gap_seconds`` apart. It raises VariorumError once, when the child
        has failed for good.
        """
        asked_ns = time.monotonic_ns()
        with self._lock:
            inbox = self._inboxes.get(key)
            if inbox is None:
                return []
            if self._fatal:
                error, self._fatal = self._fatal, None
                raise error
            early_seconds = gap_seconds - (time.monotonic_ns() - self.newest.time_ns) / 1e9
            if self.newest.time_ns < asked_ns and (last or early_seconds <= 0):
                time.sleep(max(early_seconds, 0))
                self.newest = self._sample(may_restart=not last)
                for each in list(self._inboxes.values()):
                    each.append(self.newest)
            return [inbox.popleft() for _ in range(len(inbox))]

    def _sample(self, may_restart: bool) -> Sample:
        """Take a sample, restarting the child if that is allowed. A failure gives an empty sample."""
        try:
            if self._child is None and may_restart and self._restarts_left:
                self._restarts_left -= 1
                self._child = Child(self._library)
            if self._child:
                return self._child.sample()
        except VariorumError as error:
            self._child = None
            if not self._restarts_left:
                self._fatal = error
        return Sample(time.monotonic_ns(), {})
