/* What the parts of libhpcenergy-interpose.so share. It is built without any MPI's headers. */
#ifndef HPCENERGY_INTERPOSE_H
#define HPCENERGY_INTERPOSE_H

#include "../hook/hook.h"

/* The hook is preloaded beside this library, unless a script has taken it out. */
#pragma weak hpcenergy_hook_begin
#pragma weak hpcenergy_hook_pop
#pragma weak hpcenergy_hook_note

/* Any argument of an MPI call. An integer, a pointer and either kind of handle each take one
 * register or stack slot, and the caller clears the stack, so spare arguments do no harm. */
typedef uintptr_t word;
_Static_assert(sizeof(word) == 8, "a large count must fit one word");

enum { MOST_ARGUMENTS = 13 };
/* The same number in the driver and in CUPTI. */
enum { UNKNOWN_CUDA_ERROR = 999 };

/* A function whose place we take. */
struct symbol {
    const char *name;
    struct binding *_Atomic bindings;
};

/* lookup.c: what code at `caller` would have reached under this name without us, or NULL. */
void *find_next(const char *name, const void *caller);
void *find_next_cached(struct symbol *symbol, const void *caller);

/* mpi_world.c */
void note_world(const void *caller);

/* mpi_counts.c: make a large-count call through the function's plain form. */
int call_with_small_counts(void *plain, const char *shape, word *arguments, const void *caller);

static inline int call_function(void *function, const word *a)
{
    typedef int any(word, word, word, word, word, word, word, word, word, word, word, word, word);
    return ((any *)function)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12]);
}

#endif
