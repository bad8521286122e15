"""Who took part in a job, what they reported, and whether each node's recording is whole."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from hpcenergy.analysis import spans
from hpcenergy.analysis.node.lives import held_spans, host_names, watched_spans
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model import roles
from hpcenergy.model.hostlist import expand_hosts
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Node, Rank
from hpcenergy.model.roles import Launch

#: One tick of the sampler, and the time that a launcher takes to end.
TAIL_NS = 2_000_000_000
#: A sampler ends what a script has left running at the script's own end, as closely as two clocks can be
#: read.
_SAME_NS = 1_000_000


@dataclass
class LaunchRanks:
    """The ranks of one launch: one of the job's files, or a step of its script."""

    numbers: list[int] = field(default_factory=list)
    #: How many more ranks their workers make.
    more: int = 0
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
    programs: set[str] = field(default_factory=set)
    slurm_jobs: set[str] = field(default_factory=set)
    slurm_steps: set[str] = field(default_factory=set)

    #: The rest is for a script's step. Its launcher tells the line, and why it could not be wrapped.
    command: str = ""
    #: The part of that line from the program on.
    runs: str = ""
    is_srun: bool = False
    launcher_span: tuple[int, int] = (0, 0)
    trouble: str = ""
    #: Whether all of its ranks were on the launcher's node even so.
    stays_here: bool = False
    #: Whether its launcher outlasted the script.
    is_left_running: bool = False
    #: For each host whose sampler was killed before it saw the ranks end, its last sign of life.
    cut_short: dict[str, int] = field(default_factory=dict)

    @property
    def ranks(self) -> int:
        return max(self.size, len(self.numbers)) + self.more

    def merge(self, other: LaunchRanks) -> None:
        self.numbers += other.numbers
        self.more += other.more
        self.size = max(self.size, other.size)
        self.hostlist = other.hostlist or self.hostlist
        self.hosts |= other.hosts
        self.unclean += other.unclean
        self.work += other.work
        self.alone |= other.alone
        self.joined |= other.joined
        self.programs |= other.programs
        self.slurm_jobs |= other.slurm_jobs
        self.slurm_steps |= other.slurm_steps
        self.cut_short |= other.cut_short
        if other.command:
            self.command, self.is_srun, self.launcher_span = other.command, other.is_srun, other.launcher_span
            self.runs, self.trouble, self.stays_here = other.runs, other.trouble, other.stays_here
            self.is_left_running = other.is_left_running


@dataclass
class Completeness:
    """What some nodes' ranks reported, apart from their events."""

    #: How many of them count, and all of their names.
    nodes: int = 0
    hosts: set[str] = field(default_factory=set)
    #: Whether each of these nodes' own recordings is whole.
    is_whole: bool = True
    launches: dict[Launch, LaunchRanks] = field(default_factory=dict)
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

    def merge(self, other: Completeness) -> None:
        self.nodes += other.nodes
        self.hosts |= other.hosts
        self.is_whole &= other.is_whole
        for launch, ranks in other.launches.items():
            self.launches.setdefault(launch, LaunchRanks()).merge(ranks)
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
        """How many ranks the widest launch has."""
        return max((one.ranks for one in self.launches.values()), default=0)

    @property
    def separate_worlds(self) -> int:
        """How many ranks of one launch were each an MPI world of their own."""
        lonely = (len(one.alone) for one in self.launches.values() if len(one.alone) > 1 and not one.joined)
        return max(lonely, default=0)


def check_node(node: Node, settings: AnalysisSettings, warnings: Warnings) -> Completeness:
    """Gather what a node's ranks reported, and warn of anything that its recording lacks."""
    counts = bool(not node.ranks or held_spans(node, settings))
    found = Completeness(nodes=int(counts), hosts=host_names(node) if counts else set())
    if settings.scope == "allocation" and _is_watched_in_part(node, settings):
        found.is_whole = False
        warnings.add("lost_node", "A node was watched for only a part of the allocation", node.host)
    if not node.complete:
        tails = (
            _lacks_only_its_tail(rank, settings.inputs[rank.input_index].metadata) for rank in node.ranks
        )
        if all(tails) and any(rank.counts.get("unseen_end") for rank in node.ranks):
            message = "The job ended before a last reading, so the range allows for 1.5 s more"
            warnings.add("short_tail", message, node.host)
        else:
            found.is_whole = False
            warnings.add(
                "lost_node", "A sampler did not finish, so its last readings may be missing", node.host
            )
    for rank in node.ranks:
        metadata = settings.inputs[rank.input_index].metadata
        if roles.role(rank) == roles.WATCHER or (roles.is_bystander(rank) and "starts" not in rank.facts):
            continue
        launch = found.launches.setdefault(roles.launch_of(rank), LaunchRanks())
        launch.merge(_one_rank(rank, node.host, metadata))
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


def _one_rank(rank: Rank, host: str, metadata: JobMetadata) -> LaunchRanks:
    facts, role = rank.facts, roles.role(rank)
    found = LaunchRanks(work=rank.work, more=int(facts.get("workers", 1)) - 1 + (role == roles.SPAWNED))
    if role == roles.LAUNCHER:
        found.command, found.is_srun = facts["command"], facts["launcher"] == "srun"
        found.runs, found.launcher_span = facts.get("runs", ""), (rank.begin_ns, rank.end_ns)
        found.trouble, found.stays_here = facts.get("trouble", ""), "stays_here" in facts
        found.is_left_running = (
            not rank.exited and abs(rank.end_ns - metadata.get("end_epoch_ns", 0)) < _SAME_NS
        )
    if roles.is_bystander(rank) or (roles.is_script(rank) and "step" not in facts):
        found.more = 0
        return found
    found.hosts = {host.partition(".")[0]}
    if role not in ("", roles.LAUNCHER):
        return found
    world_sizes = {*rank.notes.get("mpi_size", []), *rank.notes.get("mpi4py_size", [])}
    found.numbers, found.size = [rank.number], 0 if "joined_ranks" in metadata else int(facts.get("size", 0))
    if facts.get("launcher", metadata.get("launcher")) == "srun":
        found.hostlist = facts.get("SLURM_STEP_NODELIST", "")
    found.programs = {facts["program"]} if "program" in facts and not role else set()
    found.unclean = [] if rank.exited else [rank.number]
    found.alone, found.joined = {rank.number} if world_sizes == {"1"} else set(), bool(world_sizes - {"1"})
    found.slurm_jobs, found.slurm_steps = (
        {facts[key]} if key in facts else set() for key in ("SLURM_JOB_ID", "SLURM_STEP_ID")
    )
    if "step" in facts and rank.counts.get("unseen_end"):
        found.cut_short = {host: rank.end_ns}
    return found


def _is_watched_in_part(node: Node, settings: AnalysisSettings) -> bool:
    """Tell whether a node of the allocation had no watcher for some of the command's time."""
    files = [settings.inputs[index].metadata for index in {rank.input_index for rank in node.ranks}]
    names = host_names(node)
    wanted = [
        (one["watched_from_ns"], one.get("end_epoch_ns", 0))
        for one in files
        if "watched_from_ns" in one and not names.isdisjoint(expand_hosts(one.get("allocated_hosts", "")))
    ]
    return spans.seconds(spans.without(wanted, watched_spans(node, settings))) > TAIL_NS / 1e9


def _lacks_only_its_tail(rank: Rank, metadata: JobMetadata) -> bool:
    """Tell whether a rank was recorded up to its last second.

    A container's runtime, a static program or dash runs no exit handler of ours, and Slurm then kills
    the sampler before it has seen the rank end. A script's step is judged later, by its launcher's end.
    """
    if "step" in rank.facts:
        return not rank.counts.get("cut")
    # A script's own status says nothing of how its steps ended.
    ended_well = roles.is_script(rank) or roles.is_bystander(rank) or metadata.get("exit_code") == 0
    ended_well &= not metadata.get("interrupted")
    is_near = metadata.get("end_epoch_ns", 0) - rank.end_ns < TAIL_NS
    return ended_well and not rank.counts.get("cut") and (is_near or not rank.counts.get("unseen_end"))
