"""Noticing that a study's program or inputs have changed."""

from __future__ import annotations

from hpcenergy.experiments.study.plan import Plan, PlannedRun
from hpcenergy.experiments.study.standard_input import StandardInput
from hpcenergy.model import provenance
from hpcenergy.model.provenance import Provenance
from hpcenergy.wrapper.survey import STUDY_SECONDS, Survey

#: What the runs of each configuration ran. Those of an earlier release do not say.
_Runs = dict[str, list[Provenance | None]]


class Versions:
    """Keeps a study to one version of its program and inputs: the one that is there when it starts."""

    def __init__(self, plan: Plan, earlier: _Runs, stdin: StandardInput) -> None:
        self._runs, self._now = earlier, {}
        for run in plan.configurations():
            with stdin.opened() as fd:
                survey = Survey(plan.launch_line(run), plan.variables(run), fd, STUDY_SECONDS)
            self._now[run.configuration] = survey.result(has_ended=True)

    def _changes(self, runs: _Runs) -> list[str]:
        outputs, found = provenance.outputs(self._runs.values()), []
        for name, now in self._now.items():
            for run in runs.get(name, []):
                traits = provenance.changed(provenance.traits(run, outputs), provenance.traits(now, outputs))
                found += [provenance.name_of_trait(trait, now) for trait in traits]
        return list(dict.fromkeys(found))

    def changes(self) -> list[str]:
        """Name what has changed since the runs that the folder holds."""
        return self._changes(self._runs)

    def has_unknown_runs(self) -> bool:
        return any(None in runs for runs in self._runs.values())

    def start_again(self) -> None:
        self._runs = {}

    def add(self, run: PlannedRun, ran: Provenance) -> list[str]:
        """Note a run that has ended, and name what had changed for it since the study started."""
        self._runs.setdefault(run.configuration, []).append(ran)
        return self._changes({run.configuration: [ran]})
