"""The RAPL zones in the kernel's powercap tree."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from hpcenergy.sensors.sysfs import entries, read_text

# AMD's zones have this name too. "intel-rapl-mmio:N" repeats a package, and does not match.
_TOP_ZONE = re.compile(r"intel-rapl:[0-9a-f]+")
# The package contains "core" and "uncore", and "psys" overlaps everything.
_PACKAGE = re.compile(r"package-(\d+)(?:-die-(\d+))?")


class Zone(NamedTuple):
    folder: str
    domain: Literal["cpu", "ram"]
    socket: int
    die: int | None

    @property
    def counter(self) -> str:
        return f"{self.folder}/energy_uj"


def zones(sysfs: str) -> list[Zone]:
    """List the package and DRAM zones, readable or not. A folder's number says nothing of its socket."""
    root = f"{sysfs}/class/powercap"
    names = entries(root)
    found: dict[tuple[int, int, str], Zone] = {}
    for top in filter(_TOP_ZONE.fullmatch, names):
        package = _PACKAGE.fullmatch(read_text(f"{root}/{top}/name"))
        if not package:
            continue
        socket, die = int(package[1]), int(package[2]) if package[2] else None
        found.setdefault((socket, die or 0, "cpu"), Zone(f"{root}/{top}", "cpu", socket, die))
        # The kernel shows a child both beside and inside its parent; a copied tree may have either.
        for folder in (root, f"{root}/{top}"):
            for child in entries(folder):
                if child.startswith(f"{top}:") and read_text(f"{folder}/{child}/name") == "dram":
                    found.setdefault((socket, die or 0, "ram"), Zone(f"{folder}/{child}", "ram", socket, die))
    return [found[key] for key in sorted(found)]
