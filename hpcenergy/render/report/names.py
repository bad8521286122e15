"""How a job's regions and kernels are named and coloured, which is the same in every plot."""

from __future__ import annotations

from collections import defaultdict

from hpcenergy.analysis.bars import UNSEEN
from hpcenergy.analysis.names import in_full
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.report import plots
from hpcenergy.render.report.page import Record, Records
from hpcenergy.render.text.cells import shorten, shorten_apart, value_of
from hpcenergy.render.text.region_table import region_weight

#: The characters that the full names in one plot may have together, and that each may have in any case.
_ROOM, _LEAST_ROOM = 100_000, 100
_LABEL_CHARACTERS, _KEY_CHARACTERS = 60, 36
#: In a legend, those with no colour of their own.
_OTHERS = "(others)"


def whole_names(names: list[str]) -> list[str]:
    """Keep names whole for tooltips. Only if they are too large for a page together are the longest cut."""
    room = _ROOM
    for done, length in enumerate(sorted(map(len, names))):
        if length > (most := room // (len(names) - done)):
            return [shorten(name, max(most, _LEAST_ROOM)) for name in names]
        room -= length
    return [shorten(name, _ROOM) for name in names]


class Names:
    def __init__(self, summary: Summary) -> None:
        kernels = [one for one in summary["kernels"] if one["calls"]]
        self._short = {one["name"]: one["display_name"] for one in kernels}
        self._short |= {one["path"][-1]: one["display_name"] for one in summary["regions"]}
        weights: dict[str, float] = defaultdict(float)
        for region in summary["regions"]:
            weights[region["display_name"]] += region_weight(region)
        for kernel in kernels:
            weight = value_of(kernel["joules"] or kernel["seconds"]) or 0
            weights[kernel["display_name"]] = max(weights[kernel["display_name"]], weight)
        heaviest = sorted(weights, key=lambda name: -weights[name])[: len(plots.PALE)]
        keys = plots.distinct(heaviest, _KEY_CHARACTERS)
        self._looks: dict[str, Record] = {
            name: {"key": key, "colour": colour}
            for name, key, colour in zip(heaviest, keys, plots.PALE, strict=False)
        }
        self._looks |= {name: {"key": "(no trace of the GPU)", "colour": "#f1f3f5"} for name in UNSEEN}

    def records(self, recorded: list[str]) -> Records:
        """Give each name a ``label`` for its bar, a ``full`` form, a ``colour`` and a legend's ``key``."""
        fulls = {name: in_full(name) for name in recorded}
        shorts = [self._short.get(name) or self._short.get(fulls[name], name) for name in recorded]
        tips = [
            short if short == fulls[name] else f"{short}: {fulls[name]}"
            for name, short in zip(recorded, shorts, strict=True)
        ]
        return [
            {"label": label, "full": tip} | self._looks.get(short, {"key": _OTHERS, "colour": plots.FAINT})
            for short, label, tip in zip(
                shorts, shorten_apart(shorts, _LABEL_CHARACTERS), whole_names(tips), strict=True
            )
        ]
