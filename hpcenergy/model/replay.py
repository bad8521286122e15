"""What --replay did to a program, as it was recorded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

#: In the order of enum replay_outcome in launch/common/rank_file.h. The names are stored in job files.
OUTCOMES = [
    *("repeated", "disturbed", "refused", "skipped", "no_memory", "not_saved"),
    *("faulted", "hung", "not_restored", "ended"),
]
#: With these the job ends, so the pause lasts for all that is left of it.
FINAL_OUTCOMES = OUTCOMES[OUTCOMES.index("faulted") :]


class Stretch(NamedTuple):
    """A time in which the GPU only repeated one kernel or, if there are no calls, stood idle."""

    begin_ns: int
    end_ns: int
    calls: int
    #: The mean time of a call on the GPU.
    call_ns: int


@dataclass
class Replay:
    """One pause of the program. That of the outcome "ended" is of no kernel."""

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
