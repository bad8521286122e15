"""Writing trace format v1. ``store/importers/trace_v1.py`` reads what it adds to metadata.json."""

from __future__ import annotations

import csv
import functools
import itertools
import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np

from hpcenergy.analysis.arrays import rows
from hpcenergy.analysis.downsample import launched_kernels, untimed_kernels, without_regions
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.meter_series import MeterSeries, meter_series
from hpcenergy.analysis.power.gpu_use import Use
from hpcenergy.analysis.regions.calls import slices
from hpcenergy.analysis.summary.share import tolerance_of
from hpcenergy.api.series import ExportData
from hpcenergy.errors import Error
from hpcenergy.model import roles
from hpcenergy.model.facts import stored_facts
from hpcenergy.model.recording import KOKKOS_WORK_KINDS, Edge, Fencing, Node, Rank, RegionTree
from hpcenergy.render.export.calls import numbered
from hpcenergy.render.text.grids import spreadsheet_text
from hpcenergy.store.importers import trace_v1
from hpcenergy.store.importers.trace_v1 import EVENTS, METADATA, POWER

_DOMAINS = {"gpu": "GPU", "cpu": "CPU_PKG", "ram": "CPU_DRAM", "node": "NODE", "combined": "GPU"}
_MACHINE = ["cpu_model", "cpus", "threads_per_core", "allowed_cpus"]

#: What only hpcenergy import gets back, and what nothing does.
_LOSSES = {
    "long": "in a long job, power is averaged where no call begins or ends; --format csv has every reading",
    "estimate": "other readers will take the estimated power for measured; only metadata.json marks it",
    "mixed": "a sensor that is estimated in part may import as estimated in whole, with the same range",
    "combined": "other readers will take a sensor across CPU and GPU for the GPU's",
    "kind": "other readers will take sections, and other kinds that the format lacks, for USER_REGION",
    "binned": "other readers will miss the calls that were kept only as totals",
    "placeholder": "the format needs an event, so a rank with no regions has one named (job)",
    "steps": "other readers will count the time between job steps",
    "shared": "other readers will count a GPU that several hosts report once for each of them",
    "uncounted": "sensors that are not in the total, such as those of unused GPUs, are left out",
    "range": "the uncertainty from short gaps, or from sensors that disagree, is kept only as a warning",
    "fit": "the GPU's raw samples are left out, so short regions cannot be fitted again",
    "gpu_calls": "traced GPU kernels and copies are left out, so regions have only their time on the host; "
    "use --format perfetto or csv for them",
    "windows": "Kokkos kernels are left out, since only those in the traced windows have times",
}


class _Writer:
    def __init__(self, source: ExportData, folder: Path) -> None:
        self._source, self._folder = source, folder
        self._taken: set[int] = set()
        self._unused = itertools.count()
        self._cells = functools.cache(self._name_and_category)
        self.lost: set[str] = set()
        job, about = source.metadata, source.summary["job"]
        self._job = {key: value for key in trace_v1.JOB_KEYS if (value := job.get(key)) is not None}
        self._job |= {"work": about["work"]} if about["work"] else {}
        # The format has one mark for a run that we paused, in whichever way.
        self._job |= {"spaced": True} if about["perturbed"] else {}

    def _name_and_category(self, region: int) -> tuple[str, str, bool]:
        """Return a region's two cells, and whether they alone give the region back."""
        name, kind = self._source.regions.names[region], self._source.regions.kinds[region]
        cell = unicodedata.normalize("NFC", spreadsheet_text(name)).strip() or "(unnamed)"
        if kind not in (*KOKKOS_WORK_KINDS, "region"):
            self.lost.add("kind")
            return cell, "USER_REGION", False
        return cell, kind.upper() if kind in KOKKOS_WORK_KINDS else "USER_REGION", cell == name

    def _events(self, rank: Rank, path: Path) -> list[dict[str, object]]:
        """Write a rank's calls. Return what is unusual about some of them, with the ranges of their ids."""
        regions = self._source.regions
        ids: dict[tuple[tuple[str, object], ...], list[list[int]]] = {}

        def mark(number: int, **facts: object) -> None:
            ranges = ids.setdefault(tuple(facts.items()), [])
            if ranges and ranges[-1][1] == number - 1:
                ranges[-1][1] = number
            else:
                ranges.append([number, number])

        with open(path, "x", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["id", "parent_id", "name", "category", "start_ns", "end_ns"])
            calls = slices(rank, regions)
            for number, call in enumerate(calls, 1):
                name, category, is_exact = self._cells(call.region)
                writer.writerow([number, call.parent + 1, name, category, call.begin_ns, call.end_ns])
                if not is_exact:
                    mark(number, name=regions.names[call.region], kind=regions.kinds[call.region])
                if call.lane:
                    mark(number, lane=call.lane)
                if call.fencing != Fencing.FENCED:
                    mark(number, fencing=call.fencing)
                if call.ending != Edge.END:
                    mark(number, ending=call.ending)
            if not calls:
                writer.writerow([1, 0, "(job)", "USER_REGION", rank.begin_ns, rank.end_ns])
                mark(1, placeholder=True)
                self.lost.add("placeholder")
        return [dict(facts, ids=ranges) for facts, ranges in ids.items()]

    def _samples(self, found: list[MeterSeries], path: Path) -> list[dict[str, object]]:
        """Write a node's power, and return what is known of each series."""
        described = []
        domains = [_DOMAINS[series.meter.sensor.domain] for series in found]
        with open(path, "x", encoding="ascii") as file:
            file.write("timestamp_ns,domain,device_id,power_watts,energy_joules\n")
            for series, domain, number in zip(found, domains, numbered(domains), strict=True):
                # With the mean from the time before to the time after, trapezoids give the exact total.
                times, joules = (np.pad(column, 1, "edge") for column in (series.time_ns, series.joules))
                watts = (joules[2:] - joules[:-2]) / (times[2:] - times[:-2]) * 1e9
                file.writelines(
                    f"{time_ns},{domain},{number},{mean:.9g},{energy!r}\n"
                    for time_ns, mean, energy in rows(series.time_ns, watts, series.joules)
                )
                described.append({"domain": domain, "device_id": number, **self._describe(series)})
        return described

    def _describe(self, series: MeterSeries) -> dict[str, object]:
        sensor, curve = series.meter.sensor, series.meter.curve
        facts: dict[str, object] = {"id": series.meter.id, "measures": sensor.domain, "covers": sensor.covers}
        facts |= {"name": sensor.name, "period_seconds": curve.period, "basis": series.basis}
        # What is not all measured comes back as a model, which has no sensor's tolerance of its own.
        tolerance = tolerance_of(sensor) * (series.basis != "measured")
        facts |= {"low": series.spread[0] * (1 - tolerance), "high": series.spread[1] * (1 + tolerance)}
        if series.basis != "measured":
            facts["method"] = sensor.model["method"] if sensor.model else "in part, where a sensor failed"
            changes = np.flatnonzero(np.diff(series.unread, prepend=False, append=False))
            facts["gaps_ns"] = series.time_ns[changes].reshape(-1, 2).tolist()
            self.lost |= {"estimate"} | ({"mixed"} & {series.basis})
        elif series.spread[1] - series.spread[0] > trace_v1.NEGLIGIBLE_RANGE:
            self.lost.add("range")
        self.lost |= {"combined"} & {sensor.domain}
        self.lost |= {"fit"} if curve.samples else set()
        return facts

    def _rank_folder(self, rank: Rank) -> Path:
        """Make a rank's folder. Job steps repeat their numbers, and a plain program has none."""
        numbers = itertools.chain([rank.number], self._unused)
        number = next(n for n in numbers if n >= 0 and n not in self._taken)
        self._taken.add(number)
        folder = self._folder / f"rank_{number}"
        folder.mkdir()
        return folder

    def _without_partial_kernels(self, rank: Rank) -> Rank:
        """Leave out Kokkos kernels that were timed only in windows. A reader would take those for all."""
        regions = self._source.regions
        if not untimed_kernels(rank, regions):
            return rank
        self.lost.add("windows")
        return without_regions(rank, launched_kernels(rank, regions), regions)

    def add(self, node: Node, energy: NodeEnergy) -> None:
        """Write a folder for each of a node's ranks. Each holds all of the node's power."""
        found = meter_series(energy)
        kept = [series for series in found if series.meter in (*energy.counted, energy.node_meter)]
        if len(kept) < len(found):
            self.lost.add("uncounted")
        if len(energy.spans) > 1:
            self.lost.add("steps")
        if any(spans != energy.spans for spans in energy.gpu_spans.values()):
            self.lost.add("shared")
        first, described = None, []
        for position, rank in enumerate(map(self._without_partial_kernels, node.ranks)):
            if roles.is_bystander(rank):
                continue
            folder = self._rank_folder(rank)
            if first:
                shutil.copyfile(first, folder / POWER)
            else:
                first = folder / POWER
                described = self._samples(kept, first)
            self.lost |= {"binned"} if rank.totals["calls"].any() else set()
            self.lost |= {"gpu_calls"} if len(rank.gpu_calls) else set()
            machine = {key: node.machine.get(key) for key in _MACHINE if key in node.machine}
            extra = {
                "version": trace_v1.EXPORT_VERSION,
                "job": self._job,
                "node": {"complete": node.complete, "machine": machine},
                "rank": _rank_facts(rank, position, energy.uses),
                "series": described,
                "marks": self._events(rank, folder / EVENTS),
                **_binned(rank, self._source.regions),
            }
            metadata = {
                "spec_version": "1.0",
                "app_name": self._source.summary["job"]["command"],
                "hostname": node.host,
                "start_epoch_ns": rank.begin_ns,
                trace_v1.EXPORT_KEY: extra,
            }
            (folder / METADATA).write_text(json.dumps(metadata) + "\n", "ascii")


def _rank_facts(rank: Rank, position: int, uses: dict[str, Use]) -> dict[str, object]:
    return {
        "number": rank.number,
        "begin_ns": rank.begin_ns,
        "end_ns": rank.end_ns,
        "exited": rank.exited,
        "counts": rank.counts,
        "facts": {
            key: value
            for key, value in stored_facts(rank.facts).items()
            if key.startswith(("SLURM_", "size", "later_launch"))
        },
        "gpus": [gpu for gpu, use in uses.items() if position in use.ranks],
        "gpus_shared_with_others": [gpu for gpu, use in uses.items() if use.has_foreign_processes],
    }


def _binned(rank: Rank, regions: RegionTree) -> dict[str, object]:
    """Describe the totals, and each pause and resume with its place among the events of all lanes in turn."""
    events = rank.events[np.argsort(rank.events["lane"], kind="stable")]
    places = np.flatnonzero(events["edge"] >= Edge.PAUSE)
    pauses, totals = events[places], rank.totals.copy()
    used, numbers = RegionTree(), {0: 0}

    def number(region: int) -> int:
        if region not in numbers:
            parent = number(regions.parents[region])
            numbers[region] = used.add(parent, regions.names[region], regions.kinds[region])
        return numbers[region]

    for table in (pauses, totals):
        table["region"] = [number(region) for region in table["region"].tolist()]
    return {
        "regions": list(zip(used.parents, used.names, used.kinds, strict=True))[1:],
        "pause_places": places.tolist(),
        "pauses": pauses.tolist(),
        "totals": totals.tolist(),
    }


def write(source: ExportData, folder: str) -> list[str]:
    """Write a folder for each rank, and return what the format could not hold."""
    if not source.summary["sensors"]:
        raise Error("the job has no power readings, which trace format v1 needs", "use --format csv")
    writer = _Writer(source, Path(folder))
    for node in source.nodes:
        if node.counts:
            writer.lost |= {"long"} if node.is_long else set()
            energy = node.whole(with_rows=True)
            writer.add(energy.node, energy)
    return [message for key, message in _LOSSES.items() if key in writer.lost]
