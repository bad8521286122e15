"""How many of the following words each launcher option takes.

Covers srun 22.05 to 26.05, Open MPI 4.1 and 5.0, PRRTE of August 2026, MPICH's Hydra 4 and 5,
Intel MPI 2021 and Cray PALS.
An option that is missing here is safe: the parser then asks for `--` instead of guessing.
"""

# A value is allowed only when attached (`--nice=5`, `-K1`), so no further word is taken.
ATTACHED = -1
# `NAME VALUE`, or the single word `NAME=VALUE`.
VARIABLE = -2
# The next word, only if it names a shared library.
LIBRARY = -3


def table(names_by_arity: dict[int, str]) -> dict[str, int]:
    """Give each of the names the number of words that it takes."""
    return {name: arity for arity, names in names_by_arity.items() for name in names.split()}


def letters(pairs: str) -> dict[str, str]:
    """Read pairs such as ``n:ntasks``, each a short option and the name that it stands for."""
    return {pair[0]: pair[2:] for pair in pairs.split()}


SRUN = table(
    {
        0: """async consolidate-segments contiguous debugger-test disable-status exact help hold
            interactive label multi-prog no-allocate overcommit oversubscribe parsable preserve-env quiet
            quit-on-interrupt reboot spread-job spread-segments stepmgr test-only unbuffered usage
            use-min-nodes verbose version wait-for-children whole""",
        ATTACHED: """bcast compress exclusive external-launcher immediate kill-on-bad-exit nice no-kill
            oom-kill-step overlap propagate pty resv-ports send-libs x11""",
        1: """accel-bind account acctg-freq autocomplete bb bbf bcast-exclude begin chdir cluster
            cluster-constraint clusters comment constraint container container-id container-image
            container-name context core-spec cores-per-socket cpu-bind cpu-freq cpu_bind cpus-per-gpu
            cpus-per-task deadline delay-boot dependency distribution epilog error exclude export extra
            extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres
            gres-flags het-group hint ignore-signals input job-name jobid licenses mail-type mail-user
            mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update mincpus mpi msg-timeout network
            nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node
            ntasks-per-socket ntasks-per-tres open-mode output pack-group partition power prefer priority
            profile prolog qos relative reservation resources runtime segment signal slurmd-debug
            sockets-per-node switches task-epilog task-prolog tasks-per-node thread-spec threads
            threads-per-core time time-min tmp treewidth tres-bind tres-per-task uid wait wckey""",
    }
)

# From CSCS's plugins: uenv mounts software, and --environment and --edf start a container.
SRUN_PLUGINS = table({1: "edf environment repo uenv uenv-passthrough view"})

_SRUN_LETTERS = """A:account B:extra-node-info C:constraint D:chdir E:preserve-env F:nodefile G:gpus H:hold
    I:immediate J:job-name K:kill-on-bad-exit L:licenses M:clusters N:nodes O:overcommit Q:quiet
    S:core-spec T:threads V:version W:wait X:disable-status Z:no-allocate b:begin c:cpus-per-task
    d:dependency e:error h:help i:input k:no-kill l:label m:distribution n:ntasks o:output p:partition
    q:qos r:relative s:oversubscribe t:time u:unbuffered v:verbose w:nodelist x:exclude"""
SRUN_SHORT = letters(_SRUN_LETTERS)

# Options that mean the same in every mpirun that has them. One dash or two makes no difference.
MPIRUN = table(
    {
        0: """V allow-run-as-root aps bind-to-core bind-to-socket bycore bynode byslot continuous dac debug
            debug-daemons debug-daemons-file debug-devel disable-auto-cleanup disable-hostname-propagation
            disable-recovery disable-x display-allocation display-comm display-comm-finalize
            display-devel-allocation display-devel-map display-diffable-map display-map do-not-launch
            do-not-resolve enable-auto-cleanup enable-hostname-propagation enable-instant-on-support
            enable-recovery enable-x envall envnone fwd-environment fwd-mpirun-port gdb genvall genvnone
            get-stack-traces h help hetero-nodes hybrid-hosts ilp64 index-argv-by-rank info l
            leave-session-attached merge-stderr-to-stdout mps no-aggregate-help no-app-prefix noconf
            nolocal nooversubscribe noprefix novm ordered-output output-proctable oversubscribe parsable
            parseable pernode pmi-port preload-binary prepend-rank prepend-timestamp print-all-exitcodes
            print-rank-map profile prot q quiet report-bindings report-child-jobs-separately
            report-state-on-timeout rr set-cwd-to-session-dir set-sid show-progress silent-abort
            skip-launch-node stop-in-app stop-in-init stop-on-exec system-server tag-output
            timestamp-output trace-collectives trace-imbalance trace-pt2pt tv uniform-nodes
            use-hwthread-cpus use-regexp v verbose version xml""",
        1: """H N add-host add-hostfile am amca app app-pmix-prefix bind-to binding bindto bootstrap
            bootstrap-exec bootstrap-exec-args branch-count c cartofile cf configfile cpu-bind cpu-list
            cpu-set cpus-per-proc cpus-per-rank debugger default-hostfile demux display envexcl envlist
            errfile errfile-pattern f forward-signals g genvexcl genvlist gpu-subdevs-per-proc gpu-support
            gpus-per-proc grr gtool gtoolfile gwdir hnp host hostfile hostlist hosts hosts-group iface
            initial-errhandler keepalive launch-agent launcher launcher-exec localhost machine machinefile
            machinelist machines map-by mapby max-restarts max-vm-size membind memory-alloc-kinds n
            nameserver np npernode npersocket ompi-server order-nodes outfile outfile-pattern output
            output-directory output-filename output-from path perhost personality pmix-prefix ppn ppr
            prefix preload-files prepend-pattern pset rank-by rankby rankfile rankmap report-events
            report-pid report-uri rf rmk rtos runtime-options spawn-timeout stdin stream-buffering timeout
            tmpdir topolib tune usize wd wdir with-ft x xml-file xterm
            activate alloc-id alloc-refid arch file session-id set-env unset-env""",
        2: "append-env gmca gomca mca omca pmixmca prepend-env prtemca",
        VARIABLE: "env genv",
        LIBRARY: "check check_mpi trace",
    }
)

# Options that only one mpirun has, or whose arity depends on who made it.
MPIRUN_BY_FAMILY = {
    "openmpi4": table({0: "d display-topo dvm s"}),
    "openmpi5": table({0: "p s soft", 1: "display-topo dvm"}),
    "prrte": table({0: "display-topo s", 1: "dvm"}),
    "hydra": table({1: "s"}),
    "pals": table(
        {
            0: """abort-on-failure exclusive label line-buffer no-abort-on-failure no-label no-line-buffer
                no-sstartup no-transfer no-vni shared single-node-vni sstartup transfer""",
            1: """d depth exclude-tasks gpu-bind include-tasks mem-bind pmi procinfo-file rlimit rlimits soft
                umask""",
        }
    ),
}
