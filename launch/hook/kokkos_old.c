/* Kokkos 3.6 and older read only KOKKOS_PROFILE_LIBRARY, and newer versions warn if it is set. This notices an
 * old one as it asks for that variable, also if it is linked statically or loaded late by Python.
 *
 * It names the hook only where that is proved to be harmless. Before 3.4, any tool makes Kokkos fence at every
 * kernel. Later versions abort if the program names a tool of its own too, in its code or on its command line.
 */
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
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

/* The option came with 3.4, as did a tool's right to do without fences. */
static bool can_turn_fences_off(const char *name)
{
    struct constants constants = {.text = name};
    return dl_iterate_phdr(find_constants, &constants) && holds(&constants, "between --kokkos-tools-library");
}

/* libstdc++'s string, which holds a short text within it. */
struct string {
    const char *text;
    size_t length;
    union {
        char within[16];
        size_t capacity;
    };
};

/* Kokkos::InitArguments of 3.4 to 3.6. */
struct init_arguments {
    int threads, numa, device, devices, skip_device;
    unsigned char disable_warnings, tune_internals, tool_help;
    struct string tool_lib, tool_args;
};

__attribute__((no_sanitize_address)) static bool may_be_string(const struct string *string)
{
    if (string->text == string->within)
        return string->length < sizeof string->within;
    return string->text && string->length <= string->capacity && string->capacity < 1 << 20;
}

/* How far this thread's stack may be searched from here, or NULL if this is another stack. */
static const char *stack_end(const char *here)
{
    pthread_attr_t attributes;
    void *lowest = NULL;
    size_t bytes = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) != 0)
        return NULL;
    pthread_attr_getstack(&attributes, &lowest, &bytes);
    pthread_attr_destroy(&attributes);
    size_t used = (uintptr_t)here - (uintptr_t)lowest;
    return used < bytes ? here + (bytes - used < NEAR_BYTES ? bytes - used : NEAR_BYTES) : NULL;
}

/* Kokkos::initialize holds its arguments on the stack while it asks. They are known by skip_device, which is
 * 9999 unless the program sets it. True only if some are found, and none of those names a tool. */
__attribute__((no_sanitize_address, noinline)) static bool program_names_no_tool(void)
{
    const char *at = __builtin_frame_address(0), *end = stack_end(at);
    bool is_found = false;
    for (; end && at + sizeof(struct init_arguments) <= end; at += sizeof(void *)) {
        const struct init_arguments *own = (const struct init_arguments *)at;
        if (own->skip_device != 9999 || !may_be_string(&own->tool_lib) || !may_be_string(&own->tool_args))
            continue;
        if (own->tool_lib.length || own->tool_help)
            return false;
        is_found = true;
    }
    return is_found;
}

/* Loading a tool would replace callbacks that the program has set, and end the fences that they get. */
static bool program_has_callbacks(const char *name)
{
    bool (*has_tool)(void) = (bool (*)(void))find_beside("_ZN6Kokkos5Tools20profileLibraryLoadedEv", name);
    return has_tool && has_tool();
}

EXPORT char *getenv(const char *name)
{
    char *value = real_getenv(name), *hook;
    if (value || strcmp(name, OLD_KOKKOS_VARIABLE) != 0 || !is_old_kokkos(name))
        return value;
    /* A tool in the newer variable is one that this Kokkos would not have loaded. */
    if ((hook = real_getenv(HOOK_VARIABLE)) && !real_getenv(NEXT_KOKKOS_VARIABLE) && can_turn_fences_off(name) &&
        program_names_no_tool() && !program_has_callbacks(name) && access(hook, R_OK) == 0)
        return hook;
    hpcenergy_hook_note("old_kokkos", "1");
    return NULL;
}
