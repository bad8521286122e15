/* Staying in a job that sets or clears LD_PRELOAD, or drops our variables, before it starts a program.
 *
 * The hook goes on into launchers, and into what usually starts them: scripts, shells, interpreters, `timeout`.
 * Any other program gets just the environment that it was given, since the hook may be why it was changed.
 * The interposers of --mpi and --roctx go on into every program that is given another LD_PRELOAD.
 *
 * The loader is given INTERPOSERS::GIVEN::HOOK. The new program then gets back what it was given, so one
 * that starts itself again until LD_PRELOAD is as it wants does not do so for ever.
 *
 * A child of vfork may call the exec functions, so they allocate nothing but stack, and take no lock.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/container.h"
#include "../common/variables.h"
#include "hook.h"

#define PRELOAD "LD_PRELOAD="
#define MARK "::"
/* In GIVEN's place, if there was no LD_PRELOAD. The loader passes over it. */
#define UNSET " "
/* The rank's file, on its way through an environment that has lost our variables. */
#define CARRIED "HPCENERGY_CARRIED="
#define REPLACED(X) X(execve) X(execv) X(execvp) X(execvpe) X(fexecve) X(posix_spawn) X(posix_spawnp) X(system) X(popen) X(_exit)

/* An environment that would take more of the stack than this is passed on as it is. */
enum { MOST_STACK_BYTES = 32 << 10 };

static const char *const starters[] = {
    "sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "python", "perl", "ruby", "julia", "tclsh", "R", "Rscript",
    "env", "timeout", "time", "nice", "nohup", "setsid", "stdbuf", "taskset", "numactl", "xargs", "make", "flux", NULL};

/* What goes before and after a given LD_PRELOAD, and CARRIED's entry. `hook` is NULL where nothing is to be kept. */
static char *interposers, *hook, *carried;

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

/* Entries are changed directly, since bash has a setenv of its own. */
static void remove_entry(char **entry)
{
    while ((entry[0] = entry[1]))
        entry++;
}

/* If LD_PRELOAD has our marks, put back what was given, and return the hook's path. */
static char *give_back(void)
{
    char **entry = find_entry(environ, PRELOAD), *given = entry ? strstr(*entry, MARK) : NULL, *restored;
    char *last = given ? strrchr(given, ':') : NULL;
    if (!last || last < given + 2 * strlen(MARK) - 1 || last[-1] != ':' || !strstr(last, "/libhpcenergy.so"))
        return NULL;
    given += strlen(MARK);
    if (past(given, UNSET MARK))
        remove_entry(entry);
    else if (asprintf(&restored, PRELOAD "%.*s", (int)(last - 1 - given), given) > 0)
        *entry = restored;
    return last + 1;
}

const char *stay_in_job(const char *program)
{
#define LOOK_UP(name) next_##name = NEXT(name);
    REPLACED(LOOK_UP)
    const char *preloaded = value_in(environ, PRELOAD), *rank_file = value_in(environ, RANK_VARIABLE "=");
    remember_interposers(preloaded);
    const char *path = give_back();
    char **entry = find_entry(environ, CARRIED);
    if (entry) {
        rank_file = *entry + strlen(CARRIED);
        remove_entry(entry);
    }
    if (!path && strstr(preloaded, value_in(environ, HOOK_VARIABLE "=")))
        path = value_in(environ, HOOK_VARIABLE "=");
    /* Our own programs know which of theirs are to have the hook. */
    bool is_ours = past(basename(program), "hpcenergy");
    if (path && *path && *rank_file && interposers && !is_ours && !container_runtime(program) &&
        asprintf(&carried, CARRIED "%s", rank_file) > 0)
        hook = strdup(path);
    return rank_file;
}

void leave_job(void)
{
    hook = NULL;
    stop_naming_the_hook();
    unsetenv(HOOK_VARIABLE);
    unsetenv(OUTPUTS_VARIABLE);
    unsetenv(RANK_VARIABLE);
}

static bool is_script(const char *folder, size_t length, const char *name)
{
    char path[PATH_MAX], start[2];
    if (length + strlen(name) + 2 > sizeof path)
        return false;
    strcpy(stpcpy(mempcpy(path, folder, length), length ? "/" : ""), name);
    int fd = access(path, X_OK) == 0 ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    bool found = fd >= 0 && read(fd, start, 2) == 2 && memcmp(start, "#!", 2) == 0;
    if (fd >= 0)
        close(fd);
    return found;
}

static bool may_start_launchers(const char *path)
{
    const char *name = basename(path);
    size_t length = strcspn(name, "0123456789.");
    for (const char *const *starter = starters; *starter; starter++)
        if (strlen(*starter) == length && past(name, *starter))
            return true;
    if (is_launcher(name) || name != path)
        return is_launcher(name) || is_script("", 0, path);
    for (const char *folder = value_in(environ, "PATH="); *folder; folder += length + (folder[length] == ':'))
        if (is_script(folder, length = strcspn(folder, ":"), name))
            return true;
    return false;
}

/* What is to go in front of the given LD_PRELOAD, or NULL if the environment stays as it is. */
static const char *our_front(const char *path, char *const *words, char *const *environment)
{
    const char *given = value_in(environment, PRELOAD), *rank_file = value_in(environment, RANK_VARIABLE "=");
    /* With an empty variable, hpcenergy keeps its own srun from being recorded. */
    if (!hook || (!*rank_file && find_entry(environment, RANK_VARIABLE "=")))
        return NULL;
    /* ASan's runtime refuses to start behind another library. */
    bool interposes = *interposers && *given && *rank_file && !strstr(given, "libasan") && !strstr(given, "rt.asan");
    if (*rank_file && strstr(given, hook) && (!interposes || past(given, interposers)))
        return NULL;
    if ((path && container_runtime(path)) || (words && words[0] && container_runtime(words[0])))
        return NULL;
    /* After a chroot, the loader would complain of libraries that it cannot find. */
    if (!(interposes || (path && may_start_launchers(path))) || access(hook, R_OK) != 0)
        return NULL;
    return interposes ? interposers : "";
}

/* The room for a changed environment. It is all 0 if there is to be no change. */
struct room {
    const char *front;
    size_t entries, bytes;
};

static struct room room_for(const char *path, char *const *words, char *const *environment)
{
    int program_errno = errno;
    struct room room = {.front = our_front(path, words, environment)};
    errno = program_errno;
    if (!room.front)
        return room;
    room.bytes = sizeof(PRELOAD MARK UNSET MARK) + strlen(room.front) + strlen(value_in(environment, PRELOAD)) + strlen(hook);
    while (environment && environment[room.entries])
        room.entries++;
    room.entries += 3;
    return room.entries * sizeof(char *) + room.bytes <= MOST_STACK_BYTES ? room : (struct room){0};
}

static void write_preload(char *text, const char *front, char *const *environment)
{
    const char *given = find_entry(environment, PRELOAD) ? value_in(environment, PRELOAD) : UNSET;
    const char *const parts[] = {PRELOAD, front, MARK, given, MARK, hook};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        text = stpcpy(text, parts[i]);
}

static char *const *with_ours(char *const *environment, struct room room, char **entries, char *text)
{
    if (!room.entries)
        return environment;
    write_preload(text, room.front, environment);
    size_t count = 0;
    for (; environment && environment[count]; count++)
        entries[count] = environment[count];
    entries[count] = entries[count + 1] = entries[count + 2] = NULL;
    char **preload = find_entry(entries, PRELOAD);
    *(preload ? preload : &entries[count++]) = text;
    if (!find_entry(entries, RANK_VARIABLE "="))
        entries[count] = carried;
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
    store_kernels_before_leaving();
    return NEXT(execve)(path, words, changed);
}

EXPORT int execvpe(const char *name, char *const words[], char *const environment[])
{
    CHANGE(name, words, environment);
    store_kernels_before_leaving();
    return NEXT(execvpe)(name, words, changed);
}

EXPORT int fexecve(int file, char *const words[], char *const environment[])
{
    CHANGE(NULL, words, environment);
    store_kernels_before_leaving();
    return NEXT(fexecve)(file, words, changed);
}

EXPORT int execv(const char *path, char *const words[])
{
    store_kernels_before_leaving();
    return room_for(path, words, environ).entries ? execve(path, words, environ) : NEXT(execv)(path, words);
}

EXPORT int execvp(const char *name, char *const words[])
{
    store_kernels_before_leaving();
    return room_for(name, words, environ).entries ? execvpe(name, words, environ) : NEXT(execvp)(name, words);
}

/* Python's forked workers end this way. */
EXPORT void _exit(int status)
{
    store_kernels_before_leaving();
    NEXT(_exit)(status);
    __builtin_unreachable();
}

EXPORT void _Exit(int status) { _exit(status); }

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

static char *put_quoted(char *end, const char *text)
{
    *end++ = '\'';
    for (; *text; text++)
        end = *text == '\'' ? stpcpy(end, "'\\''") : mempcpy(end, text, 1);
    return stpcpy(end, "' ");
}

/* Nor does the shell of system and popen. So it is told to start another, which has the hook. */
static char *with_hook(const char *line)
{
    struct room room = line ? room_for("sh", NULL, environ) : (struct room){0};
    /* Linux takes no word of more than 128 KiB. */
    size_t bytes = room.entries ? 4 * (room.bytes + strlen(carried) + strlen(line)) + 64 : 0;
    char preload[room.bytes + 1], *changed = bytes && bytes < 128 << 10 ? malloc(bytes) : NULL;
    if (changed) {
        write_preload(preload, room.front, environ);
        char *end = put_quoted(put_quoted(stpcpy(changed, "export "), preload), carried);
        strcpy(put_quoted(stpcpy(end, "; exec /bin/sh -c "), line), "sh");
    }
    return changed;
}

#define SHELL(type, function, parameters, ...)                                                         \
    EXPORT type function parameters                                                                    \
    {                                                                                                  \
        char *changed = with_hook(line);                                                               \
        type result = NEXT(function)(changed ? changed : line, ##__VA_ARGS__);                         \
        free(changed);                                                                                 \
        return result;                                                                                 \
    }

SHELL(int, system, (const char *line))
SHELL(FILE *, popen, (const char *line, const char *mode), mode)
