/* Finding when the GPU reaches a region's edge: an event goes behind all of the context's work, and its time is
 * read at a later edge.
 *
 * While any thread waits for the GPU in a copy, a cudaFree or a launch, the driver blocks these calls too. So a
 * thread of ours makes them, and the program's thread gives up on it after a moment.
 */
#include <linux/futex.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../gpu/gpu.h"
#include "edges.h"

/* The driver blocks once about 1,020 events wait. */
enum { MOST_WAITING = 255, MOST_CONTEXTS = 16, SLOW_NS = 200000, PATIENCE_NS = 10000000, FIRST_POLL_NS = 1000000, POLL_NS = 200000000 };
/* The GPU's clock and the host's part by less than one in so many. */
enum { DRIFT = 10000 };

static struct context {
    void *handle;
    uint64_t id;
    uint32_t gpu;
    /* A ring. Those from `read` up to `made` wait, and the one before `read` is kept to measure from. */
    uint32_t made, read;
    struct {
        void *event;
        int64_t time_ns;
        uint32_t launches; /* since the edge before */
        enum budget budget;
        uint16_t lane; /* MAX_LANES if it stands for no edge */
    } edges[MOST_WAITING + 1];
    /* When the GPU reached that one; when it was last seen short of the next; when the clocks were last matched. */
    int64_t reached_ns, behind_ns, matched_ns;
} *contexts[MOST_CONTEXTS];

/* What follows, and the contexts, are for the thread that has set `is_busy`. */
static _Atomic bool is_busy, has_failed;
static struct {
    void *handle;
    int64_t time_ns;
    uint16_t lane, *made_lane;
    enum budget budget;
    int cpu;
} request;
enum { IDLE, ASKED, GIVEN_UP };
static _Atomic unsigned state;
static _Atomic pid_t recorder; /* -1 until it runs */

/* Threads that launch at once may lose a count, which does no harm. */
static _Atomic uint32_t launches;

int count_launch(void *real, const word *arguments)
{
    BUMP(launches, 1);
    if (RELAXED(gpu_state) != NOT_TRACED)
        BUMP(rank->gpu_launches, 1);
    return call_function(real, arguments);
}

/* What an edge costs the GPU. In a program with several streams, it also delays each kernel that is ahead of it. */
static int64_t gpu_cost_ns(int64_t kernels, int64_t waited_ns)
{
    enum { EDGE_NS = 2000, DELAY_NS = 1500, LONGEST_QUEUE = 1024, SHORTEST_KERNEL_NS = 4000 };
    kernels = kernels < LONGEST_QUEUE ? kernels : LONGEST_QUEUE;
    return EDGE_NS + DELAY_NS * (kernels < waited_ns / SHORTEST_KERNEL_NS ? kernels : waited_ns / SHORTEST_KERNEL_NS);
}

static bool take(void) { return !atomic_exchange_explicit(&is_busy, true, memory_order_acquire); }
static void release(void) { PUBLISH(is_busy, false); }

static void put(const struct context *context, uint32_t slot)
{
    /* Each of the rank's processes may overshoot by one row. */
    if (RELAXED(rank->edge_head) - ACQUIRE(rank->edge_tail) >= EDGE_RING_ROWS - MAX_LANES)
        return;
    uint64_t index = atomic_fetch_add(&rank->edge_head, 1);
    struct edge_row *row = &rank->edge_ring[index % EDGE_RING_ROWS];
    row->time_ns = context->edges[slot].time_ns;
    row->gpu_ns = context->reached_ns;
    PUBLISH(row->what, context->gpu | (uint64_t)context->edges[slot].lane << 32 | edge_ring_lap(index) << 48);
    if ((index + 1) % (EDGE_RING_ROWS / 4) == 0)
        wake_sampler();
}

/* The driver gives only the time between two events. The GPU reached an edge no sooner than the host made it or
 * last saw it wait, and no later than now. That holds the sum of those times to the host's clock. */
static void place(struct context *context, int64_t made_ns, float milliseconds, int64_t time_ns)
{
    int64_t earliest_ns = made_ns > context->behind_ns ? made_ns : context->behind_ns;
    int64_t reached_ns = context->reached_ns + (int64_t)(milliseconds * 1e6);
    if (reached_ns - earliest_ns <= (made_ns - context->matched_ns) / DRIFT) {
        reached_ns = earliest_ns;
        context->matched_ns = made_ns;
    }
    context->reached_ns = reached_ns < time_ns ? reached_ns : time_ns;
}

/* Unlike cuEventQuery, asking for the time is safe during a capture. */
static void collect(struct context *context, int64_t time_ns)
{
    for (; context->read != context->made; context->read++) {
        uint32_t slot = context->read % (MOST_WAITING + 1), before = context->reached_ns ? (slot + MOST_WAITING) % (MOST_WAITING + 1) : slot;
        float milliseconds;
        if (cuda.cuEventElapsedTime(&milliseconds, context->edges[before].event, context->edges[slot].event) != 0) {
            context->behind_ns = time_ns;
            return;
        }
        place(context, context->edges[slot].time_ns, milliseconds, now_ns());
        charge(context->edges[slot].budget, gpu_cost_ns(context->edges[slot].launches, context->reached_ns - context->edges[slot].time_ns));
        if (context->edges[slot].lane < MAX_LANES)
            put(context, slot);
    }
}

/* Returns how soon to look again, or 0. Only looking often can tell when the GPU reaches a context's first edge. */
static int64_t collect_all(int64_t time_ns)
{
    int64_t again_ns = 0;
    for (int i = 0; i < MOST_CONTEXTS; i++) {
        if (contexts[i])
            collect(contexts[i], time_ns);
        if (contexts[i] && contexts[i]->read != contexts[i]->made && again_ns != FIRST_POLL_NS)
            again_ns = contexts[i]->reached_ns ? POLL_NS : FIRST_POLL_NS;
    }
    return again_ns;
}

/* Our thread must be out of the driver before that shuts down. It may be stuck there behind another. */
void finish_edges(void)
{
    bool is_taken = false;
    for (int tries = 0; recorder && !has_failed && tries < 100 && !(is_taken = take()); tries++)
        sleep_ns(100000);
    has_failed = true;
    if (is_taken) {
        collect_all(now_ns());
        release();
    }
}

static struct context *follow(void *handle)
{
    int place = -1, device;
    for (int i = MOST_CONTEXTS; i--;)
        if (!contexts[i])
            place = i;
        else if (contexts[i]->handle == handle)
            return contexts[i];
    uint8_t uuid[16];
    struct context *context = place < 0 ? NULL : calloc(1, sizeof *context);
    if (!context || cuda.cuCtxGetId(handle, &context->id) != 0 || cuda.cuCtxGetDevice(&device) != 0 || !cuda_device_uuid(device, uuid)) {
        free(context);
        return NULL;
    }
    context->handle = handle;
    context->gpu = (uint32_t)uuid[0] << 24 | (uint32_t)uuid[1] << 16 | (uint32_t)uuid[2] << 8 | uuid[3];
    /* This runs before the exit handler with which the runtime ends its contexts. */
    static bool has_exit_handler;
    has_exit_handler = has_exit_handler || atexit(finish_edges) == 0;
    return contexts[place] = context;
}

/* Returns how soon to look at the event. A thread with no context goes by the process's only one. */
static int64_t record(void)
{
    void *handle = request.handle ? request.handle : contexts[0] && !contexts[1] ? contexts[0]->handle : NULL;
    struct context *context = handle && cuda.cuCtxSetCurrent(handle) == 0 ? follow(handle) : NULL;
    int64_t again_ns = collect_all(request.time_ns);
    if (!context || context->made - context->read >= MOST_WAITING)
        return again_ns;
    __typeof__(*context->edges) *edge = &context->edges[context->made % (MOST_WAITING + 1)];
    if ((!edge->event && cuda.cuEventCreate(&edge->event, 0) != 0) || cuda.cuCtxRecordEvent(handle, edge->event) != 0) {
        has_failed = true;
        return 0;
    }
    edge->time_ns = request.time_ns;
    edge->lane = request.lane;
    edge->budget = request.budget;
    edge->launches = atomic_exchange(&launches, 0);
    context->made++;
    request.made_lane = &edge->lane;
    return context->reached_ns ? POLL_NS : FIRST_POLL_NS;
}

static void wait_while(unsigned value, const struct timespec *limit) { syscall(SYS_futex, &state, FUTEX_WAIT_PRIVATE, value, limit); }
static void wake(void) { syscall(SYS_futex, &state, FUTEX_WAKE_PRIVATE, 1); }

static void *record_when_asked(void *unused)
{
    recorder = (pid_t)syscall(SYS_gettid);
    for (int64_t again_ns = 0;;) {
        wait_while(IDLE, again_ns ? &(struct timespec){0, again_ns} : NULL);
        if (state == IDLE) {
            if (take()) {
                again_ns = has_failed ? 0 : collect_all(now_ns());
                release();
            }
            continue;
        }
        again_ns = record();
        if (atomic_exchange(&state, IDLE) == ASKED) {
            wake();
            continue;
        }
        /* The program has run on, so this event may be behind later work. */
        if (request.made_lane)
            *request.made_lane = MAX_LANES;
        allow_captures();
        release();
    }
    return unused;
}

/* The asking thread's CPU is free while it waits, and no other has to be woken. */
static void bring_recorder_here(void)
{
    int cpu = sched_getcpu();
    if (recorder > 0 && cpu != request.cpu && cpu >= 0 && cpu < CPU_SETSIZE) {
        cpu_set_t here = {0};
        CPU_SET(request.cpu = cpu, &here);
        syscall(SYS_sched_setaffinity, recorder, sizeof here, &here);
    }
}

bool make_edge(struct lane *lane, int64_t time_ns, enum budget budget, bool is_sample)
{
    /* Our thread may be reading times, and have just been let into the driver. */
    for (int tries = 0; has_failed || !take(); tries++) {
        if (has_failed || state != IDLE || tries == 3)
            return false;
        sleep_ns(20000);
    }
    if (!recorder) {
        recorder = request.cpu = -1;
        has_failed = !start_thread(record_when_asked, NULL);
    }
    if (has_failed || cuda.cuCtxGetCurrent(&request.handle) != 0 || !hold_off_captures()) {
        release();
        return false;
    }
    bring_recorder_here();
    request.time_ns = time_ns;
    request.lane = (uint16_t)(lane - rank->lanes);
    request.budget = budget;
    request.made_lane = NULL;
    state = ASKED;
    wake();
    for (int64_t rest_ns; state == ASKED && (rest_ns = time_ns + PATIENCE_NS - now_ns()) > 0;)
        wait_while(ASKED, &(struct timespec){0, rest_ns});
    if (atomic_compare_exchange_strong(&state, &(unsigned){ASKED}, GIVEN_UP))
        return false;
    bool is_made = request.made_lane;
    if (is_made && is_sample && now_ns() - time_ns > SLOW_NS)
        *request.made_lane = MAX_LANES;
    allow_captures();
    release();
    return is_made;
}

bool have_edges_failed(void) { return has_failed; }

static void forget_ended_contexts(const void *destroyed)
{
    for (int i = 0; i < MOST_CONTEXTS; i++) {
        struct context *context = contexts[i];
        uint64_t id;
        if (context && (context->handle == destroyed || cuda.cuCtxGetId(context->handle, &id) != 0 || id != context->id)) {
            contexts[i] = NULL;
            free(context);
        }
    }
}

/* A context takes its events with it. A primary one keeps its handle, and has a new id if it starts again. */
int end_context(void *real, const word *arguments)
{
    static __thread bool is_inside; /* A library may have a stub that is linked, and looks up the function in turn. */
    hold_off_edges();
    bool has_events = recorder && !is_inside;
    if (has_events) {
        is_inside = true;
        while (!take())
            sleep_ns(1000);
        collect_all(now_ns());
    }
    int result = call_function(real, arguments);
    if (has_events) {
        forget_ended_contexts((void *)arguments[0]);
        is_inside = false;
        release();
    }
    allow_edges();
    return result;
}

void events_in_forked_child(void)
{
    is_busy = false;
    recorder = 0;
    memset(contexts, 0, sizeof contexts);
}
