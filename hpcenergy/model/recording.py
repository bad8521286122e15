"""A recording in memory: what the store reads and writes, and what the analysis takes.

Times are nanoseconds since the epoch: a node's monotonic clock plus one offset for that node.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcenergy.model.facts import RankCounts, RankFacts, RankNotes
from hpcenergy.model.metadata import MachineFacts
from hpcenergy.model.sensor import Gpu, Problem, Sensor
from hpcenergy.model.stacks import CallTree

#: In the order of enum replay_outcome in launch/common/rank_file.h. The names are stored in job files.
OUTCOMES = [
    *("repeated", "disturbed", "refused", "skipped", "no_memory", "not_saved"),
    *("faulted", "hung", "not_restored", "ended"),
]
#: With these the job ends, so the pause lasts for all that is left of it.
FINAL_OUTCOMES = OUTCOMES[OUTCOMES.index("faulted") :]


#: As in enum stretch_role: a stretch is of a kernel's repeats, of only the copies that went between them, or
#: of repeats that turned their data into constants.
OF_THE_KERNEL, OF_ITS_COPIES, OF_FADED_DATA = range(3)


class Stretch(NamedTuple):
    """A time in which the GPU only repeated one kernel or, if there are no calls, stood idle."""

    begin_ns: int
    end_ns: int
    calls: int
    #: The mean time of a call on the GPU.
    call_ns: int
    role: int = OF_THE_KERNEL


@dataclass
class Replay:
    """A pause of the program, or one kernel's part of it. One with no symbol is of no kernel."""

    #: The GPU's UUID.
    gpu: str
    #: The kernel's name as CUPTI gave it, and its Kokkos label if it has one.
    symbol: str
    label: str
    blocks: int
    #: How long such a call takes in the program.
    call_ns: int
    begin_ns: int
    end_ns: int
    outcome: str
    stretches: list[Stretch] = field(default_factory=list)


Floats = NDArray[np.float64]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Rows = NDArray[np.void]


class Edge(IntEnum):
    BEGIN = 0
    END = 1
    FORCED_END = 2  # the thread or process ended with the region open
    PAUSE = 3  # from here the lane's time is in the totals
    RESUME = 4


class Fencing(IntEnum):
    HOST_TIME = 0  # no fence was asked for
    SKIPPED = 1
    FENCED = 2
    AT_REST = 3  # the process could have no work on a GPU


#: A lane is a stack of open regions: a thread, or a section.
EVENT = np.dtype([("time_ns", "<i8"), ("region", "<u4"), ("lane", "<u2"), ("edge", "u1"), ("fencing", "u1")])

#: When a GPU had done all the work that was launched before the event at ``time_ns``. ``gpu`` is the first
#: four bytes of its UUID.
GPU_EDGE = np.dtype([("time_ns", "<i8"), ("gpu_ns", "<i8"), ("gpu", "<u4"), ("lane", "<u2")])

#: What a region gained in paused lanes during the bin that ends at time_ns. The bin begins at
#: the previous distinct time, and a row for the root only marks a time.
TOTAL_COUNTS = ["calls", "own_ns", "unfenced_calls", "fenced_calls"]
TOTAL = np.dtype([("time_ns", "<i8"), ("region", "<u4"), *((name, "<i8") for name in TOTAL_COUNTS)])

#: The flops, bytes and work that a region declared as its own.
DECLARED = np.dtype([("region", "<u4"), ("flops", "<f8"), ("bytes", "<f8"), ("work", "<f8")])

#: One kernel or copy on a GPU. ``region`` launched it, and ``name`` is the region that only holds its name.
#: ``launch`` is the driver's count of launches, or 0. ``track`` is a position in ``Rank.gpu_traces``.
#: ``starts_call`` marks the first work of each call of a Kokkos kernel. ``blocks`` is a kernel's grid, or 0.
GPU_CALL = np.dtype(
    [
        *(("time_ns", "<i8"), ("end_ns", "<i8"), ("region", "<u4"), ("name", "<u4"), ("launch", "<u4")),
        *(("track", "<u2"), ("stream", "<u2"), ("starts_call", "u1"), ("blocks", "<u4")),
    ]
)

#: One look at a thread, which stands for the time from ``begin_ns`` to ``end_ns``. ``stack`` is in the node's
#: ``call_tree``, and ``state`` is a ``ThreadState``.
STACK_SAMPLE = np.dtype(
    [
        *(("time_ns", "<i8"), ("begin_ns", "<i8"), ("end_ns", "<i8")),
        *(("stack", "<u4"), ("pid", "<u4"), ("thread", "<u4"), ("state", "u1")),
    ]
)


class Track(NamedTuple):
    """A kind of row that each rank has. The store reads, joins and writes whatever is in ``TRACKS``."""

    #: Of its field in ``Rank``, and of its dataset in a job file.
    name: str
    #: It has a ``time_ns``. A row goes to the worker that has its ``pid``, or that held its ``lane``.
    dtype: np.dtype[np.void]
    #: The name of the spool's ``Frame``, whose columns have the same names, but ``path`` for ``region``.
    frame: str
    #: The columns of ``table`` that hold a rank's first row and its count of rows.
    index_columns: tuple[str, str]
    table: str = "ranks"
    region_columns: tuple[str, ...] = ("region",)
    time_columns: tuple[str, ...] = ("time_ns",)

    def empty(self) -> Rows:
        return np.empty(0, self.dtype)


TRACKS = (
    EVENTS := Track("events", EVENT, "EVENTS", ("first_event", "event_count")),
    TOTALS := Track("totals", TOTAL, "TOTALS", ("first_total", "total_count")),
    GPU_CALLS := Track(
        "gpu_calls",
        GPU_CALL,
        "GPU",
        ("first_call", "call_count"),
        table="gpu_traces",
        region_columns=("region", "name"),
        time_columns=("time_ns", "end_ns"),
    ),
    GPU_EDGES := Track(
        "gpu_edges",
        GPU_EDGE,
        "EDGES",
        ("first_edge", "edge_count"),
        region_columns=(),
        time_columns=("time_ns", "gpu_ns"),
    ),
    STACK_SAMPLES := Track(
        "stack_samples",
        STACK_SAMPLE,
        "STACKS",
        ("first_stack_sample", "stack_sample_count"),
        region_columns=(),
        time_columns=("time_ns", "begin_ns", "end_ns"),
    ),
)


class Tracer(NamedTuple):
    """A library that reports when each kernel ran on a GPU."""

    #: As users know it.
    title: str
    #: The ``Gpu.runtime`` that it traces.
    runtime: str
    can_replay: bool


#: By the name that a rank notes under "gpu_trace", and that a summary's ``kernel_timing`` gives.
TRACERS = {"cupti": Tracer("CUPTI", "cuda", can_replay=True)}


def are_tracers(statuses: Collection[str]) -> bool:
    """Tell whether notes of "gpu_trace" say that tracing ran, and none says that it failed."""
    return bool(statuses) and TRACERS.keys() >= set(statuses)


#: The kinds of the regions that name GPU calls. They are children of the root, and no rank enters them.
GPU_KERNEL_KIND, GPU_COPY_KIND = "gpu_kernel", "gpu_copy"
COPY_KINDS = GPU_COPY_KIND, "deep_copy"
#: The kinds of region that stand for one Kokkos kernel or copy.
KOKKOS_WORK_KINDS = ("parallel_for", "parallel_reduce", "parallel_scan", "deep_copy")

ROOT = 0
CATCH_ALL = "(other regions)"
#: The kind of region that a blocking MPI call is.
MPI_KIND = "mpi"
#: The kind of a summary's region that is a span of the whole job's time. No rank enters it.
PHASE_KIND = "phase"
MAX_REGIONS = 100_000

#: In SensorRecord.users: a process that is not one of the job's, and one that is the job's but no rank's.
FOREIGN_PROCESS, JOB_PROCESS = -1, -2
#: There too, if all the foreign ones exist as the job sees processes. So the list would show the job's own.
KNOWN_STRANGER = -3


class Trace(NamedTuple):
    """Readings in time order. NaN is a read that failed; infinity, where a counter started anew."""

    time_ns: Ints
    values: Floats


class RegionTree:
    """Every call path of a job. A parent's number is below its children's."""

    def __init__(self) -> None:
        self.parents = [ROOT]
        self.names = [""]
        self.kinds = ["job"]
        self._numbers: dict[tuple[int, str, str], int] = {}

    def __len__(self) -> int:
        return len(self.parents)

    def add(self, parent: int, name: str, kind: str) -> int:
        """Return a region's number, adding it if it is new. Past the limit, new names share one region."""
        if len(self) >= MAX_REGIONS and (parent, name, kind) not in self._numbers:
            name = CATCH_ALL
        number = self._numbers.setdefault((parent, name, kind), len(self))
        if number == len(self):
            self.parents.append(parent)
            self.names.append(name)
            self.kinds.append(kind)
        return number

    def adopt(self, other: RegionTree) -> Ints:
        """Add another tree's regions. Returns their numbers here."""
        numbers = [ROOT]
        for parent, name, kind in list(zip(other.parents, other.names, other.kinds, strict=True))[1:]:
            numbers.append(self.add(numbers[parent], name, kind))
        return np.array(numbers, np.uint32)

    def common_ancestor(self, first: int, second: int) -> int:
        """Return the innermost region that holds both."""
        while first != second:
            first, second = min(first, second), self.parents[max(first, second)]
        return first

    def path(self, region: int) -> list[str]:
        names = []
        while region != ROOT:
            names.append(self.names[region])
            region = self.parents[region]
        return names[::-1]


@dataclass
class SensorRecord:
    sensor: Sensor
    traces: dict[str, Trace] = field(default_factory=dict)
    #: Who was seen in the GPU's process list: positions in Node.ranks, FOREIGN_PROCESS or JOB_PROCESS.
    users: list[int] = field(default_factory=list)
    #: Which files recorded it, when several are combined.
    inputs: frozenset[int] = frozenset({0})


@dataclass
class GpuTrace:
    """What is known of one process's work on one GPU. Spans are pairs of begin and end."""

    #: The GPU's UUID.
    gpu: str
    #: From when the process started CUDA to its end.
    life: tuple[int, int]
    #: All work that it launched in these spans was traced.
    windows: list[tuple[int, int]]
    #: Spans in which tracing failed, so that work is missing.
    lost: list[tuple[int, int]]


@dataclass
class Rank:
    number: int  # -1 if no launcher said
    begin_ns: int
    end_ns: int
    #: Whether it ran its exit handlers, which a killed or static program does not.
    exited: bool = True
    work: float = 0.0
    facts: RankFacts = field(default_factory=lambda: RankFacts())
    notes: RankNotes = field(default_factory=lambda: RankNotes())
    #: The GPUs that it could see before its device variables apply, or None if unknown.
    gpus: list[Gpu] | None = None
    counts: RankCounts = field(default_factory=lambda: RankCounts())
    #: In time order within each lane.
    events: Rows = field(default_factory=EVENTS.empty)
    totals: Rows = field(default_factory=TOTALS.empty)
    declared: Rows = field(default_factory=lambda: np.empty(0, DECLARED))
    #: In order of their start.
    gpu_calls: Rows = field(default_factory=GPU_CALLS.empty)
    gpu_traces: list[GpuTrace] = field(default_factory=list)
    gpu_edges: Rows = field(default_factory=GPU_EDGES.empty)
    stack_samples: Rows = field(default_factory=STACK_SAMPLES.empty)
    #: In time order.
    replays: list[Replay] = field(default_factory=list)
    #: Which file it came from, when several are combined.
    input_index: int = 0


@dataclass
class Node:
    host: str
    sensors: list[SensorRecord] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    machine: MachineFacts = field(default_factory=lambda: MachineFacts())
    problems: list[Problem] = field(default_factory=list)
    #: Whether each of its samplers ended its own file.
    complete: bool = True
    clock_offset_ns: int = 0
    #: None if no stack was sampled.
    call_tree: CallTree | None = None
