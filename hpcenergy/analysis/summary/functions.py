"""The summary's functions, lines and libraries."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import TypedDict

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.figures import breakdown, figure
from hpcenergy.analysis.ledger import RESOLVED
from hpcenergy.analysis.names import bare_function, short_function
from hpcenergy.analysis.stacks import frames
from hpcenergy.analysis.stacks.attribute import DOUBT, independent_samples, wilson
from hpcenergy.analysis.stacks.calls import Calls
from hpcenergy.model.recording import Floats, Ints, Mask
from hpcenergy.model.results.figure import DOMAINS, Breakdown, BreakdownKey, Figure
from hpcenergy.model.results.summary import CodeEntry, StackFacts
from hpcenergy.model.stacks import OTHER_FUNCTIONS, PYTHON, StackFrame

#: The smaller rows of a list are one.
MOST_ROWS = 500
#: A function stands out with this part of all functions' energy, if it spends that itself or in libraries, or
#: if a chain of calls begins with it. A caller and a callee that are this alike are in one chain.
_LARGE, _ALIKE = 0.01, 0.85
NO_THREAD_RAN, GPU_AT_WORK, NOT_SAMPLED = "(no thread ran)", "(GPU at work)", "(not sampled)"


class FunctionTables(TypedDict):
    stacks: StackFacts | None
    functions: list[CodeEntry]
    lines: list[CodeEntry]
    libraries: list[CodeEntry]


def fitted_to(calls: Calls, whole: Breakdown, is_region: bool) -> None:
    """Scale the stacks of a region to its energy, which is known better. A GPU's rests only stay below it."""
    for domain, joules in calls.joules.items():
        known, found = (whole[domain] or figure([0, 0, 0]))["value"], joules[0].sum()
        if found > known or (is_region and found and domain not in calls.totals.working):
            joules *= known / found


class _Figures:
    """Makes the breakdowns of rows. Their ranges have the sensors', the sampling error, and a GPU's doubt."""

    def __init__(self, calls: Calls, whole: Breakdown) -> None:
        self._whole = {domain: one for domain in DOMAINS if (one := whole[domain])}
        self._samples = independent_samples(calls.totals.moments)
        zeros = np.zeros((4, len(calls.tree)))
        #: By domain, row of ``StackTotals.joules`` and stack.
        self.joules = np.array([calls.joules.get(domain, zeros) for domain in self._whole]).reshape(
            -1, *zeros.shape
        )

    def breakdowns(self, joules: Floats) -> list[Breakdown]:
        columns: dict[BreakdownKey, Floats] = {}
        for (domain, whole), rows in zip(self._whole.items(), joules, strict=True):
            part = rows[0] / max(whole["value"], 1e-30)
            low, high = (end / np.maximum(part, 1e-30) for end in wilson(part, self._samples))
            columns[domain] = np.array([rows[0], rows[1] * low - rows[DOUBT], rows[2] * high + rows[DOUBT]])
            columns[domain] = columns[domain].clip(0, whole["high"])
        if columns:
            columns["total"] = np.sum(list(columns.values()), axis=0)
        figures = {key: [self._figure(key, one) for one in rows.T.tolist()] for key, rows in columns.items()}
        return [breakdown({key: own[n] for key, own in figures.items()}) for n in range(joules.shape[-1])]

    def _figure(self, key: BreakdownKey, bounds: list[float]) -> Figure:
        bases = {one["basis"] for domain, one in self._whole.items() if key in (domain, "total")}
        found = figure(bounds, {*bases, "estimated"})
        is_time_share = bases == {"estimated"} or found["high"] - found["low"] > 2 * RESOLVED * found["value"]
        found["resolution"] = "unresolved" if is_time_share and found["value"] else "measured"
        return found


class _Grouping:
    """The stacks by a key of their last frames. ``labels`` has each stack's group."""

    def __init__(self, calls: Calls, keys: Sequence[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        groups = [numbers.setdefault(key, len(numbers)) for key in [(), *keys[1:]]]
        self._calls, self.size = calls, len(numbers)
        self.labels: Ints = np.array(groups)[calls.tree.leaves]
        # A recursive function has its callees' energy once.
        self.is_outermost: Mask = np.ones(len(self.labels), bool)
        stacks, above = np.arange(1, len(self.labels)), calls.index.parents[1:]
        while len(stacks):
            self.is_outermost[stacks] = is_new = self.labels[above] != self.labels[stacks]
            goes_on = is_new & (above > 0)
            stacks, above = stacks[goes_on], calls.index.parents[above[goes_on]]

    def own(self, values: Floats) -> Floats:
        rows = [sums_by(self.labels, row, self.size) for row in values.reshape(-1, len(self.labels))]
        return np.array(rows).reshape(*values.shape[:-1], self.size)

    def inclusive(self, values: Floats) -> Floats:
        return self.own(self._calls.index.with_descendants(values) * self.is_outermost)


def _standing_out(calls: Calls, groups: _Grouping, weights: Floats, charged: Floats, is_own: Mask) -> Mask:
    inclusive, labels = groups.inclusive(weights), groups.labels
    # Each call from the user's code to the user's code, whatever lies between.
    callers = labels[calls.index.nearest(is_own)[calls.index.parents]]
    is_call = is_own & groups.is_outermost
    pairs, which = np.unique(callers[is_call] * groups.size + labels[is_call], return_inverse=True)
    flow = sums_by(which, calls.index.with_descendants(weights)[is_call], len(pairs))
    caller, callee = np.divmod(pairs, groups.size)
    is_link = flow >= _ALIKE * np.maximum(inclusive[caller], inclusive[callee])
    is_inside = np.isin(np.arange(groups.size), callee[is_link])
    is_part = (inclusive < _ALIKE * weights.sum()) & (inclusive >= 3 * _LARGE * weights.sum())
    is_user_s = groups.own(is_own.astype(float)) > 0
    return np.asarray((charged >= _LARGE * weights.sum()) | (is_user_s & is_part & ~is_inside))


def _title(frame: StackFrame) -> str:
    return frame.function or frame.library


def _function_key(frame: StackFrame) -> Hashable:
    return frame.function, frame.library, frame.file * (frame.library == PYTHON)


def _line_key(frame: StackFrame) -> Hashable:
    return (frame.file, frame.line) if frame.line else _function_key(frame)


def _entries(calls: Calls, figures: _Figures, kind: str, is_own: Mask) -> list[CodeEntry]:
    tree = calls.tree
    key_of = {"function": _function_key, "line": _line_key, "library": frames.library_name}[kind]
    groups = _Grouping(calls, list(map(key_of, tree.frames)))
    weights = figures.joules[:, 0].sum(axis=0) if figures.joules[:, 0].any() else calls.seconds[0]
    # What runtimes and packages spend goes to the user's code that called them, if any did.
    nearest = calls.index.nearest(is_own)
    charge_to = np.where(nearest > 0, nearest, np.arange(len(tree)))

    def charged(values: Floats) -> Floats:
        rows = [sums_by(groups.labels[charge_to], row, groups.size) for row in values.reshape(-1, len(tree))]
        return np.array(rows).reshape(*values.shape[:-1], groups.size)

    ranking = groups.inclusive(weights + 1e-9 * calls.seconds.sum(axis=0))
    order = np.argsort(-ranking[1:], kind="stable")[: np.count_nonzero(ranking[1:] > 0)] + 1
    kept, others = order[:MOST_ROWS], order[MOST_ROWS:]
    # A row's place is its largest line. One that calls the user's other code counts for less.
    of_callees = calls.index.with_descendants(weights) * groups.is_outermost
    by_stack = sums_by(charge_to, weights, len(tree)) + of_callees / 5
    by_frame = sums_by(np.array(tree.leaves), by_stack, len(tree.frames))
    largest = np.argsort(by_frame[tree.leaves], kind="stable")
    frame_of = dict(
        zip(groups.labels[largest].tolist(), np.array(tree.leaves)[largest].tolist(), strict=True)
    )
    stands_out = _standing_out(calls, groups, weights, charged(weights), is_own)
    own, seconds = groups.own(figures.joules), groups.inclusive(calls.seconds).round(6)
    columns = [
        figures.breakdowns(one[..., kept])
        for one in (groups.inclusive(figures.joules), own, charged(figures.joules))
    ]
    entries, owned, samples = [], groups.own(is_own.astype(float)), charged(calls.seconds[2])
    for group, energy, self_energy, with_libraries in zip(kept.tolist(), *columns, strict=True):
        frame = tree.frames[frame_of[group]] if kind != "library" else StackFrame()
        library = frames.library_name(tree.frames[frame_of[group]])
        title = _title(frame) or library
        place = f"{frame.file}:{frame.line}" if kind == "line" and frame.line else ""
        entries.append(
            CodeEntry(
                name=place or title,
                display_name=re.sub(r".*/", "", place) or short_function(title),
                function=title if kind != "library" else None,
                library=library,
                file=frame.file or None,
                line=frame.line or None,
                is_own=bool(owned[group]),
                stands_out=bool(stands_out[group]),
                samples=int(samples[group]),
                running_seconds=float(seconds[0, group]),
                blocked_seconds=float(seconds[1, group]),
                energy=energy,
                self_energy=self_energy,
                charged_energy=with_libraries,
            )
        )
    entries.sort(key=lambda one: -(one["self_energy"]["total"] or figure([0, 0, 0]))["value"])
    if len(others):
        rest, rest_charged = (
            figures.breakdowns(one[..., others].sum(axis=-1, keepdims=True))[0]
            for one in (own, charged(figures.joules))
        )
        running, blocked, _ = groups.own(calls.seconds)[:, others].sum(axis=1).tolist()
        name = (
            OTHER_FUNCTIONS
            if kind == "function"
            else "(other lines)"
            if kind == "line"
            else "(other libraries)"
        )
        entries.append(
            CodeEntry(
                name=name,
                display_name=name,
                function=None,
                library="",
                file=None,
                line=None,
                is_own=False,
                stands_out=False,
                samples=int(samples[others].sum()),
                running_seconds=running,
                blocked_seconds=blocked,
                energy=rest,
                self_energy=rest,
                charged_energy=rest_charged,
            )
        )
    return entries


def outside_stacks(calls: Calls, whole: Breakdown, is_region: bool) -> dict[str, Floats]:
    """Return the joules that are no stack's, by their cause, for each domain that is known."""
    rows, totals = [], calls.totals
    for domain, known in ((domain, one["value"]) for domain in DOMAINS if (one := whole[domain])):
        left = max(known - calls.joules.get(domain, np.zeros((1, 1)))[0].sum(), 0)
        idle = min(totals.idle.get(domain, 0), left)
        working = (
            left
            if is_region and domain in totals.working
            else min(totals.working.get(domain, 0), left - idle)
        )
        rows.append([idle, working, left - idle - working])
    return dict(zip((NO_THREAD_RAN, GPU_AT_WORK, NOT_SAMPLED), np.array(rows).reshape(-1, 3).T, strict=True))


def function_tables(calls: Calls, whole: Breakdown, region: str | None = None) -> FunctionTables:
    """List what the samples found of the energy of the ``whole``, which is the job or a region."""
    if not (totals := calls.totals).samples and region is None:
        return FunctionTables(stacks=None, functions=[], lines=[], libraries=[])
    fitted_to(calls, whole, region is not None)
    figures, is_own = _Figures(calls, whole), calls.own_code()
    outside = outside_stacks(calls, whole, region is not None)
    ends = np.array(
        [
            [1, one["low"] / (one["value"] or 1), one["high"] / (one["value"] or 1), 0]
            for domain in DOMAINS
            if (one := whole[domain])
        ]
    )
    rows = np.array(list(outside.values())).T[:, None] * ends.reshape(-1, 4, 1)
    facts = StackFacts(
        samples=totals.samples,
        effective_samples=independent_samples(totals.moments),
        region=region,
        energy=whole,
        outside=dict(zip(outside, figures.breakdowns(rows), strict=True)),
    )
    return FunctionTables(
        stacks=facts,
        functions=_entries(calls, figures, "function", is_own),
        lines=_entries(calls, figures, "line", is_own) if any(one.line for one in calls.tree.frames) else [],
        libraries=_entries(calls, figures, "library", is_own),
    )


def folded_stacks(calls: Calls, whole: Breakdown, is_region: bool) -> dict[tuple[str, ...], float]:
    """Return the own joules of each path of functions. With those of no stack, they sum to the whole."""
    fitted_to(calls, whole, is_region)
    titles = [
        bare_function(_title(one)) + (f" ({one.file.rpartition('/')[2]})" if one.library == PYTHON else "")
        for one in calls.tree.frames
    ]
    paths: list[tuple[str, ...]] = [()]
    for parent, leaf in zip(calls.tree.parents[1:], calls.tree.leaves[1:], strict=True):
        paths.append((*paths[parent], titles[leaf]))
    found: dict[tuple[str, ...], float] = {
        (name,): float(joules.sum()) for name, joules in outside_stacks(calls, whole, is_region).items()
    }
    for path, joules in zip(
        paths, sum((one[0] for one in calls.joules.values()), np.zeros(len(paths))).tolist(), strict=True
    ):
        found[path] = found.get(path, 0) + joules
    return {path: joules for path, joules in found.items() if joules > 1e-9}
