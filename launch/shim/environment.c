/* The variables that bring the hook into the program. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/variables.h"
#include "shim.h"

enum end { FIRST, LAST };

static void add_to(const char *variable, const char *entry, enum end end)
{
    const char *old = getenv(variable);
    char *joined;
    if (!old || !*old)
        setenv(variable, entry, 1);
    else if (!strstr(old, entry) &&
             asprintf(&joined, "%s:%s", end == FIRST ? entry : old, end == FIRST ? old : entry) > 0) {
        setenv(variable, joined, 1);
        free(joined);
    }
}

void set_hook_variables(const struct settings *settings, const char *rank_file)
{
    const char *hook = settings->hook;
    if (access(hook, R_OK) != 0)
        return;
    claim_kokkos_variables(hook, settings->old_kokkos);
    claim_nvtx_variable(hook);
    /* CUDA loads one such library, and a tool that is there already, such as Nsight, keeps its place. */
    bool is_taken = getenv(CUDA_VARIABLE) && *getenv(CUDA_VARIABLE);
    if (settings->options.trace_gpus && !is_taken && !wants_cuda_variable(settings->program[0]))
        setenv(CUDA_VARIABLE, hook, 1);
    setenv(HOOK_VARIABLE, hook, 1);
    setenv(RANK_VARIABLE, rank_file, 1);
    if (settings->outputs)
        setenv(OUTPUTS_VARIABLE, settings->outputs, 1);
    /* A line that starts a phase should not wait in a buffer. */
    if (settings->whole_lines) {
        setenv(LINES_VARIABLE, "1", 1);
        setenv("PYTHONUNBUFFERED", "1", 0);
        setenv("GFORTRAN_UNBUFFERED_PRECONNECTED", "y", 0);
    }
    if (settings->preload) {
        /* After the user's own entries, which must keep their place. */
        add_to("LD_PRELOAD", hook, LAST);
        /* A PMPI tool calls MPI itself, so only what comes before it sees a call. */
        for (int i = 0; i < settings->interposers.count; i++)
            if (access(settings->interposers.at[i], R_OK) == 0)
                add_to("LD_PRELOAD", settings->interposers.at[i], FIRST);
        /* An ASan build refuses to start unless its runtime is the first library loaded. */
        add_to("ASAN_OPTIONS", "verify_asan_link_order=0", LAST);
    }
}
