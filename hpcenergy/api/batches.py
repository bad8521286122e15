"""Sharing a job's nodes among a crew, which reads, analyses and compresses them a batch at a time.

This process only numbers the regions, says where each batch's rows go, writes the finished chunks and adds up
the results. It does so in the nodes' order, so nothing depends on the size of the crew.
"""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from hpcenergy.analysis import spans
from hpcenergy.analysis.node.analyse import analyse_node
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.api.crew import Crew
from hpcenergy.model.recording import Ints, RegionTree
from hpcenergy.model.sensor import SensorKey, job_key
from hpcenergy.store.combine import Recording, renumber
from hpcenergy.store.job_file.pack import Packer, Parcel, sizes
from hpcenergy.store.job_file.writer import JobWriter
from hpcenergy.store.scratch import Scratch

BATCH_BYTES = 48 << 20
Progress = Callable[[list[str]], Iterable[str]]


def batches_of(recording: Recording) -> list[list[str]]:
    batches: list[list[str]] = []
    room = 0
    for host in recording.hosts:
        if (size := recording.node_bytes(host)) > room or not batches:
            batches.append([])
            room = BATCH_BYTES
        batches[-1].append(host)
        room -= size
    return batches


class _Offer(NamedTuple):
    """What a member has found in its batch."""

    regions: RegionTree
    sizes: Counter[str]
    gpus: set[SensorKey]
    damaged_files: Sequence[str]


def _read(part: Recording, desk: SimpleNamespace) -> _Offer:
    desk.nodes, desk.folder = list(part.stored_nodes()), os.path.dirname(os.path.abspath(part.path))
    sensors = ((node.node.host, one.record.sensor) for node in desk.nodes for one in node.sensors)
    gpus = {job_key(host, sensor.id) for host, sensor in sensors if sensor.gpus}
    return _Offer(part.regions, sizes(desk.nodes), gpus, part.damaged_files)


def _work(
    numbers: Ints, firsts: Counter[str] | None, settings: AnalysisSettings, desk: SimpleNamespace
) -> list[NodeResult]:
    """Analyse a batch, and pack it if it has a place in a file."""
    nodes, results = deque(desk.nodes), []
    counted, desk.nodes = dict(settings.counted_elsewhere), None
    if firsts is not None:
        desk.packer = Packer(firsts, Scratch(desk.folder if nodes[0].is_long else None))
    while nodes:
        renumber(node := nodes.popleft(), numbers)
        if firsts is not None:
            desk.packer.add(node)
        results.append(analyse_node(node, replace(settings, counted_elsewhere=counted)))
        spans.merge_into(counted, results[-1].gpu_spans)
    if firsts is not None:
        desk.packer.finish()
    return results


def _take(desk: SimpleNamespace) -> Parcel | None:
    parcel: Parcel | None = desk.packer.take()
    desk.packer = parcel and desk.packer
    return parcel


def go_through(
    recording: Recording,
    summarizer: Summarizer,
    crew: Crew,
    writer: JobWriter | None = None,
    progress: Progress = iter,
) -> list[str]:
    """Add all nodes to a summarizer of the recording's regions, and to a file. Return the damaged files."""
    waiting, ticks = deque(batches_of(recording)), iter(progress(recording.hosts))
    seen_gpus: set[SensorKey] = set()
    damaged: list[str] = []

    def start(member: int) -> bool:
        if has_more := bool(waiting):
            crew.ask(member, partial(_read, recording.part(waiting.popleft())))
        return has_more

    members = [member for member in range(crew.size) if start(member)]
    next(ticks, None)
    while members:
        held_back = {}
        for member in members:
            offer: _Offer = crew.answer(member)
            damaged += offer.damaged_files
            numbers = recording.regions.adopt(offer.regions)
            work = partial(_work, numbers, writer.reserve(offer.sizes) if writer else None)
            # A GPU that several hosts report counts once, so its batch needs the earlier ones' results.
            if shared := offer.gpus & seen_gpus:
                held_back[member] = work, summarizer.settings(), shared
            else:
                crew.ask(member, partial(work, summarizer.settings()))
            seen_gpus |= offer.gpus
        busy, members = members, []
        for member in busy:
            if member in held_back:
                work, settings, shared = held_back[member]
                counted = {gpu: summarizer.totals.gpu_spans.get(gpu, []) for gpu in shared}
                crew.ask(member, partial(work, replace(settings, counted_elsewhere=counted)))
            for result in crew.answer(member):
                summarizer.totals.merge(result)
                next(ticks, None)
            while writer and (parcel := _next_parcel(crew, member)):
                writer.put(parcel)
            members += [member] * start(member)
    return damaged


def _next_parcel(crew: Crew, member: int) -> Parcel | None:
    crew.ask(member, _take)
    parcel: Parcel | None = crew.answer(member)
    return parcel
