/* Opening and closing regions, and deciding which of their edges are worth a fence. */
#include <math.h>
#include <stdio.h>

#include "../common/lane.h"
#include "hook.h"

/* Waiting in a fence costs nothing in itself, since the device is at work. The cost is the
 * moment for which it then stands idle, which cannot be timed from here: this is a generous
 * figure for one edge. Each fence is a debt that is paid off at 1% of the elapsed time. */
#define FENCE_COST_NS INT64_C(20000)
#define FENCE_DEBT_LIMIT_NS INT64_C(5000000)
#define RARE_NS INT64_C(50000000)

static bool worth_a_fence(struct lane *lane, struct path *path, int64_t time_ns)
{
    if (rank->options.fence != FENCE_AUTO)
        return rank->options.fence == FENCE_ALWAYS;
    if (path->kind != REGION)
        return true;
    /* A region stays backed off for as long as it is frequent. That leaves the budget to the
     * rare ones, and does not spend it on fencing a few of the calls, which resolves nothing. */
    bool rare = time_ns - path->begin_ns > RARE_NS;
    if (path->backed_off && !rare)
        return false;

    int64_t debt_ns = lane->fence_debt_ns - (time_ns - lane->fence_debt_at_ns) / 100;
    lane->fence_debt_at_ns = time_ns;
    path->backed_off = debt_ns > (rare ? 2 : 1) * FENCE_DEBT_LIMIT_NS;
    lane->fence_debt_ns = (debt_ns > 0 ? debt_ns : 0) + (path->backed_off ? 0 : 2 * FENCE_COST_NS);
    return !path->backed_off;
}

static void count_fence(struct lane *lane, int64_t time_ns)
{
    BUMP(lane->fences, 1);
    BUMP(lane->fence_ns, (uint64_t)(time_ns - lane->fence_asked_ns));
}

/* Given in place of FENCED when the fence could not be done after all. It is stored as CAN_FENCE. */
#define UNSAFE_TO_FENCE ((enum fencing)(AT_REST + 1))
/* From Python's sync=True: an edge on the GPU will do in place of the fence. */
#define FENCE_OR_EDGE (AT_REST + 2)

/* Return how an edge is stored, and have the GPU time it if the host may be ahead. */
static inline enum fencing settle(struct lane *lane, struct path *path, enum edge edge, enum fencing fencing, int64_t time_ns)
{
    if (fencing == FENCED)
        return FENCED;
    enum gpu_use use = RELAXED(gpu_state) == NOT_TRACED ? gpu_use(time_ns) : UNTIMED_GPU_WORK;
    if (use == TIMED_GPU_WORK)
        time_edge(lane, path, edge, time_ns);
    else
        path->is_timed = true; /* If the program opens its GPU in this call, the end is due an edge. */
    return use == NO_GPU_WORK ? AT_REST : fencing == UNSAFE_TO_FENCE ? CAN_FENCE : fencing;
}

static enum fencing fence(void) { return wait_for_device() ? FENCED : UNSAFE_TO_FENCE; }

static inline bool begin(struct lane *lane, enum kind kind, const char *label, enum fencing fencing)
{
    uint32_t parent = RELAXED(lane->current), number = 0;
    if (lane->skipped || rank->paths[parent].depth >= MAX_DEPTH)
        rank->too_deep++;
    else
        number = find_path(lane, parent, kind, label);
    if (!number) {
        lane->skipped++;
        return false;
    }

    struct path *path = &rank->paths[number];
    int64_t time_ns = now_ns();
    if (fencing == CAN_FENCE && worth_a_fence(lane, path, time_ns)) {
        lane->fence_asked_ns = time_ns;
        return true;
    }
    if (fencing == FENCED)
        count_fence(lane, time_ns);
    path->fencing = (uint8_t)fencing;
    fencing = settle(lane, path, BEGIN, fencing, time_ns);
    path->begin_ns = time_ns;
    if (lane_move(rank, lane, number, BEGIN, fencing, time_ns))
        wake_sampler();
    return false;
}

static inline bool end(struct lane *lane, enum fencing fencing)
{
    if (lane->skipped) {
        lane->skipped--;
        return false;
    }
    uint32_t number = RELAXED(lane->current);
    if (!number) {
        /* A forked child may close what its parent opened. */
        if (!this_thread.forked)
            rank->stray_ends++;
        return false;
    }
    int64_t time_ns = now_ns();
    if (fencing == CAN_FENCE && rank->paths[number].fencing == FENCED) {
        lane->fence_asked_ns = time_ns;
        return true;
    }
    if (fencing == FENCED)
        count_fence(lane, time_ns);
    if (lane_move(rank, lane, number, END, settle(lane, &rank->paths[number], END, fencing, time_ns), time_ns))
        wake_sampler();
    return false;
}

bool region_begin(enum kind kind, const char *label, enum fencing fencing)
{
    struct lane *lane = thread_lane();
    if (lane)
        return begin(lane, kind, label, fencing);
    this_thread.dropped++;
    return false;
}

void region_count(enum kind kind, const char *label)
{
    struct lane *lane = thread_lane();
    uint32_t parent = this_thread.counted_depth ? this_thread.counted : lane ? RELAXED(lane->current) : 0;
    bool has_room = lane && !lane->skipped && rank->paths[parent].depth < MAX_DEPTH;
    /* Without a path, the calls inside it have none either. */
    uint32_t number = has_room && (parent || !this_thread.counted_depth) ? find_path(lane, parent, kind, label) : 0;
    this_thread.counted_depth++;
    this_thread.counted = number;
    if (!number)
        return;
    BUMP(rank->paths[number].calls, 1);
    if (!RELAXED(rank->ever_paused))
        PUBLISH(rank->ever_paused, 1);
}

void region_end_count(void)
{
    this_thread.counted = --this_thread.counted_depth ? rank->paths[this_thread.counted].parent : 0;
}

bool region_end(enum fencing fencing)
{
    if (!this_thread.lane && this_thread.dropped) {
        this_thread.dropped--;
        return false;
    }
    struct lane *lane = thread_lane();
    return lane && end(lane, fencing);
}

/* With --sync, what brings no fence of its own gets ours. */
static inline enum fencing own_fencing(bool may_sync)
{
    return may_sync && (this_thread.lane || attached()) && rank->options.sync ? CAN_FENCE : CANNOT_FENCE;
}

struct lane *span_begin(enum kind kind, const char *label, bool may_sync)
{
    enum fencing fencing = own_fencing(may_sync);
    struct lane *lane = claim_lane();
    if (lane && begin(lane, kind, label, fencing))
        begin(lane, kind, label, fence());
    return lane;
}

void span_end(struct lane *lane, bool may_sync)
{
    if (!lane || !owns_lane(lane))
        return;
    if (end(lane, own_fencing(may_sync)))
        end(lane, fence());
    lane_release(rank, lane, 0);
}

/* Where CUPTI times the kernels, a region needs no fence. */
static inline enum fencing unless_traced(enum fencing fencing)
{
    return fencing == CAN_FENCE && RELAXED(gpu_state) != NOT_TRACED && !rank->options.sync ? CANNOT_FENCE : fencing;
}

int hpcenergy_hook_push(const char *label, int fencing)
{
    if (fencing == FENCE_OR_EDGE)
        fencing = thread_lane() && rank->options.fence != FENCE_ALWAYS && !rank->options.sync && is_timing_edges() ? CANNOT_FENCE : CAN_FENCE;
    if (fencing != CANNOT_FENCE)
        return region_begin(REGION, label, unless_traced(fencing));
    if (region_begin(REGION, label, own_fencing(true)))
        region_begin(REGION, label, fence());
    return false;
}

void hpcenergy_hook_begin(int kind, const char *label) { region_begin(kind, label, CANNOT_FENCE); }

int hpcenergy_hook_pop(int fencing)
{
    if (fencing != CANNOT_FENCE)
        return region_end(unless_traced(fencing == FENCE_OR_EDGE ? CAN_FENCE : fencing));
    /* Only a region that began with a fence ends with one. */
    const struct lane *lane = this_thread.lane;
    bool was_fenced = lane && rank->options.sync && rank->paths[lane->current % MAX_PATHS].fencing != CANNOT_FENCE;
    if (region_end(was_fenced ? CAN_FENCE : CANNOT_FENCE))
        region_end(fence());
    return false;
}

uint32_t region_depth(void)
{
    const struct lane *lane = this_thread.lane;
    return lane ? rank->paths[lane->current % MAX_PATHS].depth + lane->skipped : 0;
}

void region_end_at(uint32_t depth)
{
    struct lane *lane = this_thread.lane;
    uint16_t inner[MAX_DEPTH];
    uint32_t count = 0;
    while (lane && !lane->skipped && depth && region_depth() > depth && count < MAX_DEPTH) {
        inner[count++] = (uint16_t)RELAXED(lane->current);
        end(lane, CANNOT_FENCE);
    }
    hpcenergy_hook_pop(CANNOT_FENCE);
    while (count--) {
        const struct path *was = &rank->paths[inner[count]];
        uint32_t number = lane->skipped ? 0 : find_path(lane, RELAXED(lane->current), was->kind, rank->text + was->text);
        if (!number) {
            lane->skipped++;
            continue;
        }
        rank->paths[number].fencing = was->fencing;
        rank->paths[number].is_timed = true;
        if (lane_move(rank, lane, number, RESUME, CANNOT_FENCE, now_ns()))
            wake_sampler();
    }
}

void hpcenergy_hook_add_counts(double flops, double bytes)
{
    struct lane *lane = thread_lane();
    uint32_t number = lane && isfinite(flops + bytes) ? find_path(lane, RELAXED(lane->current), COUNTS, "") : 0;
    if (number) {
        BUMP(rank->paths[number].flops, flops);
        BUMP(rank->paths[number].bytes, bytes);
    }
}

void hpcenergy_hook_add_work(double amount)
{
    struct lane *lane = thread_lane();
    if (!lane || !isfinite(amount))
        return;
    BUMP(lane->work, amount);
    uint32_t region = launching_path(), number = region ? find_path(lane, region, COUNTS, "") : 0;
    if (number)
        BUMP(rank->paths[number].work, amount);
}

/* A note travels as a path that is never opened, which also makes repeating it free. */
void hpcenergy_hook_note(const char *key, const char *value)
{
    char text[1024];
    snprintf(text, sizeof text, "%s=%s", key, value);
    struct lane *lane = thread_lane();
    if (lane)
        find_path(lane, 0, NOTE, text);
}
