"""Sorting runs into groups by their labels and tags, and telling which groups no other beats."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.summary.efficiency import with_efficiency
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.errors import Error
from hpcenergy.model.results.figure import Message
from hpcenergy.model.tags import value_order

#: These can be grouped by like tags, unless a tag has the name.
_SIZES = ("ranks", "gpus", "nodes")


def with_region(run: RunSummary, region: str | None) -> RunSummary:
    try:
        return run._replace(summary=with_efficiency(run.summary, None, None, region))
    except Error as error:
        raise Error(f"{run.name}: {error}") from None


def tag_of(run: RunSummary, key: str) -> str | None:
    job = run.summary["job"]
    return job["tags"].get(key, str(job[key]) if key in _SIZES else None)  # type: ignore[literal-required]


def tags_to_use(runs: Sequence[RunSummary], asked: Sequence[str]) -> list[str]:
    """Return the tags to group by: those asked for, which every run must have, and a study's sweeps."""
    for key in asked:
        if lacking := [run.name for run in runs if tag_of(run, key) is None]:
            known = sorted({key for run in runs for key in run.summary["job"]["tags"]})
            if len(lacking) < len(runs):
                raise Error(f"{some_of(lacking)} of the runs lack the tag {key!r}; leave those out")
            advice = f"they have {some_of(known, 8)}" if known else "record them with --tag KEY=VALUE"
            raise Error(f"no run has the tag {key!r}; {advice}")
    return list(dict.fromkeys([*asked, *(key for run in runs for key in run.swept)]))


def tags_of(run: RunSummary, by: Sequence[str]) -> dict[str, str]:
    return {key: value for key in by if (value := tag_of(run, key)) is not None}


def tag_order(tags: dict[str, str]) -> list[list[tuple[float, str]]]:
    return list(map(value_order, tags.values()))


def name_of(label: str | None, tags: dict[str, str]) -> str:
    return " ".join(filter(None, [label, *(f"{key}={value}" for key, value in tags.items())]))


def in_order(runs: Sequence[RunSummary], labels: Sequence[str]) -> list[RunSummary]:
    """Put runs with these labels first, in this order. The others are set against the first."""
    places = {label: place for place, label in enumerate(labels)}
    return sorted(runs, key=lambda run: places.get(run.summary["job"]["label"] or "", len(places)))


def groups_of(
    runs: Sequence[RunSummary], by: Sequence[str]
) -> tuple[list[tuple[str, list[RunSummary]]], list[Message]]:
    """Group runs by label, or else by folder, and by tags in the order of their numbers."""
    folders = {PurePath(run.name).parent for run in runs}
    by_folder = len(folders) > 1 and not by and not any(run.summary["job"]["label"] for run in runs)
    names = [
        PurePath(run.name).parent.name if by_folder else run.summary["job"]["label"] or "" for run in runs
    ]
    labels = list(dict.fromkeys(names))
    groups: dict[str, list[RunSummary]] = {}
    for label, run in sorted(
        zip(names, runs, strict=True), key=lambda one: (labels.index(one[0]), tag_order(tags_of(one[1], by)))
    ):
        groups.setdefault(name_of(label * (len(labels) > 1), tags_of(run, by)) or "(no label)", []).append(
            run
        )
    if len(groups) < 2:
        raise Error(
            f"the runs all have one {'value of that tag' if by else 'label'}, "
            "so there is nothing to compare; "
            "give two folders, or group by a tag with --by"
        )
    sizes = [{run.summary["job"]["ranks"] for run in own} for own in groups.values()]
    if all(len(own) == 1 for own in sizes) or not (common := set.intersection(*sizes)):
        return list(groups.items()), []
    kept = [
        (name, [run for run in own if run.summary["job"]["ranks"] == max(common)])
        for name, own in groups.items()
    ]
    message = (
        f"Only the runs on {plural(max(common), 'rank')} are compared. hpcenergy scaling has every size."
    )
    return kept, [Message(code="one_size", message=message)]


def best_trade_offs(costs: Sequence[tuple[float, float] | None]) -> list[bool]:
    """Mark each pair of time and energy that no other is at least as low as in both, and lower in one."""
    known = [one for one in costs if one]
    return [
        one is not None
        and len(known) > 1
        and not any(t <= one[0] and e <= one[1] and (t, e) != one for t, e in known)
        for one in costs
    ]
