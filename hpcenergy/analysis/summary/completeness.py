"""Who took part in a job, and whether its recording is whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from hpcenergy.analysis.intervals import union_of
from hpcenergy.analysis.node.lives import held_spans, host_names, watched_spans
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import all_of, plural, some_of
from hpcenergy.errors import Error
from hpcenergy.model import matches, roles
from hpcenergy.model.facts import RankFacts
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import CATCH_ALL, Node, Rank
from hpcenergy.model.results.figure import Message
from hpcenergy.model.results.summary import Scope
from hpcenergy.model.roles import Launch
from hpcenergy.model.slurm import expand_hosts, host_order

#: One tick of the sampler, and the time that a launcher takes to end.
TAIL_NS = 2_000_000_000
#: A launcher that ends this close to its script's end was cut off there by the sampler.
_SAME_NS = 1_000_000
#: The code of the warning that says why the work cannot be told.
NO_EFFICIENCY = "no_efficiency"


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

    #: The rest is for a script's step: what its launcher recorded, and when that ran.
    launcher: RankFacts = field(default_factory=lambda: RankFacts())
    launcher_span: tuple[int, int] = (0, 0)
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
        if other.launcher:
            self.launcher, self.launcher_span = other.launcher, other.launcher_span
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
    #: The runtimes, such as "cuda", of the GPUs that any rank could see.
    gpu_runtimes: set[str] = field(default_factory=set)
    #: What any rank noted of why it gave up replaying kernels.
    replay_notes: set[str] = field(default_factory=set)
    has_events: bool = False
    containers: set[str] = field(default_factory=set)
    #: For each region, the flops, bytes and work of each rank that declared some.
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
        self.gpu_runtimes |= other.gpu_runtimes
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
        found.counts.update(cast("dict[str, int]", rank.counts))
        found.noted.update(rank.notes)
        found.gpu_notes.update(rank.notes.get("gpu_trace", []))
        found.gpu_runtimes.update(gpu.runtime for gpu in rank.gpus or [])
        found.replay_notes.update(rank.notes.get("replay", []))
        found.has_events |= bool(len(rank.events) or rank.work or rank.gpu_traces)
        found.containers.update(rank.notes.get("container") or filter(None, [rank.facts.get("container")]))
        for region, *counts in rank.declared.tolist():
            found.declared.setdefault(region, []).append(counts)
    if found.counts["no_space"]:
        found.is_whole = False
        warnings.add("no_space", "Regions are missing, as /dev/shm had no room for them", node.host)
    return found


def _one_rank(rank: Rank, host: str, metadata: JobMetadata) -> LaunchRanks:
    facts, role = rank.facts, roles.role(rank)
    found = LaunchRanks(work=rank.work, more=facts.get("workers", 1) - 1 + (role == roles.SPAWNED))
    if role == roles.LAUNCHER:
        found.launcher, found.launcher_span = facts, (rank.begin_ns, rank.end_ns)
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
    found.numbers, found.size = [rank.number], 0 if "joined_ranks" in metadata else facts.get("size", 0)
    if facts.get("launcher", metadata.get("launcher")) == "srun":
        found.hostlist = facts.get("SLURM_STEP_NODELIST", "")
    found.programs = {facts["program"]} if "program" in facts and not role else set()
    found.unclean = [] if rank.exited else [rank.number]
    found.alone, found.joined = {rank.number} if world_sizes == {1} else set(), bool(world_sizes - {1})
    found.slurm_jobs = {facts["SLURM_JOB_ID"]} if "SLURM_JOB_ID" in facts else set()
    found.slurm_steps = {facts["SLURM_STEP_ID"]} if "SLURM_STEP_ID" in facts else set()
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
    return union_of(wanted).without(watched_spans(node, settings)).seconds > TAIL_NS / 1e9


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


_LIMITS = {
    "stray_ends": ("unbalanced", "{} ended no open region and had no effect"),
    "too_deep": ("limit", "{} nested more than 128 deep count as part of their parents"),
    "unnamed": ("limit", f"{{}} past the limit on distinct labels count as {CATCH_ALL}"),
    "laneless": ("limit", "{} came from beyond 1,024 threads and sections, and were dropped"),
}


def _work_of_input(launches: dict[Launch, LaunchRanks], metadata: JobMetadata) -> float:
    """Return a file's work: what was given or printed when recording, or else what its ranks added."""
    if tallies := metadata.get("work_matches"):
        sizes = [one.ranks for one in launches.values() if one.ranks]
        return matches.work_in(tallies, metadata.get("work_sum"), sizes)
    if metadata.get("work") and not metadata.get("work_pattern") and any(map(roles.is_later, launches)):
        raise Error("the spool has several launches, and --work may be that of one", "give their sum now")
    return metadata.get("work") or sum(one.work for one in launches.values())


def job_work(reported: Completeness, settings: AnalysisSettings, warnings: Warnings) -> float | None:
    """Return the sum of the files' work. Where that cannot be told, say why."""
    metadata = [one.metadata for one in settings.inputs]
    # The work that was given is the whole job's. Only what ranks add grows as they go.
    if settings.is_running and any(one.get("work") for one in metadata):
        return None
    launches: list[dict[Launch, LaunchRanks]] = [{} for _ in metadata]
    for launch, ranks in reported.launches.items():
        launches[launch[0]][launch] = ranks
    try:
        works = list(map(_work_of_input, launches, metadata))
        units = sorted({one.get("work_unit") or "CI" for one in metadata})
        if any(works) and not all(works):
            raise Error("only some of the files give their work", "give that of all with --work")
        if any(works) and units[1:]:
            raise Error(f"the files count work in {all_of(units)}", "give --work and --work-unit for all")
    except Error as error:
        warnings.add(NO_EFFICIENCY, no_efficiency(error)["message"].removesuffix("."))
        return None
    return sum(works) or None


def no_efficiency(error: Error) -> Message:
    advice = error.advice[:1].upper() + error.advice[1:]
    return Message(code=NO_EFFICIENCY, message=f"There is no efficiency, since {error.cause}. {advice}.")


def check_complete(reported: Completeness, metadata: Sequence[JobMetadata], warnings: Warnings) -> bool:
    """Warn of lost ranks, bad endings and limits that were reached. Return whether the job is complete."""
    endings = [
        _check_input(reported.launches.get((n, ""), LaunchRanks()), one, warnings)
        for n, one in enumerate(metadata)
    ]
    for (index, name), launch in reported.launches.items():
        if roles.is_step((index, name)):
            endings.append(_check_step(launch, warnings))
        elif name:
            endings.append(_check_input(launch, metadata[index], warnings))
    if "submitted" in reported.noted:
        advice = "To record a Slurm job, submit it with hpcenergy sbatch."
        warnings.add(
            "submitted", "The command submitted another job, which is not part of this", advice=advice
        )
    _check_attempts(metadata, warnings)
    for key, (code, message) in _LIMITS.items():
        if reported.counts[key]:
            warnings.add(code, message.format(plural(reported.counts[key], "call")))
    return reported.is_whole and all(endings)


def check_allocation(
    reported: Completeness, metadata: Sequence[JobMetadata], scope: Scope, warnings: Warnings
) -> int | None:
    """Warn of the allocation's nodes that are not counted, and return how many it has, if that is known."""
    lists = {one.get("allocated_hosts", "") for one in metadata}
    allocated = sorted(
        {host.partition(".")[0] for hosts in lists for host in expand_hosts(hosts)}, key=host_order
    )
    missing = [host for host in allocated if host not in reported.hosts]
    # Where the scheduler has other names for the nodes, only their number tells.
    if missing and (len(missing) < len(allocated) or reported.nodes < len(allocated)):
        message = f"{len(missing)} of the allocation's {plural(len(allocated), 'node')}"
        message += f" {'is' if len(missing) == 1 else 'are'} not counted"
        message += f", and may have been busy ({some_of(missing)})"
        if scope == "allocation":
            advice = "Check that they see the spool and hpcenergy."
        elif all("watched_from_ns" in one for one in metadata):
            advice = "No step ran there; summarize --scope allocation counts every node."
        elif any("slurm" in one and one["slurm"]["job_id"] for one in metadata):
            advice = "To count every node, submit with hpcenergy sbatch, or add --allocation."
        else:
            advice = "Only nodes on which a launcher such as mpirun starts ranks are recorded."
        warnings.add("unrecorded_nodes", message, advice=advice)
    return len(allocated) or None


def _check_attempts(metadata: Sequence[JobMetadata], warnings: Warnings) -> None:
    attempts = {
        (one["slurm"]["job_id"], one["slurm"]["restart_count"] or "0") for one in metadata if "slurm" in one
    }
    for job, count in sorted(Counter(job for job, _ in attempts if job).items()):
        if count > 1:
            message = f"Job {job} was requeued, and the energy and work of {count} attempts are summed"
            warnings.add("requeued", message, advice="For one attempt, give only its files.")


def _check_step(step: LaunchRanks, warnings: Warnings) -> bool:
    """Tell whether a step of a script was recorded whole."""
    facts = step.launcher
    line = repr(facts.get("command", "")[:60])
    if "trouble" in facts:
        result = "are recorded as one" if "stays_here" in facts else "on other nodes are missing"
        advice = f"To record them: {facts['trouble_advice']}." if "trouble_advice" in facts else ""
        warnings.add("unrecorded_step", f"The ranks of {line} {result}: {facts['trouble']}", advice=advice)
        return "stays_here" in facts
    if step.is_left_running:
        warnings.add("left_running", f"{line} was still running when its script ended, and counts until then")
        if not step.numbers:
            return True
    if not step.numbers:
        advice = "It failed to start, or its nodes do not see the spool and hpcenergy."
        warnings.add("unrecorded_step", f"Nothing was recorded of {line}", advice=advice)
    lost = [host for host, last_ns in step.cut_short.items() if step.launcher_span[1] - last_ns > TAIL_NS]
    for host in lost:
        warnings.add("lost_node", "A sampler did not finish, so its last readings may be missing", host)
    return _has_all_ranks(step, warnings) and bool(step.numbers) and not lost


def _has_all_ranks(ranks: LaunchRanks, warnings: Warnings, joined: Sequence[int] = ()) -> bool:
    if missing := sorted(set(joined or range(ranks.size)) - set(ranks.numbers)):
        warnings.add(
            "missing_ranks", f"Nothing was recorded of {plural(len(missing), 'rank')}: {some_of(missing)}"
        )
        for host in expand_hosts(ranks.hostlist):
            if host not in ranks.hosts:
                warnings.add("lost_node", "A node recorded nothing, and is missing from the total", host)
    return not missing


def _check_input(ranks: LaunchRanks, metadata: JobMetadata, warnings: Warnings) -> bool:
    joined = metadata.get("joined_ranks", [])
    has_all_ranks = _has_all_ranks(ranks, warnings, joined)
    if 0 < len(joined) < (size := metadata.get("launch_size", 0)):
        message = f"This has {len(joined)} of its launch's {size} ranks: {some_of(joined)}"
        warnings.add("some_ranks", message, advice="The others named another job file, or none.")
    if error := metadata.get("spool_error"):
        message = f"The spool could not be written ({error}), so the job's last part may be missing"
        warnings.add("spool_error", message, advice="Give --spool a folder with room.")
    if ending := _bad_ending(ranks, metadata):
        warnings.add("incomplete", ending)
    return has_all_ranks and not ending


def _bad_ending(ranks: LaunchRanks, metadata: JobMetadata) -> str | None:
    code, launcher = metadata.get("exit_code"), metadata.get("launcher")
    if metadata.get("interrupted"):
        return "The job was interrupted by a signal"
    if code is None and launcher not in ("exec", "import"):
        return (
            "The job's end was not recorded: it is still running, hpcenergy was killed, or the disk was full"
        )
    if metadata.get("ended_itself"):
        return None
    if code is not None and code > 128 and (ranks.unclean or not ranks.numbers or launcher != "none"):
        return f"The job ended with status {code}, which usually means that a signal killed it"
    # mpirun kills the other ranks when one fails, and Hydra reports a signal as a plain status.
    if ranks.unclean and (code is None or (code and launcher not in ("srun", "none"))):
        return f"Ranks ended without running their exit handlers: {some_of(ranks.unclean)}"
    return None
