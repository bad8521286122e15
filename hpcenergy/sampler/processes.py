"""What /proc says of another process."""

from __future__ import annotations

import contextlib


def read(pid: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def status(pid: int) -> list[bytes]:
    """Return the fields of a process's stat file that follow its name. There are none if it has gone."""
    return read(pid, "stat").rpartition(b")")[2].split()


def variables(pid: int) -> dict[bytes, bytes]:
    """Return what a process was started with. Only the user's own processes can be read."""
    return dict(entry.partition(b"=")[::2] for entry in read(pid, "environ").split(b"\0") if entry)


def rank_of(pid: int, ranks: dict[int, str]) -> str | None:
    """Name the file of the rank that a process is, or descends from."""
    while pid > 1 and pid not in ranks:
        pid = int((status(pid) or [b"0"] * 2)[1])
    return ranks.get(pid)
