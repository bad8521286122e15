"""The summary of a job: the JSON that ``hpcenergy summarize`` prints, less the efficiency."""

from __future__ import annotations

import shlex
from typing import Any

import numpy as np

from hpcenergy.analysis import spans
from hpcenergy.analysis.findings import gpu_findings, rank_findings
from hpcenergy.analysis.node.energy import NodeAccount
from hpcenergy.analysis.node.result import Ledger
from hpcenergy.analysis.regions.rank_totals import MPI
from hpcenergy.analysis.regions.tree import TreeIndex
from hpcenergy.analysis.summary import breakdowns
from hpcenergy.analysis.summary.completeness import Completeness
from hpcenergy.analysis.summary.programs import by_program
from hpcenergy.analysis.summary.resolution_advice import advise
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model.recording import ROOT, Floats, Node, RegionTree

SCHEMA = 1
SCOPES = ["job", "node"]

Summary = dict[str, Any]


class Summarizer:
    """``jobs`` describes each of the files. ``regions`` may grow between two calls of ``add``."""

    def __init__(
        self, jobs: list[dict[str, Any]], regions: RegionTree, scope: str = "job", gpus: str | None = None
    ) -> None:
        self._jobs, self._regions = jobs, regions
        self._settings = jobs[0], scope, gpus
        self._ledger = Ledger.of(*self._settings)
        self._roll = Completeness(jobs, self._ledger.warnings)
        self._tree = TreeIndex(regions)
        self._find_mpi_regions()

    def _find_mpi_regions(self) -> None:
        self._ledger.ranks.mpi_regions = np.flatnonzero([kind == MPI for kind in self._regions.kinds])

    def _follow_regions(self) -> None:
        if self._tree.size != len(self._regions):
            self._tree = TreeIndex(self._regions)
            self._find_mpi_regions()

    def add(self, node: Node) -> None:
        self._roll.add(node)
        self._follow_regions()
        if node.ranks:
            self._enter(node)

    def _enter(self, node: Node) -> None:
        NodeAccount(node, self._ledger).enter(self._tree)

    def ledger_of(self, node: Node) -> Ledger:
        """This node alone, for another summarizer's ledger to absorb."""
        self._follow_regions()
        ledger = Ledger.of(*self._settings)
        ledger.ranks.mpi_regions = self._ledger.ranks.mpi_regions
        NodeAccount(node, ledger).enter(self._tree)
        return ledger

    def result(self) -> Summary:
        ledger, roll = self._ledger, self._roll
        complete = roll.finish()
        times = ledger.times.table(len(self._regions))
        declared = np.zeros((3, len(self._regions)))
        for region, counts in roll.declared.items():
            declared[:, region] = *np.sum(counts, axis=0), 1
        times["flops"], times["bytes"], times["declares"] = TreeIndex(self._regions).with_descendants(
            declared
        )
        figures = breakdowns.RegionFigures(ledger, self._regions)
        regions = [self._region(number, times, figures) for number in self._depth_first(times)]
        self._add_hints(times)
        advise(
            [region for region in regions if region["kind"] != MPI],
            ledger,
            spaced=bool(self._first("spaced")),
        )
        codes = [job.get("exit_code") for job in self._jobs]
        return {
            "schema": SCHEMA,
            "scope": ledger.scope,
            "job": {
                "command": "; ".join(dict.fromkeys(shlex.join(job.get("command", [])) for job in self._jobs)),
                "label": self._first("label"),
                "exit_code": next(filter(None, codes), None if None in codes else 0),
                "complete": complete,
                "perturbed": bool(self._first("spaced")),
                "nodes": roll.nodes,
                "ranks": roll.ranks,
                "gpus": len(ledger.gpus_used),
                "seconds": spans.seconds(ledger.spans),
                "begin_epoch_seconds": ledger.spans[0][0] / 1e9 if ledger.spans else None,
                "hardware": sorted(ledger.hardware),
                "work": roll.work or None,
                "work_unit": self._first("work_unit"),
                "kernels": roll.counts["kernels"],
                "fences": roll.counts["fences"],
                "fence_seconds": roll.counts["fence_ns"] / 1e9 / max(roll.ranks, 1),
            },
            "energy": breakdowns.job_energy(ledger),
            "outside_regions": figures.own(ROOT),
            "job_share": breakdowns.job_share(ledger),
            "efficiency": None,
            "sensors": ledger.sensors,
            "ranks": ledger.ranks.as_json(),
            "programs": by_program(ledger.ranks.all),
            "regions": regions,
            "findings": self._findings(times),
            "warnings": ledger.warnings.as_json(),
        }

    def _findings(self, times: dict[str, Floats]) -> list[gpu_findings.Finding]:
        ledger, roll = self._ledger, self._roll
        findings = list(rank_findings.separate_worlds(roll.separate_worlds))
        # The pauses of a spaced run leave the GPU under-used, and the ranks out of step.
        if not self._first("spaced"):
            findings += gpu_findings.find(ledger.gpu_activity)
            # Ranks of different steps or worlds have no common load to balance.
            if roll.is_one_step and not roll.separate_worlds:
                seconds = spans.seconds(ledger.spans)
                findings += rank_findings.imbalance(ledger.ranks.all, times, self._regions, seconds)
        return [*findings, *rank_findings.waiting(ledger.ranks.all, breakdowns.job_energy(ledger)["total"])]

    def _first(self, key: str) -> Any:
        return next((job[key] for job in self._jobs if job.get(key)), None)

    def _depth_first(self, times: dict[str, Floats]) -> list[int]:
        children: dict[int, list[int]] = {}
        for number, parent in enumerate(self._regions.parents):
            if number != ROOT and times["ranks"][number]:
                children.setdefault(parent, []).append(number)
        order, stack = [], [ROOT]
        while stack:
            order.append(stack.pop())
            stack += reversed(children.get(order[-1], []))
        return order[1:]

    def _region(
        self, number: int, times: dict[str, Floats], figures: breakdowns.RegionFigures
    ) -> dict[str, Any]:
        ranks = int(times["ranks"][number])
        # A rank of each of several job steps is still one rank.
        mean_over = min(ranks, self._roll.ranks)
        seconds = float(times["seconds"][number]) / mean_over
        return {
            "path": self._regions.path(number),
            "kind": self._regions.kinds[number],
            "calls": int(times["calls"][number]),
            "seconds": seconds,
            # A rank that changed nodes between job steps was seen in pieces.
            "seconds_min": min(float(times["least"][number]), seconds),
            "seconds_max": max(float(times["most"][number]), seconds),
            "self_seconds": float(times["own_seconds"][number]) / mean_over,
            "ranks": mean_over,
            "unclosed": int(times["unclosed"][number]),
            "unfenced": int(times["unfenced"][number]),
            **{
                key: float(times[key][number]) if times["declares"][number] else None
                for key in ("flops", "bytes")
            },
            "energy": figures.whole(number),
            "self_energy": figures.own(number),
        }

    def _names(self, counts: Floats) -> str:
        return some_of([repr(self._regions.names[number][:40]) for number in counts.nonzero()[0]])

    def _add_hints(self, times: dict[str, Floats]) -> None:
        ledger, roll, add = self._ledger, self._roll, self._ledger.warnings.add
        has_regions = np.delete(times["calls"], ledger.ranks.mpi_regions).any()
        if self._first("mpi") and all(rank.mpi_seconds is None for rank in ledger.ranks.all):
            advice = "It cannot see into a program that has MPI, or a PMPI tool, linked statically."
            add("no_mpi", "--mpi saw no MPI call", advice=advice)
        for entry in set(ledger.gpu_override or []) - ledger.override_matched - {"all", "none"}:
            add("no_such_gpu", "--gpus names a GPU that no node has", entry)
        if times["unclosed"].any():
            add(
                "unclosed",
                f"Regions left open were closed at their rank's end: {self._names(times['unclosed'])}",
            )
        if binned := int(times["binned_calls"].sum()):
            cause = (
                "the budget of --max-events" if roll.counts["over_budget"] else "what the sampler could drain"
            )
            message = f"{plural(binned, 'call')} beyond {cause} are kept as totals for each second"
            add(
                "binned",
                message,
                advice="Calls and time are exact; energy within a second is shared by time.",
            )
        if ledger.gpus_used and times["unfenced"].any():
            message = f"GPU energy is unresolved in regions not fenced: {self._names(times['unfenced'])}"
            add("unfenced", message, advice="--fence always fences them, at a cost in speed.")
        if not self._first("sync") and (
            roll.has_ranges
            or (ledger.gpus_used and has_regions and not (times["fenced"] + times["unfenced"]).any())
        ):
            what = "NVTX or ROCTx ranges" if roll.has_ranges else "Regions"
            message = f"{what} were not fenced: they mark the host's time"
            add("not_fenced", message, advice="--sync waits for the GPU at their edges.")

        if roll.counts["kernels"] and not has_regions:
            message = f"The program ran {plural(roll.counts['kernels'], 'Kokkos kernel')} and has no regions"
            add("kernels_only", message, advice="Record with --kernels to see each kernel's energy.")
        elif roll.containers and not (roll.has_events or roll.has_kokkos):
            message = (
                f"No region arrived from inside {some_of(sorted(roll.containers))}; the total is not affected"
            )
            advice = (
                "If the program has regions, bind in $HPCENERGY_HOOK and the folder of $HPCENERGY_RANK_FILE, "
                "pass both variables on, and set KOKKOS_TOOLS_LIBS and NVTX_INJECTION64_PATH to the first."
            )
            add("container", message, advice=advice)
        elif not (roll.has_events or roll.has_kokkos or self._first("imported")):
            advice = "" if self._first("old_kokkos") else "Kokkos 3.6 and older need --old-kokkos."
            add("no_events", "No Kokkos event or annotated region arrived", advice=advice)
