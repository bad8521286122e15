"""Whether the job's recording is whole, and what is missing from it."""

from __future__ import annotations

from collections.abc import Sequence

from hpcenergy.analysis.node.completeness import Completeness, InputRanks
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model.hostlist import expand_hosts
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import CATCH_ALL

_LIMITS = {
    "stray_ends": ("unbalanced", "{} ended no open region and had no effect"),
    "too_deep": ("limit", "{} nested more than 128 deep count as part of their parents"),
    "unnamed": ("limit", f"{{}} past the limit on distinct labels count as {CATCH_ALL}"),
    "laneless": ("limit", "{} came from beyond 1,024 threads and sections, and were dropped"),
}


def work_by_input(reported: Completeness, metadata: Sequence[JobMetadata]) -> list[float]:
    """Return each file's work: what was given when recording, or else what its ranks declared."""
    return [one.get("work") or reported.inputs.get(n, InputRanks()).work for n, one in enumerate(metadata)]


def check_complete(reported: Completeness, metadata: Sequence[JobMetadata], warnings: Warnings) -> bool:
    """Warn of lost ranks, bad endings and limits that were reached. Return whether the job is complete."""
    endings = [
        _check_input(reported.inputs.get(n, InputRanks()), one, warnings) for n, one in enumerate(metadata)
    ]
    for key, (code, message) in _LIMITS.items():
        if reported.counts[key]:
            warnings.add(code, message.format(plural(reported.counts[key], "call")))
    if len(set(map(bool, work_by_input(reported, metadata)))) > 1:
        warnings.add("partial_work", "Only some of the files give an amount of work")
    return reported.is_whole and all(endings)


def _check_input(ranks: InputRanks, metadata: JobMetadata, warnings: Warnings) -> bool:
    if missing := sorted(set(range(ranks.size)) - set(ranks.numbers)):
        warnings.add(
            "missing_ranks", f"Nothing was recorded of {plural(len(missing), 'rank')}: {some_of(missing)}"
        )
        for host in expand_hosts(ranks.hostlist):
            if host not in ranks.hosts:
                warnings.add("lost_node", "A node left nothing, and is missing from the total", host)
    if error := metadata.get("spool_error"):
        message = f"The spool could not be written ({error}), so the job's last part may be missing"
        warnings.add("spool_error", message, advice="Give --spool a folder with room.")
    if ending := _bad_ending(ranks, metadata):
        warnings.add("incomplete", ending)
    return not (missing or ending)


def _bad_ending(ranks: InputRanks, metadata: JobMetadata) -> str | None:
    code, launcher = metadata.get("exit_code"), metadata.get("launcher")
    if metadata.get("interrupted"):
        return "The job was interrupted by a signal"
    if code is None and launcher not in ("exec", "import"):
        return (
            "The job's end was not recorded: it is still running, hpcenergy was killed, or the disk was full"
        )
    if code is not None and code > 128 and (ranks.unclean or launcher != "none"):
        return f"The job ended with status {code}, which is how a signal shows"
    # mpirun kills the other ranks when one fails, and Hydra reports a signal as a plain status.
    if ranks.unclean and (code is None or (code and launcher == "mpirun")):
        return f"Ranks ended without running their exit handlers: {some_of(ranks.unclean)}"
    return None
