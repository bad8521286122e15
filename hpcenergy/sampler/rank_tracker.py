"""The ranks of this run on this node, and which of them are still running."""

from __future__ import annotations

import contextlib
import os
import select

from hpcenergy.sampler.rank_reader import RankReader


class RankTracker:
    """Follows the ranks on this node from their start to their end.

    It registers a descriptor for each rank with ``poll``, so that a rank's death wakes the sampler.
    """

    def __init__(self, folder: str, poll: select.poll) -> None:
        self._folder = folder
        self._poll = poll
        self._known: set[str] = set()
        #: The name of each rank's file, by its pid.
        self.names: dict[int, str] = {}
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
        self.names[rank.pid] = name
        with contextlib.suppress(OSError, AttributeError):
            self._pidfds[rank] = os.pidfd_open(rank.pid)
            self._poll.register(self._pidfds[rank], select.POLLIN)
        rank.refresh(check_alive=True)
        return rank

    def end_all(self, time_ns: int) -> None:
        """Take all ranks that still run to have ended then."""
        for rank in self.ranks:
            rank.end_ns = rank.end_ns or time_ns

    def forget_ended(self) -> None:
        """Close the ranks that have ended, and drop them from ``ranks``."""
        for rank in [rank for rank in self.ranks if rank.end_ns]:
            self.ranks.remove(rank)
            rank.close()
            if rank in self._pidfds:
                self._poll.unregister(self._pidfds[rank])
                os.close(self._pidfds.pop(rank))
