"""One word for how a figure is known, and the sentence that explains it."""

from __future__ import annotations

from collections.abc import Iterable

from hpcenergy.model.results.figure import DOMAINS, Breakdown, Figure

HEADING = "Known by"

_MEANINGS = {
    "model": "from a model, as no sensor could be read",
    "mixed": "partly from a sensor, and partly from a model or filled in",
    "fit": "from a fit over many short calls",
    "replay": "from repeating the kernel by itself",
    "sampling": "extrapolated from the parts of the run that were traced",
    "time share": "too short for the sensor, so the energy is divided by time",
}
_OF_RESOLUTION = {"unresolved": "time share", "fitted": "fit", "replayed": "replay"}


def known_by(figure: Figure | None, of_whole: Figure | None = None) -> str:
    """Name the weakest thing that a figure rests on. ``of_whole`` is the energy that it is a part of."""
    if figure is None:
        return ""
    if word := _OF_RESOLUTION.get(figure.get("resolution", "")):
        return word
    basis = figure.get("basis", "measured")
    if basis != "measured" and of_whole and of_whole.get("basis") == "measured":
        return "sampling"
    return {"measured": "sensor", "estimated": "model", "mixed": "mixed"}[basis]


def estimated_share(energy: Breakdown) -> float:
    """Return the part of a total that rests on models alone."""
    total, parts = energy["total"], (energy[domain] for domain in DOMAINS)
    modelled = sum(one["value"] for one in parts if one and one.get("basis") == "estimated")
    return modelled / total["value"] if total and total["value"] else 0.0


def meanings(words: Iterable[str]) -> list[str]:
    used = set(words)
    return [f"{word.capitalize()}: {meaning}." for word, meaning in _MEANINGS.items() if word in used]
