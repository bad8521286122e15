"""What is known of a rank besides its rows: its facts, notes and counts.

Spools and job files hold facts and notes as text. ``read_facts`` and ``read_notes`` convert them once,
and drop a number that is none. A key that is not declared here stays text, and is written back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Final, Literal, TypedDict, cast

from hpcenergy.model import secrets


class RankFacts(TypedDict, total=False):
    """What the shim saw when it started a rank. For the device variables, see ``values_of_variable``."""

    program: str
    #: How many ranks its launch has.
    size: int
    #: One of the words of ``model.roles``. A plain rank has none.
    role: str
    #: The container runtime that starts the program.
    container: str
    #: The ID of the step that it belongs to, if a script started that step.
    step: str
    #: The kind of launcher, such as "srun", of that step.
    launcher: str
    #: How many launches under ``exec`` had used the spool before, if any had.
    later_launch: int
    #: Present for a script that has started steps, and for its workers.
    has_steps: Literal[True]
    #: How many of its workers ran at once.
    workers: int
    #: Of a worker: its number on the node, and how many workers ran there at once.
    LOCAL_RANK: int
    local_workers: int

    #: Of a launcher: the ID of the step that it starts, its line, and the program in that line.
    starts: str
    command: str
    runs: str
    #: Why the line could not be wrapped, and what to do about it. They are stored as one.
    trouble: str
    trouble_advice: str
    #: Present if such a line starts ranks only on the launcher's node.
    stays_here: Literal[True]

    SLURM_JOB_ID: str
    SLURM_STEP_ID: str
    SLURM_STEP_NODELIST: str
    SLURMD_NODENAME: str
    SLURM_JOB_CPUS_PER_NODE: str
    SLURM_CPUS_ON_NODE: int


class RankNotes(TypedDict, total=False):
    """What a rank's processes reported while they ran. Each key has its distinct values, in order."""

    #: The name of the tracer that ran (a key of ``TRACERS``), or a word for why none did.
    gpu_trace: list[str]
    #: Why some of the traced time is lost: "killed" or "conditional_graph".
    gpu_lost: list[str]
    cupti_path: list[str]
    cupti_version: list[int]
    #: Why replaying was given up.
    replay: list[str]
    #: The container runtimes that the program started.
    container: list[str]
    #: Those of its processes that a GPU listed, if its stacks were sampled.
    gpu_pids: list[int]
    #: As in "cuda:0".
    kokkos_device: list[str]
    #: Its place in MPI_COMM_WORLD, as --mpi or mpi4py saw it.
    mpi_rank: list[int]
    mpi_size: list[int]
    mpi4py_rank: list[int]
    mpi4py_size: list[int]
    #: Under --mpi: when it asked for a communicator's size, as programs do straight after MPI_Init; or
    #: else when it first made a blocking call; and when it called MPI_Finalize.
    mpi_begin_ns: list[int]
    mpi_first_call_ns: list[int]
    mpi_end_ns: list[int]
    #: From the roofline's worker: what it left out, and one GPU's peak in flop/s.
    roofline_skipped: list[str]
    roofline_peak_gpu_fp64: list[float]
    roofline_peak_gpu_fp32: list[float]


class RankCounts(TypedDict, total=False):
    """What a rank counted. A count of zero is left out, and a flag is 1."""

    #: Kokkos kernels, and the waits for the GPU that recording added.
    kernels: int
    fences: int
    fence_ns: int
    #: Calls that ended no open region, nested too deep, had a label too many, or had a thread too many.
    stray_ends: int
    too_deep: int
    unnamed: int
    laneless: int
    #: Flags: /dev/shm was full; --max-events was reached; no sampler saw it end; a spool file was cut off.
    no_space: int
    over_budget: int
    unseen_end: int
    cut: int


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) >= 20:
        raise ValueError(text)
    return int(text)


MPI_TIMES: Final = ("mpi_begin_ns", "mpi_first_call_ns", "mpi_end_ns")
_CONVERTERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("size", "later_launch", "workers", "local_workers"), _count),
    **dict.fromkeys(("LOCAL_RANK", "SLURM_CPUS_ON_NODE", "cupti_version", "gpu_pids", *MPI_TIMES), _count),
    **dict.fromkeys(("mpi_rank", "mpi_size", "mpi4py_rank", "mpi4py_size"), _count),
    **dict.fromkeys(("roofline_peak_gpu_fp64", "roofline_peak_gpu_fp32"), float),
    **dict.fromkeys(("has_steps", "stays_here"), lambda _: True),
}


def _converted(key: str, texts: list[str]) -> list[Any]:
    values = []
    for text in texts:
        with contextlib.suppress(ValueError):
            values.append(_CONVERTERS.get(key, str)(text))
    return values


def read_facts(stored: dict[str, str]) -> RankFacts:
    """Convert stored facts, and mask the secrets in them."""
    masked = secrets.mask_facts(stored)
    facts = {key: value for key, text in masked.items() for value in _converted(key, [text])}
    if "; " in facts.get("trouble", ""):
        facts["trouble"], facts["trouble_advice"] = facts["trouble"].split("; ", 1)
    return cast(RankFacts, facts)


def read_notes(stored: Mapping[str, list[str]]) -> RankNotes:
    return cast(RankNotes, {key: _converted(key, texts) for key, texts in stored.items()})


def stored_facts(facts: RankFacts) -> dict[str, str]:
    stored = {key: "1" if value is True else str(value) for key, value in facts.items()}
    if "trouble_advice" in stored:
        stored["trouble"] += "; " + stored.pop("trouble_advice")
    return stored


def stored_notes(notes: RankNotes) -> dict[str, list[str]]:
    return {key: list(map(str, values)) for key, values in cast("dict[str, list[object]]", notes).items()}


def values_of_variable(facts: RankFacts, notes: RankNotes, name: str) -> list[str]:
    """Return the values that a device variable, such as CUDA_VISIBLE_DEVICES, had in a rank.

    What the program's own processes saw outranks what the shim saw before a binding script.
    """
    return cast("list[str]", notes.get(name) or ([facts.get(name)] if name in facts else []))
