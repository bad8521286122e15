"""Writing job files: from a spool, without ever losing what it holds, or from another tool's trace."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hpcenergy.analysis.comparison.jobs import entry_of
from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.analysis.summary.efficiency import with_efficiency
from hpcenergy.analysis.summary.replays import read_replays
from hpcenergy.api.open import analysis_digest
from hpcenergy.api.pool import Pool, Progress, analyse_nodes, batches_of, of_children
from hpcenergy.errors import Error
from hpcenergy.model import secrets
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Node, RegionTree
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.stored import StoredNode
from hpcenergy.store.combine import InMemory, Recording
from hpcenergy.store.job_file.reader import JobFile
from hpcenergy.store.job_file.writer import JobWriter, writing
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.store.spool.reader import SpoolReader
from hpcenergy.system import output_files
from hpcenergy.wrapper import ranks

if TYPE_CHECKING:
    from hpcenergy.store.importers.assemble import ForeignTrace


class Written(NamedTuple):
    summary: Summary
    #: The job file's name, which is another than was asked for if a file of the user's has that.
    path: str
    #: The new name of an earlier job file that was in the way.
    moved_aside: str | None


class Merged(NamedTuple):
    written: Written
    #: False if samplers are still recording. Then the spool stays, as it does if any file is damaged.
    is_finished: bool
    #: False if they are silent, but may be suspended. The spool stays then too.
    end_is_proved: bool
    damaged_files: list[str]


def write_job(
    path: str, metadata: JobMetadata, regions: RegionTree, nodes: Iterable[Node | StoredNode]
) -> Written:
    """Write nodes that are in memory as a job file with its summary. The file appears whole or not at all."""
    recording = InMemory(path, secrets.mask_job(metadata), regions, nodes)
    with output_files.draft_of(path) as draft:
        with writing(draft) as writer:
            summary, _ = _write(writer, recording, Pool())
        return Written(summary, *output_files.put_job_in_place(draft, path))


def _write(
    writer: JobWriter, recording: Recording, pool: Pool, progress: Progress = iter
) -> tuple[Summary, list[str]]:
    """Write a recording with its summary. Return that, and the files that could be read only in part."""
    replays = read_replays(recording.stored_nodes(), [recording.metadata])
    summarizer = Summarizer([recording.metadata], recording.regions, replays=replays)
    damaged_files = analyse_nodes(recording, summarizer, pool, writer, progress)
    writer.keep_lines(lines := recording.source_lines(summarizer.totals.stacks.wanted_lines()))
    summary = summarizer.result(lines)
    writer.finish(
        recording.metadata,
        recording.regions,
        summary,
        entry_of(summary, recording.metadata),
        analysis_digest(),
    )
    return with_efficiency(summary, None, None, None), damaged_files


def merge_spool(
    spool: SpoolFolder, path: str, keep: bool, progress: Progress = iter, pool: Pool | None = None
) -> Merged:
    """Write a spool's job file, and then remove the spool if all of it is safely in that file.

    With no ``pool``, a large spool gets one of this process's children.
    """
    is_finished = spool.wait_for_samplers()
    end_is_proved = is_finished and spool.end_is_proved()
    replaces = is_finished and _take_in_earlier_ranks(spool, path)
    sizes_read, reader = spool.sizes(), SpoolReader(spool)
    if not reader.hosts:
        raise Error(
            f"the spool {spool.path} holds no recording", "no rank started, or no node could write to it"
        )
    with (
        contextlib.nullcontext(pool) if pool else of_children(len(batches_of(reader))) as pool,
        _marked_draft(spool, path) as draft,
    ):
        with writing(draft) as writer:
            summary, damaged_files = _write(writer, reader, pool, progress)
            if is_finished and 0 < len(spool.joined_ranks()) < reader.metadata.get("launch_size", 0):
                writer.keep_spool(reader.metadata["launch"], spool.rank_files())
        if replaces:
            os.unlink(path)
        written = Written(summary, *output_files.put_job_in_place(draft, path))
    is_finished = is_finished and spool.sizes() == sizes_read
    if is_finished and end_is_proved:
        _clear_drafts(spool, path)
        if not (keep or damaged_files):
            spool.remove(list(sizes_read))
    return Merged(written, is_finished, end_is_proved, damaged_files)


def _take_in_earlier_ranks(spool: SpoolFolder, path: str) -> bool:
    """Copy into the spool any ranks of its launch that were merged before, and tell if there were some."""
    launch = spool.job().get("launch")
    if not (launch and launch.encode() in output_files.job_file_header(path)):
        return False
    files = JobFile(path).kept_spool()
    if any(os.path.exists(os.path.join(spool.path, name)) for name in files):
        return False  # The same rank has run another command.
    for name, data in files.items():
        with output_files.draft_of(os.path.join(spool.path, name)) as draft:
            Path(draft).write_bytes(data)
            os.rename(draft, os.path.join(spool.path, name))
    ranks.note_ranks(spool)
    return True


def _draft_mark(spool: SpoolFolder) -> str:
    return "hpcenergy-" + hashlib.sha256(os.fsencode(os.path.realpath(spool.path))).hexdigest()[:12]


@contextlib.contextmanager
def _marked_draft(spool: SpoolFolder, path: str) -> Iterator[str]:
    """Name a draft after its spool, so that what a kill leaves can be told from another job's draft."""
    marked = os.path.join(os.path.dirname(path), _draft_mark(spool))
    draft = marked
    try:
        with output_files.draft_of(marked) as draft:
            yield draft
    except Error as error:  # The user knows only the output's name.
        cause, advice = (text.replace(draft, path).replace(marked, path) for text in error.args)
        raise Error(cause, advice) from None


def _clear_drafts(spool: SpoolFolder, path: str) -> None:
    for folder in {os.path.dirname(output) for output in (path, spool.job().get("output", path))}:
        for draft in glob.glob(os.path.join(glob.escape(folder), f".*{_draft_mark(spool)}.*.tmp")):
            with contextlib.suppress(OSError):
                os.unlink(draft)


def import_trace(
    trace: ForeignTrace, path: str, response: tuple[float, float] | None, given: JobMetadata
) -> Written:
    """Write one run as a job file. ``response`` is its GPU sensor's delay and time constant in ms."""
    from hpcenergy.store.importers.assemble import assemble

    metadata, regions, nodes = assemble(
        trace, {"delay_ms": response[0], "tau_ms": response[1]} if response else None
    )
    folder = os.path.dirname(path) or "."
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}", "give -o another") from None
    output_files.check_writable(path)
    return write_job(path, {**metadata, **given}, regions, nodes)
