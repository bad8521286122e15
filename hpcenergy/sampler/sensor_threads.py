"""Probing and reading sensors, each in a thread of its own, so that a hang loses no other's readings."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from queue import Empty, SimpleQueue

from hpcenergy.model.option_values import SensorChoice
from hpcenergy.model.sensor import Problem
from hpcenergy.sensors import registry
from hpcenergy.sensors.base import Found, Reader, Reading
from hpcenergy.sensors.machine import Machine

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


TICK_SECONDS = 1.0
#: Each visit to NVIDIA's driver is dear, and its buffer holds 2.4 s. So once a job is under way there,
#: the ticks slow down, unless that would make another source leave something out.
_SLOW_TICK_SECONDS, _UNDER_WAY_SECONDS = 1.5, 4.0
_LEAVE_NOTHING_OUT = {"nvml", "perf", "estimate"}
_HUNG_SECONDS = 1.5
_TURN_SECONDS = 0.01
#: About a minute of a fast sensor, should the sampler be stuck on its disk.
_BACKLOG_READS = 600
_CRASHES_ALLOWED = 2
#: A source that has worked for this long starts with a clean record.
_HEALTHY_SECONDS = 60.0


class _Worker:
    """The thread that calls one reader, on its own schedule and on request.

    Requests are numbered, and the queues only wake the other side. A Condition costs more CPU time.
    """

    def __init__(self, source: str, reader: Reader, problems: deque[Problem], crashes: CrashLog) -> None:
        self.source, self.reader = source, reader
        self._crashes, self._slot = crashes, crashes.new_slot()
        self.batches: deque[list[Reading]] = deque(maxlen=_BACKLOG_READS)
        self._problems = problems
        self._requests: SimpleQueue[None] = SimpleQueue()
        self._answers: SimpleQueue[None] = SimpleQueue()
        self._asked, self._answered, self._last_request = 1, 0, 0
        self._reported = False
        self._busy_since = self._asked_at = 0.0
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            request = self._asked
            self._busy_since = time.monotonic()
            self._crashes.enter(self.source, self._slot)
            try:
                self.batches.append(list(self.reader.read(self._answered < self._last_request <= request)))
            except Exception as error:
                self._report(f"reading {self.reader.key} failed ({error!r})")
            self._crashes.leave(self._slot)
            self._busy_since, self._answered = 0.0, request
            _ring(self._answers)
            # Slow readers keep time with the sampler, so what they read is written at once.
            interval = self.reader.interval_seconds
            _hear(self._requests, interval if interval < TICK_SECONDS else None)

    def _report(self, reason: str) -> None:
        if not self._reported:
            self._reported = True
            sensor = self.reader.sensors[0]
            self._problems.append(Problem(sensor.source, sensor.domain, reason))

    def ask(self, last: bool) -> None:
        """Request a read, unless the reader is slow and is not due yet."""
        now, interval = time.monotonic(), self.reader.interval_seconds
        if last:
            self._last_request = self._asked + 1
        elif interval > TICK_SECONDS and now - self._asked_at < interval - TICK_SECONDS / 2:
            return
        self._asked_at = now
        self._asked += 1
        _ring(self._requests)

    def _hung(self) -> bool:
        since = self._busy_since
        return bool(since) and time.monotonic() - since > _HUNG_SECONDS

    def wait(self, deadline: float, last: bool) -> None:
        """Wait until the latest request is answered or the deadline comes, and report a call that hangs."""
        while self._answered != self._asked:
            if self._hung() or not _hear(self._answers, max(deadline - time.monotonic(), 0)):
                if last or self._hung():
                    self._report(f"a call to {self.reader.key} hung, so readings are missing")
                return


def _ring(bell: SimpleQueue[None]) -> None:
    """Wake the thread that waits on this queue."""
    if bell.empty():
        bell.put(None)


def _hear(bell: SimpleQueue[None], seconds: float | None) -> bool:
    """Wait to be woken, and tell whether that happened in time."""
    try:
        bell.get(timeout=seconds)
    except Empty:
        return False
    return True


class SensorThreads:
    """Probes the chosen sources, and collects the readings of those that this sampler gets to read."""

    def __init__(self, machine: Machine, choice: SensorChoice, folder: str, view: str) -> None:
        names = choice.probed
        self._waits = {registry.LAST_RESORT} - set(choice.required)
        self._folder = folder
        self._view = view
        self._workers: list[_Worker] = []
        self._announced = 0
        self._found: dict[str, Found] = {}
        self._lock = threading.Lock()
        self.problems: deque[Problem] = deque()
        self._names = names
        self._crashes = CrashLog(os.path.join(folder, "crashes-" + view), names)
        self._has_crashed = any(map(self._crashes.count, names))
        self._under_way_at = time.monotonic() + _UNDER_WAY_SECONDS
        self._healthy_at = time.monotonic() + _HEALTHY_SECONDS
        self._probes = {
            name: threading.Thread(target=self._probe, args=(machine, name), daemon=True) for name in names
        }
        for name in sorted(names, key=self._waits.__contains__):
            self._probes[name].start()

    def _probe(self, machine: Machine, name: str) -> None:
        """Probe one source, and start a worker for each of its readers that no other sampler has."""
        found, crashes = Found(), self._crashes.count(name)
        if crashes >= _CRASHES_ALLOWED:
            reason = "its library crashed again and was given up, so its later readings are missing"
            self.problems.append(Problem(name, "node", reason))
        else:
            if crashes:
                self.problems.append(
                    Problem(name, "node", "the sampler crashed or was killed in a call to it")
                )
            slot = self._crashes.new_slot()
            self._crashes.enter(name, slot)
            found = registry.probe(name, machine)
            self._crashes.leave(slot)
        if name in self._waits and (found.readers or found.problems):
            for other, probe in self._probes.items():
                if other not in self._waits:
                    probe.join(_HUNG_SECONDS)
            found = registry.left_over(found, list(self._found.values()))
        self.problems.extend(found.problems)
        for reader in found.readers:
            if self._claim(reader.key):
                self._workers.append(_Worker(name, reader, self.problems, self._crashes))
            else:
                registry.release(reader)
        with self._lock:
            self._found[name] = found
            if found.gpus or len(self._found) == len(self._names):
                self._publish_view()

    def _claim(self, key: str) -> bool:
        """Try to become the one sampler that reads this hardware.

        The lock is held until this process ends.
        """
        fd = os.open(
            os.path.join(self._folder, "lock-" + key.replace("/", "_")), os.O_CREAT | os.O_RDWR, 0o600
        )
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return False
        return True

    def _publish_view(self) -> None:
        """Leave the visible GPUs where the leader finds them, so that a sampler with nothing to
        read needs no spool file."""
        gpus = [gpu._asdict() for name in self._names for gpu in self._found.get(name, Found()).gpus]
        path, draft = (os.path.join(self._folder, prefix + self._view) for prefix in ("", "draft-"))
        with contextlib.suppress(OSError):
            if not gpus and os.path.getsize(path):
                return  # The GPUs that an earlier sampler saw are still there, though we cannot ask.
            with open(draft, "w") as file:
                json.dump(gpus, file)
            os.replace(draft, path)

    @property
    def idle(self) -> bool:
        """Whether it is certain that this sampler has nothing to read, and no crash to report."""
        probing = any(probe.is_alive() for probe in self._probes.values())
        return not (probing or self._workers or self._has_crashed)

    @property
    def tick_seconds(self) -> float:
        at_ticks = {one.source for one in self._workers if one.reader.interval_seconds >= TICK_SECONDS}
        is_slow = (
            "nvml" in at_ticks and at_ticks <= _LEAVE_NOTHING_OUT and time.monotonic() > self._under_way_at
        )
        return _SLOW_TICK_SECONDS if is_slow else TICK_SECONDS

    @property
    def has_news(self) -> bool:
        """Whether this sampler needs a spool file, even if it is not the leader."""
        return bool(self._announced) or self._has_crashed

    def wait_for_probes(self, seconds: float) -> list[str]:
        """Wait up to this long for the probes, and return the sources that have not answered."""
        deadline = time.monotonic() + seconds
        for probe in self._probes.values():
            probe.join(deadline - time.monotonic())
        return [name for name, probe in self._probes.items() if probe.is_alive()]

    def read(self, seconds: float, last: bool = False) -> None:
        """Ask every reader for fresh readings, and wait up to this long for them."""
        deadline = time.monotonic() + seconds
        workers = list(self._workers)
        for worker in workers:
            worker.ask(last)
            # Side by side, they would hand the interpreter's lock to and fro at every call to a driver.
            if not last:
                worker.wait(min(deadline, time.monotonic() + _TURN_SECONDS), last)
        for worker in workers:
            worker.wait(deadline, last)
            if deadline > self._healthy_at:
                self._crashes.forgive(worker.source)

    def new_readers(self) -> list[Reader]:
        """Return the readers that have started since the previous call."""
        new = self._workers[self._announced :]
        self._announced += len(new)
        return [worker.reader for worker in new]

    def take_readings(self) -> Iterator[Reading]:
        """Yield and forget the readings so far, of the readers that ``new_readers`` has returned."""
        for worker in self._workers[: self._announced]:
            while worker.batches:
                yield from worker.batches.popleft()
