/* MPI_Comm_spawn. MPI's own daemons start the workers, so only this call can put the shim in front of them.
 *
 * It is built without any MPI's headers: a handle is an integer or a pointer, and takes one register either way.
 */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../interpose/interpose.h"

/* MPI_ERR_OTHER in MPICH, and an error in any MPI. */
enum { NO_SUCH_FUNCTION = 15 };

/* A PMPI tool, or MPI's Fortran binding, comes here once more. */
static __thread bool inside;

/* Only the root's command and words mean anything. Those of other ranks may be any pointers. */
static bool is_root(word root, word communicator, const void *caller)
{
    int (*rank_in)(word, int *) = find_next("PMPI_Comm_rank", caller), own = -1;
    return !inside && rank_in && rank_in(communicator, &own) == 0 && own == (int)root;
}

/* One that we cannot find is left to MPI, which may know of other folders, and reports what is missing. */
static bool can_find(const char *command)
{
    char path[PATH_MAX];
    const char *folders = strchr(command, '/') ? NULL : getenv("PATH");
    for (size_t length; folders && *folders; folders += length + (folders[length] == ':')) {
        length = strcspn(folders, ":");
        if (snprintf(path, sizeof path, "%.*s/%s", (int)length, folders, command) < PATH_MAX && access(path, X_OK) == 0)
            return true;
    }
    return access(command, X_OK) == 0;
}

/* The shim's line for a command and its words, or NULL. */
static char **with_shim(char *command, char **words)
{
    size_t count = 0, own;
    while (words && words[count])
        count++;
    char *between[] = {"--role=spawned", "--search=.", "--", command};
    char **line = command && can_find(command) ? shim_words(4 + count, &own) : NULL;
    if (line)
        memcpy(mempcpy(line + own, between, sizeof between), words ? words : between, count * sizeof *words);
    return line;
}

static void forget(char **line)
{
    if (line)
        free(line[0]);
    free(line);
}

static int forward(const char *name, word *arguments, const void *caller)
{
    void *target = find_next(name, caller);
    bool was_inside = inside;
    inside = true;
    int status = target ? call_function(target, arguments) : NO_SUCH_FUNCTION;
    inside = was_inside;
    return status;
}

static int spawn_one(const char *name, word *a, const void *caller)
{
    char **line = is_root(a[4], a[5], caller) ? with_shim((char *)a[0], (char **)a[1]) : NULL;
    if (line)
        a[0] = (word)line[0], a[1] = (word)(line + 1);
    int status = forward(name, a, caller);
    forget(line);
    return status;
}

static int spawn_several(const char *name, word *a, const void *caller)
{
    int count = (int)a[0];
    if (!is_root(a[5], a[6], caller) || count < 1 || !a[1])
        return forward(name, a, caller);
    char *commands[count], **words[count], **lines[count], *none[] = {NULL};
    for (int i = 0; i < count; i++) {
        commands[i] = ((char **)a[1])[i];
        words[i] = a[2] ? ((char ***)a[2])[i] : none;
        if ((lines[i] = with_shim(commands[i], words[i])))
            commands[i] = lines[i][0], words[i] = lines[i] + 1;
    }
    a[1] = (word)commands, a[2] = (word)words;
    int status = forward(name, a, caller);
    for (int i = 0; i < count; i++)
        forget(lines[i]);
    return status;
}

#define WRAP(name, spawn)                                                                   \
    EXPORT int name(word a, word b, word c, word d, word e, word f, word g, word h, word i) \
    {                                                                                       \
        word arguments[MOST_ARGUMENTS] = {a, b, c, d, e, f, g, h, i};                       \
        return spawn(#name, arguments, __builtin_return_address(0));                        \
    }

WRAP(MPI_Comm_spawn, spawn_one)
WRAP(PMPI_Comm_spawn, spawn_one)
WRAP(MPI_Comm_spawn_multiple, spawn_several)
WRAP(PMPI_Comm_spawn_multiple, spawn_several)
