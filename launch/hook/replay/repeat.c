/* One replay: save the GPU's memory, repeat a launch, and put the memory back.
 *
 * The program's thread stands at the end of its launch call, so the arguments are still there. CUPTI goes on
 * tracing, which times the repeats just as it times the program's calls.
 */
#include <stdlib.h>

#include "replay.h"

/* The sensor needs this long to forget what ran before. */
#define WARM_UP_NS (100 * MILLISECOND)
#define STRETCH_NS (320 * MILLISECOND)
#define TRIAL_NS (3 * MILLISECOND)
#define BURST_NS (10 * MILLISECOND)
/* Too brief for the power cap to act on. */
#define PACED_BURST_NS MILLISECOND
#define DRAIN_NS (10 * SECOND)
#define HANG_NS (10 * SECOND)
/* The most that a launch takes on the host. */
#define LAUNCH_NS 20000

enum { MOST_STRETCHES = 3 };

static void show_life(struct repeat *repeat) { repeat->deadline_ns = now_ns() + HANG_NS + 2 * (int64_t)repeat->loop_ns; }

/* Launch for so long, in bursts. After each, rest for that many times its length. Returns the time in bursts. */
static int64_t run_for(struct repeat *repeat, int64_t length_ns, double rest, struct stretch *stretch)
{
    int64_t burst_ns = rest ? PACED_BURST_NS : length_ns < BURST_NS ? length_ns : BURST_NS, working_ns = 0;
    int64_t calls = 1 + burst_ns / (repeat->loop_ns + LAUNCH_NS / 5);
    *stretch = (struct stretch){.begin_ns = now_ns()};
    tally_from(stretch->begin_ns - repeat->loop_ns / 2);
    do {
        int64_t begin_ns = now_ns();
        if (!launch_again(repeat->api, &repeat->fills, calls))
            repeat->outcome = REFUSED;
        if (!wait_for_context())
            repeat->outcome = FAULTED;
        show_life(repeat);
        int64_t took_ns = now_ns() - begin_ns;
        working_ns += took_ns;
        stretch->calls += (uint32_t)calls;
        if (rest)
            sleep_ns((int64_t)(rest * (double)took_ns));
        stretch->end_ns = now_ns();
    } while (repeat->outcome == REPEATED && stretch->end_ns - stretch->begin_ns < length_ns);
    return working_ns;
}

/* Returns false if the GPU was also doing other work, which shows as time between the repeats. */
static bool measure(struct repeat *repeat, double rest, struct stretch *stretch)
{
    run_for(repeat, WARM_UP_NS, rest, stretch);
    int64_t working_ns = run_for(repeat, STRETCH_NS, rest, stretch);
    stretch->call_ns = tallied_call_ns();
    return (double)working_ns <= stretch->calls * (1.15 * stretch->call_ns + (1 + repeat->fills.count) * LAUNCH_NS);
}

static void repeat_launch(struct repeat *repeat)
{
    double loop_ns = repeat->loop_ns;
    struct stretch *stretch = &repeat->stretches[repeat->stretch_count++];
    run_for(repeat, TRIAL_NS, 0, stretch);
    double fresh_ns = stretch->call_ns = tallied_call_ns();
    /* It finds its work done, or its data in the cache. */
    if (repeat->outcome != REPEATED || fresh_ns < 0.75 * loop_ns - 1000)
        return;

    /* Other ranks are held at their next launch, but what they have queued must still run. */
    bool is_alone = false;
    for (int tries = 0; tries < MOST_STRETCHES && !is_alone && repeat->outcome == REPEATED; tries++)
        is_alone = measure(repeat, 0, stretch) && (!plan->has_shared_gpu || stretch->call_ns < 1.15 * loop_ns + 500);
    if (!is_alone && repeat->outcome == REPEATED)
        repeat->outcome = DISTURBED;

    /* The power cap slows a kernel that runs on and on, as it need not in a loop. With rests, it does not. */
    bool has_slowed = stretch->call_ns > 1.02 * fresh_ns + 200 || stretch->call_ns > 1.04 * loop_ns + 1000;
    if (repeat->outcome == REPEATED && has_slowed && stretch->call_ns < 1.6 * loop_ns && loop_ns < BURST_NS)
        repeat->stretch_count += measure(repeat, 0.6, stretch + 1);
}

static void replay(struct repeat *repeat)
{
    struct checkpoint checkpoint;
    if ((repeat->outcome = save_memory(&checkpoint, repeat->context)) != REPEATED)
        return;
    say("%s", repeat->progress);
    show_life(repeat);
    repeat_launch(repeat);
    if (repeat->wants_rest && repeat->outcome == REPEATED) {
        sleep_ns(WARM_UP_NS);
        repeat->stretches[repeat->stretch_count++] = (struct stretch){now_ns(), now_ns() + STRETCH_NS, 0, 0};
        sleep_ns(STRETCH_NS);
    }
    if (repeat->outcome != FAULTED && !restore_memory(&checkpoint))
        repeat->outcome = NOT_RESTORED;
}

static bool move(struct repeat *repeat, enum step from, enum step to) { return atomic_compare_exchange_strong(&repeat->step, &from, to); }

static void *work(void *data)
{
    struct repeat *repeat = data;
    this_thread.is_probing = true;
    if (use_context(repeat->context) && wait_for_context())
        move(repeat, DRAINING, DRAINED);
    else
        repeat->deadline_ns = 0;
    while (repeat->step == DRAINING || repeat->step == DRAINED)
        sleep_ns(MILLISECOND / 20);
    if (repeat->step == ABANDONED) {
        free(repeat);
        return NULL;
    }
    replay(repeat);
    repeat->step = FINISHED;
    return NULL;
}

struct repeat *repeat_prepare(const struct api_call *api)
{
    struct repeat *repeat = calloc(1, sizeof *repeat);
    if (!repeat)
        return NULL;
    repeat->api = api, repeat->context = api->context, repeat->deadline_ns = now_ns() + DRAIN_NS;
    if (!start_thread(work, repeat)) {
        free(repeat);
        return NULL;
    }
    for (; repeat->step == DRAINING && now_ns() < repeat->deadline_ns; sleep_ns(MILLISECOND / 20))
        keep_holding();
    return move(repeat, DRAINING, ABANDONED) ? NULL : repeat;
}

void repeat_cancel(struct repeat *repeat) { repeat->step = ABANDONED; }

enum replay_outcome repeat_run(struct repeat *repeat)
{
    show_life(repeat);
    for (repeat->step = REPEATING; repeat->step != FINISHED; sleep_ns(5 * MILLISECOND)) {
        if (now_ns() > repeat->deadline_ns)
            return HUNG;
        keep_holding();
    }
    return repeat->outcome;
}
