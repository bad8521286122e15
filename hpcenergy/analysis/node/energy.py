"""Entering one node in the ledger."""

from __future__ import annotations

import numpy as np

from hpcenergy.analysis import spans
from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.findings import gpu_activity
from hpcenergy.analysis.node import sensor_warnings
from hpcenergy.analysis.node.region_energy import Shared, enter_regions
from hpcenergy.analysis.node.result import Ledger
from hpcenergy.analysis.power import cross_check, gpu_use, job_share, match_accelerators, select_sensors
from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power.curve import VALUE, Curve
from hpcenergy.analysis.power.select_sensors import Meter
from hpcenergy.analysis.regions.tree import TreeIndex
from hpcenergy.model.recording import Floats, Node, Rank

#: How long a rank may have run on after the last reading that was written.
TICK_SECONDS = 1.0


def step_of(rank: Rank) -> tuple[int, str | None, str | None]:
    return rank.input_index, rank.facts.get("SLURM_JOB_ID"), rank.facts.get("SLURM_STEP_ID")


def running_spans(node: Node) -> spans.Spans:
    """A job step holds a node from its first rank's start there to its last one's end."""
    steps: dict[object, list[Rank]] = {}
    for rank in node.ranks:
        steps.setdefault(step_of(rank), []).append(rank)
    return spans.union(
        (min(r.begin_ns for r in ranks), max(r.end_ns for r in ranks)) for ranks in steps.values()
    )


class NodeAccount:
    def __init__(self, node: Node, ledger: Ledger) -> None:
        node = match_accelerators.match_accelerators(node)
        self._node, self._ledger, self._warnings = node, ledger, ledger.warnings
        self.spans = running_spans(node)
        self._origin_ns = self.spans[0][0]
        self.uses = gpu_use.infer_gpu_use(node)
        #: --gpus changes what is counted, and not what happened.
        self._seen_uses = dict(self.uses)
        if ledger.gpu_override is not None:
            ledger.override_matched |= gpu_use.override(self.uses, ledger.gpu_override, node)
        self.meters = select_sensors.build_meters(node, self._origin_ns, self.spans[-1][1], self._warnings)
        self._ranked = select_sensors.by_preference(self.meters, ledger.sensor_choice.for_domain)
        self._used = {gpu for gpu, use in self.uses.items() if use.ranks}
        self._wanted = {
            part for r in node.sensors for part in r.sensor.covers if part.startswith(("cpu:", "ram:"))
        } | {f"gpu:{gpu}" for gpu in (self.uses if ledger.scope == "node" else self._used)}
        #: The curves of each domain that each set of ranks shares.
        self.shared: Shared = {}

    def choose_parts(self) -> list[Meter]:
        return self._choose([meter for meter in self._ranked if meter.sensor.domain != "node"], self._wanted)

    def choose_whole(self) -> list[Meter]:
        """The meter of the whole node, if it has one."""
        return self._choose([meter for meter in self._ranked if meter.sensor.domain == "node"], {"rest"})

    def enter_sensors(self) -> list[Meter]:
        """The node's totals alone. Returns the meters that count."""
        ledger, chosen = self._ledger, self.choose_parts()
        whole = next(iter(self.choose_whole()), None) if ledger.scope == "node" else None
        sensor_warnings.explain(self._node, chosen, set() if whole else self._wanted, self.uses, ledger)
        if whole:
            return self._enter_with_rest(whole, chosen)
        for meter in chosen:
            self._enter_meter(meter, meter.sensor.domain)
        ledger.total_bases.update(*(meter.curve.bases for meter in chosen))
        return chosen

    def enter(self, tree: TreeIndex) -> None:
        ledger, chosen = self._ledger, self.enter_sensors()
        self._list_sensors(chosen)
        enter_regions(self._node, self.shared, tree, self._origin_ns, ledger)
        ledger.gpu_activity += gpu_activity.summarize_activity(
            self._node, self._seen_uses, chosen + self._ranked, self.spans
        )
        ledger.responses.update(
            m.sensor.details.get("profile", "given") if m.curve.samples else "unknown"
            for m in chosen
            if self._uses_of(m)
        )
        ledger.spans = spans.union(ledger.spans + self.spans)
        ledger.gpus_used.update(map(self._global_name, self._used))
        ledger.hardware.update(m.sensor.name for m in chosen if self._uses_of(m) and m.sensor.name)
        ledger.hardware.update(filter(None, [self._node.machine.get("cpu_model")]))

    def _global_name(self, gpu: str) -> str:
        """A UUID is the same under any host name. A PCI address is on every node."""
        return gpu if gpu.startswith("GPU-") else f"{self._node.host}/{gpu}"

    def _choose(self, ranked: list[Meter], wanted: set[str]) -> list[Meter]:
        during = self._seconds(self.spans)
        return [
            cross_check.reconcile(meter, ranked, during, self._warnings)
            for meter in select_sensors.select_disjoint(ranked, wanted)
        ]

    def _seconds(self, of: spans.Spans) -> Floats:
        return (np.array(of, np.int64).reshape(-1, 2) - self._origin_ns) / 1e9

    def _joules(self, curve: Curve, during: spans.Spans) -> Floats:
        joules = curve.during(self._seconds(during))
        edges = min(len(during) * curve.period / 2, spans.seconds(during)) * (
            curve.seen_watts[1] - curve.seen_watts[0]
        )
        unseen = any(rank.counts.get("unseen_end") for rank in self._node.ranks)
        joules += [0, -edges, edges + unseen * TICK_SECONDS * curve.seen_watts[1]]
        return joules.clip(min=0)

    def _ranks_of(self, meter: Meter) -> tuple[int, ...]:
        everyone = set(range(len(self._node.ranks)))
        users = {rank for use in self._uses_of(meter) for rank in use.ranks}
        # Where each rank has a superchip, that one is its own.
        on_gpus = everyone == {rank for use in self.uses.values() for rank in use.ranks}
        is_own = meter.sensor.domain == "gpu" or (meter.sensor.domain == "combined" and users and on_gpus)
        return tuple(sorted(users if is_own else everyone))

    def _uses_of(self, meter: Meter) -> list[gpu_use.Use]:
        return [self.uses[part[4:]] for part in meter.sensor.covers if part.startswith("gpu:")]

    def _enter_meter(self, meter: Meter, domain: str) -> Floats:
        ledger, during, curve = self._ledger, self.spans, meter.curve
        if domain == "gpu":
            name = self._global_name(meter.id)
            during = spans.without(during, ledger.gpu_spans.get(name, []))
            ledger.gpu_spans[name] = spans.union(ledger.gpu_spans.get(name, []) + during)
            if during != self.spans:
                self._warnings.add("shared_gpu", "A GPU that several hosts report counts once", meter.id)
                curve = curves.only_during(curve, self._seconds(during))
        joules = self._joules(curve, during)
        account = ledger.account(domain)
        account.joules += joules
        account.bases |= curve.bases
        fraction = job_share.fraction(self._node, meter, self._uses_of(meter), self._warnings)
        ledger.shared |= fraction is not None
        account.job_share += joules * (1.0 if fraction is None else fraction) * bool(self._ranks_of(meter))
        self.shared.setdefault((domain, self._ranks_of(meter)), []).append(curve)
        return joules

    def _enter_with_rest(self, whole: Meter, parts: list[Meter]) -> list[Meter]:
        """The node meter gives the total. What the parts leave of it is the rest of the node."""
        ledger, total = self._ledger, self._joules(whole.curve, self.spans)
        ledger.total_bases |= whole.curve.bases
        if not parts or sum(self._joules(meter.curve, self.spans)[VALUE] for meter in parts) > total[VALUE]:
            if parts:
                message = "The parts add up to more than the node's meter, so only the meter is counted"
                self._warnings.add("parts_exceed_node", message, self._node.host)
            self._enter_meter(whole, "combined")
            return [whole]

        inside = np.sum([self._enter_meter(meter, meter.sensor.domain) for meter in parts], axis=0)
        rest = Meter(
            whole.id, whole.sensor, curves.subtract(whole.curve, curves.add([m.curve for m in parts]))
        )
        ledger.total_correction += total - inside - self._enter_meter(rest, "other")
        return [*parts, whole]

    def _list_sensors(self, chosen: list[Meter]) -> None:
        counted = {(meter.id, meter.sensor.source): meter for meter in chosen}
        for found in self.meters:
            meter = counted.get((found.id, found.sensor.source), found)
            if meter.sensor.model and meter not in chosen:
                continue
            entry = {
                "id": meter.id,
                "node": self._node.host,
                "domain": meter.sensor.domain,
                "source": meter.sensor.source,
                "joules": figure(self._joules(meter.curve, self.spans), meter.curve.bases),
                "counted": meter in chosen,
                "ranks": sorted({self._node.ranks[position].number for position in self._ranks_of(meter)}),
                "name": meter.sensor.name,
                "quantity": meter.curve.quantity,
                "covers": meter.sensor.covers,
                "period_seconds": meter.curve.period,
            }
            if uses := self._uses_of(meter):
                entry["evidence"] = max(uses, key=lambda use: len(use.ranks)).evidence
            self._ledger.sensors.append(entry)
