"""Each step's time and energy on a node, and the energy that no step has."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from hpcenergy.analysis import spans
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.lives import running_spans
from hpcenergy.analysis.regions.rank_totals import equal_shares
from hpcenergy.analysis.spans import Spans
from hpcenergy.model import roles
from hpcenergy.model.recording import Floats, Rank
from hpcenergy.model.results.figure import Basis
from hpcenergy.model.roles import Launch
from hpcenergy.model.sensor import SensorKey, job_key


@dataclass
class StepTotals:
    """Joules are an array of value, low and high."""

    spans: Spans = field(default_factory=list)
    #: The same on each host, by its own clock.
    on_hosts: dict[str, Spans] = field(default_factory=dict)
    gpus: set[SensorKey] = field(default_factory=set)
    joules: Floats = field(default_factory=lambda: np.zeros(3))
    bases: set[Basis] = field(default_factory=set)

    def merge(self, other: StepTotals) -> None:
        self.spans = spans.union(self.spans + other.spans)
        spans.merge_into(self.on_hosts, other.on_hosts)
        self.gpus |= other.gpus
        self.joules = self.joules + other.joules
        self.bases |= other.bases


def step_totals(energy: NodeEnergy) -> dict[Launch | None, StepTotals]:
    """Divide each sensor among the steps that use it, by their ranks. What is left has the key None."""
    ranks = energy.node.ranks
    keys = [None if roles.is_script(rank) else roles.launch_of(rank) for rank in ranks]
    members: dict[Launch, list[Rank]] = {}
    for key, rank, life in zip(keys, ranks, energy.lives, strict=True):
        if key and (life or "workers" in rank.facts):
            members.setdefault(key, []).append(rank)
    during = {key: running_spans(own) for key, own in members.items()}
    found: dict[Launch | None, StepTotals] = {
        key: StepTotals(own, {energy.node.host: own}) for key, own in during.items()
    }
    found[None] = StepTotals(
        spans.without(energy.spans, spans.union(s for own in during.values() for s in own))
    )
    for gpu, use in energy.uses.items():
        for key in {keys[position] for position in use.ranks} & found.keys():
            found[key].gpus.add(job_key(energy.node.host, gpu))

    for one in energy.contributions:
        sharers = [
            (keys[n], span)
            for n in one.ranks
            for span in (found[keys[n]].spans if keys[n] in members else energy.lives[n])
        ]
        shares = equal_shares(energy.seconds([span for _, span in sharers]), [one.curve])
        # The range of a sensor's whole time also allows for its edges.
        whole = one.curve.during(energy.seconds(one.spans))
        shares += (one.joules - whole) * shares[:, :1] / max(whole[0], 1e-30)
        for (key, _), joules in zip(sharers, shares, strict=True):
            found[key].joules += joules
            found[key].bases |= one.curve.bases
        found[None].joules += one.joules - shares.sum(axis=0)
        found[None].bases |= one.curve.bases
    return found
