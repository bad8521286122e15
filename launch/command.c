/* The hpcenergy command: becomes hpcenergy-python, the script that pip wrote beside it.
 *
 * A job script's modules set PYTHONHOME and PYTHONPATH for the job's Python, and either can kill
 * ours before its first line. Python also changes its environment and signals as it starts, and so
 * does the shell that pip's script goes through when its path has a space. So this notes what the
 * caller gave, for hpcenergy/wrapper/caller_state.py to hand to the job, and sets Python's variables for
 * this installation.
 */
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#define NOTE "HPCENERGY_CALLER_"

static void note_environment(char **given)
{
    char name[64];
    for (int i = 0; given[i]; i++) {
        snprintf(name, sizeof name, NOTE "%d", i);
        setenv(name, given[i], 1);
    }
}

/* One digit a signal, from signal 1: 1 if it is ignored, plus 2 if it is blocked. */
static void note_signals(void)
{
    char states[NSIG] = "";
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        bool ignored = sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
        states[number - 1] = (char)('0' + ignored + 2 * (sigismember(&blocked, number) == 1));
    }
    setenv(NOTE "SIGNALS", states, 1);
}

static bool holds_package(const char *folder)
{
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/hpcenergy/cli/start.py", folder);
    return access(path, F_OK) == 0;
}

static void point_python_at(const char *prefix)
{
    const char *path = getenv("PYTHONPATH");
    char *folders = strdup(path ? path : ""), *rest;
    /* pip's --target puts the package in the prefix itself. Other layouts rely on PYTHONPATH. */
    const char *ours = prefix;
    for (char *next = folders; ours && !holds_package(ours); next = NULL)
        ours = folders ? strtok_r(next, ":", &rest) : NULL;
    if (ours)
        setenv("PYTHONPATH", ours, 1);
    else
        unsetenv("PYTHONPATH");
    free(folders);
    unsetenv("PYTHONHOME");
    unsetenv("PYTHONPLATLIBDIR");
    /* Modules also move or switch off the folder of pip's --user. */
    unsetenv("PYTHONNOUSERSITE");
    setenv("PYTHONUSERBASE", prefix, 1);
}

int main(int count, char **words)
{
    char folder[PATH_MAX], script[PATH_MAX + 32];
    if (!count || !(realpath("/proc/self/exe", folder) || realpath((char *)getauxval(AT_EXECFN), folder))) {
        fputs("hpcenergy: cannot find its own folder; run `python -m hpcenergy` instead\n", stderr);
        return 2;
    }
    *strrchr(folder, '/') = '\0';
    snprintf(script, sizeof script, "%s/hpcenergy-python", folder);
    char *last = strrchr(folder, '/');
    if (last)
        *last = '\0';

    /* The first new variable moves environ to a copy, so this array stays as it is. */
    char **given = environ;
    note_environment(given);
    note_signals();
    point_python_at(folder);
    words[0] = script;
    execv(script, words);
    if (errno == E2BIG)
        execve(script, words, given);
    fprintf(stderr, "hpcenergy: cannot run %s or its Python: %s; install hpcenergy again with pip\n", script,
            strerror(errno));
    return 2;
}
