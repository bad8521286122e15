"""Slurm's lists of host names, and what each of its energy plugins measures."""

from __future__ import annotations

import itertools
import re
from typing import Literal, NamedTuple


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


#: Whole nodes, their CPU packages and RAM, or the job's GPUs.
Covers = Literal["node", "cpu_ram", "gpu"]
COVERS_WORDS: dict[Covers, str] = {"node": "whole nodes", "cpu_ram": "CPU packages and RAM", "gpu": "GPUs"}


class Plugin(NamedTuple):
    covers: Covers
    #: How old a value may be, with Slurm's default settings.
    age_seconds: float
    #: Whether it integrates glimpses of power that are so far apart, and reads no counter.
    is_polled: bool = False


#: By the last part of AcctGatherEnergyType. The sum of several may count a part twice, so it is not used.
PLUGINS = {
    "pm_counters": Plugin("node", 0.1),
    "ibmaem": Plugin("node", 1.0),
    "ipmi": Plugin("node", 30.0, is_polled=True),
    "xcc": Plugin("node", 30.0),
    "rapl": Plugin("cpu_ram", 0.1),
    "gpu": Plugin("gpu", 30.0, is_polled=True),
}
