/* Kokkos 3.6 and older read only KOKKOS_PROFILE_LIBRARY, and newer versions warn if it is set. So it stays
 * unset, and getenv names the hook to a Kokkos that is old. That also serves one that is linked statically,
 * or loaded late by Python, and leaves nothing in the environment for a child with a newer one.
 */
#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/variables.h"
#include "hook.h"

enum { NEAR_BYTES = 1 << 16 };

static char *(*_Atomic next_getenv)(const char *);
static bool may_answer;

__attribute__((constructor)) static void at_load(int count, char **words)
{
    next_getenv = (char *(*)(const char *))dlsym(RTLD_NEXT, "getenv");
    /* An old Kokkos aborts if its variable and this option differ. */
    may_answer = true;
    for (int i = 1; i < count; i++)
        if (strstr(words[i], "--kokkos-tools-library"))
            may_answer = false;
}

/* Allocators and sanitizers ask before any constructor has run, when dlsym is not yet safe. */
static char *real_getenv(const char *name)
{
    char *(*next)(const char *) = RELAXED(next_getenv);
    if (next)
        return next(name);
    size_t length = strlen(name);
    for (char **entry = environ; entry && *entry; entry++)
        if (strncmp(*entry, name, length) == 0 && (*entry)[length] == '=')
            return *entry + length + 1;
    return NULL;
}

/* The part of a program or library that holds the constant `text`, among its other constants. */
struct constants {
    const char *text, *begin, *end;
};

static int find_constants(struct dl_phdr_info *object, size_t size, void *data)
{
    (void)size;
    struct constants *constants = data;
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum; part++) {
        uintptr_t begin = object->dlpi_addr + part->p_vaddr;
        if (part->p_type == PT_LOAD && !(part->p_flags & PF_W) && (uintptr_t)constants->text - begin < part->p_filesz) {
            constants->begin = (const char *)begin;
            constants->end = constants->begin + part->p_filesz;
            return 1;
        }
    }
    return 0;
}

/* A GPU program may have gigabytes of constants, and Kokkos's own lie close together. */
static bool holds(const struct constants *constants, const char *word)
{
    const char *begin = constants->text - constants->begin > NEAR_BYTES ? constants->text - NEAR_BYTES : constants->begin;
    const char *end = constants->end - constants->text > NEAR_BYTES ? constants->text + NEAR_BYTES : constants->end;
    return memmem(begin, (size_t)(end - begin), word, strlen(word)) ||
           memmem(constants->begin, (size_t)(constants->end - constants->begin), word, strlen(word));
}

/* The name that the caller asks for is one of its own constants, and the others tell which Kokkos it is.
 * Its messages are sought, since a compiler may cut the names of its callbacks into pieces. */
static char *tool_for(const char *name)
{
    struct constants constants = {.text = name};
    if (!dl_iterate_phdr(find_constants, &constants) || holds(&constants, KOKKOS_VARIABLE))
        return NULL;
    if (holds(&constants, "--kokkos-tools-args"))
        return real_getenv(HOOK_VARIABLE);
    /* Before 3.4, any tool makes Kokkos fence at every kernel. The user decides whether to pay for that. */
    if (holds(&constants, "Unable to load KokkosP library"))
        hpcenergy_hook_note("old_kokkos", "1");
    return NULL;
}

EXPORT char *getenv(const char *name)
{
    char *value = real_getenv(name);
    return value || strcmp(name, OLD_KOKKOS_VARIABLE) != 0 || !may_answer ? value : tool_for(name);
}
