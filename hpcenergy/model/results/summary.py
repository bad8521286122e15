"""What ``hpcenergy summarize --format json`` prints, and ``Job.summary`` returns."""

from __future__ import annotations

from typing import Literal, TypedDict

from hpcenergy.model.provenance import Provenance
from hpcenergy.model.results.figure import Breakdown, EnergyDomain, Figure, Message, Rate
from hpcenergy.model.sensor import Domain
from hpcenergy.model.slurm import Covers


class Footprint(TypedDict):
    """The job's energy in kWh, and what follows from it. A figure is None if its factor was not given."""

    #: The counted energy.
    kwh: Figure
    #: That times the PUE.
    facility_kwh: Figure | None
    #: The facility's energy, or without a PUE the counted energy, times the carbon intensity.
    co2e_grams: Figure | None
    #: The same energy times the price, in the price's currency.
    cost: Figure | None
    #: The value of --pue.
    pue: float | None
    #: The value of --carbon, in grams of CO2e per kWh.
    carbon: float | None
    #: The value of --price, per kWh.
    price: float | None
    #: The parts of the nodes that these figures lack, in words.
    left_out: list[str]


class AboveIdle(TypedDict):
    """What one domain drew beyond what it would have drawn with no job."""

    #: The domain.
    domain: EnergyDomain
    #: Its energy less ``idle_joules``.
    joules: Figure
    #: Its idle power times the job's time.
    idle_joules: Figure
    #: How that power is known, in words.
    method: str


class SetupFacts(TypedDict):
    """What a job ran on and was recorded with, beyond the names of its hardware."""

    #: The versions of hpcenergy that recorded it.
    recorded_by: list[str]
    #: The versions of the GPUs' drivers.
    gpu_drivers: list[str]
    #: The distinct power limits of the counted GPUs.
    gpu_limits_watts: list[float]
    #: The highest clock that a GPU had during the job, or None if it was not read.
    gpu_clock_mhz: float | None
    #: The distinct upper limits on the CPUs' clock.
    cpu_limits_mhz: list[float]


class Window(TypedDict):
    """The part of a job that --from and --to cut out, in seconds from its start."""

    #: Where it begins.
    begin_seconds: float
    #: Where it ends.
    end_seconds: float


#: "job" is the used GPUs and the nodes' CPUs and RAM. "node" adds unused GPUs and the rest of each node.
#: "allocation" is every allocated node and GPU, also between the steps.
Scope = Literal["job", "node", "allocation"]
SCOPES: list[Scope] = ["job", "node", "allocation"]


class JobFacts(TypedDict):
    """The job as a whole."""

    #: The launch line, quoted for a shell. Those of several files are joined by "; ".
    command: str
    #: What --label gave.
    label: str | None
    #: What --tag gave.
    tags: dict[str, str]
    #: Whether it is still being recorded. It is then not complete.
    running: bool
    #: If so, its mean power in the last seconds.
    present_watts: Figure | None
    #: The launcher's exit status, or None if the end was not recorded.
    exit_code: int | None
    #: Whether every rank was recorded from its start to its end.
    complete: bool
    #: Whether it is complete, and did not fail.
    succeeded: bool
    #: Whether we slowed the run on purpose, so that its totals are not the real job's.
    perturbed: bool
    #: How many nodes are counted.
    nodes: int
    #: How many the scheduler had given to the job, or None if that is not known.
    allocated_nodes: int | None
    #: How many ranks the widest job step had.
    ranks: int
    #: How many GPUs the job used.
    gpus: int
    #: How long the job ran on any node. The time between job steps is left out.
    seconds: float
    #: The first rank's start, in seconds since 1970.
    begin_epoch_seconds: float | None
    #: The names of the GPU and CPU models.
    hardware: list[str]
    #: The work given or printed when recording, or else the sum of what the ranks added.
    work: float | None
    #: Whether all of that is from ``add_work``, and so was counted as it was done.
    work_is_added: bool
    #: The unit given when recording.
    work_unit: str | None
    #: How many kernels Kokkos launched, summed over ranks. This and the next two are None in a window.
    kernels: int | None
    #: How often we waited for a GPU, summed over ranks.
    fences: int | None
    #: The mean time that a rank spent in those waits.
    fence_seconds: float | None
    #: What timed the kernels of --kernels: a tracer ("cupti") or "fences". None if nothing did.
    kernel_timing: str | None
    #: The part of the kernels' time that CUPTI traced, or None without it. The rest is extrapolated.
    traced_fraction: float | None


class SlurmJob(TypedDict):
    """The Slurm job that was recorded, as sacct knows it."""

    #: sacct's JobIDRaw.
    job_id: str
    #: For an array's task: the two numbers of sacct's JobID.
    array_job_id: str | None
    #: The second of those.
    array_task_id: str | None
    #: How often the job had been requeued, or None if that is unknown or the files differ in it.
    restart_count: int | None


class SlurmEnergy(TypedDict):
    """Slurm's own energy accounting, for the part of the job in which it was read."""

    #: The cluster's plugin, such as "ipmi".
    plugin: str
    #: What that measures: whole nodes, their CPU packages and RAM, or the GPUs.
    covers: Covers
    #: The part of the job's time on its nodes that the two figures below are for.
    seen_fraction: float
    #: Slurm's energy.
    joules: Figure
    #: What our own sensors and estimates count of that hardware in the same time, or None.
    own_joules: Figure | None
    #: Whether the total rests on it, as in scope node where a node has no meter of its own.
    counted: bool


class StepEntry(TypedDict):
    """One launch."""

    #: Its line, quoted for a shell.
    command: str
    #: What it ran. In a script this has the program's arguments too.
    program: str
    #: The Slurm job that it ran in.
    slurm_job_id: str | None
    #: Its number in that job, if srun started it.
    slurm_step_id: str | None
    #: Its first rank's start, in seconds since 1970.
    begin_epoch_seconds: float
    #: How long it ran on any node.
    seconds: float
    #: On how many nodes it was recorded.
    nodes: int
    #: How many ranks it had.
    ranks: int
    #: How many GPUs it used.
    gpus: int
    #: Its energy, or None if none was read. Steps that run at once share a sensor by their ranks.
    joules: Figure | None


class OutsideSteps(TypedDict):
    """What belongs to no step."""

    #: How long no step ran on any node.
    seconds: float
    #: The energy of that time, and of counted hardware that no step used meanwhile.
    joules: Figure | None


class Efficiency(TypedDict):
    """Work against time and energy."""

    #: The amount of work.
    work: float
    #: Its unit; "CI" is cell iterations.
    unit: str
    #: The region whose time and energy are used, or None for the whole job's.
    region: str | None
    #: Units of work per second.
    per_second: Figure
    #: Units of work per kilojoule.
    per_kilojoule: Rate


class _GpuSensorKeys(TypedDict, total=False):
    #: For a sensor that covers a GPU: what shows whether the job used that GPU.
    evidence: str


class SensorEntry(_GpuSensorKeys):
    """One sensor on one node."""

    #: A GPU's UUID or PCI address, or a name such as HOST:cpu0.
    id: str
    #: The host that read it.
    node: str
    #: What kind of hardware it measures.
    domain: Domain
    #: What it was read through, such as "nvml" or "rapl".
    source: str
    #: Its energy while the job held the node.
    joules: Figure
    #: The part by which all its readings may be off, which that range includes. A model has none.
    tolerance: float
    #: What is the same in every run that this physical sensor has read.
    identity: str
    #: Whether it is part of the total.
    counted: bool
    #: The ranks that share it.
    ranks: list[int]
    #: The hardware's model.
    name: str
    #: The kind of reading that the energy mainly rests on.
    quantity: str
    #: The parts of the node that it includes, such as "cpu:0".
    covers: list[str]
    #: Changes that are quicker than this do not show in its readings.
    period_seconds: float


class RankEntry(TypedDict):
    """One rank, over all the job steps in which it ran on one node."""

    #: Its number, or -1 if no launcher gave one.
    rank: int
    #: Its host.
    node: str
    #: The name of its program.
    program: str
    #: How long it lived.
    seconds: float
    #: Its share of the counted sensors.
    joules: Figure | None
    #: Its time in MPI: in blocking calls with --mpi, and else in any call that its stacks show.
    mpi_seconds: float | None
    #: The low and the high end of that, if it is from stacks.
    mpi_seconds_range: list[float] | None
    #: Its energy in those calls.
    mpi_joules: Figure | None


class ProgramEntry(TypedDict):
    """The ranks that ran one program."""

    #: The program's name.
    name: str
    #: How many ranks ran it.
    ranks: int
    #: Their mean lifetime.
    seconds: float
    #: The sum of their energies.
    joules: Figure | None


class _UnresolvedKeys(TypedDict, total=False):
    #: Where the GPU energy is unresolved: why, or what would resolve it.
    advice: str


class RegionEntry(_UnresolvedKeys):
    """One call path."""

    #: Its name, after those of the regions that enclose it.
    path: list[str]
    #: Its own name as people can read it: demangled, and short.
    display_name: str
    #: "region", "phase", "section", "mpi", "pause", "deep_copy", or a Kokkos pattern such as "parallel_for".
    kind: str
    #: Its calls, summed over ranks.
    calls: int
    #: Its time with its children: the time that passed while any thread was in it, and the mean over the
    #: ranks that entered it. Launches that run at once count that time once. If it launched kernels that
    #: CUPTI traced, this is its time on the GPU's side, with the idle time.
    seconds: float
    #: The least of those ranks' times.
    seconds_min: float
    #: The most of those ranks' times.
    seconds_max: float
    #: Like ``seconds``, without its children.
    self_seconds: float
    #: How long the kernels and copies that it and its children launched ran, summed over ranks. None
    #: unless CUPTI traced the job, or if the region ran only while tracing was off.
    gpu_seconds: float | None
    #: How many ranks entered it.
    ranks: int
    #: Calls that were still open when their thread or rank ended.
    unclosed: int
    #: Calls that may have run ahead of a GPU, with no fence and too few edges to say by how much.
    unfenced: int
    #: The flops that it and its children declared. None if they declared none, and in a window.
    flops: float | None
    #: The bytes that it and its children declared, or None as for ``flops``.
    bytes: float | None
    #: The work that was added inside it, or None as for ``flops``.
    work: float | None
    #: Joules with its children, summed over ranks.
    energy: Breakdown
    #: Joules without its children. Those of all regions and ``outside_regions`` sum to the total.
    self_energy: Breakdown


#: "idle" is the time between a GPU's first and last kernel in which nothing ran, and "outside" the time
#: before and after those. "untraced" is time of which nothing is known, and "replay" our own pauses.
KernelKind = Literal["kernel", "copy", "idle", "outside", "untraced", "replay"]


class KernelEntry(_UnresolvedKeys):
    """All calls of one kernel or kind of copy, or time in which no kernel is known to have run."""

    #: The Kokkos label, or else the demangled name. A row that is no kernel has words in brackets.
    name: str
    #: That name as people can read it.
    display_name: str
    #: What the row is.
    kind: KernelKind
    #: The path of the innermost region that holds all of its launches, which may be empty.
    region: list[str]
    #: Its calls, summed over ranks, or None if the row is no kernel or copy.
    calls: int | None
    #: Whether the calls are extrapolated from windows. Those of a Kokkos kernel never are.
    calls_estimated: bool
    #: Its time, summed over calls and GPUs.
    seconds: Figure
    #: Its part of the joules of all rows but that of the replays, or None for that row and without readings.
    share: float | None
    #: The GPU's mean power while it ran.
    watts: Figure | None
    #: Its GPU energy. Kernels that run at once have equal parts of that moment.
    joules: Figure | None
    #: The same for one call, or None if the row is no kernel or copy.
    joules_per_call: Figure | None
    #: Whether its replay ran into the GPU's power cap, so that it may draw more than is shown.
    power_capped: bool


class CodeEntry(TypedDict):
    """A function, a source line or a library. Its GPU joules are those of the rests that it caused."""

    #: The demangled function, FILE:LINE, or the library. Code with no symbol has its library's name, and a
    #: line that is not known has its function's. A row that is no code has words in brackets.
    name: str
    #: That name in short.
    display_name: str
    #: The function, or None for a library.
    function: str | None
    #: The binary's name. Python code has that of its package or file.
    library: str
    #: The source file of its largest line, if that is known.
    file: str | None
    #: That line.
    line: int | None
    #: Whether it is the user's code, as against that of a runtime or of a Python package.
    is_own: bool
    #: Whether a short table lists it: it spends much, or a large chain of calls begins with it.
    stands_out: bool
    #: How many samples its ``charged_energy`` rests on.
    samples: int
    #: How long threads ran in it or its callees, summed over threads.
    running_seconds: float
    #: How long main threads were blocked there, summed over processes.
    blocked_seconds: float
    #: Joules with its callees, summed over ranks.
    energy: Breakdown
    #: Joules without them. Those of a whole list and of ``StackFacts.outside`` sum to ``StackFacts.energy``.
    self_energy: Breakdown
    #: Joules without the user's other code, but with the runtimes and packages that it calls.
    charged_energy: Breakdown


class StackFacts(TypedDict):
    """What the functions, lines and libraries rest on."""

    #: How many samples were of a running or a main thread.
    samples: int
    #: How many equal and independent samples would be as sure. Those of one moment count as one.
    effective_samples: float
    #: The region that they are for, with --region.
    region: str | None
    #: The joules of the job, or of that region.
    energy: Breakdown
    #: The joules that are no function's: "(no thread ran)", "(GPU at work)" and "(not sampled)".
    outside: dict[str, Breakdown]


class RejectedReplay(TypedDict):
    """A kind of work whose replay gave no power."""

    #: The kernel's name, as in the table of kernels.
    name: str
    #: How long such a call takes in the program.
    seconds_per_call: float
    #: Why, in words.
    reason: str


class ReplayFacts(TypedDict):
    """The replays that give the kernels their powers: this run's own, or those of --kernel-power."""

    #: How many replays gave a power.
    accepted: int
    #: The work that was tried and got none.
    rejected: list[RejectedReplay]
    #: How long this run was paused for replays.
    paused_seconds: float
    #: The part of the kernels' time that the replays stand for.
    replayed_fraction: float
    #: A GPU's mean power in the program's loop as the replays predict it, before any scaling. None if they
    #: stand for too little of it.
    predicted_watts: float | None
    #: The same, as it was measured.
    measured_watts: float | None


class Evidence(TypedDict, total=False):
    """The numbers behind a finding, for its worst case. Each finding has only the keys that it needs."""

    #: How many GPUs the finding holds for.
    gpus: int
    #: The worst GPU.
    gpu: str
    #: Its host.
    node: str
    #: The ranks that shared the GPU, or how many ranks ran alone.
    ranks: list[int] | int
    #: The GPUs that stood idle beside it.
    idle_gpus: list[str]
    #: The length of the time that was judged.
    seconds: float
    #: The energy that idle GPUs drew, or as a figure, that waiting in MPI took.
    joules: Figure | float | None
    #: Which way the PCIe traffic went.
    direction: Literal["to_gpu", "from_gpu"]
    #: The rate of that traffic.
    bytes_per_second: float
    #: Whether the true rate may be higher, as the counters wrap.
    lower_bound: bool
    #: The GPU's mean utilisation.
    busy_percent: float | None
    #: The GPU's mean power.
    watts: float | None
    #: The GPU's power limit.
    limit_watts: float | None
    #: The GPU's mean clock.
    clock_mhz: float | None
    #: The GPU's mean temperature.
    celsius: float | None
    #: The part of the time for which the finding holds.
    fraction: float
    #: The size of each rank's MPI world.
    world_size: int
    #: What shows an imbalance.
    source: Literal["mpi", "stacks", "regions"]
    #: The path of the uneven region.
    region: list[str]
    #: The mean over ranks of the time in MPI or in that region.
    mean_seconds: float
    #: The least over ranks of that time.
    min_seconds: float
    #: The most over ranks of that time.
    max_seconds: float
    #: The rank that waited least.
    busiest_rank: int
    #: How much sooner the job would end.
    seconds_saved: Figure
    #: How many nodes the finding holds for.
    nodes: int
    #: The mean number of threads that could run.
    threads: float
    #: The mean number of cores on which they ran.
    cores: float
    #: The CPU time for which threads spun.
    cpu_seconds: float


class Finding(Message):
    """Something that may have wasted energy."""

    #: The line, function, library, region, rank, GPU or node.
    place: str | None
    #: The function or library of that place, as ``functions`` and ``libraries`` name it.
    function: str | None
    #: What to try. A plain fact has none.
    advice: str | None
    #: The joules of the headline that this would save, if that can be known. Savings may overlap.
    saving: Figure | None
    #: When the time that was judged began, after the job's start.
    begin_seconds: float
    #: Its length.
    seconds: float
    #: The numbers behind it.
    evidence: Evidence


StageName = Literal["start-up", "main loop", "end"]
STAGES: tuple[StageName, ...] = ("start-up", "main loop", "end")


class StageEntry(TypedDict):
    """A span of the job's time, found with no marks."""

    #: Which stage it is.
    name: StageName
    #: When it began, after the job's start.
    begin_seconds: float
    #: Its length.
    seconds: float
    #: All of the job's joules in that time.
    energy: Breakdown
    #: After what time the main loop repeats itself, if that shows.
    period_seconds: float | None


class Summary(TypedDict):
    """A job's energy, and where it went."""

    #: The version of this layout.
    schema: int
    #: What is counted.
    scope: Scope
    #: The job as a whole.
    job: JobFacts
    #: The part of the job that all figures are for, or None for the whole.
    window: Window | None
    #: How its hardware was set.
    setup: SetupFacts
    #: What it ran; of several files, the first. None for an import, or a file of an earlier release.
    provenance: Provenance | None
    #: Its energy in kWh, and with factors its emissions and cost. None if the energy is unknown.
    footprint: Footprint | None
    #: For each domain whose idle power is known.
    above_idle: list[AboveIdle]
    #: The joules of the job's hardware, whole.
    energy: Breakdown
    #: The same, with ranges that leave out the sensors' tolerance and any doubt that a GPU was the job's.
    #: Those are common to all rows, whose ranges leave them out too.
    energy_as_read: Breakdown
    #: Start-up, main loop and end, or none if the job has no steady loop.
    stages: list[StageEntry]
    #: The joules that belong to no region.
    outside_regions: Breakdown
    #: The job's estimated part of ``energy`` if others shared the hardware, else None. In scope job,
    #: the footprint and the efficiency then go by this.
    job_share: Breakdown | None
    #: None if no work is known, or the run was perturbed.
    efficiency: Efficiency | None
    #: None unless all files come from one Slurm job.
    slurm: SlurmJob | None
    #: None unless the cluster has energy accounting and the job had nodes to itself.
    slurm_energy: SlurmEnergy | None
    #: In the order of their start.
    steps: list[StepEntry]
    #: With the steps, it sums to the total. None in scope job, unless a script started the steps.
    outside_steps: OutsideSteps | None
    #: Every sensor that gave readings, counted or not.
    sensors: list[SensorEntry]
    #: In the order of their numbers.
    ranks: list[RankEntry]
    #: In the order of their first ranks.
    programs: list[ProgramEntry]
    #: Depth first, so a parent comes before its children.
    regions: list[RegionEntry]
    #: Ranked by energy, and empty unless CUPTI traced the job. The rows sum to the GPUs' energy.
    kernels: list[KernelEntry]
    #: None if no stack was sampled.
    stacks: StackFacts | None
    #: Ranked by ``self_energy``. Past the 500 with the most ``energy``, the others are one row.
    functions: list[CodeEntry]
    #: Likewise. It is empty if no line is known.
    lines: list[CodeEntry]
    #: Likewise.
    libraries: list[CodeEntry]
    #: None without --replay or --kernel-power.
    replay: ReplayFacts | None
    #: What may have wasted energy.
    findings: list[Finding]
    #: What limits the figures.
    warnings: list[Message]
