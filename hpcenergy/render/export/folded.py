"""Folded stacks, as flamegraph.pl and speedscope read them. Both take whole numbers, so the unit is mJ."""

from __future__ import annotations

from hpcenergy.render.text.cells import printable


def write(stacks: dict[tuple[str, ...], float], path: str) -> list[str]:
    with open(path, "w", encoding="utf-8") as file:
        for names, joules in sorted(stacks.items()):
            if millijoules := round(1000 * joules):
                file.write(f"{';'.join(printable(name).replace(';', ',') for name in names)} {millijoules}\n")
    return ["its numbers are millijoules"]
