"""Who took part in a job, whether the recording is whole, and what the hook had to leave out."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model.hostlist import expand_hosts
from hpcenergy.model.recording import CATCH_ALL, Node, Rank

#: One tick of the sampler, and the time that a launcher takes to end.
_TAIL_NS = 1_500_000_000

_LIMITS = {
    "stray_ends": ("unbalanced", "{} ended no open region and had no effect"),
    "too_deep": ("limit", "{} nested more than 128 deep count as part of their parents"),
    "unnamed": ("limit", f"{{}} past the limit on distinct labels count as {CATCH_ALL}"),
    "laneless": ("limit", "{} came from beyond 1,024 threads and sections, and were dropped"),
}


@dataclass
class _Part:
    """One file."""

    job: dict[str, Any]
    numbers: list[int] = field(default_factory=list)
    size: int = 0
    hostlist: str = ""
    hosts: set[str] = field(default_factory=set)
    unclean: list[int] = field(default_factory=list)
    work: float = 0.0
    #: The ranks for which MPI itself reported a world of one, and whether it reported a larger.
    alone: set[int] = field(default_factory=set)
    joined: bool = False


class Completeness:
    def __init__(self, jobs: list[dict[str, Any]], warnings: Warnings) -> None:
        self._parts = [_Part(job) for job in jobs]
        self._warnings = warnings
        self._complete = True
        self.nodes = 0
        self.counts: Counter[str] = Counter()
        self.has_events = self.has_kokkos = self.has_ranges = False
        self.containers: set[str] = set()
        #: For each region, the flops and bytes of each rank that declared some.
        self.declared: dict[int, list[list[float]]] = {}

    def add(self, node: Node) -> None:
        self.nodes += 1
        if (
            not node.complete
            and all(self._lacks_only_its_tail(rank) for rank in node.ranks)
            and any(rank.counts.get("unseen_end") for rank in node.ranks)
        ):
            message = "The job ended before a last reading, so the range allows for one more second"
            self._warnings.add("short_tail", message, node.host)
        elif not node.complete:
            self._incomplete(
                "lost_node", "A sampler did not finish, so its last readings may be missing", node.host
            )
        for rank in node.ranks:
            part = self._parts[rank.input_index]
            part.numbers.append(rank.number)
            part.size = max(part.size, int(rank.facts.get("size", 0)))
            part.hosts.add(node.host.partition(".")[0])
            if part.job.get("launcher") == "srun":
                part.hostlist = rank.facts.get("SLURM_STEP_NODELIST", "")
            part.unclean += [] if rank.exited else [rank.number]
            part.work += rank.work
            sizes = {*rank.notes.get("mpi_size", []), *rank.notes.get("mpi4py_size", [])}
            part.alone |= {rank.number} if sizes == {"1"} else set()
            part.joined |= bool(sizes - {"1"})
            self.counts.update(rank.counts)
            self.has_events |= bool(len(rank.events) or rank.work)
            self.has_ranges |= "ranges" in rank.notes
            self.containers.update(rank.notes.get("container") or filter(None, [rank.facts.get("container")]))
            for region, *counts in rank.declared.tolist():
                self.declared.setdefault(region, []).append(counts)
            self.has_kokkos |= "kokkos_interface" in rank.notes
            if rank.counts.get("no_space"):
                self._incomplete(
                    "no_space", "Regions are missing, as /dev/shm had no room for them", node.host
                )

    def _lacks_only_its_tail(self, rank: Rank) -> bool:
        """A container's runtime, a static program or dash runs no exit handler of ours, and Slurm
        then kills the sampler before it has seen the rank end."""
        job = self._parts[rank.input_index].job
        ended_well = job.get("exit_code") == 0 and not job.get("interrupted")
        is_near = job.get("end_epoch_ns", 0) - rank.end_ns < _TAIL_NS
        return ended_well and not rank.counts.get("cut") and (is_near or not rank.counts.get("unseen_end"))

    @property
    def ranks(self) -> int:
        """Of the widest part."""
        return max(max(part.size, len(part.numbers)) for part in self._parts)

    @property
    def separate_worlds(self) -> int:
        """How many ranks of one launch were each a world of their own."""
        return max((len(p.alone) for p in self._parts if len(p.alone) > 1 and not p.joined), default=0)

    @property
    def is_one_step(self) -> bool:
        return len(self._parts) == 1 and len(set(self._parts[0].numbers)) == len(self._parts[0].numbers)

    @property
    def work(self) -> float:
        return sum(part.job.get("work") or part.work for part in self._parts)

    def _incomplete(self, code: str, message: str, place: str = "") -> None:
        self._complete = False
        self._warnings.add(code, message, place)

    def finish(self) -> bool:
        """Give the warnings for the job as a whole. Returns whether it is complete."""
        for part in self._parts:
            missing = sorted(set(range(part.size)) - set(part.numbers))
            if missing:
                message = f"Nothing was recorded of {plural(len(missing), 'rank')}: {some_of(missing)}"
                self._incomplete("missing_ranks", message)
                for host in expand_hosts(part.hostlist):
                    if host not in part.hosts:
                        self._incomplete(
                            "lost_node", "A node left nothing, and is missing from the total", host
                        )
            if error := part.job.get("spool_error"):
                message = f"The spool could not be written ({error}), so the job's last part may be missing"
                self._warnings.add("spool_error", message, advice="Give --spool a folder with room.")
            if ending := _bad_ending(part):
                self._incomplete("incomplete", ending)
        for key, (code, message) in _LIMITS.items():
            if self.counts[key]:
                self._warnings.add(code, message.format(plural(self.counts[key], "call")))
        if len({bool(part.job.get("work") or part.work) for part in self._parts}) > 1:
            self._warnings.add("partial_work", "Only some of the files give an amount of work")
        return self._complete


def _bad_ending(part: _Part) -> str | None:
    code, launcher = part.job.get("exit_code"), part.job.get("launcher")
    if part.job.get("interrupted"):
        return "The job was interrupted by a signal"
    if code is None and launcher not in ("exec", "import"):
        return (
            "The job's end was not recorded: it is still running, hpcenergy was killed, or the disk was full"
        )
    if code is not None and code > 128 and (part.unclean or launcher != "none"):
        return f"The job ended with status {code}, which is how a signal shows"
    # mpirun kills the other ranks when one fails, and Hydra reports a signal as a plain status.
    if part.unclean and (code is None or (code and launcher == "mpirun")):
        return f"Ranks ended without running their exit handlers: {some_of(part.unclean)}"
    return None
