#include "container.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "variables.h"

#define HOOK_NAME "libhpcenergy.so"

enum { MOST_SETTINGS = 8 };

/* The node's folder, with the hook bound over an empty file in it, so one mount point serves both. */
struct binding {
    char folder[PATH_MAX], inner_hook[PATH_MAX + 32], inner_rank[2 * PATH_MAX];
    const char *inner_folder, *hook;
    struct {
        const char *name, *value;
    } settings[MOST_SETTINGS];
    int count;
};

/* `list` has a space on either side of each word. */
static bool is_one_of(const char *word, const char *list)
{
    size_t length = strlen(word);
    for (const char *at = list + 1; length && (at = strstr(at, word)); at++)
        if (at[-1] == ' ' && at[length] == ' ')
            return true;
    return false;
}

const char *container_runtime(const char *program)
{
    const char *slash = strrchr(program, '/'), *name = slash ? slash + 1 : program, *suffix = strrchr(name, '.');
    if (suffix && strcmp(suffix, ".sif") == 0)
        return "apptainer";
    const char *known = " apptainer singularity bwrap ch-run docker enroot podman podman-hpc sarus shifter udocker ";
    return is_one_of(name, known) ? name : NULL;
}

/* Take our libraries out of LD_PRELOAD. */
static void stop_preloading(void)
{
    const char *old = getenv("LD_PRELOAD");
    char *list = old ? strdup(old) : NULL, *kept = list ? calloc(strlen(list) + 2, 1) : NULL, *rest;
    for (char *entry = kept ? strtok_r(list, ": ", &rest) : NULL; entry; entry = strtok_r(NULL, ": ", &rest))
        if (!strstr(entry, "/libhpcenergy"))
            strcat(strcat(kept, ":"), entry);
    if (kept && *kept)
        setenv("LD_PRELOAD", kept + 1, 1);
    else
        unsetenv("LD_PRELOAD");
    free(kept);
    free(list);
}

/* Kokkos too complains of a tool that it cannot find. The user's own, if any, is named again. */
static void give_back(const char *variable, const char *users_variable)
{
    if (getenv(variable) && getenv(users_variable))
        setenv(variable, getenv(users_variable), 1);
    else
        unsetenv(variable);
}

/* Another tool's library is left where it is. */
static bool traces_gpus(void)
{
    return getenv(CUDA_VARIABLE) && getenv(HOOK_VARIABLE) && strcmp(getenv(CUDA_VARIABLE), getenv(HOOK_VARIABLE)) == 0;
}

void stop_naming_the_hook(void)
{
    stop_preloading();
    give_back(KOKKOS_VARIABLE, NEXT_KOKKOS_VARIABLE);
    give_back(OLD_KOKKOS_VARIABLE, NEXT_KOKKOS_VARIABLE);
    give_back(NVTX_VARIABLE, NEXT_NVTX_VARIABLE);
    if (traces_gpus())
        unsetenv(CUDA_VARIABLE);
}

static bool plan(struct binding *binding, const char *inner_folder)
{
    static const char *const naming_the_hook[] = {HOOK_VARIABLE, KOKKOS_VARIABLE, OLD_KOKKOS_VARIABLE, NVTX_VARIABLE};
    const char *rank_file = getenv(RANK_VARIABLE), *name = rank_file ? strrchr(rank_file, '/') : NULL;
    binding->hook = getenv(HOOK_VARIABLE);
    if (!name || !binding->hook || strlen(rank_file) >= PATH_MAX || access(binding->hook, R_OK) != 0)
        return false;
    memcpy(binding->folder, rank_file, (size_t)(name - rank_file));
    snprintf(binding->inner_hook, sizeof binding->inner_hook, "%s/" HOOK_NAME, binding->folder);
    int mount_point = open(binding->inner_hook, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (mount_point < 0)
        return false;
    close(mount_point);

    binding->inner_folder = inner_folder ? inner_folder : binding->folder;
    snprintf(binding->inner_hook, sizeof binding->inner_hook, "%s/" HOOK_NAME, binding->inner_folder);
    snprintf(binding->inner_rank, sizeof binding->inner_rank, "%s%s", binding->inner_folder, name);
    binding->settings[0].name = RANK_VARIABLE;
    binding->settings[binding->count++].value = binding->inner_rank;
    for (size_t i = 0; i < sizeof naming_the_hook / sizeof *naming_the_hook; i++) {
        if (getenv(naming_the_hook[i])) {
            binding->settings[binding->count].name = naming_the_hook[i];
            binding->settings[binding->count++].value = binding->inner_hook;
        }
    }
    if (traces_gpus()) {
        binding->settings[binding->count].name = CUDA_VARIABLE;
        binding->settings[binding->count++].value = binding->inner_hook;
    }
    return true;
}

static void bind_for_apptainer(struct binding *binding, char **command, bool is_singularity)
{
    /* It cannot make a mount point in a writable image, and would refuse to start. */
    for (char **word = command; *word; word++)
        if (strcmp(*word, "--writable") == 0 || ((*word)[0] == '-' && (*word)[1] != '-' && strchr(*word, 'w')))
            return;
    if (getenv("APPTAINER_WRITABLE") || getenv("SINGULARITY_WRITABLE"))
        return;
    /* Under --contain, /dev/shm takes nothing but devices. */
    if (!plan(binding, "/.hpcenergy") || strpbrk(binding->hook, ":,"))
        return;

    /* Apptainer reads both spellings, and warns if they differ. */
    bool old_spelling = is_singularity || (getenv("SINGULARITY_BIND") && !getenv("APPTAINER_BIND"));
    const char *const binds[] = {"APPTAINER_BIND", "SINGULARITY_BIND"}, *const prefixes[] = {"APPTAINERENV_", "SINGULARITYENV_"};
    const char *users = getenv(binds[0]) ? getenv(binds[0]) : getenv(binds[1]);
    char *list, name[128];
    if (asprintf(&list, "%s%s%s:%s,%s:%s:ro", users ? users : "", users && *users ? "," : "", binding->folder,
                 binding->inner_folder, binding->hook, binding->inner_hook) < 0)
        return;
    for (int spelling = 0; spelling <= (old_spelling || getenv(binds[1])); spelling++) {
        setenv(binds[spelling], list, 1);
        for (int i = 0; i < binding->count; i++) {
            snprintf(name, sizeof name, "%s%s", prefixes[spelling], binding->settings[i].name);
            setenv(name, binding->settings[i].value, 0);
        }
    }
    free(list);
}

/* Where bubblewrap's options end, or 0 if there is one that we do not know. */
static int end_of_bwrap_options(char **command)
{
    static const char *const by_values[] = {
        " --unshare-all --share-net --unshare-user --unshare-user-try --unshare-ipc --unshare-pid --unshare-net"
        " --unshare-uts --unshare-cgroup --unshare-cgroup-try --disable-userns --assert-userns-disabled --clearenv"
        " --new-session --die-with-parent --as-pid-1 --level-prefix ",
        " --argv0 --userns --userns2 --pidns --uid --gid --hostname --chdir --unsetenv --lock-file --sync-fd"
        " --proc --dev --tmpfs --mqueue --dir --seccomp --add-seccomp-fd --block-fd --info-fd --json-status-fd"
        " --cap-add --cap-drop --perms --size --exec-label --file-label --overlay-src --tmp-overlay ",
        (" --setenv --bind --bind-try --dev-bind --dev-bind-try --ro-bind --ro-bind-try --bind-fd --ro-bind-fd"
        " --file --bind-data --ro-bind-data --symlink --chmod "),
    };
    int at = 1;
    while (command[at] && command[at][0] == '-' && strcmp(command[at], "--") != 0) {
        int values = 0;
        while (values < 3 && !is_one_of(command[at], by_values[values]))
            values++;
        for (int i = 0; i <= values; i++)
            if (values == 3 || !command[at++])
                return 0;
    }
    return at;
}

/* The mount point can be made where /dev is new, and is there already where it is the host's. */
static bool bwrap_has_room(char **command, int end, const char *folder)
{
    for (int i = 1; i + 1 < end; i++) {
        const char *place = command[i + 1];
        bool is_above = strcmp(place, "/") == 0 || (strncmp(place, folder, strlen(place)) == 0 && folder[strlen(place)] == '/');
        bool is_new = is_one_of(command[i], " --dev --tmpfs ");
        if (is_above && (is_new || (i + 2 < end && strstr(command[i], "bind") && strcmp(place, command[i + 2]) == 0)))
            return true;
    }
    /* With no root bound, the root is a new tmpfs. */
    for (int i = 1; i + 2 < end; i++)
        if (strstr(command[i], "bind") && strcmp(command[i + 2], "/") == 0)
            return false;
    return true;
}

static char **bind_for_bwrap(struct binding *binding, char **command)
{
    int end = end_of_bwrap_options(command), count = 0;
    while (command[count])
        count++;
    char **words = end && plan(binding, NULL) && bwrap_has_room(command, end, binding->folder)
                       ? calloc((size_t)count + 7 + 3 * MOST_SETTINGS, sizeof *words)
                       : NULL;
    if (!words)
        return command;
    const char *mounts[] = {"--bind", binding->folder, binding->folder, "--ro-bind", strdup(binding->hook), binding->inner_hook};
    char **next = mempcpy(words, command, (size_t)end * sizeof *words);
    next = mempcpy(next, mounts, sizeof mounts);
    for (int i = 0; i < binding->count; i++) {
        const char *setting[] = {"--setenv", binding->settings[i].name, binding->settings[i].value};
        next = mempcpy(next, setting, sizeof setting);
    }
    memcpy(next, command + end, (size_t)(count - end) * sizeof *words);
    return words;
}

char **arrange_container(char **command)
{
    static struct binding binding;
    const char *runtime = container_runtime(command[0]);
    if (strcmp(runtime, "bwrap") == 0)
        command = bind_for_bwrap(&binding, command);
    else if (is_one_of(runtime, " apptainer singularity "))
        bind_for_apptainer(&binding, command, runtime[0] == 's');
    stop_naming_the_hook();
    return command;
}
