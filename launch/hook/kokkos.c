/* Kokkos regions, kernels and deep copies. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "../common/lane.h"
#include "kokkos_tool.h"

/* Bits 31-24 of a device id, from Kokkos 3.6 on. Bits 23-17 are the CUDA or HIP ordinal. */
enum { SERIAL, OPENMP, CUDA, HIP, HPX = 5, THREADS };

/* Of so many Kokkos kernels, some have reached the GPU. */
enum { SURELY_LAUNCHED = 20 };
enum { LEAST_PAUSE_NS = 10000000, MOST_PAUSE_NS = 30000000 };

static void (*_Atomic kokkos_fence)(uint32_t device);
static _Atomic uint32_t last_device = UINT32_MAX;

/* A fence waits for running host kernels, so one from inside such a kernel would never return.
 * The count is the process's, since only the thread that launches a kernel is told of it. */
static _Atomic int host_kernels;
static __thread struct {
    uint32_t depth;
    bool on_host;
} in_kernel;

static __thread uint64_t cuda_kernels;

static void fence(void)
{
    void (*function)(uint32_t) = kokkos_fence;
    in_our_fence = true;
    if (function)
        function(0);
    in_our_fence = false;
}

/* A fence may cost all of a program's overlap, which nobody knows beforehand. So it must be asked for. */
static inline enum fencing region_fencing(void)
{
    /* Where CUPTI times the kernels, nothing needs a fence. */
    bool is_traced = RELAXED(gpu_state) != NOT_TRACED;
    bool is_asked = thread_lane() && (rank->options.fence == FENCE_ALWAYS || rank->options.sync || rank->options.kernels);
    return is_asked && RELAXED(kokkos_fence) && !RELAXED(host_kernels) && !is_traced ? CAN_FENCE : CANNOT_FENCE;
}

static enum fencing kernel_fencing(void) { return in_kernel.depth ? CANNOT_FENCE : region_fencing(); }

static inline void begin(enum kind kind, const char *label, enum fencing fencing)
{
    if (region_begin(kind, label, fencing)) {
        fence();
        region_begin(kind, label, FENCED);
    }
}

static inline void end(enum fencing fencing)
{
    if (region_end(fencing)) {
        fence();
        region_end(FENCED);
    }
}

/* Between CUPTI's windows, launches come so fast that even reading the clock for each would show. */
static void begin_work(enum kind kind, const char *label, bool on_host)
{
    this_thread.is_new_call = true;
    if (this_thread.counted_depth || (!on_host && RELAXED(gpu_state) == BETWEEN_WINDOWS))
        region_count(kind, label);
    else
        begin(kind, label, kernel_fencing());
}

static void end_work(void)
{
    this_thread.is_new_call = false;
    if (this_thread.counted_depth)
        region_end_count();
    else
        end(kernel_fencing());
}

static bool timing_kernels(void) { return from_kokkos() && thread_lane() && rank->options.kernels; }

static void note_device(uint32_t device)
{
    uint32_t type = device >> 24;
    char name[16];
    snprintf(name, sizeof name, "%s:%u", type == CUDA ? "cuda" : "hip", device >> 17 & 0x7f);
    if (type == CUDA || type == HIP)
        hpcenergy_hook_note("kokkos_device", name);
    last_device = device >> 17;
}

static void begin_kernel(enum kind kind, const char *label, uint32_t device)
{
    struct lane *lane = from_kokkos() ? thread_lane() : NULL;
    if (!lane)
        return;
    uint32_t type = device >> 24;
    bool on_host = type == SERIAL || type == OPENMP || type == HPX || type == THREADS;
    BUMP(lane->kernels, 1);
    if (!on_host && device >> 17 != RELAXED(last_device))
        note_device(device);
    if (type == CUDA && ++cuda_kernels == SURELY_LAUNCHED)
        expect_launches();
    if (rank->options.kernels)
        begin_work(kind, label, on_host);
    if (in_kernel.depth++ == 0 && (in_kernel.on_host = on_host))
        host_kernels++;
}

/* A fixed cycle that is quicker than the sensor says little about its members. Pauses of random
 * length, around the sensor's own 20 ms, restore that. */
static void space_out(void)
{
    struct lane *lane = thread_lane();
    if (!lane || in_kernel.depth || host_kernels || rank->paths[lane->current % MAX_PATHS].kind == DEEP_COPY)
        return;
    int program_errno = errno;
    uint64_t chance = (uint64_t)now_ns() * UINT64_C(0x9e3779b97f4a7c15) >> 32;
    region_begin(SPACING, "(pause)", CANNOT_FENCE);
    sleep_ns(LEAST_PAUSE_NS + (int64_t)(chance % (MOST_PAUSE_NS - LEAST_PAUSE_NS)));
    region_end(CANNOT_FENCE);
    errno = program_errno;
}

static void end_kernel(void)
{
    if (!from_kokkos() || !in_kernel.depth)
        return;
    if (--in_kernel.depth == 0 && in_kernel.on_host)
        host_kernels--;
    if (rank->options.kernels)
        end_work();
    if (rank->options.spaced)
        space_out();
}

#define KERNEL_CALLBACKS(name, kind)                                                                   \
    void kokkosp_begin_##name(const char *label, uint32_t device, uint64_t *id)                        \
    {                                                                                                  \
        begin_kernel(kind, label, device);                                                             \
        PASS_ON(begin_##name, label, device, id);                                                      \
    }                                                                                                  \
    void kokkosp_end_##name(uint64_t id)                                                               \
    {                                                                                                  \
        PASS_ON(end_##name, id);                                                                       \
        end_kernel();                                                                                  \
    }

KERNEL_CALLBACKS(parallel_for, PARALLEL_FOR)
KERNEL_CALLBACKS(parallel_reduce, PARALLEL_REDUCE)
KERNEL_CALLBACKS(parallel_scan, PARALLEL_SCAN)

void kokkosp_begin_deep_copy(struct kokkos_space to, const char *to_label, const void *to_data,
                             struct kokkos_space from, const char *from_label, const void *from_data,
                             uint64_t bytes)
{
    if (timing_kernels()) {
        char *label;
        if (asprintf(&label, "%s (%.64s) <- %s (%.64s)", to_label, to.name, from_label, from.name) < 0)
            label = NULL;
        begin_work(DEEP_COPY, label, false);
        free(label);
    }
    PASS_ON(begin_deep_copy, to, to_label, to_data, from, from_label, from_data, bytes);
}

void kokkosp_end_deep_copy(void)
{
    PASS_ON(end_deep_copy);
    if (timing_kernels())
        end_work();
}

void kokkosp_push_profile_region(const char *label)
{
    if (from_kokkos())
        begin(REGION, label, region_fencing());
    PASS_ON(push_profile_region, label);
}

void kokkosp_pop_profile_region(void)
{
    PASS_ON(pop_profile_region);
    if (from_kokkos())
        end(region_fencing());
}

void kokkosp_provide_tool_programming_interface(uint32_t count, struct kokkos_interface interface)
{
    if (count > 0)
        kokkos_fence = interface.fence;
    PASS_ON(provide_tool_programming_interface, count, interface);
}

void kokkosp_init_library(int place, uint64_t version, uint32_t device_count, void *devices)
{
    char text[24];
    snprintf(text, sizeof text, "%llu", (unsigned long long)version);
    hpcenergy_hook_note("kokkos_interface", text);
    load_next_tool();
    PASS_ON(init_library, place + 1, version, device_count, devices);
}

void kokkosp_finalize_library(void)
{
    kokkos_fence = NULL;
    PASS_ON(finalize_library);
}
