/* Kokkos 3.6 and older read only KOKKOS_PROFILE_LIBRARY, and newer versions warn if it is set. This notices an
 * old one as it asks for that variable, also if it is linked statically or loaded late by Python.
 *
 * It never answers in the user's place: an old Kokkos aborts if the program names a tool of its own too.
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

__attribute__((constructor)) static void at_load(void) { next_getenv = (char *(*)(const char *))dlsym(RTLD_NEXT, "getenv"); }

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

/* Not memmem: in a program built with AddressSanitizer, that aborts at the padding between two constants. */
__attribute__((no_sanitize_address)) static bool contains(const char *begin, const char *end, const char *word)
{
    size_t length = strlen(word), size = (size_t)(end - begin), skip[256];
    for (size_t byte = 0; byte < 256; byte++)
        skip[byte] = length;
    for (size_t n = 0; n + 1 < length; n++)
        skip[(unsigned char)word[n]] = length - 1 - n;
    for (size_t at = 0; at + length <= size; at += skip[(unsigned char)begin[at + length - 1]]) {
        size_t same = 0;
        while (same < length && begin[at + same] == word[same])
            same++;
        if (same == length)
            return true;
    }
    return false;
}

/* A GPU program may have gigabytes of constants, and Kokkos's own lie close together. */
static bool holds(const struct constants *constants, const char *word)
{
    const char *begin = constants->text - constants->begin > NEAR_BYTES ? constants->text - NEAR_BYTES : constants->begin;
    const char *end = constants->end - constants->text > NEAR_BYTES ? constants->text + NEAR_BYTES : constants->end;
    return contains(begin, end, word) || contains(constants->begin, constants->end, word);
}

/* The name that the caller asks for is one of its own constants, and the others tell which Kokkos it is.
 * Its messages are sought, since a compiler may cut the names of its callbacks into pieces. */
static bool is_old_kokkos(const char *name)
{
    struct constants constants = {.text = name};
    return dl_iterate_phdr(find_constants, &constants) && !holds(&constants, KOKKOS_VARIABLE) &&
           holds(&constants, "Unable to load KokkosP library");
}

EXPORT char *getenv(const char *name)
{
    char *value = real_getenv(name);
    if (!value && strcmp(name, OLD_KOKKOS_VARIABLE) == 0 && is_old_kokkos(name))
        hpcenergy_hook_note("old_kokkos", "1");
    return value;
}
