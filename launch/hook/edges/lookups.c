/* Standing in for a few of the CUDA driver's functions, however a program finds them: by dlsym, by
 * cuGetProcAddress, or by being linked with the driver. Where a program may have found one past us, it says so.
 */
#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

#include "edges.h"

/* A sanitizer looks up its functions before it can check memory, and before its string functions work. */
#define EARLY __attribute__((no_sanitize_address, no_sanitize_thread, no_sanitize_undefined))

typedef int stand_in(void *real, const word *arguments);

static stand_in get_address;

static int take_cupti(void *real, const word *arguments)
{
    hpcenergy_hook_leave_cupti();
    return call_function(real, arguments);
}

/* By the start of a function's name. The rest is a version, or a suffix such as _ptsz. */
static const struct watched {
    const char *prefix;
    stand_in *call;
} watched[] = {
    {"cuGetProcAddress", get_address},
    {"cuStreamBeginCapture", begin_capture},
    {"cuStreamBeginRecapture", begin_capture},
    {"cuStreamEndCapture", end_capture},
    {"cuLaunchKernel", count_launch},
    {"cuCtxDestroy", end_context},
    {"cuCtxDetach", end_context},
    {"cuDevicePrimaryCtxRelease", end_context},
    {"cuDevicePrimaryCtxReset", end_context},
    /* A profiler begins with one of these. One that is linked with CUPTI reaches interpose/cuda.c. */
    {"cuptiSubscribe", take_cupti},
    {"cuptiActivityRegister", take_cupti},
    {"cuptiActivitySetAttribute", take_cupti},
};

EARLY static bool starts_with(const char *name, const char *prefix)
{
    while (name && *prefix && *name == *prefix)
        name++, prefix++;
    return !*prefix;
}

EARLY static stand_in *stand_in_for(const char *name)
{
    for (size_t i = 0; name && name[0] == 'c' && i < sizeof watched / sizeof *watched; i++)
        if (starts_with(name, watched[i].prefix))
            return watched[i].call;
    return NULL;
}

/* Each version of each function has an address of its own, and gets a slot. */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define EACH_SLOT(X) EIGHT(X, 0) EIGHT(X, 01) EIGHT(X, 02) EIGHT(X, 03) EIGHT(X, 04) EIGHT(X, 05) EIGHT(X, 06) EIGHT(X, 07)
#define WORDS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k

static struct {
    void *_Atomic real;
    stand_in *_Atomic call;
} slots[0100];

#define DEFINE_SLOT(n) \
    static int slot##n(WORDS) { return slots[n].call(slots[n].real, (word[MOST_ARGUMENTS]){ARGUMENTS}); }
#define NAME_SLOT(n) slot##n,
EACH_SLOT(DEFINE_SLOT)
static int (*const slot_functions[])(WORDS) = {EACH_SLOT(NAME_SLOT)};

static void *watching(const char *name, void *real)
{
    stand_in *call = real ? stand_in_for(name) : NULL;
    for (size_t i = 0; call && i < sizeof slots / sizeof *slots; i++) {
        void *held = NULL;
        if (real == slot_functions[i])
            return real;
        if (atomic_compare_exchange_strong(&slots[i].real, &held, real) || held == real) {
            slots[i].call = call;
            return slot_functions[i];
        }
    }
    if (call)
        lose_sight_of_captures();
    return real;
}

static int get_address(void *real, const word *arguments)
{
    int result = call_function(real, arguments);
    void **found = (void **)arguments[1];
    if (result == 0 && found)
        *found = watching((const char *)arguments[0], *found);
    return result;
}

/* The loader binds a linked call to the oldest version of a name, and dlsym passes over a version that is not
 * the default. So these are never found by a program that only asks whether it has CUDA. */
#define LINKED(function)                                                                               \
    EXPORT int unseen_##function(WORDS)                                                                \
    {                                                                                                  \
        static struct symbol symbol = {.name = #function};                                             \
        void *real = find_next_cached(&symbol, __builtin_return_address(0));                           \
        return real ? stand_in_for(#function)(real, (word[MOST_ARGUMENTS]){ARGUMENTS}) : UNKNOWN_CUDA_ERROR; \
    }                                                                                                  \
    __asm__(".symver unseen_" #function ", " #function "@HPCENERGY_UNSEEN");
#define LINKED_AND(function, suffix) LINKED(function) LINKED(function##suffix)

#ifdef SHARED_HOOK
LINKED_AND(cuGetProcAddress, _v2)
LINKED_AND(cuStreamBeginCapture, _ptsz)
LINKED_AND(cuStreamBeginCapture_v2, _ptsz)
LINKED_AND(cuStreamBeginCaptureToGraph, _ptsz)
LINKED_AND(cuStreamBeginRecaptureToGraph, _ptsz)
LINKED_AND(cuStreamEndCapture, _ptsz)
LINKED_AND(cuCtxDestroy, _v2)
LINKED(cuCtxDetach)
LINKED_AND(cuDevicePrimaryCtxRelease, _v2)
LINKED_AND(cuDevicePrimaryCtxReset, _v2)
#endif

typedef void *lookup(void *handle, const char *name);

/* dlvsym passes over every interposer of dlsym, and so finds libc's own. */
EARLY static lookup *libc_dlsym(void)
{
    lookup *found = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    return found ? found : dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
}

/* The definition that ours hides, which may be another interposer's. */
EARLY static void *next(void *_Atomic *known, const char *name)
{
    void *found = RELAXED(*known);
    if (!found)
        *known = found = libc_dlsym()(RTLD_NEXT, name);
    return found;
}

static void *_Atomic next_dlsym, *_Atomic next_dlopen;
static const char probed_name[] = "cuStreamBeginCapture_v2";
static _Atomic bool is_probe_seen;

static void *watching_dlsym(void *handle, const char *name) { return watching(name, ((lookup *)next_dlsym)(handle, name)); }

static void *cupti_dlsym(void *handle, const char *name)
{
    return watching(name, in_attached_cupti(name, ((lookup *)next_dlsym)(handle, name)));
}

/* It must be told the truth when it looks for the functions that it hides. */
static bool is_in_interposer(const void *caller)
{
    Dl_info place;
    return dladdr(caller, &place) && strstr(place.dli_fname, "/libhpcenergy-cuda.so");
}

EARLY void *choose_dlsym(void *handle, const char *name, const char *caller)
{
    extern const char __ehdr_start[] __attribute__((visibility("hidden"))), __etext[] __attribute__((visibility("hidden")));
    lookup *plain = next(&next_dlsym, "dlsym");
    if (name == probed_name)
        is_probe_seen = true;
    if (caller >= __ehdr_start && caller < __etext)
        return plain;
    if (starts_with(name, "cupti"))
        return handle == RTLD_NEXT || handle == RTLD_DEFAULT || is_in_interposer(caller) ? plain : cupti_dlsym;
    if (!stand_in_for(name))
        return plain;
    if (handle != RTLD_NEXT && (handle != RTLD_DEFAULT || plain(RTLD_DEFAULT, name)))
        return watching_dlsym;
    /* Only libc can work out this answer, and then we do not see it. */
    if (is_loaded("/libcuda.so"))
        lose_sight_of_captures();
    return plain;
}

EARLY void *choose_dlopen(const char *path, int flags)
{
    /* Such a library finds libc's dlsym and the driver's functions ahead of ours. */
    if (path && flags & RTLD_DEEPBIND)
        lose_sight_of_captures();
    return next(&next_dlopen, "dlopen");
}

bool sees_lookups(void *driver)
{
    lookup *first = libc_dlsym() ? libc_dlsym()(RTLD_DEFAULT, "dlsym") : NULL;
    return first && first(driver, probed_name) && is_probe_seen;
}
