"""The launchers that only some centres have, and telling which launcher a word names."""

from __future__ import annotations

import os
import re
import shutil

from hpcenergy.errors import Error
from hpcenergy.wrapper.launchers import grammar
from hpcenergy.wrapper.launchers.grammar import Getopt, Grammar, Mpirun, Srun
from hpcenergy.wrapper.launchers.option_tables import letters, table


class _Flux(Getopt):
    """What both ways of starting a Flux job have in common."""

    kind = "flux"
    is_remote = keeps_dashes = True

    @property
    def searches_cwd(self) -> bool:
        return False


class FluxRun(_Flux):
    """flux run, as of flux-core 0.88."""

    rank_options = ("ntasks", "tasks-per-node", "tasks-per-core", "cores")
    only_prints = ("help", "list-plugins", "dry-run")
    table = table(
        {
            0: "debug-emulate dry-run exclusive help label-io list-plugins quiet unbuffered verbose",
            1: """add-file bank begin-time cores cores-per-task cwd dependency env env-file env-remove error
                flags gpus-per-node gpus-per-task input job-name nodes ntasks output queue requires rlimit
                setattr setopt signal taskmap tasks-per-core tasks-per-node time-limit urgency wait-event""",
        }
    )
    letters = letters(
        """B:bank N:nodes S:setattr c:cores-per-task g:gpus-per-task h:help l:label-io n:ntasks o:setopt
        q:queue t:time-limit u:unbuffered v:verbose x:exclusive"""
    )

    def __init__(self, launcher: str) -> None:
        super().__init__(launcher)
        self.name = f"{os.path.basename(launcher)} run"

    def head(self, argv: list[str]) -> list[str]:
        """Find the words up to ``run``. Raise Error for any other subcommand."""
        # No option of flux itself takes a value.
        at = next((at for at, word in enumerate(argv) if at and not word.startswith("-")), None)
        command = argv[at] if at else ""
        form = f"hpcenergy {self.name} OPTIONS PROGRAM"
        if at and command == "run":
            return argv[: at + 1]
        if command == "batch":
            raise Error("flux batch only queues its script", f"write this in the script instead: {form}")
        if command in ("alloc", "start", "proxy"):
            raise Error(f"hpcenergy must run inside flux {command}", f"write: flux {command} ... {form}")
        if command in ("submit", "bulksubmit"):
            raise Error(
                f"flux {command} does not wait for the job",
                f"write: {form}, or use: {grammar.exec_form('flux submit')}",
            )
        if command == "exec":
            raise Error("flux exec does not number its processes as ranks", f"write: {form}")
        raise grammar.no_program(self.name)


class SrunOnFlux(_Flux):
    """LLNL's srun on Flux machines: slurm2flux.pl, which hands its words to flux run through a shell."""

    rank_options = Srun.rank_options
    table = Srun.table | table({0: "no-shell wait"})
    letters = Srun.letters


class Ibrun(Getopt):
    """TACC's script, which hands the program and all after it to the launcher of the loaded MPI."""

    kind = "ibrun"
    has_segments = True
    rank_options = ("np",)
    table = table({0: "help", 1: "np offset"})
    letters = letters("h:help n:np o:offset")
    one_dash = ("np", "help")

    def rank_words(self, count: int) -> list[str]:
        """Make the option that asks for so many ranks. Older versions take -n only together with -o."""
        return ["-np", str(count)]

    @property
    def searches_here(self) -> bool:
        """It looks a bare program name up on our PATH."""
        return True


class Jsrun(Getopt):
    """IBM's jsrun."""

    kind = "jsrun"
    is_remote = True
    rank_options: tuple[str, ...] = ("nrs", "np", "tasks_per_rs", "rs_per_host")
    table = table(
        {
            0: "help immediate usage version",
            1: """allocate_only appfile bind chdir cpu_per_rs env env_eval env_no_propagate erf_input
                erf_output erf_output_pidx exclude_hosts exit_on_error gpu_per_rs latency_priority
                launch_distribution launch_node_task memory_per_rs np nrs pre_post_exec print_placement
                progress rs_per_host rs_per_socket save_resources smpiargs stdin_rank stdio_input stdio_mode
                stdio_stderr stdio_stdout tasks_per_rs use_reservation use_resources use_spindle""",
        }
    )
    letters = letters(
        """?:help A:allocate_only D:env_no_propagate E:env F:env_eval H:launch_node_task I:stdin_rank
        J:use_reservation K:rs_per_socket L:use_spindle M:smpiargs P:pre_post_exec S:save_resources
        U:use_resources V:version X:exit_on_error Z:progress a:tasks_per_rs b:bind c:cpu_per_rs
        d:launch_distribution e:stdio_mode f:appfile g:gpu_per_rs h:chdir i:immediate k:stdio_stderr
        l:latency_priority m:memory_per_rs n:nrs o:stdio_stdout p:np r:rs_per_host t:stdio_input
        x:exclude_hosts"""
    )


class Lrun(Jsrun):
    """LLNL's script around jsrun, whose options it also takes. The names of its own letters are ours."""

    kind = "lrun"
    rank_options = ("np", "tasks-per-node", "one-task")
    table = Jsrun.table | table(
        {
            0: "adv_map nolbind one-task pack verbose",
            1: """core core_cpu core_delay core_gpu core_kill gpubind mpibind nodes smt tasks-per-node threads
                time-limit""",
        }
    )
    letters = Jsrun.letters | letters("1:one-task N:nodes T:tasks-per-node W:time-limit n:np v:verbose")

    def rank_words(self, count: int) -> list[str]:
        """Make the option that asks for so many ranks. LLNL's guide allows no space in it."""
        return [f"-n{count}"]


class Aprun(Getopt):
    """Cray's aprun, from ALPS or from PALS."""

    kind = "aprun"
    has_segments = is_remote = True
    rank_options = ("pes",)
    table = table(
        {
            0: """abort-on-failure batch-args bypass-app-transfer help no-abort-on-failure no-sstartup quiet
                reconnect silent ss sstartup strict-memory-containment sync-output version zone-sort""",
            1: """access-mode architecture cc cp cpu-binding cpu-binding-file cpu-time-limit cpus-per-cu
                cpus-per-pe debug depth environment-override exclude-node-list exclude-node-list-file
                memory-per-pe mpmd-env node-list node-list-file numa-node-list numa-nodes-per-node p-governor
                p-state pes pes-per-node pes-per-numa-node pmi procinfo-file protection-domain relaunch sl sn
                specialized-cpus umask wdir zone-sort-secs""",
        }
    )
    letters = letters(
        """B:batch-args C:reconnect D:debug E:exclude-node-list F:access-mode L:node-list N:pes-per-node
        R:relaunch S:pes-per-numa-node T:sync-output Z:zone-sort-secs a:architecture b:bypass-app-transfer
        d:cpus-per-pe e:environment-override h:help j:cpus-per-cu l:node-list-file m:memory-per-pe n:pes
        p:protection-domain q:quiet r:specialized-cpus t:cpu-time-limit z:zone-sort"""
    )
    one_dash = ("cc", "cp", "sl", "sn", "ss")

    @property
    def no_shipping(self) -> str:
        """The option that stops it from copying the program to the nodes."""
        return "-b"


# These also come with a suffix, as in mpirun.openmpi.
_COMMON = re.compile(r"(srun|mpirun|mpiexec|orterun|prterun|oshrun|shmemrun)([.-][\w.+-]+)?")
_SITES: dict[str, type[Grammar]] = {
    "aprun": Aprun,
    "flux": FluxRun,
    "ibrun": Ibrun,
    "jsrun": Jsrun,
    "lrun": Lrun,
}
# What Flux's own command holds, or a script that stands in front of it.
_MARK_OF_FLUX = re.compile(rb"FLUX_(URI|EXEC_PATH|TASK_RANK)|bin/flux\b")
_MOST_BYTES = 16 << 20


def grammar_of(word: str) -> Grammar | None:
    """Find the grammar of a known launcher under any path or name."""
    path = shutil.which(word)
    # Sites rename launchers in both directions: a link may have the known name, or point to it.
    grammar = _by_name(word) or (_by_name(os.path.realpath(path)) if path else None)
    if grammar is Srun and path and b"slurm2flux" in _contents(path, if_begins=b"#!"):
        grammar = SrunOnFlux
    # A solver may well be called flux.
    if grammar is FluxRun and path and (text := _contents(path)) and not _MARK_OF_FLUX.search(text):
        return None
    return grammar(word) if grammar else None


def _by_name(path: str) -> type[Grammar] | None:
    name = os.path.basename(path)
    match = _COMMON.fullmatch(name)
    if match is None or match[2] in (".sh", ".py", ".bash"):
        return _SITES.get(name)
    return Srun if match[1] == "srun" else Mpirun


def _contents(path: str, if_begins: bytes = b"") -> bytes:
    """Read a program's file, or nothing of one that is unreadable or begins otherwise."""
    try:
        with open(path, "rb") as file:
            return file.read(_MOST_BYTES) if file.read(len(if_begins)) == if_begins else b""
    except OSError:
        return b""
