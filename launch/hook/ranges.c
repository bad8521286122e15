/* The ranges of NVTX and ROCTx as regions. */
#include "handles.h"
#include "labels.h"

/* Each domain has a stack of its own, and they may interleave on a thread. */
static __thread struct {
    uint32_t count, too_deep;
    struct {
        const void *domain;
        uint32_t depth;
    } at[MAX_DEPTH];
} open_ranges;

static struct handles started;
static _Atomic uint64_t last_id;

static int depth_in(const void *domain)
{
    int depth = 0;
    for (uint32_t i = 0; i < open_ranges.count; i++)
        depth += open_ranges.at[i].domain == domain;
    return depth;
}

int hpcenergy_hook_range_push(const void *domain, const char *label)
{
    char room[LABEL_ROOM];
    int level = depth_in(domain);
    hpcenergy_hook_push(without_counters(label, room), CANNOT_FENCE);
    if (open_ranges.count == MAX_DEPTH) {
        open_ranges.too_deep++;
    } else {
        open_ranges.at[open_ranges.count].domain = domain;
        open_ranges.at[open_ranges.count++].depth = region_depth();
    }
    return level;
}

int hpcenergy_hook_range_pop(const void *domain)
{
    if (open_ranges.too_deep) {
        open_ranges.too_deep--;
        hpcenergy_hook_pop(CANNOT_FENCE);
        return MAX_DEPTH;
    }
    uint32_t i = open_ranges.count;
    while (i && open_ranges.at[i - 1].domain != domain)
        i--;
    if (!i) {
        if (thread_lane() && !this_thread.forked)
            rank->stray_ends++;
        return -1;
    }
    region_end_at(open_ranges.at[i - 1].depth);
    for (; i < open_ranges.count; i++) {
        open_ranges.at[i - 1] = open_ranges.at[i];
        open_ranges.at[i - 1].depth--;
    }
    open_ranges.count--;
    return depth_in(domain);
}

uint64_t hpcenergy_hook_range_start(uint64_t id, const char *label)
{
    char room[LABEL_ROOM];
    id = id ? id : ++last_id;
    struct lane *lane = span_begin(SECTION, without_counters(label, room), true);
    if (lane && !handle_put(&started, id, lane))
        span_end(lane, false);
    return id;
}

void hpcenergy_hook_range_stop(uint64_t id) { span_end(handle_get(&started, id, true), true); }
