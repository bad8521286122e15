"""The processes that a node's GPUs listed, as all of its samplers saw them."""

from __future__ import annotations

from bisect import bisect
from typing import NamedTuple

from hpcenergy.model import roles
from hpcenergy.model.codec import Stored
from hpcenergy.model.recording import Rank

#: Each GPU's list is read at a moment of its own, once a second at most.
_MARGIN_NS = 250_000_000


class Sighting(NamedTuple):
    sensor: str
    pid: int
    #: The name of its rank's file, or None. A process of no rank may still be the job's.
    rank: str | None
    is_jobs: bool
    begin_ns: int
    end_ns: int


def sightings(files: list[list[Stored]], ranks: dict[str, Rank], offset_ns: int) -> list[Sighting]:
    """Gather the records of each file. A step's sampler knows best whose a process is."""
    found: list[Sighting] = []
    moments = sorted(
        record.get("time_ns", 0)
        for records in files
        for record in records
        if record["type"] in ("gpu_process", "gpu_process_gone")
    )

    def round_of(record: Stored) -> tuple[int, int]:
        """Return when the lists that were read together with this one began and ended."""
        time_ns = record.get("time_ns", 0)
        first, after = (bisect(moments, time_ns + way * _MARGIN_NS) for way in (-1, 1))
        return moments[first] + offset_ns, moments[after - 1] + offset_ns + 1

    last_end_ns = max((rank.end_ns for rank in ranks.values()), default=0)
    for records in files:
        places: dict[tuple[str, int], int] = {}
        for record in records:
            if record["type"] == "gpu_process":
                names = [record.get("rank_file"), record["rank"]]
                places[record["sensor"], record.get("pid", 0)] = len(found)
                found.append(
                    Sighting(
                        record["sensor"],
                        record.get("pid", 0),
                        next((name for name in names if name in ranks), None),
                        record.get("is_jobs", False),
                        round_of(record)[0],
                        last_end_ns,
                    )
                )
            elif record["type"] == "gpu_process_gone":
                place = places[record["sensor"], record["pid"]]
                found[place] = found[place]._replace(end_ns=round_of(record)[1])

    def is_known(one: Sighting) -> bool:
        return one.rank is not None and not roles.is_bystander(ranks[one.rank])

    known = {one.pid for one in found if one.pid and is_known(one)}
    # What a launcher has started, and no step's sampler saw, is at least the job's.
    unknown = (one for one in found if not is_known(one) and one.pid not in known)
    return [
        *filter(is_known, found),
        *(one._replace(rank=None, is_jobs=one.is_jobs or one.rank is not None) for one in unknown),
    ]
