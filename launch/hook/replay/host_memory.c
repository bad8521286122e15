/* How much of the host's memory the job may still take. The checkpoint's library knows only what the node has. */
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../common/process.h"
#include "replay.h"

#define NONE UINT64_MAX

static uint64_t less(uint64_t one, uint64_t other) { return one < other ? one : other; }
static uint64_t minus(uint64_t one, uint64_t other) { return one - less(one, other); }

static uint64_t number_in(const char *text, uint64_t otherwise)
{
    text += strspn(text, " \t");
    return *text >= '0' && *text <= '9' ? parse_digits(text) : otherwise;
}

/* The number after `key` on the first line that starts with it. */
static uint64_t number_at(const char *folder, const char *name, const char *key, uint64_t otherwise)
{
    char line[PATH_MAX];
    FILE *file = snprintf(line, sizeof line, "%s/%s", folder, name) < PATH_MAX ? fopen(line, "re") : NULL;
    if (!file)
        return otherwise;
    bool is_found = false;
    while (!is_found && fgets(line, sizeof line, file))
        is_found = strncmp(line, key, strlen(key)) == 0;
    fclose(file);
    return is_found ? number_in(line + strlen(key), otherwise) : otherwise;
}

/* A cgroup is within the limits of all above it. Cached files that are not in use give way. */
static uint64_t free_in_cgroup(const char *root, const char *path, bool is_v1, uint64_t node_bytes)
{
    char folder[PATH_MAX];
    int top = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s", root, is_v1 ? "/memory" : "");
    snprintf(folder + top, sizeof folder - (size_t)top, "%s", path);
    uint64_t least = NONE;
    for (char *end = folder + strlen(folder); end >= folder + top; end = strrchr(folder, '/')) {
        *end = 0;
        uint64_t limit = less(number_at(folder, is_v1 ? "memory.limit_in_bytes" : "memory.max", "", NONE), number_at(folder, "memory.high", "", NONE));
        uint64_t used = number_at(folder, is_v1 ? "memory.usage_in_bytes" : "memory.current", "", 0);
        uint64_t cached = number_at(folder, "memory.stat", is_v1 ? "total_inactive_file " : "inactive_file ", 0);
        if (limit < node_bytes)
            least = less(least, minus(limit, minus(used, cached)));
    }
    return least;
}

static uint64_t variable(const char *name) { return getenv(name) ? number_in(getenv(name), 0) : 0; }

size_t free_host_bytes(const char *root)
{
    uint64_t node_bytes = number_at(root, "proc/meminfo", "MemTotal:", 0) << 10;
    uint64_t available = number_at(root, "proc/meminfo", "MemAvailable:", 0) << 10, allowed = NONE;
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(line, "re");
    while (groups && fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = 0;
        const char *path = strstr(line, ":/");
        bool is_v2 = strncmp(line, "0::", 3) == 0;
        if (path && (is_v2 || strstr(line, ":memory:")))
            allowed = less(allowed, free_in_cgroup(root, path + 1, !is_v2, node_bytes));
    }
    if (groups)
        fclose(groups);

    /* With no cgroup, Slurm may poll a job's memory and then kill it. All that is in use may be the job's. */
    uint64_t megabytes = variable("SLURM_MEM_PER_NODE") ?: variable("SLURM_MEM_PER_CPU") * variable("SLURM_CPUS_ON_NODE");
    if (allowed == NONE && megabytes)
        allowed = minus(megabytes << 20, minus(node_bytes, available));
    return less(available, allowed);
}
