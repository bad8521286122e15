/* hpcenergy.h: regions and work for C and C++ programs. MIT licence.
 *
 *     hpcenergy_push("solve");
 *     ...
 *     hpcenergy_add_work(cells);
 *     hpcenergy_pop();
 *
 * There is nothing to link, and the calls do nothing when the program is not profiled. Regions
 * nest, and each thread has its own.
 */
#ifndef HPCENERGY_H
#define HPCENERGY_H

#if defined(__linux__) && defined(__GNUC__)

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/auxv.h>

#ifdef __cplusplus
#define HPCENERGY_CAST_(type, value) reinterpret_cast<type>(value)
#else
#define HPCENERGY_CAST_(type, value) ((type)(value))
#endif

/* Weak references, so that a glibc older than 2.34 needs no -ldl: the preloaded hook brings libdl
 * along. Unlike #pragma weak, they leave the program's own calls of dlopen strong.
 *
 * Code that is not position-independent has the linker fix a missing weak symbol at 0. Going
 * through the global offset table leaves the question to the loader. */
#if defined(__x86_64__) && !defined(__PIC__)
#define HPCENERGY_WEAK_(pointer, name)                                                                 \
    __asm__(".weakref hpcenergy_weak_%=, " #name "; movq hpcenergy_weak_%=@GOTPCREL(%%rip), %0" : "=r"(pointer))
#else
static void *hpcenergy_dlopen_(const char *, int) __attribute__((__weakref__("dlopen")));
static void *hpcenergy_dlsym_(void *, const char *) __attribute__((__weakref__("dlsym")));
#define HPCENERGY_WEAK_(pointer, name) ((pointer) = hpcenergy_##name##_)
#endif

typedef void (*hpcenergy_function_)(void);

/* The hook's function of this name, or NULL. `*cache` holds it, or its own address for none. */
static __inline__ hpcenergy_function_ hpcenergy_find_(void **cache, const char *name)
{
    union {
        void *object;
        hpcenergy_function_ function;
    } found;
    found.object = __atomic_load_n(cache, __ATOMIC_ACQUIRE);
    if (!found.object) {
        void *(*load)(const char *, int);
        void *(*look_up)(void *, const char *);
        int program_errno = errno;
        /* A set-user-ID program must not load what its caller names. */
        const char *path = getauxval(AT_SECURE) ? NULL : getenv("HPCENERGY_HOOK");
        void *hook;
        HPCENERGY_WEAK_(load, dlopen);
        HPCENERGY_WEAK_(look_up, dlsym);
        /* AT_BASE is 0 in a static program, which cannot safely load a library. */
        hook = path && load && look_up && getauxval(AT_BASE) ? load(path, RTLD_NOW) : NULL;
        found.object = hook ? look_up(hook, name) : NULL;
        if (!found.object)
            found.object = cache;
        __atomic_store_n(cache, found.object, __ATOMIC_RELEASE);
        errno = program_errno;
    }
    return found.object == cache ? NULL : found.function;
}

#define HPCENERGY_CALL_(name, type, arguments)                                                         \
    static void *cache;                                                                                \
    hpcenergy_function_ function = hpcenergy_find_(&cache, "hpcenergy_hook_" name);                    \
    if (function)                                                                                      \
    HPCENERGY_CAST_(type, function) arguments

#else
#define HPCENERGY_CALL_(name, type, arguments) (void)sizeof(((type)0)arguments, 0)
#endif

/* Open a region. The name is copied. */
static __inline__ void hpcenergy_push(const char *name)
{
    HPCENERGY_CALL_("push", int (*)(const char *, int), (name, 0));
}

/* Close this thread's innermost region. */
static __inline__ void hpcenergy_pop(void) { HPCENERGY_CALL_("pop", int (*)(int), (0)); }

/* Count work that this rank has done, such as cell iterations. Ranks are summed. */
static __inline__ void hpcenergy_add_work(double amount)
{
    HPCENERGY_CALL_("add_work", void (*)(double), (amount));
}

/* Declare flops done and bytes moved in the innermost region, to place it on a roofline. */
static __inline__ void hpcenergy_add_counts(double flops, double bytes)
{
    HPCENERGY_CALL_("add_counts", void (*)(double, double), (flops, bytes));
}

#endif
