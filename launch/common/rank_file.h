/* The node-local file that one rank shares with the sampler.
 *
 * The shim creates it, every process of the rank maps it, and the sampler drains it. It is
 * private to one installation: nothing here is ever stored.
 */
#ifndef HPCENERGY_RANK_FILE_H
#define HPCENERGY_RANK_FILE_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define RANK_MAGIC 0x316b6e6172637068u
/* Beside the rank files: the shim's path and its settings, with a NUL after each. */
#define SETTINGS_FILE "settings"

enum {
    RING_EVENTS = 1 << 18,
    MAX_LANES = 1024,
    MAX_PATHS = 1 << 15,
    SPARE_PATHS = 1024, /* kept for the catch-all region that stands in for further labels */
    MAX_DEPTH = 128,
    TEXT_BYTES = 16 << 20,
    TEXT_STEP = 256 << 10,
    GPU_RING_ROWS = 1 << 16,
    EDGE_RING_ROWS = 1 << 14,
    MAX_CLAIMS = 1024,
};

/* These five are stored: keep them in step with hpcenergy/store/spool/format.py. */
enum kind { REGION, SECTION, PARALLEL_FOR, PARALLEL_REDUCE, PARALLEL_SCAN, DEEP_COPY, SPACING, MPI_CALL, GPU_TEXT = 253, COUNTS, NOTE };
enum edge { BEGIN, END, FORCED_END, PAUSE, RESUME };
enum fencing { CANNOT_FENCE, CAN_FENCE, FENCED, AT_REST /* the process cannot have work on a GPU */ };
enum gpu_kind { GPU_KERNEL, GPU_COPY, GPU_WINDOW_OPENS, GPU_WINDOW_CLOSES, GPU_LOST, GPU_PROCESS_ENDS, GPU_PAUSE, GPU_REPEATS };
/* From FAULTED on, the job ends with it. */
enum replay_outcome { REPEATED, DISTURBED, REFUSED, SKIPPED, NO_MEMORY, NOT_SAVED, FAULTED, HUNG, NOT_RESTORED, ENDED };

/* A stretch may be of the copies that go between a kernel's repeats, or of repeats that made their data fade. */
enum stretch_role { OF_THE_KERNEL, OF_ITS_COPIES, OF_FADED_DATA };

enum fence_mode { FENCE_AUTO, FENCE_ALWAYS, FENCE_NEVER };

#define RELAXED(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define ACQUIRE(field) atomic_load_explicit(&(field), memory_order_acquire)
#define PUBLISH(field, value) atomic_store_explicit(&(field), value, memory_order_release)
/* For a counter with one writer, which needs no locked instruction. */
#define BUMP(field, amount) PUBLISH(field, RELAXED(field) + (amount))

/* A stack of open regions with one writer: a thread, or a section, which may overlap others. */
struct lane {
    _Alignas(128) _Atomic int32_t owner; /* pid; negative in another pid namespace; 0 if free */
    _Atomic int32_t last_owner;          /* which it stays with while that lives, so that claims are rare */
    _Atomic uint32_t current;            /* the innermost open path, or 0 */
    _Atomic uint32_t paused;             /* its time goes to the paths' totals, not the ring */
    uint32_t skipped;                    /* open regions that were past a limit */
    uint32_t last_found;                 /* the path that it looked up last */
    _Atomic int64_t since_ns;            /* when `current` last changed */
    _Atomic int64_t exit_ns;             /* when its process exited under it */
    _Atomic uint64_t kernels, fences, fence_ns;
    _Atomic double work;
    /* In the lane of a process's kernel trace, for the sampler to end that trace if the process is killed: its track,
     * whether CUPTI holds records of it, and when it last looked at its open window, or 0. */
    _Atomic uint16_t gpu_track, holds_records;
    _Atomic int64_t window_checked_ns;
    int64_t fence_debt_ns, fence_debt_at_ns, fence_asked_ns;
};

/* A label under one parent in one lane, so only that lane writes to it. Path 0 is the root. */
struct path {
    _Alignas(64) _Atomic uint32_t ready;
    uint32_t text, length;
    uint16_t parent, lane, followed_by;
    uint8_t kind, depth, fencing, backed_off, is_timed, is_frequent;
    union {
        int64_t begin_ns;
        _Atomic double work; /* in a path of the kind COUNTS */
    };
    /* What happened while the lane was paused. */
    _Atomic uint64_t calls, own_ns;
    union {
        struct {
            _Atomic uint64_t unfenced_calls, fenced_calls;
        };
        /* A path of the kind COUNTS is never opened, and holds what its parent has declared. */
        struct {
            _Atomic double flops, bytes;
        };
    };
};

/* `what` is path | lane << 16 | edge << 32 | fencing << 40 | lap << 48. It is stored last, and
 * the lap tells the sampler that the slot is filled. */
struct event {
    int64_t time_ns;
    _Atomic uint64_t what;
};

/* A kernel or a copy on a GPU, a mark of what was traced when, or a pause for a replay and then each stretch of
 * its repeats. `what` is name | path << 16 | track << 32 | lap << 48, where the name and the track are paths of
 * the kind GPU_TEXT. It is stored last, as in an event. */
struct gpu_row {
    int64_t begin_ns, end_ns;
    uint32_t launch; /* the driver's count of launches, or 0; in a stretch, the number of repeats */
    uint16_t stream;
    uint8_t kind;
    union {
        uint8_t starts_call, outcome, role;
    };
    uint32_t blocks;
    uint32_t call_ns; /* in a pause, a call's time in the program; in a stretch, the mean of the repeats */
    _Atomic uint64_t what;
};

/* When a GPU reached the edge that a lane made at `time_ns`. `what` is the first four bytes of the GPU's UUID
 * | lane << 32 | lap << 48, and is stored last. */
struct edge_row {
    int64_t time_ns, gpu_ns;
    _Atomic uint64_t what;
};

/* A process takes a lane that was not its own before, or its main thread takes one. `number` is the count of
 * claims up to this one, and is stored last. `identity` is a path of the kind GPU_TEXT, or 0. */
struct claim {
    int64_t time_ns;
    int32_t owner;
    uint16_t lane, identity;
    uint32_t is_main;
    _Atomic uint32_t number;
};

/* The options that the hook reads. The shim takes each from its word --NAME=VALUE, in which a dash stands for an
 * underscore. See hpcenergy/model/options.py. */
#define HOOK_OPTIONS(NUMBER, TEXT) \
    NUMBER(fence)                  \
    NUMBER(max_events)             \
    NUMBER(kernels)                \
    NUMBER(all_kernels)            \
    NUMBER(trace_gpus)             \
    NUMBER(spaced)                 \
    NUMBER(sync)                   \
    TEXT(cupti, 4096)

#define NUMBER_FIELD(name) uint64_t name;
#define TEXT_FIELD(name, bytes) char name[bytes];
struct hook_options {
    HOOK_OPTIONS(NUMBER_FIELD, TEXT_FIELD)
};

/* --replay and its options. */
struct replay_settings {
    int64_t after_ns;
    uint8_t is_on, ends_program;
    char skips[4086];    /* one on each line */
    char end_path[4096]; /* a file in which to ask the wrapper to end the job */
};

struct rank_file {
    uint64_t magic;
    int32_t pid;
    uint8_t is_launcher;
    uint64_t pid_namespace, start_ticks;
    _Atomic int64_t begin_ns, end_ns;
    /* How much of the budget the sampler has released so far, and when it will release more. */
    _Atomic uint64_t events_allowed;
    int64_t next_window_ns;
    uint32_t over_budget;
    _Atomic uint32_t has_body, no_space, ever_paused, lanes_used, paths_used;
    _Atomic uint64_t text_used, text_backed;
    _Atomic uint64_t stray_ends, too_deep, unnamed, laneless;
    char facts[7168]; /* key=value lines from the shim */
    _Alignas(128) _Atomic uint64_t head;
    _Alignas(128) _Atomic uint64_t tail;
    _Atomic uint64_t gpu_head, gpu_tail, edge_head, edge_tail;
    _Atomic uint32_t has_gpu_ring;
    struct replay_settings replay;
    _Atomic uint32_t claims_made;
    struct claim claims[MAX_CLAIMS];
    struct hook_options options;
    /* The sampler counts its requests for a window of tracing, and wakes the futex. It asks only while some process
     * on the node is between windows. */
    _Atomic uint32_t window_requests, between_windows;
    _Atomic int64_t window_requested_ns;
    _Atomic uint64_t gpu_launches;

    /* The body takes memory only from the rank's first event on. It starts at 64 KiB, which is a
     * whole number of pages on every architecture. */
    char padding[65536 - 40400 - sizeof(struct hook_options)];
    struct lane lanes[MAX_LANES];
    _Atomic uint16_t table[2 * MAX_PATHS];
    struct path paths[MAX_PATHS];
    struct event ring[RING_EVENTS];
    struct edge_row edge_ring[EDGE_RING_ROWS];
    char text[TEXT_BYTES];
    struct gpu_row gpu_ring[GPU_RING_ROWS];
};

_Static_assert(sizeof(struct path) == 64, "a path is one cache line");

#define RANK_BODY offsetof(struct rank_file, lanes)
_Static_assert(RANK_BODY == 65536, "adjust the padding");

/* Half of the budget is for the start. Later windows each get this part of what is left, if that is of any use. */
enum { WINDOW_PARTS = 24, LEAST_WINDOW_EVENTS = 64 };

static inline int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static inline uint64_t ring_lap(uint64_t index) { return (index / RING_EVENTS + 1) & 0xffff; }
static inline uint64_t gpu_ring_lap(uint64_t index) { return (index / GPU_RING_ROWS + 1) & 0xffff; }
static inline uint64_t edge_ring_lap(uint64_t index) { return (index / EDGE_RING_ROWS + 1) & 0xffff; }

/* `what` is as in a row, without the lap. Returns the row's index. */
static inline uint64_t gpu_ring_put(struct rank_file *file, struct gpu_row row, uint64_t what)
{
    uint64_t index = atomic_fetch_add(&file->gpu_head, 1);
    struct gpu_row *slot = &file->gpu_ring[index % GPU_RING_ROWS];
    memcpy(slot, &row, offsetof(struct gpu_row, what));
    PUBLISH(slot->what, what | gpu_ring_lap(index) << 48);
    return index;
}

#endif
