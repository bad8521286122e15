"""What a report holds, whatever it is about and whatever file it becomes.

Every string here is plain text. Users' text reaches a chart only as a value: in ``Plot.data``, a scale's
domain or an axis's title. It is never part of a field's name or of an expression.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.figure import Figure, Message, Rate
from hpcenergy.render.text.cells import Unit, between, shorten, written
from hpcenergy.render.text.grids import Table

#: A row of a chart's data, as Vega takes it.
Record = dict[str, Any]
Records = list[Record]

_MOST_MESSAGES = 50


class Headline(NamedTuple):
    name: str
    value: str
    remark: str = ""


@dataclass
class Plot:
    #: For --plot.
    name: str
    title: str
    #: An Altair chart, which names its data.
    chart: Any
    data: dict[str, Records]
    #: How to read it. A mark of doubt must be clear without this, which an image lacks.
    note: str = ""
    #: Whether it has too many marks to zoom smoothly as SVG.
    dense: bool = False
    #: For a plot that zooms, the end of its x axis. The chart takes its view from ``plots.view_of(name)``.
    whole: float | None = None
    #: For a crosshair over ``data["power"]``, the unit of its times.
    time_unit: str = ""


@dataclass
class Messages:
    title: str
    items: list[str]
    is_warning: bool = False


class FlameGraph(NamedTuple):
    title: str
    #: A bar: its name, its joules, and the bars of its callees.
    root: list[Any]
    note: str


class Advice(NamedTuple):
    """What to change, the best first. The timeline numbers the findings in the same order."""

    #: A text, and the way to its bar in the flame graph, if it has one: a callee's position at each depth.
    items: list[tuple[str, list[int]]]


Section = Plot | Table | Messages | FlameGraph | Advice


@dataclass
class Page:
    title: str
    facts: list[str]
    headlines: list[Headline]
    sections: list[Section]
    #: The answer in sentences.
    lead: list[str] = field(default_factory=list)

    @property
    def plots(self) -> list[Plot]:
        return [section for section in self.sections if isinstance(section, Plot)]


def headline(name: str, figure: Figure | Rate | None, unit: Unit) -> Headline:
    return Headline(name, written(figure, unit) if figure else "unknown", between(figure, unit))


def messages(title: str, entries: Sequence[Message | str], is_warning: bool = False) -> list[Section]:
    """Make a section of findings or warnings, if there are any."""
    items = [
        shorten(entry if isinstance(entry, str) else entry["message"], 800)
        for entry in entries[:_MOST_MESSAGES]
    ]
    if len(entries) > len(items):
        items.append(f"And {plural(len(entries) - len(items), 'other')}.")
    return [Messages(title, items, is_warning)] if items else []
