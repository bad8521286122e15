"""A rank's GPU rows in the spool, as its calls, tracks and replays."""

from __future__ import annotations

import numpy as np

from hpcenergy.model.recording import (
    GPU_CALL,
    GPU_COPY_KIND,
    GPU_KERNEL_KIND,
    KOKKOS_WORK_KINDS,
    ROOT,
    GpuTrack,
    Ints,
    Rank,
    RegionTree,
    Rows,
)
from hpcenergy.model.replay import OUTCOMES, Replay, Stretch
from hpcenergy.spool.format import GpuRow

_EDGES = GpuRow.WINDOW_OPENS, GpuRow.WINDOW_CLOSES, GpuRow.PROCESS_ENDS


def add_gpu_rows(
    rank: Rank, rows: Rows, texts: dict[int, str], region_of_path: Ints, regions: RegionTree, offset_ns: int
) -> list[int]:
    """Fill in a rank's GPU calls, tracks and replays, and return each track's pid.

    ``texts`` has the label of each of the rank's paths. A mark's track has the text "PID-TIME", and a
    call's has "PID-TIME GPU".
    """
    rows["time_ns"] += offset_ns
    rows["end_ns"] = np.minimum(rows["end_ns"], rank.end_ns - offset_ns) + offset_ns
    rows = rows[rows["time_ns"] <= rows["end_ns"]]
    is_call = rows["kind"] <= GpuRow.COPY
    marks, rows = rows[~is_call], rows[is_call]
    rank.replays = _replays(marks[marks["kind"] >= GpuRow.PAUSE], texts, region_of_path, regions)
    rows = rows[np.argsort(rows["time_ns"], kind="stable")]

    calls = rank.gpu_calls = np.empty(len(rows), GPU_CALL)
    for column in ("time_ns", "end_ns", "launch", "stream", "starts_call", "blocks"):
        calls[column] = rows[column]
    calls["region"] = region_of_path[rows["path"]]
    for row_kind, kind in ((GpuRow.KERNEL, GPU_KERNEL_KIND), (GpuRow.COPY, GPU_COPY_KIND)):
        chosen = rows["kind"] == row_kind
        numbers, which = np.unique(rows["name"][chosen], return_inverse=True)
        names = [regions.add(ROOT, texts.get(number, "(unnamed)"), kind) for number in numbers.tolist()]
        calls["name"][chosen] = np.array(names, np.uint32)[which]

    numbers, calls["track"] = np.unique(rows["track"], return_inverse=True)
    for position, number in enumerate(numbers.tolist()):
        process, _, gpu = texts.get(number, "").partition(" ")
        its_marks = marks[[texts.get(track) == process for track in marks["track"].tolist()]]
        rank.gpu_tracks.append(_track(gpu, its_marks, calls[calls["track"] == position], rank.end_ns))
    pids = (texts.get(number, "").partition("-")[0] for number in numbers.tolist())
    return [int(pid) if pid.isdecimal() else 0 for pid in pids]


def _replays(rows: Rows, texts: dict[int, str], region_of_path: Ints, regions: RegionTree) -> list[Replay]:
    replays: list[Replay] = []
    for row in rows:
        begin_ns, end_ns, call_ns = (int(row[key]) for key in ("time_ns", "end_ns", "call_ns"))
        if row["kind"] == GpuRow.PAUSE:
            region = region_of_path[row["path"]]
            replay = Replay(
                gpu=texts.get(row["track"], "").partition(" ")[2],
                symbol=texts.get(row["name"], ""),
                label=regions.names[region] if regions.kinds[region] in KOKKOS_WORK_KINDS else "",
                blocks=int(row["blocks"]),
                call_ns=call_ns,
                begin_ns=begin_ns,
                end_ns=end_ns,
                outcome=OUTCOMES[row["starts_call"]],
            )
            replays.append(replay)
        elif replays and replays[-1].begin_ns <= begin_ns <= replays[-1].end_ns:
            replays[-1].stretches.append(Stretch(begin_ns, end_ns, int(row["launch"]), call_ns))
    return replays


def _track(gpu: str, marks: Rows, calls: Rows, rank_end_ns: int) -> GpuTrack:
    def of(kind: GpuRow) -> list[tuple[int, int]]:
        return sorted(marks[marks["kind"] == kind][["time_ns", "end_ns"]].tolist())

    opens, closes, ends = ([time_ns for time_ns, _ in of(kind)] for kind in _EDGES)
    lost, end_ns = of(GpuRow.LOST), ends[0] if ends else rank_end_ns
    end_ns = max([end_ns, *closes])
    windows = []
    for open_ns, next_ns in zip(opens, [*opens[1:], end_ns], strict=False):
        close_ns = next((time_ns for time_ns in closes if open_ns <= time_ns <= next_ns), None)
        if close_ns is None:
            # The process was killed, or the mark was lost. So were the records that CUPTI still held.
            close_ns = int(calls["end_ns"][calls["time_ns"] < next_ns].max(initial=open_ns))
            lost.append((close_ns, max(next_ns, close_ns)))
        windows.append((open_ns, close_ns))
    return GpuTrack(gpu, (min([*opens, int(calls["time_ns"][0])]), end_ns), windows, lost)
