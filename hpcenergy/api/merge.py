"""Writing job files, and turning a spool into one without ever losing what it holds."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hpcenergy.analysis.node.replays import read_replays
from hpcenergy.analysis.replay.powers import Replays
from hpcenergy.analysis.summary.efficiency import with_efficiency
from hpcenergy.api.digest import analysis_digest
from hpcenergy.api.parallel_summary import summarizing
from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Node, RegionTree
from hpcenergy.model.results.summary import Summary
from hpcenergy.spool.folder import SpoolFolder
from hpcenergy.store.job_file.writer import writing
from hpcenergy.store.spool_reader import SpoolReader
from hpcenergy.system import output_files

#: Compression is slow, and a wide job is holding its nodes while it merges.
_COMPRESS_BELOW_BYTES = 32 << 20
#: A node takes two or three times as long to analyse as to read and write.
_MOST_HELPERS = 3


class Written(NamedTuple):
    summary: Summary
    #: The new name of a file that was in the way.
    moved_aside: str | None


class Merged(NamedTuple):
    written: Written
    #: False if samplers are still recording. Then the spool stays, as it does if any file is damaged.
    is_finished: bool
    damaged_files: list[str]


def write_job(
    path: str,
    metadata: JobMetadata,
    regions: RegionTree,
    nodes: Iterable[Node],
    compress: bool = True,
    helpers: int = 0,
    replays: Replays | None = None,
) -> Written:
    """Write a job file with its summary. The file appears whole or not at all.

    So many ``helpers`` do the analysis in other processes.
    """
    with (
        output_files.draft_of(path) as draft,
        summarizing(metadata, regions, replays or Replays(), helpers) as summarizer,
    ):
        with writing(draft, compress) as writer:
            for node in nodes:
                writer.add(node)
                summarizer.add(node)
                del node  # before the next is read
            summary = summarizer.result()
            writer.finish(metadata, regions, summary, analysis_digest())
        moved = output_files.put_in_place(draft, path)
    return Written(with_efficiency(summary, None, None, None), moved)


def merge_spool(
    spool: SpoolFolder, path: str, keep: bool, progress: Callable[[list[str]], Iterable[str]] = iter
) -> Merged:
    """Write a spool's job file, and then remove the spool if all of it is safely in that file."""
    is_finished = spool.wait_for_samplers()
    reader = SpoolReader(spool)
    if not reader.hosts:
        raise Error(
            f"the spool {spool.path} holds no recording; no rank started, or no node could write to it"
        )
    is_small = reader.size_bytes() < _COMPRESS_BELOW_BYTES
    cpus = len(os.sched_getaffinity(0))
    helpers = 0 if is_small or len(reader.hosts) <= 2 or cpus == 1 else min(cpus, _MOST_HELPERS)
    with _marked_draft(spool, path) as draft:
        replays = read_replays(reader.nodes(), [reader.metadata])
        nodes = map(reader.node, progress(reader.hosts))
        summary = write_job(draft, reader.metadata, reader.regions, nodes, is_small, helpers, replays).summary
        moved_aside = output_files.put_in_place(draft, path)
    if is_finished:
        _clear_drafts(spool, path)
        if not (keep or reader.damaged_files):
            spool.remove()
    return Merged(Written(summary, moved_aside), is_finished, reader.damaged_files)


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
        raise Error(str(error).replace(draft, path).replace(marked, path)) from None


def _clear_drafts(spool: SpoolFolder, path: str) -> None:
    for folder in {os.path.dirname(output) for output in (path, spool.job().get("output", path))}:
        for draft in glob.glob(os.path.join(glob.escape(folder), f".*{_draft_mark(spool)}.*.tmp")):
            with contextlib.suppress(OSError):
                os.unlink(draft)
