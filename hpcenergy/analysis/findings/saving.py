"""The one model of a saving, and which findings are worth giving.

A change that ends the job sooner by a time t saves t (H + R). H is the mean power of all but the GPUs. R is
that of the GPUs at rest, since they still have the same work to do.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from hpcenergy.analysis.figures import add_figures, figure
from hpcenergy.analysis.intervals import Intervals
from hpcenergy.analysis.node.gpu_activity import LEAST_SECONDS, START_UP
from hpcenergy.analysis.stacks import rest
from hpcenergy.analysis.summary.share import carried_over, headline
from hpcenergy.analysis.wording import duration
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.figure import EnergyDomain, Figure
from hpcenergy.model.results.summary import Evidence, Finding, Summary

if TYPE_CHECKING:
    from hpcenergy.analysis.node.energy import NodeEnergy

#: A saving is worth naming from this part of the job's energy on, or from twice this of its main loop's.
WORTH_SAVING = 0.05
#: The part of its mean power that a GPU draws at rest, if it was never seen to rest.
_UNSEEN_REST = np.array([0.3, 0.1, 1])


@dataclass
class Judged:
    """The time in which waste is looked for, which is the main loop if there is one."""

    #: Its begin and its end on each node, in seconds since the epoch.
    spans: list[tuple[float, float]] = field(default_factory=list)
    #: For each domain: value, low and high of H + R, and the mean power.
    watts: dict[EnergyDomain, Floats] = field(default_factory=dict)
    gpus: list[rest.Rests] = field(default_factory=list)
    #: The CPUs that the job could use, and those that others kept busy.
    cpus: float = 0
    others_cpus: float = 0

    @classmethod
    def of(cls, energy: NodeEnergy, gpus: list[rest.Gpu], span: tuple[float, float]) -> Judged:
        during, origin, machine = Intervals.of([span]), energy.origin_ns / 1e9, energy.node.machine
        found = cls([(origin + span[0], origin + span[1])] * any(energy.lives))
        found.cpus, found.others_cpus = machine.get("allowed_cpus", 0), machine.get("others_cpus", 0)
        resting = {id(gpu.part): gpu.resting_watts for gpu in gpus}
        for one in energy.contributions:
            watts = one.curve.during(during) / max(during.seconds, 1e-9)
            part = np.minimum((known := resting.get(id(one), np.inf) or 0) / max(watts[0], 1e-9), 1)
            part = part if known else _UNSEEN_REST
            found.watts[one.domain] = found.watts.get(one.domain, 0) + np.append(watts * part, watts[0])
        found.gpus = [rest.rests(gpu, span) for gpu in gpus if gpu.resting_watts or len(gpu.utilization.busy)]
        return found

    def merge(self, other: Judged) -> None:
        self.spans += other.spans
        self.gpus += other.gpus
        self.cpus += other.cpus
        self.others_cpus += other.others_cpus
        for domain, watts in other.watts.items():
            self.watts[domain] = self.watts.get(domain, 0) + watts


class Savings:
    """Makes findings. Their savings are parts of the headline, as the rows that people read are."""

    def __init__(self, judged: Judged, summary: Summary) -> None:
        self.judged, self._as_read, self._headline = judged, summary["energy_as_read"], headline(summary)
        origin = summary["job"]["begin_epoch_seconds"] or 0
        begin, end = np.median(judged.spans, axis=0).tolist() if judged.spans else (0, 0)
        self._begin, self.seconds = round(max(begin - origin, 0), 6), round(end - begin, 6)
        #: Whether the last two thirds of the job are long enough to judge, and free of its start-up.
        self.is_steady = summary["job"]["seconds"] >= LEAST_SECONDS and (
            not summary["stages"] or self._begin <= START_UP * summary["job"]["seconds"]
        )
        self._has_loop = bool(summary["stages"])
        #: The judged time, in words.
        self.when = "the main loop" if summary["stages"] else duration(self.seconds)

    def joules(self, parts: dict[EnergyDomain, Floats]) -> Figure | None:
        figures = [
            carried_over(figure(joules.clip(0), ["estimated"]), self._as_read[domain], self._headline[domain])
            for domain, joules in parts.items()
        ]
        total = add_figures(figures)
        return total and {**total, "basis": "estimated"}

    def of_time(self, seconds: Floats) -> Figure | None:
        """Return the saving of ending sooner by a time, which has a value, a low and a high end."""
        return self.joules({domain: watts[:3] * seconds for domain, watts in self.judged.watts.items()})

    def while_gpus_rest(self, part: Floats) -> Floats:
        """Return a part of the time in seconds. Quicker host code gains only while the GPUs wait for it."""
        most = np.mean([gpu.part for gpu in self.judged.gpus], axis=0) if self.judged.gpus else 1
        return np.asarray(np.minimum(part, most).clip(0) * self.seconds)

    def is_large(self, saving: Figure | None, seconds: float) -> bool:
        """Without any sensor, go by the ``seconds`` saved."""
        mean = self.joules(
            {domain: watts[[3] * 3] * self.seconds for domain, watts in self.judged.watts.items()}
        )
        if not (saving and mean and (total := self._headline["total"])):
            return seconds >= 2 * WORTH_SAVING * self.seconds > 0
        whole = min(total["value"], 2 * mean["value"]) if self._has_loop else total["value"]
        return saving["value"] >= WORTH_SAVING * whole > 0

    def finding(
        self,
        code: str,
        message: str,
        advice: str | None,
        evidence: Evidence,
        place: str | None = None,
        function: str | None = None,
        saving: Figure | None = None,
    ) -> Finding:
        return Finding(
            code=code,
            message=message,
            place=place,
            function=function,
            advice=advice,
            saving=saving,
            begin_seconds=self._begin,
            seconds=self.seconds,
            evidence=evidence,
        )

    def sooner(self, seconds: Floats, finding: Finding) -> list[Finding]:
        """Give a finding the saving of so much time, or drop it if that is small or may be none."""
        saving, evidence = self.of_time(seconds), finding["evidence"].copy()
        evidence["seconds_saved"] = figure(seconds)
        is_sure = seconds[1] > 0 and self.is_large(saving, seconds[0])
        return [{**finding, "saving": saving, "evidence": evidence}] if is_sure else []


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(
        findings, key=lambda one: (-(one["saving"] or figure([0, 0, 0]))["value"], not one["advice"])
    )
