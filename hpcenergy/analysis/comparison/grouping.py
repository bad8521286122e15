"""The one way in which runs are grouped into repeats, and in which groups are set against each other.

Runs are repeats if they agree in all their factors: folder, label, tags, version and size.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from hpcenergy.analysis.comparison import comparability, factors, repeats
from hpcenergy.analysis.comparison.factors import ARGUMENTS, NAME, NODES
from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.comparison.statistics import MIN_RUNS
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.errors import Error
from hpcenergy.model.option_values import value_order
from hpcenergy.model.provenance import VARIABLES, Trait
from hpcenergy.model.results import comparison
from hpcenergy.model.results.figure import Figure

_T = TypeVar("_T")
#: These can be grouped by like tags, unless a tag has the name.
SIZES = ("ranks", "gpus", "nodes")
#: Runs that each have their own arguments are still repeats if their times are within this factor.
_LIKE_TIMES = 1.5


def name_of(*parts: str | dict[str, str] | None) -> str:
    """Join the factors that name a series. Tags are written as KEY=VALUE."""
    words = ([f"{k}={v}" for k, v in part.items()] if isinstance(part, dict) else [part] for part in parts)
    return " ".join(word for own in words for word in own if word)


def size_name(gpus: int, ranks: int) -> str:
    if not gpus:
        return plural(ranks, "rank")
    return plural(gpus, "GPU") + (f" with {plural(ranks, 'rank')}" if ranks != gpus else "")


def short_paths(paths: Iterable[str]) -> dict[str, str]:
    """Leave out the folders that all of these paths start with."""
    parts = {path: path.split(os.sep) for path in paths if path}
    common = len(os.path.commonprefix([own[:-1] for own in parts.values()]))  # noqa: RUF071
    return {"": ""} | {path: os.sep.join(own[common:]) for path, own in parts.items()}


@dataclass(eq=False)
class Configuration:
    """Runs that are repeats of each other."""

    #: Its folder or file, if that tells it from others.
    source: str
    label: str | None
    tags: dict[str, str]
    #: What tells it from other runs of that source, label and tags, such as their program.
    version: str
    gpus: int
    ranks: int
    given: list[RunSummary]

    @cached_property
    def runs(self) -> list[RunSummary]:
        """The runs that count."""
        return repeats.usable(self.given)

    @property
    def size(self) -> tuple[int, int]:
        return self.gpus, self.ranks

    @property
    def series(self) -> tuple[str, str | None, str, str]:
        return self.source, self.label, name_of(self.tags), self.version

    def entry(self, joules: Figure | None) -> comparison.Configuration:
        """Return what a result says of it, before it is set against others."""
        return comparison.Configuration(
            gpus=self.gpus,
            ranks=self.ranks,
            files=[run.name for run in self.runs],
            against=None,
            differences=[],
            best_trade_off=False,
            beaten=False,
            footprint=repeats.footprint_of(self.runs, joules),
            warnings=comparability.codes(self.runs),
        )


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    found: dict[Hashable, list[_T]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return list(found.values())


def _tag(run: RunSummary, key: str) -> str | None:
    job = run.summary["job"]
    return job["tags"].get(key, str(job[key]) if key in SIZES else None)  # type: ignore[literal-required]


def _tags_to_use(runs: Sequence[RunSummary], asked: Sequence[str]) -> list[str]:
    """Return the tags to group by: those asked for, which every run must have, and a study's sweeps."""
    for key in asked:
        if lacking := [run.name for run in runs if _tag(run, key) is None]:
            known = sorted({key for run in runs for key in run.summary["job"]["tags"]})
            if len(lacking) < len(runs):
                raise Error(f"{some_of(lacking)} of the runs lack the tag {key!r}", "leave those out")
            advice = f"they have {some_of(known, 8)}" if known else "record them with --tag KEY=VALUE"
            raise Error(f"no run has the tag {key!r}", advice)
    return list(dict.fromkeys([*asked, *(key for run in runs for key in run.swept)]))


def _settle_sources(rows: list[Configuration], are_groups: bool) -> None:
    """Keep folders apart where they hold the same configuration. A folder for each run is no factor."""
    sources = grouped(rows, lambda row: row.source)
    if are_groups:
        for own in sources:
            # Labels that number a group's runs, such as "run 1", name no variants.
            if len({row.label for row in own}) == len(own) > 1 and not own[0].given[0].is_of_study:
                for row in own:
                    row.label = None
        return
    alike = grouped(rows, lambda row: (row.series[1:], row.size))
    collide = any(len({row.source for row in own}) > 1 for own in alike)
    if not (collide and (len(sources) == 2 or len(sources) < len(rows))):
        for row in rows:
            row.source = ""


class _Versions:
    """Tells apart the runs of a series that ran different things."""

    def __init__(self, rows: list[Configuration], are_groups: bool, warnings: Warnings) -> None:
        self._traits = dict(zip(rows, factors.traits_of([row.given[0] for row in rows]), strict=True))
        self._are_groups, self._warnings = are_groups, warnings

    def _is_scatter(self, rows: list[Configuration], trait: Trait) -> bool:
        """Tell whether runs that the user calls repeats each have their own value, such as a seed."""
        seconds = [row.given[0].summary["job"]["seconds"] for row in rows]
        return (
            (self._are_groups or bool(rows[0].label))
            and trait[0] in ("arguments", "input", "stdin")
            and len({self._traits[row].get(trait) for row in rows}) == len(rows) >= MIN_RUNS
            and max(seconds) <= _LIKE_TIMES * min(seconds)
        )

    def _splits(self, series: list[Configuration], trait: Trait) -> bool:
        # Sizes need their own arguments and inputs. Under one label they may have their own programs too.
        at_any_size = trait[0] in ("name", "program", "library") and not series[0].label
        for rows in grouped(series, lambda row: at_any_size or row.size):
            counted = {id(run) for run in repeats.usable([row.given[0] for row in rows])}
            rows = [row for row in rows if id(row.given[0]) in counted]
            if len({self._traits[row].get(trait) for row in rows} - {None}) > 1:
                if not self._is_scatter(rows, trait):
                    return True
                what = "arguments" if trait == ARGUMENTS else "input"
                message = f"Runs that each have their own {what}, and take a like time, count as repeats"
                self._warnings.add("different_arguments", message, advice="Labels keep them apart.")
        return False

    def by_words(self, series: list[Configuration], trait: Trait) -> None:
        if self._splits(series, trait):
            texts = [self._traits[row].get(trait, "") for row in series]
            short = factors.distinguishing(texts) if trait in (VARIABLES, ARGUMENTS) else {}
            for row, text in zip(series, texts, strict=True):
                program = self._traits[row].get(NAME) if trait != NAME and not row.label else None
                row.version = name_of(row.version or program, short.get(text, text))

    def by_files(self, series: list[Configuration]) -> None:
        files = {trait for row in series for trait in self._traits[row]} - {NAME, NODES, VARIABLES, ARGUMENTS}
        if changed := [trait for trait in files if self._splits(series, trait)]:
            in_time = sorted(series, key=lambda row: row.given[0].summary["job"]["begin_epoch_seconds"] or 0)
            for number, rows in enumerate(
                grouped(in_time, lambda row: tuple(map(self._traits[row].get, changed))), 1
            ):
                for row in rows:
                    row.version = name_of(row.version, f"version {number}")


def configurations(
    runs: Sequence[RunSummary], by: Sequence[str], warnings: Warnings, are_groups: bool = False
) -> list[Configuration]:
    """Group runs into repeats, by series and then by size. With ``are_groups``, folders always stay apart."""
    rows, by = [], _tags_to_use(runs, by)
    for run in runs:
        job, tags = run.summary["job"], {key: value for key in by if (value := _tag(run, key)) is not None}
        rows.append(
            Configuration(run.folder, job["label"] or None, tags, "", job["gpus"], job["ranks"], [run])
        )
    _settle_sources(rows, are_groups)
    versions = _Versions(rows, are_groups, warnings)
    for trait in (NAME, NODES, VARIABLES, ARGUMENTS):
        for series in grouped(rows, lambda row: row.series):
            versions.by_words(series, trait)
    for series in grouped(rows, lambda row: row.series):
        versions.by_files(series)

    firsts = list(dict.fromkeys((row.source, row.label) for row in rows))
    rows.sort(
        key=lambda row: (
            firsts.index((row.source, row.label)),
            [value_order(value) for value in (*row.tags.values(), row.version)],
            not row.gpus,
            row.size,
        )
    )
    found = grouped(rows, lambda row: (row.series, row.size))
    return [replace(own[0], given=[row.given[0] for row in own]) for own in found]


def base_of(one: Configuration, candidates: Sequence[Configuration]) -> Configuration | None:
    """Choose the first candidate of the same size. In another folder, the most alike comes first."""

    def likeness(other: Configuration) -> tuple[bool, ...]:
        if other.source == one.source:
            return ()
        return other.tags == one.tags, other.label == one.label, other.version == one.version

    return max((other for other in candidates if other.size == one.size), key=likeness, default=None)
