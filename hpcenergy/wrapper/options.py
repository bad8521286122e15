"""How to record a job."""

from __future__ import annotations

from dataclasses import dataclass, field

from hpcenergy.model.option_values import Factors

#: In the order of enum fence_mode in launch/common/rank_file.h.
FENCE_MODES = ["auto", "always", "never"]
DEFAULT_MAX_EVENTS = 2_000_000
DEFAULT_OUTPUT = "job.h5"


@dataclass(frozen=True)
class ReplayOptions:
    """How --replay is to go about it."""

    ends_program: bool = False
    after_seconds: float = 0.0
    #: Kernels with any of these in their names are not replayed.
    skips: tuple[str, ...] = ()


@dataclass(frozen=True)
class Options:
    """The recording options, as the command line and the site's settings give them."""

    output: str = DEFAULT_OUTPUT
    spool: str | None = None
    label: str | None = None
    work: float | None = None
    work_unit: str | None = None
    work_from: str | None = None
    work_pattern: str | None = None
    work_sum: bool = False
    #: The pattern of each phase, by its name.
    phases: dict[str, str] = field(default_factory=dict)
    phase_log: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    swept: list[str] = field(default_factory=list)
    factors: Factors = field(default_factory=lambda: Factors())
    gpus: str | None = None
    sensors: str | None = None
    allocation: bool = False
    kernels: bool = False
    all_kernels: bool = False
    cupti: str | None = None
    replay: ReplayOptions | None = None
    spaced: bool = False
    mpi: bool = False
    roctx: bool = False
    sync: bool = False
    fence: str = "auto"
    max_events: int = DEFAULT_MAX_EVENTS
    preload: bool = True
    old_kokkos: bool = False
    merge: bool = True
    quiet: bool = False
    tdp_watts: float | None = None
    tdp_table: dict[str, float] = field(default_factory=dict)
    ram_watts: float | None = None
    sysfs: str = "/sys"

    @property
    def traces_gpus(self) -> bool:
        """Whether kernels are to be timed by CUPTI where that works, and not by fences."""
        return self.kernels and not self.spaced and self.fence != "always"
