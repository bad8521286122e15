"""The recording options. Each is declared once, as a field of ``Options``.

Its flag, variable, site setting, line in --help, key in a queued script and in study.json, and word for the
shim all follow from that field. If results need it, name it in ``StoredOptions``. If the C hook needs it, set
``for_shim``, and name it in HOOK_OPTIONS of launch/common/rank_file.h.
"""

# ruff: noqa: RUF012  # Nothing changes an option's list or dict in place.
import math
import os
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypedDict

from hpcenergy.errors import Error
from hpcenergy.model.option_values import Factors, checked_factors, parse_gpus, parse_sensors

DEFAULT_MAX_EVENTS = 2_000_000
DEFAULT_OUTPUT = "job.h5"
#: The default for a task of a Slurm array, since all tasks run in one folder.
TASK_OUTPUT = "job-%A_%a.h5"
#: What the rank file has room for.
_MOST_SKIPS, _SKIP_BYTES = 32, 126


class Option(NamedTuple):
    """What an option is, beside its field's name, type and default."""

    #: Its text in --help. A field that has none is no flag, and is set by the code.
    help: str | None = None
    metavar: str | None = None
    #: The flag, if that is not the field's name. One that starts with "no-" turns its field off.
    flag: str | None = None
    short: str | None = None
    #: The words that it takes. The shim gets a word's place among them.
    choices: tuple[str, ...] = ()
    #: The least and the greatest number that it takes.
    bounds: tuple[int | None, int | None] = (None, None)
    #: For an option that is repeated with NAME=VALUE: an example of that.
    pair: str | None = None
    #: The type that the flag takes, if that is not the field's, and what makes the field's value of it.
    takes: object = None
    read: Callable[[Any], object] | None = None
    #: Whether no variable and no settings file may give it.
    command_line_only: bool = False
    #: Whether two runs must agree in it to belong to one study.
    in_study: bool = True
    #: Whether the shim gets it, as --FLAG=VALUE.
    for_shim: bool = False


class Options(NamedTuple):
    """How to record a job. The names are keys in stored files."""

    output: Annotated[
        str, Option("The job file. Slurm's codes, such as %j, expand.", "FILE", short="-o", in_study=False)
    ] = DEFAULT_OUTPUT
    work: Annotated[float | None, Option("The job's work, such as '1024^2*500'.", "N", takes=str)] = None
    work_unit: Annotated[
        str | None, Option("The work's unit, such as FLOP or ns. The default is CI, cell iterations.", "UNIT")
    ] = None
    work_pattern: Annotated[str | None, Option("Find the work in a line of the job's output.", "REGEX")] = (
        None
    )
    work_from: Annotated[str | None, Option("Look for it in this log instead.", "LOG")] = None
    work_sum: Annotated[
        bool | None,
        Option(
            "If several lines match and it is unclear how, use the last or their sum.",
            flag="work-matches",
            choices=("last", "sum"),
            takes=str,
            read=lambda word: None if word is None else word == "sum",
        ),
    ] = None
    phases: Annotated[
        dict[str, str],
        Option(
            "Start a phase when the job prints a matching line.",
            "NAME=REGEX",
            "phase",
            pair="solve='^Step 0'",
        ),
    ] = {}
    phase_log: Annotated[str | None, Option("Look for those lines in this log, not in stdout.", "LOG")] = None
    label: Annotated[str | None, Option("A name for this run.", "NAME")] = None
    tags: Annotated[
        dict[str, str], Option("A tag, to group runs by later.", "KEY=VALUE", "tag", pair="mesh=fine")
    ] = {}
    pue: Annotated[
        float | None, Option("The facility's power usage effectiveness.", "FACTOR", in_study=False)
    ] = None
    carbon: Annotated[float | None, Option("Grams of CO2e per kWh.", "G_PER_KWH", in_study=False)] = None
    price: Annotated[float | None, Option("The price of one kWh.", "PER_KWH", in_study=False)] = None
    allocation: Annotated[
        bool, Option("Record every node of this Slurm job, also between its steps.", in_study=False)
    ] = False
    kernels: Annotated[bool, Option("Give the energy of each CUDA or Kokkos kernel.", for_shim=True)] = False
    all_kernels: Annotated[
        bool, Option("Like --kernels, but trace every call, whatever it costs.", for_shim=True)
    ] = False
    cupti: Annotated[
        str | None,
        Option(
            "The libcupti for --kernels, or its folder.",
            "PATH",
            read=lambda path: os.path.abspath(path) if path else None,
            in_study=False,
            for_shim=True,
        ),
    ] = None
    # A replay can change a program's results, so only the command line may ask for one.
    replay: Annotated[
        bool,
        Option(
            "Measure each CUDA kernel's power by repeating it; a diagnostic run.",
            command_line_only=True,
            in_study=False,
            for_shim=True,
        ),
    ] = False
    replay_exit: Annotated[
        bool,
        Option("End the program once that is done.", command_line_only=True, in_study=False, for_shim=True),
    ] = False
    replay_after: Annotated[
        float | None,
        Option("Replay nothing before this time.", "SECONDS", command_line_only=True, in_study=False),
    ] = None
    replay_skip: Annotated[
        list[str] | None,
        Option(
            "Replay no kernel with this in its name.",
            "TEXT",
            command_line_only=True,
            in_study=False,
            for_shim=True,
        ),
    ] = None
    spaced: Annotated[
        bool, Option("With --kernels, pause between them; a diagnostic run.", for_shim=True)
    ] = False
    mpi: Annotated[bool, Option("Record the time and energy spent in blocking MPI calls.")] = False
    roctx: Annotated[bool, Option("Record ROCTx ranges.")] = False
    sync: Annotated[bool, Option("Wait for the GPU at the edges of all regions.", for_shim=True)] = False
    # The choices are in the order of enum fence_mode in launch/common/rank_file.h.
    fence: Annotated[
        str,
        Option(
            "When to wait for the GPU at region edges.", choices=("auto", "always", "never"), for_shim=True
        ),
    ] = "auto"
    old_kokkos: Annotated[bool, Option("The program uses Kokkos 3.6 or older.", for_shim=True)] = False
    gpus: Annotated[
        str | None, Option("The GPUs that count: auto, all, none, or a list such as 0,2.", "LIST")
    ] = None
    sensors: Annotated[
        str | None,
        Option(
            "Use only some sources (nvml,rapl), leave one out (-rapl), or choose one (gpu=variorum).", "LIST"
        ),
    ] = None
    tdp_watts: Annotated[float | None, Option("One CPU package's TDP, for the estimate.", "WATTS", "tdp")] = (
        None
    )
    ram_watts: Annotated[float | None, Option("A node's RAM power, for the estimate.", "WATTS")] = None
    spool: Annotated[str | None, Option("A shared folder to record into.", "DIR", in_study=False)] = None
    merge: Annotated[bool, Option("Leave the spool for a later merge.", flag="no-merge", in_study=False)] = (
        True
    )
    preload: Annotated[bool, Option("Keep the hook out of LD_PRELOAD.", flag="no-preload")] = True
    stacks: Annotated[bool, Option("Sample no stacks, and so name no functions.", flag="no-stacks")] = True
    max_events: Annotated[
        int,
        Option(
            "Maximum events per rank. Beyond that, only totals are kept.",
            "N",
            bounds=(0, 2**62),
            for_shim=True,
        ),
    ] = DEFAULT_MAX_EVENTS
    quiet: Annotated[bool, Option("Print no summary after the job.", short="-q", in_study=False)] = False

    #: The tags that a study sets.
    swept: Annotated[list[str], Option(in_study=False)] = []
    #: The site's table of watts a package, by a part of the processor's name.
    tdp_table: Annotated[dict[str, float], Option(in_study=False)] = {}
    #: The folder that stands for /sys.
    sysfs: Annotated[str, Option()] = "/sys"

    @property
    def factors(self) -> Factors:
        return checked_factors(self._asdict())

    @property
    def traces_gpus(self) -> bool:
        """Whether kernels are to be timed by CUPTI where that works, and not by fences."""
        return self.kernels and not self.spaced and self.fence != "always"

    def check(self) -> None:
        """Raise Error for a value that cannot be, or for options that do not go together."""
        if (self.all_kernels or self.replay) and (self.spaced or self.fence == "always"):
            name = "replay" if self.replay else "all-kernels"
            raise Error(f"--{name} traces kernels without fences", "drop --spaced and --fence always")
        if self.spaced and (not self.kernels or self.fence == "never"):
            raise Error("--spaced pauses between fenced kernels", "add --kernels, and drop any --fence never")
        if (self.mpi or self.roctx) and not self.preload:
            raise Error(
                f"--{'mpi' if self.mpi else 'roctx'} works by preloading a library", "drop --no-preload"
            )
        if self.phase_log and not self.phases:
            raise Error("--phase-log names the log for --phase", "add --phase NAME=REGEX")
        if self.work_from and self.work_pattern is None:
            raise Error("--work-from names the log for --work-pattern", "add --work-pattern 'cells: (\\d+)'")
        parse_gpus(self.gpus)
        parse_sensors(self.sensors)
        checked_factors(self._asdict())
        for flag, watts in (("--tdp", self.tdp_watts), ("--ram-watts", self.ram_watts)):
            if watts is not None and not 0 < watts < math.inf:
                raise Error(f"{flag} {watts:g} is not a power", "give positive watts")
        after, skips = self.replay_after, self.replay_skip or []
        if not self.replay and (self.replay_exit or after is not None or skips):
            raise Error("--replay-exit, --replay-after and --replay-skip go with --replay", "add that")
        if after is not None and not 0 <= after < 1e8:
            raise Error(f"--replay-after {after:g} is not a time", "give seconds from the start, such as 120")
        if len(skips) > _MOST_SKIPS or not all(0 < len(os.fsencode(text)) <= _SKIP_BYTES for text in skips):
            raise Error(
                f"--replay-skip takes up to {_MOST_SKIPS} texts of 1 to {_SKIP_BYTES} characters",
                "give a part of each kernel's name",
            )


#: Each field's declaration, by its name.
DECLARED: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in Options.__annotations__.items()}
#: The name of the field that each flag sets. A flag is without its two dashes.
FLAGS = {option.flag or name.replace("_", "-"): name for name, option in DECLARED.items() if option.help}


class StoredOptions(TypedDict, total=False):
    """The options that are kept in a job's metadata. Naming one here stores it."""

    label: str | None
    work: float | None
    work_unit: str | None
    gpus: str | None
    sensors: str | None
    kernels: bool
    all_kernels: bool
    replay: bool
    spaced: bool
    mpi: bool
    roctx: bool
    sync: bool
    fence: str
    max_events: int
    old_kokkos: bool
    tags: dict[str, str]
    swept: list[str]
    factors: Factors
    phases: dict[str, str]
    phase_log: str | None
    work_from: str | None
    work_pattern: str | None
    work_sum: bool | None
