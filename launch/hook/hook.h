/* What the parts of libhpcenergy.so share. Only what is marked EXPORT leaves the library. */
#ifndef HPCENERGY_HOOK_H
#define HPCENERGY_HOOK_H

#include <errno.h>
#include <stdbool.h>

#include "../common/rank_file.h"
#include "glibc_compat.h"

#define EXPORT __attribute__((visibility("default")))

struct thread {
    struct lane *lane;
    uint64_t dropped; /* open regions that found no lane */
    bool forked;
    uint32_t counted, counted_depth; /* the innermost open region that is only counted, and how many are open */
    bool is_new_call;                /* its Kokkos kernel has launched nothing yet */
    bool is_probing;                 /* its CUDA calls are ours */
    struct sampling {                /* of edges; see edges/budget.c */
        uint32_t in_run, to_skip, skipped;
        int64_t since_ns;
    } sampling;
};

extern __thread struct thread this_thread;

/* attach.c: `rank` may be used once one of these has returned true or a lane. */
extern struct rank_file *rank;
bool attached(void);
struct lane *claim_lane(void);
struct lane *claim_thread_lane(void);
bool owns_lane(struct lane *lane); /* false in a child that was forked after the claim */
bool back_text(uint64_t end);
bool back_gpu_ring(void);
/* The region that work belongs to if this thread launches it now. */
uint32_t launching_path(void);
bool may_follow_launchers(void);
int open_node_file(const char *name);
void *map_node_file(const char *name, size_t bytes);
void wake_sampler(void);
void ask_samplers(void); /* returns once what is in the rings is in the spool */
void lock_process(void);
void unlock_process(void);

static inline struct lane *thread_lane(void)
{
    struct lane *lane = this_thread.lane;
    return lane ? lane : claim_thread_lane();
}

/* claims.c: tell the sampler whose lane this now is. */
void note_claim(struct lane *lane, bool is_main);

/* exec.c: see that the hook goes on into the job's next programs, and return the rank's file or "". */
const char *stay_in_job(const char *program);
/* Let what this process starts be no part of the job. */
void leave_job(void);

/* follow.c: if this process is a launcher, start it anew so that its ranks are recorded. */
void follow_launcher(int count, char **words, const char *rank_file);
/* Tell the wrapper of the files into which this program's output was redirected. */
void follow_output(const char *program);
bool is_launcher(const char *name);
/* The shim and its settings, with room for so many more words and a NULL; or NULL. Free both it and its first word. */
char **shim_words(size_t more, size_t *count);

/* interpose/lookup.c: the name as the library that holds `address` and its dependencies define it, or NULL. */
void *find_beside(const char *name, const void *address);

/* paths.c: the path for this label under `parent`, or 0 if there is no room for it. */
uint32_t find_path(struct lane *lane, uint32_t parent, enum kind kind, const char *label);

/* regions.c. With CAN_FENCE, true means that nothing was recorded yet: wait for the device,
 * then call again with FENCED. */
bool region_begin(enum kind kind, const char *label, enum fencing fencing);
bool region_end(enum fencing fencing);
/* A call that is counted and not timed, which costs less. */
void region_count(enum kind kind, const char *label);
void region_end_count(void);
/* For what may overlap other regions, or end on another thread. NULL is a valid handle. */
struct lane *span_begin(enum kind kind, const char *label, bool may_sync);
void span_end(struct lane *lane, bool may_sync);
/* How many regions this thread has open; and ending the one at such a depth, while those inside it go on. */
uint32_t region_depth(void);
void region_end_at(uint32_t depth);

/* devices.c. Waiting returns false, without having waited, where that could break a CUDA graph's capture. */
bool wait_for_device(void);
bool cuda_wait_unless_graphs(void); /* from a thread of our own */
bool use_context(void *context);
bool wait_for_context(void); /* the one in use, whatever that may break */
void *cuda_function(const char *name);
bool cuda_uses_one_primary_context(void);
bool cuda_device_uuid(int device, uint8_t uuid[16]);
bool is_loaded(const char *part_of_path);
bool has_cuda_context(void);
bool has_other_gpu_runtime(void); /* as of the last call of has_cuda_context */
bool can_time_edges(void);

/* edges/: whether this process can have work on a GPU, and whether edges can time it. */
extern _Atomic enum gpu_use { NO_GPU_WORK, TIMED_GPU_WORK, UNTIMED_GPU_WORK } known_use;
extern _Atomic int64_t use_known_until_ns;
enum gpu_use find_gpu_use(int64_t time_ns);

static inline enum gpu_use gpu_use(int64_t time_ns)
{
    return time_ns < ACQUIRE(use_known_until_ns) ? RELAXED(known_use) : find_gpu_use(time_ns);
}

bool is_timing_edges(void);
/* Under TIMED_GPU_WORK, time this edge if the budget allows. */
void time_edge(struct lane *lane, struct path *path, enum edge edge, int64_t time_ns);
void finish_edges(void);
void edges_in_forked_child(void);
/* After true, no capture is open or begins until allow_captures. */
bool hold_off_captures(void);
void allow_captures(void);
/* Whether the program's calls of dlsym reach us, and whether it may have found the driver past us all the same. */
bool sees_lookups(void *driver);
bool has_lost_sight(void);

/* gpu/session.c: whether CUPTI times this process's kernels. */
extern _Atomic enum gpu_state { NOT_TRACED, IN_WINDOW, BETWEEN_WINDOWS } gpu_state;
void expect_launches(void);
/* gpu/find_cupti.c: the function that a program's own profiler is to have in place of the one that it found. */
void *in_attached_cupti(const char *name, void *found);
void store_kernels_before_leaving(void); /* by _exit or exec; safe in a signal handler, and after vfork */

#define MILLISECOND INT64_C(1000000)

static inline void sleep_ns(int64_t length_ns)
{
    struct timespec rest = {length_ns / (1000 * MILLISECOND), length_ns % (1000 * MILLISECOND)};
    while (nanosleep(&rest, &rest) != 0 && errno == EINTR)
        continue;
}

EXPORT int hpcenergy_hook_push(const char *label, int fencing);
EXPORT void hpcenergy_hook_begin(int kind, const char *label); /* for the interposer; never fenced */
EXPORT int hpcenergy_hook_pop(int fencing);
EXPORT void hpcenergy_hook_add_work(double amount);
EXPORT void hpcenergy_hook_add_counts(double flops, double bytes);
EXPORT void hpcenergy_hook_note(const char *key, const char *value);
/* For the CUDA interposer. */
EXPORT void hpcenergy_hook_leave_cupti(void);

/* ranges.c. Push and pop return the range's level in its domain. An id of 0 asks for a new one. */
EXPORT int hpcenergy_hook_range_push(const void *domain, const char *label);
EXPORT int hpcenergy_hook_range_pop(const void *domain);
EXPORT uint64_t hpcenergy_hook_range_start(uint64_t id, const char *label);
EXPORT void hpcenergy_hook_range_stop(uint64_t id);

#endif
