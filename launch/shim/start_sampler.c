/* Starting a sampler that shares nothing with the rank: no session, descriptor or signal. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/ask.h"
#include "../common/process.h"
#include "shim.h"

#define STACK_BYTES ((rlim_t)4 << 20)

/* Launchers wait for the rank's pipes and PMI socket to close. The FIFO becomes standard input. */
static void keep_only(int fifo)
{
    dup2(fifo, STDIN_FILENO);
    fcntl(STDIN_FILENO, F_SETFD, 0);
    int nothing = open("/dev/null", O_WRONLY);
    dup2(nothing, STDOUT_FILENO);
    dup2(nothing, STDERR_FILENO);
    DIR *entries = opendir("/proc/self/fd");
    for (struct dirent *entry; entries && (entry = readdir(entries));) {
        int fd = (int)parse_digits(entry->d_name);
        if (fd > STDERR_FILENO && fd != dirfd(entries))
            close(fd);
    }
}

/* The program's Python and preloads are not ours. The wrapper says what our Python needs. */
void clean_environment(const struct words *wanted)
{
    unsetenv("LD_PRELOAD");
    for (char **entry = environ; *entry;) {
        char name[256];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (strncmp(name, "PYTHON", 6) != 0 || !getenv(name) || unsetenv(name) != 0)
            entry++;
    }
    for (int i = 0; i < wanted->count; i++) {
        const char *prefix = "LD_LIBRARY_PATH=", *ranks = getenv("LD_LIBRARY_PATH");
        char *entry = wanted->at[i];
        if (ranks && strncmp(entry, prefix, strlen(prefix)) == 0 && asprintf(&entry, "%s:%s", entry, ranks) < 0)
            continue;
        putenv(entry);
    }
}

/* The rank's limits are meant for the program. */
static void set_own_limits(void)
{
    static const int lifted[] = {RLIMIT_AS, RLIMIT_DATA, RLIMIT_CPU};
    struct rlimit limit;
    for (size_t i = 0; i < sizeof lifted / sizeof *lifted; i++)
        if (getrlimit(lifted[i], &limit) == 0)
            setrlimit(lifted[i], &(struct rlimit){limit.rlim_max, limit.rlim_max});
    /* Each thread reserves a stack as large as this limit, and an arena of 64 MiB. */
    if (getrlimit(RLIMIT_STACK, &limit) == 0)
        setrlimit(RLIMIT_STACK, &(struct rlimit){MIN(STACK_BYTES, limit.rlim_max), limit.rlim_max});
    setenv("MALLOC_ARENA_MAX", "1", 1);
}

static void become_keeper(const struct settings *settings, int fifo, const char *path, char *name, char *view)
{
    char keeper[PATH_MAX + 32] = "";
    if (readlink("/proc/self/exe", keeper, PATH_MAX) < 0 || chdir("/") != 0)
        return;
    strcpy(strrchr(keeper, '/'), "/hpcenergy-keeper");
    keep_only(fifo);
    clean_environment(&settings->sampler_environment);
    set_own_limits();
    signal(SIGCHLD, SIG_DFL);

    /* Off the rank's own core, as far as the job's cpuset allows. */
    cpu_set_t anywhere;
    memset(&anywhere, 0xff, sizeof anywhere);
    sched_setaffinity(0, sizeof anywhere, &anywhere);

    char *command[MAX_WORDS + 5] = {keeper, (char *)path, name, view};
    memcpy(command + 4, settings->sampler.at, (size_t)settings->sampler.count * sizeof *command);
    execv(keeper, command);
}

void start_sampler_if_needed(const struct settings *settings, int folder, const char *path, uint64_t view)
{
    char view_name[32], fifo_name[32] = ASK_LEADER;
    snprintf(view_name, sizeof view_name, "view-%016llx", (unsigned long long)view);
    if (mknodat(folder, view_name, S_IFREG | 0600, 0) != 0)
        return;
    if (faccessat(folder, ASK_LEADER, F_OK, 0) == 0)
        snprintf(fifo_name, sizeof fifo_name, ASK_PREFIX "%016llx", (unsigned long long)view);
    /* Opened here, so that the FIFO has a reader from the moment the folder is unlocked. */
    int fifo = mkfifoat(folder, fifo_name, 0600) == 0 ? openat(folder, fifo_name, O_RDWR | O_CLOEXEC) : -1;
    if (fifo < 0)
        return;

    /* The keeper and the sampler inherit this mask, which is how they ignore the job's signals. */
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    /* Two forks, so that the program has no child that it did not make. */
    pid_t child = fork();
    if (child == 0) {
        setsid();
        if (fork() == 0)
            become_keeper(settings, fifo, path, fifo_name, view_name);
        _exit(0);
    }
    if (child > 0)
        waitpid(child, NULL, 0);
    /* A program that starts with SIGCHLD blocked must not find ours pending. */
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    sigtimedwait(&child_ended, NULL, &(struct timespec){0});
    sigprocmask(SIG_SETMASK, &before, NULL);
    close(fifo);
}
