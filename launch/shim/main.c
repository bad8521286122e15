/* hpcenergy-shim SETTINGS... -- PROGRAM ARGS...
 *
 * Registers one rank, sees that its node has a sampler, and becomes the program. Since it execs,
 * the program's signals, descriptors and exit status are its own. On any trouble the program
 * runs bare.
 */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "../common/ask.h"
#include "../common/container.h"
#include "../common/process.h"
#include "../common/rank_file.h"
#include "../common/replay_file.h"
#include "../common/variables.h"
#include "shim.h"

/* Long enough for Python to start from a busy shared file system. */
enum { START_WAIT_MS = 10000 };

static void set_up_replay(struct replay_settings *replay, const struct settings *settings, int folder, struct place place)
{
    replay->is_on = true;
    replay->ends_program = settings->replay_exit;
    replay->after_ns = (int64_t)settings->replay_after_ms * 1000000;
    snprintf(replay->end_path, sizeof replay->end_path, "%s", settings->replay_end);
    for (int i = 0; i < settings->replay_skips.count; i++) {
        size_t used = strlen(replay->skips);
        snprintf(replay->skips + used, sizeof replay->skips - used, "%s\n", settings->replay_skips.at[i]);
    }
    int fd = place.rank <= 0 ? openat(folder, REPLAY_FILE, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (fd >= 0) {
        posix_fallocate(fd, 0, sizeof(struct replay_file));
        close(fd);
    }
}

/* The file gets its name last, so the sampler never sees it half made. */
static struct rank_file *create_rank_file(const struct settings *settings, int folder, const char *name,
                                          struct place place, uint64_t view)
{
    struct rank_file *file = MAP_FAILED;
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < sizeof *file)
        return NULL; /* Going past the limit would be SIGXFSZ. */
    int fd = openat(folder, "new", O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0)
        return NULL;
    if (ftruncate(fd, sizeof *file) == 0 && posix_fallocate(fd, 0, RANK_BODY) == 0)
        file = mmap(NULL, RANK_BODY, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (file == MAP_FAILED)
        return NULL;
    file->magic = RANK_MAGIC;
    file->pid = getpid();
    file->pid_namespace = pid_namespace();
    file->start_ticks = process_start_ticks(file->pid);
    file->options = settings->options;
    file->is_launcher = has_role(settings, "launcher");
    if (settings->replay)
        set_up_replay(&file->replay, settings, folder, place);
    uint64_t half = settings->options.max_events / 2;
    file->events_allowed = half / WINDOW_PARTS < LEAST_WINDOW_EVENTS ? settings->options.max_events : half;
    file->paths_used = 1;
    file->begin_ns = now_ns();
    describe_role(file->facts, sizeof file->facts / 2, settings);
    describe_rank(file->facts, sizeof file->facts, settings, place, view);
    return renameat(folder, "new", folder, name) == 0 ? file : NULL;
}

/* The device of the folder that lies so many levels above a path, or 0. */
static dev_t device_above(const char *path, int levels)
{
    char copy[PATH_MAX], *folder = copy;
    snprintf(copy, sizeof copy, "%s", path);
    while (levels--)
        folder = dirname(folder);
    struct stat status;
    return stat(folder, &status) == 0 ? status.st_dev : 0;
}

/* The places are those of hpcenergy/store/spool/place.py. */
static bool can_write_spool(const struct settings *settings)
{
    if (access(settings->spool, W_OK | X_OK) == 0)
        return true;
    bool is_missing = errno == ENOENT;
    /* The script has removed it. Its sampler mends it before it answers us. */
    if (strcmp(settings->spool, settings->beside) == 0)
        return has_role(settings, "launcher");
    /* A container may show the job's folder, and something else above it. */
    if (!*settings->beside || (is_missing && device_above(settings->spool, 2) == device_above(settings->beside, 1)))
        return false;
    mkdir(settings->beside, 0777);
    return access(settings->beside, W_OK | X_OK) == 0;
}

/* Returns NULL, or why this rank goes unrecorded. */
static const char *join_recording(const struct settings *settings, struct place place)
{
    if (!can_write_spool(settings))
        return "cannot write to the spool; give --spool a folder on a shared file system";
    if (!settings->sampler.count || access(settings->sampler.at[0], X_OK) != 0)
        return "cannot see hpcenergy's Python; install it on a shared file system";

    char path[FOLDER_BYTES], rank_path[FOLDER_BYTES + 64];
    /* Another step on this node may see other GPUs by the same numbers. */
    uint64_t view = hash_text(view_key(place), settings->run);
    int folder = folder_enter(settings->run, path);
    if (folder < 0)
        return "has no room in /dev/shm or /tmp; free 16 MiB in one of them";
    snprintf(rank_path, sizeof rank_path, "%s/rank-%d-%lld", path, getpid(), (long long)now_ns());
    struct rank_file *file = create_rank_file(settings, folder, strrchr(rank_path, '/') + 1, place, view);
    if (file) {
        share_settings(settings, folder);
        start_sampler_if_needed(settings, folder, path, view);
    }
    folder_remove_if_unused(folder, path);
    folder_unlock(folder);
    if (!file)
        return "cannot make a node-local file; check `ulimit -f` and the room in /dev/shm";

    /* Counters need a reading from before the program starts. */
    struct samplers samplers;
    samplers_open(&samplers, path);
    samplers_ask(&samplers, START_WAIT_MS);
    samplers_close(&samplers);
    int leader = fifo_open(path, ASK_LEADER);
    if (leader >= 0)
        close(leader);
    /* If ours failed and the folder was cleared, this leader is a later rank's, and will not see us. */
    if (leader < 0 || access(rank_path, F_OK) != 0)
        return "could not start a sampler; check that `hpcenergy --version` works there";

    allow_tracer(path);
    set_hook_variables(settings, rank_path);
    file->begin_ns = now_ns();
    if (has_role(settings, "watcher"))
        watch_node(file, path);
    return NULL;
}

/* Our line must not kill the rank when nobody reads its stderr any more. */
static void report(const char *trouble)
{
    struct utsname host;
    void (*before)(int) = signal(SIGPIPE, SIG_IGN);
    if (uname(&host) == 0)
        fprintf(stderr, "hpcenergy: not recording on %s, which %s\n", host.nodename, trouble);
    signal(SIGPIPE, before);
}

static void exec_in(const char *folder, char **program, bool named_in_full)
{
    char path[PATH_MAX], *name = program[0];
    struct stat status;
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path ||
        stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return;
    if (named_in_full)
        program[0] = path;
    execvp(path, program);
    program[0] = name;
}

/* Launchers also look for a bare name outside PATH. */
static void exec_in_folders(const struct words *folders, char **program)
{
    for (int i = 0; i < folders->count && !strchr(program[0], '/'); i++)
        exec_in(folders->at[i], program, false);
}

/* srun puts the full path in argv[0] for ./name and for a name on PATH. Programs find their data by it. */
static void exec_as_srun_does(char **program)
{
    char here[PATH_MAX];
    if (program[0][0] == '.' && getcwd(here, sizeof here))
        exec_in(here, program, true);
    const char *path = strchr(program[0], '/') ? NULL : getenv("PATH");
    char *folders = path ? strdup(path) : NULL;
    for (char *rest = folders, *folder; (folder = strsep(&rest, ":"));)
        exec_in(*folder ? folder : ".", program, true);
    free(folders);
}

int main(int count, char **words)
{
    static struct settings settings = {.run = "", .spool = "", .beside = "", .hook = "",
                                       .launcher = "", .replay_end = ""};
    settings.words = words;
    if (count > 1)
        parse_settings(words + 1, &settings);
    if (count == 2 && strcmp(words[1], "--place") == 0) {
        struct place place = find_place("");
        return printf("%ld %ld %ld\n", place.rank, place.size, place.local_rank) < 0;
    }
    if (!settings.program || !settings.program[0]) {
        fputs("hpcenergy-shim is started by hpcenergy; see `hpcenergy --help`\n", stderr);
        return 2;
    }

    if (settings.follow)
        become_follower(&settings);
    struct place place = find_place(settings.launcher);
    const char *trouble = join_recording(&settings, place);
    if (trouble && place.local_rank <= 0)
        report(trouble);
    else if (!trouble && settings.preload && container_runtime(settings.program[0]))
        settings.program = arrange_container(settings.program);

    if (has_role(&settings, "watcher"))
        return 1;
    /* Or its hook would send it here again. */
    if (trouble && has_role(&settings, "launcher"))
        unsetenv(RANK_VARIABLE);
    if (settings.search_first)
        exec_in_folders(&settings.search, settings.program);
    if (strcmp(settings.launcher, "srun") == 0)
        exec_as_srun_does(settings.program);
    execvp(settings.program[0], settings.program);
    int cause = errno;
    exec_in_folders(&settings.search, settings.program);
    fprintf(stderr, "hpcenergy: cannot run %s: %s\n", settings.program[0], strerror(cause));
    return cause == ENOENT ? 127 : 126;
}
