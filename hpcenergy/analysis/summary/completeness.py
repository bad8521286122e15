"""Whether the job's recording is whole, and what is missing from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from hpcenergy.analysis.node.completeness import TAIL_NS, Completeness, LaunchRanks
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model import roles
from hpcenergy.model.hostlist import expand_hosts, host_order
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import CATCH_ALL
from hpcenergy.model.results.summary import Scope

_LIMITS = {
    "stray_ends": ("unbalanced", "{} ended no open region and had no effect"),
    "too_deep": ("limit", "{} nested more than 128 deep count as part of their parents"),
    "unnamed": ("limit", f"{{}} past the limit on distinct labels count as {CATCH_ALL}"),
    "laneless": ("limit", "{} came from beyond 1,024 threads and sections, and were dropped"),
}


def work_by_input(reported: Completeness, metadata: Sequence[JobMetadata]) -> list[float]:
    """Return each file's work: what was given when recording, or else what its ranks declared."""
    declared = [0.0] * len(metadata)
    for (index, _), launch in reported.launches.items():
        declared[index] += launch.work
    return [one.get("work") or work for one, work in zip(metadata, declared, strict=True)]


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
    if len(set(map(bool, work_by_input(reported, metadata)))) > 1:
        warnings.add("partial_work", "Only some of the files give an amount of work")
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
    line = repr(step.command[:60])
    if step.trouble:
        cause = step.trouble.partition(";")[0]
        result = "are recorded as one" if step.stays_here else "on other nodes are missing"
        advice = f"To record them: {step.trouble.partition(';')[2].strip()}." if ";" in step.trouble else ""
        warnings.add("unrecorded_step", f"The ranks of {line} {result}: {cause}", advice=advice)
        return step.stays_here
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
