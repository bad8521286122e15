/* Repeating one kernel for long enough to read its power. CUPTI goes on tracing, which times the repeats just as
 * it times the program's calls.
 *
 * Many library kernels take their work from a counter, which a small memset clears just before them. Without
 * it a repeat finds nothing to do, so such memsets are repeated along with the kernel.
 */
#include <string.h>

#include "replay.h"

/* The sensor needs this long to forget what ran before. */
#define WARM_UP_NS (100 * MILLISECOND)
#define STRETCH_NS (320 * MILLISECOND)
#define TRIAL_NS (3 * MILLISECOND)
#define BURST_NS (10 * MILLISECOND)
/* Too brief for the power cap to act on. */
#define PACED_BURST_NS MILLISECOND
#define REST 0.6
/* The cap can hide a third of a kernel's power and hardly slow it, so calls of these lengths always get rests.
 * Shorter ones leave the GPU idle as it is, and longer ones would beat with the sensor. */
#define LEAST_PACED_NS 5000
#define MOST_PACED_NS (2 * MILLISECOND)
/* The most that a launch takes on the host. */
#define LAUNCH_NS 20000
/* A shorter kernel would be too little beside a copy as large as the cache. */
#define LEAST_EVICTED_NS 10000

enum { MOST_TRIES = 3 };

/* Launch for so long, in bursts. After each, rest for that many times its length. False if most bursts
 * took longer than their calls should, as when the GPU is also doing other work. */
static bool run_for(struct repeat *repeat, struct sequence turn, int64_t length_ns, double rest, struct stretch *stretch)
{
    int64_t burst_ns = rest ? PACED_BURST_NS : length_ns < BURST_NS ? length_ns : BURST_NS;
    size_t calls = 1 + (size_t)burst_ns / (repeat->loop_ns + LAUNCH_NS / 5);
    double expected_ns = (double)calls * (1.15 * (stretch->call_ns > repeat->loop_ns ? stretch->call_ns : repeat->loop_ns) + (double)turn.count * LAUNCH_NS);
    int on_time = 0;
    *stretch = (struct stretch){.begin_ns = now_ns()};
    tally_from(stretch->begin_ns - repeat->loop_ns / 2, repeat->call.blocks);
    do {
        int64_t begin_ns = now_ns();
        for (size_t i = 0; i < calls * turn.count && repeat->outcome == REPEATED; i++)
            if (!launch_again(turn.at[i % turn.count]))
                repeat->outcome = REFUSED;
        if (!wait_for_context())
            repeat->outcome = FAULTED;
        show_life(repeat);
        int64_t took_ns = now_ns() - begin_ns;
        on_time += (double)took_ns <= expected_ns ? 1 : -1;
        stretch->calls += (uint32_t)calls;
        if (rest)
            sleep_ns((int64_t)(rest * (double)took_ns));
        stretch->end_ns = now_ns();
    } while (repeat->outcome == REPEATED && stretch->end_ns - stretch->begin_ns < length_ns);
    stretch->call_ns = tallied_call_ns();
    return on_time >= 0;
}

static bool run_stretch(struct repeat *repeat, struct sequence turn, double rest, struct stretch *stretch)
{
    run_for(repeat, turn, WARM_UP_NS, rest, stretch);
    return run_for(repeat, turn, STRETCH_NS, rest, stretch);
}

static void repeat_turn(struct repeat *repeat, struct sequence turn)
{
    double loop_ns = repeat->loop_ns;
    struct stretch *stretch = &repeat->stretches[repeat->stretch_count++];
    run_for(repeat, turn, TRIAL_NS, 0, stretch);
    double fresh_ns = stretch->call_ns;
    /* It finds its work done, or its data in the cache. */
    if (repeat->outcome != REPEATED || fresh_ns < 0.75 * loop_ns - 1000)
        return;

    /* Other ranks are held at their next launch, but what they have queued must still run. */
    bool is_paced = loop_ns >= LEAST_PACED_NS && loop_ns <= MOST_PACED_NS && !plan->has_shared_gpu, is_alone = false;
    for (int tries = 0; tries < MOST_TRIES && !is_alone && repeat->outcome == REPEATED; tries++)
        is_alone = run_stretch(repeat, turn, is_paced ? REST : 0, stretch) && (!plan->has_shared_gpu || stretch->call_ns < 1.15 * loop_ns + 500);
    if (!is_alone && repeat->outcome == REPEATED)
        repeat->outcome = DISTURBED;

    /* The power cap slows a kernel that runs on and on, as it need not in a loop. With rests, it does not. */
    bool has_slowed = stretch->call_ns > 1.02 * fresh_ns + 200 || stretch->call_ns > 1.04 * loop_ns + 1000;
    if (repeat->outcome == REPEATED && has_slowed && !is_paced && stretch->call_ns < 1.6 * loop_ns && loop_ns < BURST_NS)
        repeat->stretch_count += run_stretch(repeat, turn, REST, stretch + 1);
}

static bool is_too_quick(const struct repeat *repeat, uint32_t call_ns) { return call_ns < 0.85 * repeat->loop_ns - 500; }
static bool is_alike(const struct repeat *repeat, uint32_t call_ns) { return !is_too_quick(repeat, call_ns) && call_ns <= 1.15 * repeat->loop_ns + 500; }

static bool has_good_stretch(const struct repeat *repeat)
{
    for (const struct stretch *one = repeat->stretches; one < repeat->stretches + repeat->stretch_count; one++)
        if (one->role == OF_THE_KERNEL && is_alike(repeat, one->call_ns))
            return true;
    return false;
}

/* Repeat with the copies in between, and then the copies alone. Returns false if the repeats are still too quick. */
static bool repeat_with_copies(struct repeat *repeat, struct sequence turn, struct arrays *arrays)
{
    struct operation *all[MOST_ARRAYS + 1 + MOST_FILLS + 1];
    struct sequence copies = {all, list_copies(arrays, turn.at[turn.count - 1]->stream, all)}, both = {all, copies.count + turn.count};
    memcpy(all + copies.count, turn.at, turn.count * sizeof *all);
    struct stretch trial = {0}, *stretch = repeat->stretches;
    run_for(repeat, both, TRIAL_NS, 0, &trial);
    uint32_t fresh_ns = trial.call_ns;
    if (repeat->outcome != REPEATED || !is_alike(repeat, fresh_ns))
        return repeat->outcome != REPEATED || !is_too_quick(repeat, fresh_ns);
    run_stretch(repeat, both, 0, stretch);
    if (stretch->call_ns > 1.02 * fresh_ns + 200)
        run_stretch(repeat, both, REST, stretch);
    run_stretch(repeat, copies, 0, stretch + 1);
    stretch[1].role = OF_ITS_COPIES, repeat->stretch_count = 2;
    return true;
}

static void repeat_kernel(struct repeat *repeat, struct sequence turn)
{
    const struct operation *last = turn.at[turn.count - 1];
    struct arrays *arrays = watch_arrays(last, repeat->loop_ns);
    repeat_turn(repeat, turn);
    uint32_t call_ns = repeat->stretches[0].call_ns;
    bool may_go_on = arrays && repeat->outcome == REPEATED && last->type == KERNEL_NODE;
    /* If it is far quicker, it finds no work. */
    bool is_cached = !has_good_stretch(repeat) && is_too_quick(repeat, call_ns) && call_ns > repeat->loop_ns / 5;
    if (may_go_on && have_faded(arrays)) {
        for (int i = 0; i < repeat->stretch_count; i++)
            repeat->stretches[i].role = OF_FADED_DATA;
        is_cached = arrive(repeat) && add_renewals(arrays) && !repeat_with_copies(repeat, turn, arrays);
    }
    if (may_go_on && is_cached && repeat->loop_ns >= LEAST_EVICTED_NS && add_eviction(arrays))
        repeat_with_copies(repeat, turn, arrays);
    free_arrays(arrays);
}

bool measure(struct repeat *repeat)
{
    static bool has_rested;
    struct sequence turn = {repeat->operations.at + repeat->place, 1};
    bool is_kernel = turn.at[0]->type == KERNEL_NODE;
    while (is_kernel && turn.count <= repeat->place && turn.count <= MOST_FILLS && is_small_fill(turn.at[-1]) && writes_to_this_gpu(turn.at[-1]))
        turn.at--, turn.count++;

    /* The host sets the pace of such a copy, so its time says nothing of its work. */
    bool is_with_host = is_copy_with_host(repeat->call.symbol);
    if (is_with_host)
        run_stretch(repeat, turn, 0, &repeat->stretches[repeat->stretch_count++]);
    else
        repeat_kernel(repeat, turn);
    bool is_good = repeat->outcome == REPEATED && (is_with_host || has_good_stretch(repeat));
    if (!has_rested && repeat->outcome == REPEATED) {
        sleep_ns(WARM_UP_NS);
        repeat->stretches[repeat->stretch_count++] = (struct stretch){.begin_ns = now_ns(), .end_ns = now_ns() + STRETCH_NS};
        sleep_ns(STRETCH_NS);
        has_rested = true;
    }
    return is_good;
}
