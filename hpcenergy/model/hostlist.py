"""Host names: their order, and Slurm's short lists of them."""

from __future__ import annotations

import itertools
import re


def expand_hosts(hostlist: str) -> list[str]:
    """Expand a list such as "gpu[01-02,07],login" into names."""
    hosts = []
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        choices = []
        for text, numbers in re.findall(r"([^\[]*)(?:\[([\d,-]*)\])?", name):
            spans = re.findall(r"(\d+)(?:-(\d+))?", numbers)
            digits = [str(n).zfill(len(a)) for a, b in spans for n in range(int(a), int(b or a) + 1)]
            choices.append([text + number for number in digits or [""]])
        hosts += ["".join(pieces) for pieces in itertools.product(*choices)]
    return hosts


def host_order(host: str) -> tuple[int, str]:
    """Give the key that sorts node9 before node10."""
    return len(host), host
