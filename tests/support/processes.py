"""Finding, watching and killing the processes of one test's job, and giving it mounts of its own."""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import unquote_to_bytes

from support.jobs import HPCENERGY, PROGRAMS, need, need_program, wait_until

STATUS = 7
HEARTBEAT = [sys.executable, PROGRAMS / "heartbeat.py", STATUS]


class Process:
    """Held by a descriptor, so that a signal cannot reach a stranger who was given the same pid."""

    def __init__(self, pid):
        self.pid = pid
        self._file = open(os.pidfd_open(pid), "rb", buffering=0)  # noqa: SIM115
        try:
            self.words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
            self.node = os.readlink(f"/proc/{pid}/ns/uts")
        except OSError:
            self._file.close()
            raise

    def __del__(self):
        if hasattr(self, "_file"):
            self._file.close()

    def gone(self, seconds=0):
        return bool(select.select([self._file], [], [], seconds)[0])

    def send(self, number):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._file.fileno(), number)


def kill(*processes):
    """All at once: none gets to react to another's death."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            process.send(number)
    assert all(process.gone(60) for process in processes)


class Job:
    """A job of heartbeat.py in a shell's folder. Its processes are known by that folder."""

    def __init__(self, shell):
        self.shell, self.folder = shell, shell.folder
        self.wrapper, self.ranks = None, []

    def start(self, *words, ranks=1, prefix=(), **options):
        """Run hpcenergy with these words in front of the program, until every rank has begun."""
        # Files, as a pipe would stay open in whatever outlives the wrapper.
        with open(self.folder / "out", "w") as out, open(self.folder / "err", "w") as err:
            words = [*prefix, HPCENERGY, *(words or ["run", "--"]), *HEARTBEAT]
            self.wrapper = self.shell.start(*words, stdout=out, stderr=err, **options)
        return self.wait_for_ranks(ranks)

    def wait_for_ranks(self, count):
        wait_until(lambda: all(self._lines(rank) for rank in range(count)))
        self.ranks = [Process(int(self._lines(rank)[0])) for rank in range(count)]
        return self

    def _lines(self, rank):
        path = self.folder / f"beats-{rank}"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def beats(self, rank=0):
        return [float(line) for line in self._lines(rank)[1:]]

    def run_for(self, seconds, rank=0):
        """Until the program has done so many more seconds of work."""
        begin = wait_until(lambda: self.beats(rank))[-1]
        wait_until(lambda: self.beats(rank)[-1] > begin + seconds)

    def stop(self):
        (self.folder / "stop").touch()

    def finish(self):
        """Let the program end, see that it ended as it would alone, and return what the user was told."""
        self.stop()
        status = self.wrapper.wait(60)
        assert (status, (self.folder / "out").read_text()) == (STATUS, "done\n" * len(self.ranks)), (
            self.told()
        )
        return self.told()

    def told(self):
        return " ".join((self.folder / "err").read_text().split())

    def naming_the_spool(self):
        """The launcher and its helpers, the keepers and the samplers."""
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                line = Path(f"/proc/{pid}/cmdline").read_bytes()
                if re.search(
                    f'"(spool|beside)":"{re.escape(str(self.folder))}/'.encode(), unquote_to_bytes(line)
                ):
                    found.append(Process(int(pid)))
        return found

    def keepers(self):
        return [p for p in self.naming_the_spool() if p.words[0].endswith("/hpcenergy-keeper")]

    def samplers(self):
        return [p for p in self.naming_the_spool() if "".join(p.words[3:4]).endswith("/sampler/main.py")]

    def helpers(self, node=None):
        return [p for p in self.keepers() + self.samplers() if node in (None, p.node)]

    def node_folders(self):
        """Paths that reach into each node's mounts, for as long as that node's keeper lives."""
        return {Path(f"/proc/{keeper.pid}/root{keeper.words[1]}") for keeper in self.keepers()}

    def confine(self):
        """As a step's cgroup would, kill a node's helpers the moment that its last task is gone."""

        def watch(tasks, helpers):
            for task in tasks:
                task.gone(None)
            kill(*helpers)
            kill(*self.helpers(tasks[0].node))

        for node in {rank.node for rank in self.ranks}:
            helpers = self.helpers(node)
            assert helpers
            tasks = [rank for rank in self.ranks if rank.node == node]
            threading.Thread(target=watch, args=(tasks, helpers), daemon=True).start()
        return self

    def close(self):
        self.stop()
        kill(*self.ranks)
        if self.wrapper:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.wrapper.wait(10)
            self.wrapper.kill()
            self.wrapper.wait()
        kill(*self.naming_the_spool())


class Mounts:
    """A mount namespace with an empty /dev/shm. ``prefix`` runs a command in it."""

    def __init__(self, shell):
        need(os.geteuid() == 0, "root, to mount")
        need_program("nsenter")
        need(shell.run(need_program("unshare"), "--mount", "true", status=None).returncode == 0, "unshare")
        self._shell = shell
        self._holder = shell.start("unshare", "--mount", "sh", "-c", "echo; exec cat", stdin=subprocess.PIPE)
        assert self._holder.stdout.readline()
        self.prefix = ["nsenter", "--mount", "--target", self._holder.pid, "env", "-C", shell.folder]
        self.shm = self.tmpfs("/dev/shm", "64m")

    def run(self, *words, **options):
        return self._shell.run(*self.prefix, *words, **options)

    def tmpfs(self, path, size):
        """Returns the way to it from outside."""
        self.run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path)
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def close(self):
        self._holder.communicate()


def fill(folder):
    """Take all the room of a small tmpfs. Returns the file that holds it."""
    assert os.statvfs(folder).f_blocks * os.statvfs(folder).f_frsize <= 64 << 20
    with open(folder / "filler", "wb", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(1 << 20))
    assert os.statvfs(folder).f_bavail == 0
    return folder / "filler"
