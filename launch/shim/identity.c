/* Which rank this is, and which GPUs it may be able to see. */
#include <glob.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/container.h"
#include "../common/process.h"
#include "../common/variables.h"
#include "shim.h"

/* The schedulers come last: under mpirun in a batch job, every rank inherits the script's values.
 * PMI's are those of MPICH and Intel MPI. A row's kind is the launcher that is sure to set it. */
static const struct {
    const char *kind, *rank, *size, *local_rank;
} launchers[] = {
    {"", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"},
    {"aprun", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID"},
    {"aprun", "ALPS_APP_PE", "PMI_SIZE", "PMI_LOCAL_RANK"},
    {"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"},
    {"", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
    {"", "PMI_ID", "PMI_SIZE", "MPI_LOCALRANKID"},
    {"flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"},
    {"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
};

enum { LAUNCHERS = sizeof launchers / sizeof *launchers, VIEWS_PER_SETTING = 16 };

static long number_in(const char *variable)
{
    const char *value = getenv(variable);
    return value && *value >= '0' && *value <= '9' ? (long)parse_digits(value) : -1;
}

/* Skips the rows of whatever started this kind of launcher, such as the mpirun that started Flux. */
static int first_row(const char *kind, size_t length)
{
    for (int i = 0; length && i < LAUNCHERS; i++)
        if (strlen(launchers[i].kind) == length && strncmp(launchers[i].kind, kind, length) == 0 &&
            number_in(launchers[i].rank) >= 0)
            return i;
    return 0;
}

/* `launcher` is KIND, or KIND,SIZE for one that may not tell its ranks how many they are. */
struct place find_place(const char *launcher)
{
    if (strcmp(launcher, "none") == 0)
        return (struct place){0, 1, 0};
    size_t length = strcspn(launcher, ",");
    /* A later launcher that agrees on the rank may know more: srun's PMI gives no local rank. */
    struct place place = {-1, -1, -1};
    for (int i = first_row(launcher, length); i < LAUNCHERS; i++) {
        long rank = number_in(launchers[i].rank);
        if (rank < 0 || (place.rank >= 0 && rank != place.rank))
            continue;
        bool is_first = place.rank < 0;
        place.rank = rank;
        place.size = is_first ? number_in(launchers[i].size) : place.size;
        place.local_rank = place.local_rank < 0 ? number_in(launchers[i].local_rank) : place.local_rank;
    }
    if (place.size < 0 && place.rank >= 0 && launcher[length])
        place.size = (long)parse_digits(launcher + length + 1);
    return place;
}

/* Ranks with the same key see the same GPUs, so one sampler can look for them all. */
uint64_t view_key(struct place place)
{
    uint64_t key = 0;
    glob_t devices = {0};
    /* access() asks the device cgroup, and unlike open() does not wake the GPU. */
    glob("/dev/nvidia[0-9]*", 0, NULL, &devices);
    glob("/dev/nvidia-caps/*", GLOB_APPEND, NULL, &devices);
    glob("/dev/dri/renderD*", GLOB_APPEND, NULL, &devices);
    for (size_t i = 0; i < devices.gl_pathc; i++)
        if (access(devices.gl_pathv[i], R_OK) == 0)
            key = hash_text(key, devices.gl_pathv[i]);
    globfree(&devices);

    /* A rank that was handed a GPU may be confined to it in a way that does not show above, so it
     * looks for itself. The bound is for the many ranks that share a few GPUs. */
    for (const char *const *name = device_variables; *name; name++) {
        const char *value = getenv(*name);
        if (value && *value && strchr("0123456789GM", *value))
            return key + 1 + (uint64_t)(place.local_rank >= 0 ? place.local_rank : place.rank) % VIEWS_PER_SETTING;
    }
    return key;
}

__attribute__((format(printf, 3, 4))) static void append(char *facts, size_t room, const char *format, ...)
{
    size_t used = strlen(facts);
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(facts + used, room - used, format, arguments) >= (int)(room - used))
        facts[used] = 0;
    va_end(arguments);
}

static void append_variables(char *facts, size_t room, const char *const *names)
{
    for (; *names; names++)
        if (getenv(*names))
            append(facts, room, "%s=%s\n", *names, getenv(*names));
}

void describe_rank(char *facts, size_t room, const struct settings *settings, struct place place, uint64_t view)
{
    /* Only these few: the rest of the environment is where secrets live. */
    static const char *const slurm_variables[] = {
        "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NODELIST", "SLURM_JOB_CPUS_PER_NODE", "SLURM_CPUS_ON_NODE", NULL};
    append(facts, room, "rank=%ld\nsize=%ld\nview=%016llx\n", place.rank, place.size, (unsigned long long)view);
    append_variables(facts, room, device_variables);
    const char *program = settings->name ? settings->name : basename(settings->program[0]);
    append(facts, room, "program=%.*s\n", (int)strcspn(program, "\n"), program);
    if (container_runtime(settings->program[0]))
        append(facts, room, "container=%s\n", container_runtime(settings->program[0]));
    append_variables(facts, room, slurm_variables);
}
