"""The part of a traced GPU's ledger that lies between --from and --to.

Powers are found from the whole run, and the window is cut out afterwards. For that, time is divided into
cells: short bins where kernels were traced, and one for each anchor in each part of a gap. The joules
x[cell, leaf] start as the leaf's mean power times its time in the cell. Iterative proportional fitting then
scales them in turn until

    the sum over leaves = the cell's measured joules
    the sum over cells  = the leaf's joules in the ledger

They do not depend on the window, so windows add up to the whole.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.arrays import ranges, sums_by
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.kernels.device import Device, Time
from hpcenergy.analysis.kernels.matching import Match
from hpcenergy.analysis.ledger import Ledger
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.analysis.regions.timeline import TreeIndex
from hpcenergy.model.recording import Floats, Ints

_BIN_PERIODS, _MOST_BINS, _ROUNDS = 5, 20_000, 40


class Window(NamedTuple):
    #: On the curve's clock.
    spans: Intervals
    #: What the GPU drew then.
    joules: float


class Parts(NamedTuple):
    """The part in the window of each leaf's joules, time, traced time, and time in gaps."""

    joules: Floats
    seconds: Floats
    traced: Floats
    in_gaps: Floats
    #: The number of its traced calls that begin there.
    calls: Floats

    def of_ledger(self, whole: Ledger, tree: TreeIndex) -> Ledger:
        joules, in_gaps = (
            _ratio(
                tree.with_descendants(whole.joules[VALUE] * part), tree.with_descendants(whole.joules[VALUE])
            )
            for part in (self.joules, self.in_gaps)
        )
        return Ledger(
            whole.joules * self.joules,
            whole.errors * np.maximum(joules, in_gaps),
            whole.fitted * joules,
            whole.extrapolated * in_gaps,
            whole.replayed * joules,
            whole.unresolved * joules,
        )


def _ratio(part: Floats, whole: Floats) -> Floats:
    return np.asarray(part / np.where(whole > 0, whole, np.inf))


def _fitted(start: Floats, cells: Ints, of_cells: Floats, leaves: Ints, of_leaves: Floats) -> Floats:
    """Scale entries until they sum to what each cell has, and exactly to what each leaf has."""
    for _ in range(_ROUNDS):
        for keys, sums in ((cells, of_cells), (leaves, of_leaves)):
            start = start * _ratio(np.maximum(sums, 1e-30), sums_by(keys, start, len(sums)))[keys]
    return start


def _sums(pieces: Intervals, count: int, curve: Curve, window: Window) -> Floats:
    """Sum pieces by label: their seconds and measured joules, and the same within the window (4, count)."""
    return np.array(
        [
            sums_by(own.labels, amounts, count)
            for own in (pieces, pieces.within(window.spans))
            for amounts in (own.lengths, curve.in_each(own))
        ]
    )


def _in_bins(device: Device, curve: Curve, window: Window) -> tuple[Ints, Ints, Floats]:
    """Return the bin, the leaf and the ``_sums`` of each entry outside gaps."""
    size, pieces = device.tree.size, device.pieces.subset(~device.are(Time.GAP)[device.pieces.labels])
    begin, end = pieces.begins.min(), pieces.ends.max()
    edges = np.linspace(begin, end, min(int((end - begin) / (_BIN_PERIODS * curve.period)), _MOST_BINS) + 2)
    pieces = pieces.within(Intervals(edges[:-1], edges[1:]))
    keys, which = np.unique(
        (edges.searchsorted(pieces.begins, "right") - 1) * size + pieces.labels, return_inverse=True
    )
    return keys // size, keys % size, _sums(pieces.labelled(which), len(keys), curve, window)


def _in_gaps(
    device: Device, curve: Curve, window: Window, seconds: Floats, matches: list[Match]
) -> tuple[Ints, Ints, Floats, Floats]:
    """Return the cell, the leaf and the seconds of each entry in gaps, and the ``_sums`` of the cells.

    ``seconds`` is each leaf's time in gaps. A kernel's is spread as the samples of each match have it.
    """
    size, count, anchors = device.tree.size, len(matches) + 1, device.host.anchor[device.region_of]
    matched = [match.spans.labelled(number) for number, match in enumerate(matches)]
    parts = Intervals.joined([*matched, device.coverage.gaps.without(*matched).labelled(count - 1)])
    pieces = device.pieces.subset(device.are(Time.GAP)[device.pieces.labels]).within(parts)
    numbers = parts.labels[parts.begins.searchsorted(pieces.begins, "right") - 1]
    keys, which = np.unique(anchors[pieces.labels] * count + numbers, return_inverse=True)
    sums, leaves = _sums(pieces.labelled(which), len(keys), curve, window), np.flatnonzero(seconds > 0)
    firsts, afters = (keys.searchsorted((anchors[leaves] + after) * count) for after in (0, 1))
    cells, leaves = ranges(firsts, afters), leaves.repeat(afters - firsts)

    sampled, numbers = np.zeros(len(cells)), keys[cells] % count
    for number, match in enumerate(matches):
        entries = np.flatnonzero(numbers == number)
        for own in (sample.calls for sample in match.samples):
            held = device.call_shares[own] * match.weights[device.calls.sources[own]]
            sampled[entries] += sums_by(device.call_leaves[own], held, size)[leaves[entries]]
    start = np.where(leaves >= device.kernels[0], sampled + 1e-6 * sums[0, cells], sums[0, cells])
    return cells, leaves, _fitted(start, cells, sums[0], leaves, seconds[:size]), sums


def parts_in(
    window: Window,
    device: Device,
    curve: Curve,
    joules: Floats,
    seconds: Floats,
    held: Floats,
    matches: list[Match],
) -> Parts:
    """Cut a window out of each leaf's ``joules``.

    A leaf has ``seconds`` on the timeline, and has ``held`` the GPU for so long with its time in gaps.
    """
    size = device.tree.size
    bins, leaves, own = _in_bins(device, curve, window)
    gap_seconds = held - seconds * ~device.are(Time.GAP)
    cells, gap_leaves, spread, of_gaps = _in_gaps(device, curve, window, gap_seconds, matches)
    traced = _ratio(sums_by(leaves, own[2], size), sums_by(leaves, own[0], size))
    in_gaps = _ratio(sums_by(gap_leaves, spread * _ratio(of_gaps[2], of_gaps[0])[cells], size), gap_seconds)

    traced = np.where(device.are(Time.GAP), in_gaps, traced)
    first_gap = bins.max(initial=0) + 1
    measured = np.append(sums_by(bins, own[1], first_gap), of_gaps[1])
    inside = np.append(_ratio(own[3], own[1]), _ratio(of_gaps[3], of_gaps[1])[cells])
    leaves, times = np.append(leaves, gap_leaves), np.append(own[0], spread)
    entries = _fitted(
        times * _ratio(joules, held)[leaves], np.append(bins, first_gap + cells), measured, leaves, joules
    )
    kept = sums_by(leaves, entries * inside, size)
    # The window's two edges lie inside bins.
    kept *= window.joules / max(kept.sum(), 1e-30)
    calls = sums_by(
        device.call_leaves, window.spans.contains(device.calls.begins) * device.calls.is_new, size
    )
    in_time = _ratio(traced * (held - gap_seconds) + in_gaps * gap_seconds, held)
    return Parts(_ratio(kept, joules), in_time, traced, in_gaps, calls)
