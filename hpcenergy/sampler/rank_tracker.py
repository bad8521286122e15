"""The ranks of this run on this node, and which of them are still running."""

from __future__ import annotations

import contextlib
import os
import select

from hpcenergy.sampler.rank_reader import RankReader


def _parent_pid(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


class RankTracker:
    """Follows the ranks on this node from their start to their end.

    It registers a descriptor for each rank with ``poll``, so that a rank's death wakes the sampler.
    """

    def __init__(self, folder: str, poll: select.poll) -> None:
        self._folder = folder
        self._poll = poll
        self._known: set[str] = set()
        self._name_of_pid: dict[int, str] = {}
        self._pidfds: dict[RankReader, int] = {}
        #: Running ranks, and ended ones until ``forget_ended``.
        self.ranks: list[RankReader] = []

    @property
    def any_running(self) -> bool:
        return any(not rank.end_ns for rank in self.ranks)

    @property
    def must_poll(self) -> bool:
        """Whether some rank's death would not wake the sampler, as before Linux 5.3, which has no pidfd."""
        return len(self._pidfds) < len(self.ranks)

    def update(self, names: list[str], readable: set[int]) -> list[RankReader]:
        """Look at every rank, given the folder's listing, and return the new ones."""
        for rank in self.ranks:
            rank.refresh(check_alive=rank not in self._pidfds or self._pidfds[rank] in readable)
        new = []
        for name in sorted(name for name in names if name.startswith("rank-") and name not in self._known):
            self._known.add(name)
            with contextlib.suppress(OSError):
                new.append(self._add(name))
        return new

    def _add(self, name: str) -> RankReader:
        rank = RankReader(os.path.join(self._folder, name), len(self._known) - 1)
        self.ranks.append(rank)
        self._name_of_pid[rank.pid] = name
        with contextlib.suppress(OSError, AttributeError):
            self._pidfds[rank] = os.pidfd_open(rank.pid)
            self._poll.register(self._pidfds[rank], select.POLLIN)
        rank.refresh(check_alive=True)
        return rank

    def forget_ended(self) -> None:
        """Close the ranks that have ended, and drop them from ``ranks``."""
        for rank in [rank for rank in self.ranks if rank.end_ns]:
            self.ranks.remove(rank)
            rank.close()
            if rank in self._pidfds:
                self._poll.unregister(self._pidfds[rank])
                os.close(self._pidfds.pop(rank))

    def rank_of(self, pid: int) -> str | None:
        """Name the rank that this process is, or descends from. Return None if there is none."""
        while pid > 1 and pid not in self._name_of_pid:
            pid = _parent_pid(pid)
        return self._name_of_pid[pid] if pid > 1 else None
