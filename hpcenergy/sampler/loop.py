"""The sampler: about once a second, and when a rank asks, it moves readings and events to the spool.

The first on a node is the leader, which also drains the ranks' files. The node's folder is
described in launch/shim/node_folder.h, and the FIFO on standard input in launch/common/ask.h.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import json
import os
import select
import sys
import termios
import time

from hpcenergy.model import option_values
from hpcenergy.model.sensor import UNITS, Problem
from hpcenergy.sampler.changes import ChangeWatch
from hpcenergy.sampler.processes import GpuProcesses, OtherWork
from hpcenergy.sampler.ranks import RankTracker
from hpcenergy.sampler.sensor_threads import SensorThreads
from hpcenergy.sampler.stacks import StackCollector
from hpcenergy.sensors.base import PID
from hpcenergy.sensors.machine import Machine
from hpcenergy.store.spool.format import SCRIPT_END, Frame, launch_file, row_struct
from hpcenergy.store.spool.writer import SpoolWriter
from hpcenergy.system.sampler_settings import SamplerSettings

_READING = row_struct(Frame.READINGS)
_QUANTITIES = {name: number for number, name in enumerate(UNITS)}
_ASKS = 0

# A rank waits 2 s at its exit; the last two together stay inside that.
_START_SECONDS = 1.0
_READ_SECONDS = 0.4
_LAST_PROBE_SECONDS = 1.0
_LAST_READ_SECONDS = 0.7
_POLL_PIDS_SECONDS = 0.25
_EAGER_SECONDS = 60
#: A script's end is seen within a tick. If it seems older, the script's node has another time of day.
_MOST_AGO_NS = 2 * 10**9


def _unread_bytes(fifo: int) -> int:
    return int.from_bytes(fcntl.ioctl(fifo, termios.FIONREAD, bytes(4)), sys.byteorder)


class Sampler:
    """One sampler process, with its sensors, the node's ranks and its spool file."""

    def __init__(self, settings: SamplerSettings, folder: str, fifo_name: str, view: str) -> None:
        self._folder = folder
        self._leader = fifo_name == "ask-leader"
        machine = Machine(settings["sysfs"], settings["options"])
        self._sensors = SensorThreads(
            machine, option_values.parse_sensors(settings.get("sensors")), folder, view
        )
        self._poll = select.poll()
        self._poll.register(_ASKS, select.POLLIN)
        self._drain_fifo = self._listen_for_full_rings() if self._leader else -1
        self._tracker = RankTracker(folder, self._poll)
        self._changes = ChangeWatch(time.monotonic_ns())
        self._first_series: dict[int, int] = {}
        self._names: list[str] = []
        self._sent_views: set[str] = set()
        spool, beside, script = settings["spool"], settings.get("beside"), settings.get("script")
        spool = beside if beside and not os.access(spool, os.W_OK) and os.path.isdir(beside) else spool
        self._spool = SpoolWriter(spool, machine.host, is_exposed=spool == beside)
        self._script, self._script_end = script, script and launch_file(settings["spool"], SCRIPT_END)
        self._is_script_s = self._leader and f"-{script}-" in os.path.basename(folder)
        self._gpu_processes = GpuProcesses(self._spool, self._tracker.names)
        self._other_work = OtherWork(machine, self._spool, self._tracker.names) if self._leader else None
        samples_stacks = self._leader and settings["stacks"]
        self._stacks = StackCollector(self._spool, folder, machine.process_folder) if samples_stacks else None
        self._spool.add_record(
            "node",
            host=machine.host,
            leader=self._leader,
            start_ns=time.monotonic_ns(),
            clock_offset_ns=time.time_ns() - time.monotonic_ns(),
            quantities=list(UNITS),
            machine=machine.describe(),
        )

    def _listen_for_full_rings(self) -> int:
        path = os.path.join(self._folder, "drain")
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        fifo = os.open(path, os.O_RDWR)
        self._poll.register(fifo, select.POLLIN)
        return fifo

    def run(self) -> None:
        """Sample until the node's last rank has ended, or until it is clear that there is nothing to do."""
        self._sensors.wait_for_probes(_START_SECONDS)
        next_tick = time.monotonic()
        eager_until = next_tick + _EAGER_SECONDS
        while self._leader or not self._sensors.idle:
            # A long job can spare a tick at its end, and its file system the questions.
            is_eager = self._tracker.must_poll or (self._script and time.monotonic() < eager_until)
            pause = min(next_tick - time.monotonic(), _POLL_PIDS_SECONDS if is_eager else 60)
            readable = {fd for fd, _ in self._poll.poll(max(0, pause) * 1000 + 1)}
            due = time.monotonic() >= next_tick
            if self._drain_fifo in readable:
                os.read(self._drain_fifo, 4096)
                if len(readable) == 1 and not due:
                    self._drain_rings()
                    continue

            asks = _unread_bytes(_ASKS) if _ASKS in readable else 0
            self._look_at_ranks(readable)
            self._end_with_the_script()
            if not self._tracker.any_running and self._finish():
                return
            if due or readable:
                self._sensors.read(_READ_SECONDS)
                self._write()
            if due:
                self._changes.check(self._tracker.ranks, time.monotonic_ns())
            if asks:
                os.read(_ASKS, asks)
            if due:
                tick = self._sensors.tick_seconds
                next_tick = max(next_tick + tick, time.monotonic() + tick / 2)

    def _drain_rings(self) -> None:
        for rank in self._tracker.ranks:
            rank.send_events(self._spool)
        self._spool.flush()

    def _listing(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except FileNotFoundError:  # Cleared under us; the ranks' files are still mapped.
            return []

    def _look_at_ranks(self, readable: set[int]) -> None:
        self._names = self._listing()
        for rank in self._tracker.update(self._names, readable):
            if self._leader:
                self._spool.add_record("rank", rank=rank.number, name=rank.name, facts=rank.facts())
            if self._stacks:
                self._stacks.add(rank)

    def _end_with_the_script(self) -> None:
        """End the ranks that a script has left running, at the time at which it ended."""
        if self._script_end:
            # Opened anew each time, or NFS would not show what another node wrote.
            with contextlib.suppress(OSError, ValueError), open(self._script_end) as file:
                ago_ns = min(max(time.time_ns() - int(file.read()), 0), _MOST_AGO_NS)
                self._tracker.end_all(time.monotonic_ns() - ago_ns)

    def _finish(self) -> bool:
        """Take the last readings and end the file, unless a late rank has come meanwhile."""
        silent = self._sensors.wait_for_probes(_LAST_PROBE_SECONDS)
        if not self._leader and self._sensors.idle:
            return True
        self._sensors.read(_LAST_READ_SECONDS, last=True)
        self._names = self._listing()
        self._write(last=True)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            folder = os.open(self._folder, os.O_RDONLY)
            stack.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
            self._look_at_ranks(set())
            if self._tracker.ranks:
                return False
            os.close(os.open("closing", os.O_CREAT, 0o600, dir_fd=folder))
        self._sensors.problems.extend(
            Problem(name, "node", "opening it hung, so all of its readings are missing") for name in silent
        )
        self._write_problems()
        if self._stacks:
            self._stacks.stop()
        self._spool.add(Frame.END)
        self._spool.flush()
        if self._script:
            # Slurm is about to kill this sampler. The script's or a watcher's may be on this node too.
            like_ours = os.path.join(
                os.path.dirname(self._folder), f"hpcenergy-{os.geteuid()}-*-{self._script}*"
            )
            leaders = glob.glob(os.path.join(like_ours, "ask-leader"))
            self._spool.hand_over([one for one in map(os.path.dirname, leaders) if one != self._folder])
        return True

    def _write(self, last: bool = False) -> None:
        """Write what is new to the spool.

        If the backlog is full, it adds only what would have no later chance.
        """
        room = self._spool.has_room or last
        if room:
            self._write_readings()
            self._gpu_processes.write_the_gone(last)
            self._write_problems()
            if self._other_work:
                self._other_work.write()
            if self._stacks:
                self._stacks.write()
        if self._leader:
            self._write_views()
            for rank in self._tracker.ranks:
                if room or rank.end_ns:
                    rank.send_all(self._spool)
        if room:
            # Last, so that it vouches for what comes before it.
            self._spool.end_tick()
        if self._stacks:
            self._stacks.remove_ended()
        self._tracker.forget_ended()
        if self._leader or self._sensors.has_news:
            self._spool.flush()
        if self._leader:
            self._spool.take_over(self._folder, self._names)
        if self._is_script_s:
            self._spool.guard_the_others(check_all=last)

    def _write_readings(self) -> None:
        for reader in self._sensors.new_readers():
            for sensor in reader.sensors:
                first = self._first_series[id(sensor)] = len(self._first_series) * len(UNITS)
                self._spool.add_record("sensor", first_series=first, sensor=vars(sensor))
        rows = []
        readings = list(self._sensors.take_readings())
        self._changes.add(readings)
        for sensor, quantity, time_ns, value in readings:
            if quantity == PID:
                self._gpu_processes.saw(sensor.id, int(value), time_ns)
            else:
                rows.append(
                    _READING.pack(time_ns, value, self._first_series[id(sensor)] + _QUANTITIES[quantity])
                )
        if rows:
            self._spool.add(Frame.READINGS, b"".join(rows))

    def _write_problems(self) -> None:
        if self._spool.overflow:
            reason = f"writes failed for a while ({self._spool.overflow}), so detail may be missing there"
            self._sensors.problems.append(Problem("spool", "node", reason))
            self._spool.overflow = None
        while self._sensors.problems:
            self._spool.add_record("problem", problem=self._sensors.problems.popleft()._asdict())

    def _write_views(self) -> None:
        """Write each list of visible GPUs that a sampler has left in the node's folder."""
        for name in self._names:
            if name.startswith("view-") and name not in self._sent_views:
                # The file is empty until its sampler has looked.
                with contextlib.suppress(OSError, ValueError), open(f"{self._folder}/{name}") as file:
                    self._spool.add_record("view", view=name.removeprefix("view-"), gpus=json.load(file))
                    self._sent_views.add(name)


def main(settings: str, folder: str, fifo_name: str, view: str) -> None:
    """Run a sampler. ``settings`` is a ``SamplerSettings`` as JSON."""
    Sampler(json.loads(settings), folder, fifo_name, view).run()
