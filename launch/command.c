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
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

#include "common/caller.h"

static bool holds(const char *folder, const char *name)
{
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return access(path, F_OK) == 0;
}

static void point_python_at(const char *prefix)
{
    /* A virtual environment has the package, so one in PYTHONPATH is somebody else's. */
    const char *path = holds(prefix, "pyvenv.cfg") ? NULL : getenv("PYTHONPATH");
    char *folders = strdup(path ? path : ""), *rest;
    /* pip's --target puts the package in the prefix itself. Other layouts rely on PYTHONPATH. */
    const char *ours = prefix;
    for (char *next = folders; ours && !holds(ours, "hpcenergy/cli/start.py"); next = NULL)
        ours = folders ? strtok_r(next, ":", &rest) : NULL;
    if (ours)
        setenv("PYTHONPATH", ours, 1);
    else
        unsetenv("PYTHONPATH");
    free(folders);
    unsetenv("PYTHONHOME");
    unsetenv("PYTHONPLATLIBDIR");
    /* These are for debugging the job's Python. Ours would stop, crawl or fill the log. */
    static const char *const debugging[] = {
        "PYTHONDEVMODE",           "PYTHONINSPECT",     "PYTHONMALLOC",  "PYTHONMALLOCSTATS", "PYTHONOPTIMIZE",
        "PYTHONPROFILEIMPORTTIME", "PYTHONTRACEMALLOC", "PYTHONVERBOSE", "PYTHONWARNINGS",
    };
    for (size_t i = 0; i < sizeof debugging / sizeof *debugging; i++)
        unsetenv(debugging[i]);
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
    /* The module file puts a copy in PATH that has no python beside it. */
    static const char copy[] = "/libexec/hpcenergy";
    size_t length = strlen(folder);
    if (length >= strlen(copy) && strcmp(folder + length - strlen(copy), copy) == 0)
        strcpy(folder + length - strlen(copy), "/bin");
    snprintf(script, sizeof script, "%s/hpcenergy-python", folder);
    char *last = strrchr(folder, '/');
    if (last)
        *last = '\0';

    /* The first new variable moves environ to a copy, so this array stays as it is. */
    char **given = environ;
    note_caller();
    point_python_at(folder);
    /* A batch script names the libraries that our Python had when it was submitted, if it needs them. */
    const char *libraries = getenv("LD_LIBRARY_PATH");
    char *both;
    if (count > 2 && strcmp(words[1], "batch-job") == 0 && *words[2] &&
        asprintf(&both, "%s%s%s", words[2], libraries && *libraries ? ":" : "", libraries ? libraries : "") > 0)
        setenv("LD_LIBRARY_PATH", both, 1);
    words[0] = script;
    execv(script, words);
    if (errno == E2BIG)
        execve(script, words, given);
    fprintf(stderr, "hpcenergy: cannot run %s or its Python: %s; install hpcenergy again with pip\n", script,
            strerror(errno));
    return 2;
}
