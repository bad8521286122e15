/* Moving a lane from one region to another: the hot path.
 *
 * An edge goes into the ring. When the ring is full or the budget is spent, the lane pauses and
 * adds to its paths' totals instead, so it never blocks and no call or nanosecond is lost.
 */
#ifndef HPCENERGY_LANE_H
#define HPCENERGY_LANE_H

#include <stdbool.h>

#include "rank_file.h"

/* Lanes check for room and then take a slot, unlocked. Each may overshoot by one event, and
 * must then still be able to say that it pauses. */
enum { RING_LIMIT = RING_EVENTS - 2 * MAX_LANES };

static inline bool ring_below(struct rank_file *rank, uint64_t fill)
{
    uint64_t tail = ACQUIRE(rank->tail), head = RELAXED(rank->head);
    return head - tail < fill && head < RELAXED(rank->events_allowed);
}

/* True each time another quarter of the ring has been filled. */
static inline bool ring_put(struct rank_file *rank, struct lane *lane, uint64_t path, uint64_t edge,
                            uint64_t fencing, int64_t time_ns)
{
    uint64_t index = atomic_fetch_add_explicit(&rank->head, 1, memory_order_acq_rel);
    struct event *event = &rank->ring[index % RING_EVENTS];
    uint64_t number = (uint64_t)(lane - rank->lanes);
    /* The sampler's core last held this part of the ring, and the next locked add would wait for it. */
    __builtin_prefetch(&rank->ring[(index + 32) % RING_EVENTS], 1);
    event->time_ns = time_ns;
    PUBLISH(event->what, path | number << 16 | edge << 32 | fencing << 40 | ring_lap(index) << 48);
    return (index + 1) % (RING_EVENTS / 4) == 0;
}

/* Begin or end `path`, or go on in it with RESUME, which is no new call.
 * True if the sampler should be woken to drain the ring. */
static inline bool lane_move(struct rank_file *rank, struct lane *lane, uint32_t path, enum edge edge,
                             enum fencing fencing, int64_t time_ns)
{
    uint32_t before = RELAXED(lane->current);
    int64_t since_ns = RELAXED(lane->since_ns);
    bool was_paused = RELAXED(lane->paused);
    bool paused = !ring_below(rank, was_paused ? RING_EVENTS / 2 : RING_LIMIT);
    bool wake = false;

    /* The sampler adds the open stretch to the totals. In this order it can miss a stretch
     * until its next look, but cannot count one twice. */
    PUBLISH(lane->since_ns, time_ns);
    PUBLISH(lane->current, edge == BEGIN || edge == RESUME ? path : rank->paths[path].parent);
    if (was_paused && before)
        BUMP(rank->paths[before].own_ns, (uint64_t)(time_ns - since_ns));

    if (paused != was_paused) {
        PUBLISH(rank->ever_paused, 1);
        PUBLISH(lane->paused, paused);
        wake = ring_put(rank, lane, before, paused ? PAUSE : RESUME, CANNOT_FENCE, time_ns);
    }
    if (!paused)
        return ring_put(rank, lane, path, edge, fencing, time_ns) || wake;
    if (edge == BEGIN) {
        struct path *begun = &rank->paths[path];
        BUMP(begun->calls, 1);
        BUMP(begun->unfenced_calls, fencing == CAN_FENCE);
        BUMP(begun->fenced_calls, fencing >= FENCED);
    }
    return wake;
}

/* End what is still open, marked as forced, and free the lane. */
static inline void lane_release(struct rank_file *rank, struct lane *lane, int64_t time_ns)
{
    if (time_ns < RELAXED(lane->since_ns))
        time_ns = RELAXED(lane->since_ns);
    for (int depth = 0; depth <= MAX_DEPTH; depth++) {
        uint32_t open = RELAXED(lane->current);
        if (open == 0 || open >= MAX_PATHS)
            break;
        lane_move(rank, lane, open, FORCED_END, CANNOT_FENCE, time_ns);
    }
    lane->skipped = 0;
    PUBLISH(lane->gpu_track, 0);
    PUBLISH(lane->exit_ns, 0);
    PUBLISH(lane->owner, 0);
}

#endif
