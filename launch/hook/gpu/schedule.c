/* When to trace, so that it costs about 1% of the program's time and the spool stays bounded.
 *
 * Tracing earns credit as time passes, and spends it on each launch. While the credit lasts, everything
 * is traced. After that there are windows. The waits between them double, since a program's main loop often follows
 * its first launches within seconds, until each wait earns what a window costs.
 */
#include "gpu.h"

/* On an H100, launch-bound programs lost 1.4 to 4 us for each traced launch, and about 18 ms for attaching and detaching. */
#define LAUNCH_COST_NS 2500
#define ATTACH_COST_NS (25 * MILLISECOND)
#define ALLOWED 0.01
/* Enough for the start-up of most programs, and for all of a short one. */
#define FIRST_CREDIT_NS (60 * MILLISECOND)
#define WINDOW_CREDIT_NS (12 * MILLISECOND)
#define SHORTEST_WINDOW_NS (60 * MILLISECOND)
#define SLOT_NS (INT64_C(1) << 26)
#define FIRST_LEVEL 5 /* a window in each 2 s */
#define MOST_LEVELS 24

/* Even --all-kernels turns to windows after so many budgets of rows, or the spool would have no bound. */
#define ALL_KERNELS_BUDGETS 5.0

/* The rows that count against the rank's budget. This starts below zero under --all-kernels, and under --replay,
 * which traces a short run whole, and a long one for as long as it has kernels to choose. */
static double rows_spent(void)
{
    double free_budgets = rank->options.all_kernels || replay_needs_trace() ? ALL_KERNELS_BUDGETS : rank->replay.is_on;
    return (double)RELAXED(rank->gpu_head) - free_budgets * (double)rank->options.max_events;
}

bool schedule_is_free(void) { return rows_spent() < 0; }

/* Less is allowed as the rank's budget of rows is used, so the budget lasts for a job of any length. */
static double allowed(void)
{
    double left = 1 - rows_spent() / (double)(rank->options.max_events + 1);
    return left > 0 ? ALLOWED * left * left : 0;
}

bool schedule_has_rows(void) { return allowed() > 0; }

void schedule_open(struct schedule *schedule)
{
    bool is_first = !schedule->windows;
    int64_t time_ns = now_ns();
    uint64_t work = is_first ? 0 : traced_work;
    *schedule = (struct schedule){is_first ? FIRST_CREDIT_NS : WINDOW_CREDIT_NS, time_ns, time_ns, work, work,
                                  schedule->windows + 1};
}

bool schedule_is_spent(struct schedule *schedule)
{
    int64_t time_ns = now_ns();
    uint64_t work = traced_work;
    schedule->credit_ns += (int64_t)(allowed() * (double)(time_ns - schedule->checked_ns));
    if (schedule->credit_ns > FIRST_CREDIT_NS)
        schedule->credit_ns = FIRST_CREDIT_NS;
    schedule->credit_ns -= (int64_t)(work - schedule->work_at_check) * LAUNCH_COST_NS;
    schedule->checked_ns = time_ns;
    schedule->work_at_check = work;
    return !schedule_is_free() && schedule->credit_ns < 0 && time_ns - schedule->opened_ns >= SHORTEST_WINDOW_NS;
}

/* One slot of each block of 2^level, at an irregular place so that it cannot beat with the program's steps.
 * It is also the slot of every smaller block that holds it, and goes by the time of day. So all ranks trace
 * at the same moments, however often each does: they stall together, and a shared GPU is seen whole. */
static int64_t slot_of(int64_t block, int level)
{
    for (; level > 0; level--) {
        uint64_t hash = ((uint64_t)block * MOST_LEVELS + (uint64_t)level) * UINT64_C(0x9e3779b97f4a7c15);
        hash = (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
        block = 2 * block + (int64_t)(hash >> 63);
    }
    return block;
}

int64_t schedule_wait_ns(const struct schedule *schedule)
{
    double launches = (double)(schedule->work_at_check - schedule->work_at_opening);
    double earned_ns = allowed() * (double)(schedule->checked_ns - schedule->opened_ns);
    double owed_ns = launches * LAUNCH_COST_NS - earned_ns + (must_stay_attached ? 0 : ATTACH_COST_NS);
    bool has_half_of_rows = allowed() > ALLOWED / 4;
    int most_level = has_half_of_rows ? FIRST_LEVEL + schedule->windows - 1 : MOST_LEVELS, level = 0;
    while (level < most_level && level < MOST_LEVELS - 1 && allowed() * (double)(SLOT_NS << level) < owed_ns)
        level++;
    int64_t rest_ns = (SLOT_NS << level) / 4;

    struct timespec day;
    clock_gettime(CLOCK_REALTIME, &day);
    int64_t time_ns = day.tv_sec * INT64_C(1000000000) + day.tv_nsec, block = (time_ns + rest_ns) / (SLOT_NS << level);
    int64_t wait_ns = slot_of(block, level) * SLOT_NS - time_ns;
    return wait_ns > rest_ns ? wait_ns : slot_of(block + 1, level) * SLOT_NS - time_ns;
}
