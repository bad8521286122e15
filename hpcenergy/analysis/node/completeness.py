"""Who took part in a job, what they reported, and whether each node's recording is whole."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Node, Rank

#: One tick of the sampler, and the time that a launcher takes to end.
_TAIL_NS = 1_500_000_000


@dataclass
class InputRanks:
    """The ranks of one of the job's files."""

    numbers: list[int] = field(default_factory=list)
    #: How many the launcher said that there were, and on which hosts if it is srun.
    size: int = 0
    hostlist: str = ""
    hosts: set[str] = field(default_factory=set)
    #: Those that did not run their exit handlers.
    unclean: list[int] = field(default_factory=list)
    work: float = 0.0
    #: Those for which MPI itself reported a world of one, and whether it reported a larger for any.
    alone: set[int] = field(default_factory=set)
    joined: bool = False

    def merge(self, other: InputRanks) -> None:
        self.numbers += other.numbers
        self.size = max(self.size, other.size)
        self.hostlist = other.hostlist or self.hostlist
        self.hosts |= other.hosts
        self.unclean += other.unclean
        self.work += other.work
        self.alone |= other.alone
        self.joined |= other.joined


@dataclass
class Completeness:
    """What some nodes' ranks reported, apart from their events."""

    nodes: int = 0
    #: Whether each of these nodes' own recordings is whole.
    is_whole: bool = True
    #: By ``Rank.input_index``.
    inputs: dict[int, InputRanks] = field(default_factory=dict)
    #: The sums of ``Rank.counts``.
    counts: Counter[str] = field(default_factory=Counter)
    #: The keys of ``Rank.notes`` that any rank had.
    noted: set[str] = field(default_factory=set)
    #: What any rank noted of how tracing its kernels went.
    gpu_notes: set[str] = field(default_factory=set)
    #: And of why it gave up replaying them.
    replay_notes: set[str] = field(default_factory=set)
    has_events: bool = False
    containers: set[str] = field(default_factory=set)
    #: For each region, the flops and bytes of each rank that declared some.
    declared: dict[int, list[list[float]]] = field(default_factory=dict)

    def input(self, index: int) -> InputRanks:
        """Return the ranks of one file, which start as none."""
        if index not in self.inputs:
            self.inputs[index] = InputRanks()
        return self.inputs[index]

    def merge(self, other: Completeness) -> None:
        self.nodes += other.nodes
        self.is_whole &= other.is_whole
        for index, ranks in other.inputs.items():
            self.input(index).merge(ranks)
        self.counts.update(other.counts)
        self.noted |= other.noted
        self.gpu_notes |= other.gpu_notes
        self.replay_notes |= other.replay_notes
        self.has_events |= other.has_events
        self.containers |= other.containers
        for region, counts in other.declared.items():
            self.declared.setdefault(region, []).extend(counts)

    @property
    def ranks(self) -> int:
        """How many ranks the widest file has."""
        return max((max(one.size, len(one.numbers)) for one in self.inputs.values()), default=0)

    @property
    def separate_worlds(self) -> int:
        """How many ranks of one launch were each an MPI world of their own."""
        lonely = (len(one.alone) for one in self.inputs.values() if len(one.alone) > 1 and not one.joined)
        return max(lonely, default=0)


def check_node(node: Node, settings: AnalysisSettings, warnings: Warnings) -> Completeness:
    """Gather what a node's ranks reported, and warn of anything that its recording lacks."""
    found = Completeness(nodes=1)
    if not node.complete:
        tails = (
            _lacks_only_its_tail(rank, settings.inputs[rank.input_index].metadata) for rank in node.ranks
        )
        if all(tails) and any(rank.counts.get("unseen_end") for rank in node.ranks):
            message = "The job ended before a last reading, so the range allows for one more second"
            warnings.add("short_tail", message, node.host)
        else:
            found.is_whole = False
            warnings.add(
                "lost_node", "A sampler did not finish, so its last readings may be missing", node.host
            )
    for rank in node.ranks:
        metadata = settings.inputs[rank.input_index].metadata
        found.input(rank.input_index).merge(_one_rank(rank, node.host, metadata))
        found.counts.update(rank.counts)
        found.noted.update(rank.notes)
        found.gpu_notes.update(rank.notes.get("gpu_trace", []))
        found.replay_notes.update(rank.notes.get("replay", []))
        found.has_events |= bool(len(rank.events) or rank.work or rank.gpu_tracks)
        found.containers.update(rank.notes.get("container") or filter(None, [rank.facts.get("container")]))
        for region, *counts in rank.declared.tolist():
            found.declared.setdefault(region, []).append(counts)
    if found.counts["no_space"]:
        found.is_whole = False
        warnings.add("no_space", "Regions are missing, as /dev/shm had no room for them", node.host)
    return found


def _one_rank(rank: Rank, host: str, metadata: JobMetadata) -> InputRanks:
    world_sizes = {*rank.notes.get("mpi_size", []), *rank.notes.get("mpi4py_size", [])}
    return InputRanks(
        numbers=[rank.number],
        size=int(rank.facts.get("size", 0)),
        hostlist=rank.facts.get("SLURM_STEP_NODELIST", "") if metadata.get("launcher") == "srun" else "",
        hosts={host.partition(".")[0]},
        unclean=[] if rank.exited else [rank.number],
        work=rank.work,
        alone={rank.number} if world_sizes == {"1"} else set(),
        joined=bool(world_sizes - {"1"}),
    )


def _lacks_only_its_tail(rank: Rank, metadata: JobMetadata) -> bool:
    """Tell whether a rank was recorded up to its last second.

    A container's runtime, a static program or dash runs no exit handler of ours, and Slurm then kills
    the sampler before it has seen the rank end.
    """
    ended_well = metadata.get("exit_code") == 0 and not metadata.get("interrupted")
    is_near = metadata.get("end_epoch_ns", 0) - rank.end_ns < _TAIL_NS
    return ended_well and not rank.counts.get("cut") and (is_near or not rank.counts.get("unseen_end"))
