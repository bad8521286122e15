/* Keeping our libraries in front when `env`, a script or a program starts another with an LD_PRELOAD of its own.
 *
 * The loader is given INTERPOSERS::GIVEN::HOOK. The new program then gets back what it was given, so one
 * that starts itself again until LD_PRELOAD is as it wants does not do so for ever.
 *
 * A child of vfork may call these functions, so they allocate nothing but stack, and take no lock.
 */
#include <dlfcn.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/container.h"
#include "../common/variables.h"
#include "interpose.h"

#define PRELOAD "LD_PRELOAD="
#define MARK "::"
#define REPLACED(X) X(execve) X(execv) X(execvp) X(execvpe) X(fexecve) X(posix_spawn) X(posix_spawnp)

/* An environment that would take more of the stack than this is passed on as it is. */
enum { MOST_STACK_BYTES = 32 << 10 };

/* What goes before and after a given LD_PRELOAD. `hook` is NULL where this library has nothing to keep. */
static char *interposers, *hook;

#define DECLARE(name) static __typeof__(name) *next_##name;
REPLACED(DECLARE)

/* Another library's constructor may start a program before ours has run. */
#define NEXT(name) (next_##name ? next_##name : (__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static char *past(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0 ? (char *)text + strlen(prefix) : NULL;
}

/* The loader obeys the last entry of a name. */
static char **find_entry(char *const *environment, const char *name)
{
    char *const *found = NULL;
    for (; environment && *environment; environment++)
        found = past(*environment, name) ? environment : found;
    return (char **)found;
}

static const char *value_in(char *const *environment, const char *name)
{
    char **entry = find_entry(environment, name);
    return entry ? *entry + strlen(name) : "";
}

static void remember_interposers(const char *preloaded)
{
    char *list = strdup(preloaded), *rest;
    interposers = list ? calloc(strlen(list) + 1, 1) : NULL;
    for (char *entry = interposers ? strtok_r(list, ": ", &rest) : NULL; entry; entry = strtok_r(NULL, ": ", &rest))
        if (strstr(entry, "/libhpcenergy-") && !strstr(interposers, entry))
            strcat(strcat(interposers, *interposers ? ":" : ""), entry);
    free(list);
}

/* The entry is replaced directly, since bash has a setenv of its own. */
static void give_back(char **entry)
{
    const char *mark = past(*entry + strlen(PRELOAD), interposers), *given = mark ? past(mark, MARK) : NULL;
    int length = given ? (int)strlen(given) - (int)(strlen(MARK) + strlen(hook)) : 0;
    char *restored;
    if (length > 0 && past(given + length, MARK) && strcmp(given + length + strlen(MARK), hook) == 0 &&
        asprintf(&restored, PRELOAD "%.*s", length, given) > 0)
        *entry = restored;
}

__attribute__((constructor)) static void at_load(int count, char **words)
{
#define LOOK_UP(name) next_##name = NEXT(name);
    REPLACED(LOOK_UP)
    const char *named_hook = value_in(environ, HOOK_VARIABLE "=");
    remember_interposers(value_in(environ, PRELOAD));
    if (!*named_hook || !interposers || !*interposers || (count > 0 && container_runtime(words[0])))
        return;
    hook = strdup(named_hook);
    if (hook)
        give_back(find_entry(environ, PRELOAD));
}

static bool needs_ours(const char *path, char *const *words, char *const *environment)
{
    const char *given = value_in(environment, PRELOAD);
    /* Whoever empties LD_PRELOAD, or drops our variables, wants a program without us. */
    if (!hook || !*given || strcmp(value_in(environment, HOOK_VARIABLE "="), hook) != 0)
        return false;
    if (past(given, interposers) && strstr(given, hook))
        return false;
    /* ASan's runtime refuses to start behind another library. */
    if (strstr(given, "libasan") || strstr(given, "rt.asan"))
        return false;
    if ((path && container_runtime(path)) || (words && words[0] && container_runtime(words[0])))
        return false;
    /* After a chroot, the loader would complain of libraries that it cannot find. */
    return access(hook, R_OK) == 0;
}

/* The room for a changed environment. It is all 0 if there is to be no change. */
struct room {
    size_t entries, bytes;
};

static struct room room_for(const char *path, char *const *words, char *const *environment)
{
    if (!needs_ours(path, words, environment))
        return (struct room){0};
    struct room room = {1, sizeof(PRELOAD MARK MARK) + strlen(interposers) + strlen(hook)};
    room.bytes += strlen(value_in(environment, PRELOAD));
    while (environment[room.entries - 1])
        room.entries++;
    return room.entries * sizeof(char *) + room.bytes <= MOST_STACK_BYTES ? room : (struct room){0};
}

static char *const *with_ours(char *const *environment, struct room room, char **entries, char *text)
{
    if (!room.entries)
        return environment;
    const char *const parts[] = {PRELOAD, interposers, MARK, value_in(environment, PRELOAD), MARK, hook};
    char *end = text;
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        end = stpcpy(end, parts[i]);
    memcpy(entries, environment, room.entries * sizeof *entries);
    *find_entry(entries, PRELOAD) = text;
    return entries;
}

/* Declares `changed`, which lives until the function returns. */
#define CHANGE(path, words, environment)                                                               \
    struct room room = room_for(path, words, environment);                                             \
    char *entries[room.entries + 1], text[room.bytes + 1];                                             \
    char *const *changed = with_ours(environment, room, entries, text)

EXPORT int execve(const char *path, char *const words[], char *const environment[])
{
    CHANGE(path, words, environment);
    return NEXT(execve)(path, words, changed);
}

EXPORT int execvpe(const char *name, char *const words[], char *const environment[])
{
    CHANGE(name, words, environment);
    return NEXT(execvpe)(name, words, changed);
}

EXPORT int fexecve(int file, char *const words[], char *const environment[])
{
    CHANGE(NULL, words, environment);
    return NEXT(fexecve)(file, words, changed);
}

EXPORT int execv(const char *path, char *const words[])
{
    return needs_ours(path, words, environ) ? execve(path, words, environ) : NEXT(execv)(path, words);
}

EXPORT int execvp(const char *name, char *const words[])
{
    return needs_ours(name, words, environ) ? execvpe(name, words, environ) : NEXT(execvp)(name, words);
}

#define SPAWN(function)                                                                                \
    EXPORT int function(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,     \
                        const posix_spawnattr_t *attributes, char *const words[], char *const environment[]) \
    {                                                                                                  \
        CHANGE(path, words, environment);                                                              \
        return NEXT(function)(child, path, actions, attributes, words, changed);                       \
    }

SPAWN(posix_spawn)
SPAWN(posix_spawnp)

/* glibc's own forms with a list of words go to the kernel without passing the functions above. */
#define LISTED(function, call)                                                                         \
    EXPORT int function(const char *path, const char *first, ...)                                      \
    {                                                                                                  \
        va_list list;                                                                                  \
        size_t count = 1;                                                                              \
        va_start(list, first);                                                                         \
        while (va_arg(list, char *))                                                                   \
            count++;                                                                                   \
        va_end(list);                                                                                  \
        char *words[count + 1];                                                                        \
        words[0] = (char *)first;                                                                      \
        va_start(list, first);                                                                         \
        for (size_t i = 1; i <= count; i++)                                                            \
            words[i] = va_arg(list, char *);                                                           \
        int result = call;                                                                             \
        va_end(list);                                                                                  \
        return result;                                                                                 \
    }

LISTED(execl, execv(path, words))
LISTED(execlp, execvp(path, words))
LISTED(execle, execve(path, words, va_arg(list, char **)))
