"""What cost most, as ranked bars."""

from __future__ import annotations

import altair as alt

from hpcenergy.analysis import amounts
from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.report import style
from hpcenergy.render.report.page import Plot
from hpcenergy.render.text import units
from hpcenergy.render.text.answer import Consumer, consumers
from hpcenergy.render.text.cells import shorten
from hpcenergy.render.text.known_by import known_by, meanings

_MOST_BARS = 10
#: A name has room for its characters, or the plot would cut off the end that tells it apart.
_NAME_CHARACTERS, _NAME_ROOM, _LABEL_ROOM = 46, 380, 190


def top_consumers(summary: Summary) -> list[Plot]:
    noun, whole, ranked = consumers(summary)
    if len(rest := ranked[_MOST_BARS:]) > 1 and (joules := add_figures([one.joules for one in rest])):
        name = f"({plural(len(rest), f'smaller {noun}')})"
        ranked[_MOST_BARS:] = [
            Consumer(name, joules, sum(one.share for one in rest), known_by(joules), False)
        ]
    rows = [
        {
            "name": label,
            "full": shorten(one.name, 300),
            "percent": style.rounded(100 * one.share),
            "label": f"{units.percent(one.share)}, {units.energy(one.joules)}"
            + f" ({one.known_by})" * (one.known_by != "sensor"),
            "range": units.between(one.joules, amounts.joule_unit(one.joules["value"])),
            "colour": style.STRONG[0] if one.is_work else style.STRONG[-1],
            "doubt": style.doubt(one.joules),
        }
        for one, label in zip(
            ranked, style.distinct((one.name for one in ranked), _NAME_CHARACTERS), strict=True
        )
    ]
    if not any(row["percent"] for row in rows):
        return []
    y = alt.Y("name:N").title(None).sort(None)
    y = y.axis(
        ticks=False,
        domain=False,
        labelPadding=6,
        labelColor=style.INK,
        labelLimit=_NAME_ROOM,
        labelFontSize=12,
    )
    x = alt.X("percent:Q").title(f"Share of {whole} (%)").axis(tickCount=6)
    base = style.source("top").encode(x=x, y=y, tooltip=[alt.Tooltip("full:N", title=noun), "range:N"])
    bars = base.mark_bar(fillOpacity=alt.expr("datum.doubt ? 0.5 : 1")).encode(
        fill=alt.Fill("colour:N").scale(None)
    )
    width = style.WIDTH + 50 - _LABEL_ROOM - min(7 * max(len(str(row["name"])) for row in rows), _NAME_ROOM)
    chart = alt.layer(
        bars, base.mark_text(align="left", dx=5).encode(text="label:N"), width=width, height=22 * len(rows)
    )
    return [
        Plot(
            "top",
            f"Energy by {noun}, largest first",
            chart,
            {"top": rows},
            " ".join(
                ["A region's bar leaves out its children."] * (noun == "region")
                + meanings(one.known_by for one in ranked)
            ),
        )
    ]
