/* What happens in one pause: save the GPU's memory, replay, and put the memory back.
 *
 * For one launch, the program's thread stands at the end of its call, so the arguments are still there. For a
 * graph or a whole step, we first run and time all its operations. Then for each wanted kernel we put the memory
 * back and run up to it, so that it meets the same data as in the program.
 */
#include <stdlib.h>

#include "replay.h"

#define DRAIN_NS (10 * SECOND)
#define HANG_NS (9 * SECOND)
#define LATE_CHECKS 200
#define COPYING_NS (600 * SECOND)

void show_life(struct repeat *repeat)
{
    repeat->deadline_ns = now_ns() + HANG_NS + 2 * (int64_t)repeat->loop_ns;
    repeat->is_copying = false;
}

static void allow_for_copying(struct repeat *repeat)
{
    repeat->is_copying = true;
    repeat->deadline_ns = now_ns() + COPYING_NS;
}

/* Each replay begins where the last has ended, so that together they hold the whole pause. */
static void store(struct repeat *repeat, enum replay_outcome outcome)
{
    struct gpu_row pause = {repeat->begin_ns, now_ns(), .kind = GPU_PAUSE, .outcome = (uint8_t)outcome, .blocks = repeat->call.blocks, .call_ns = repeat->loop_ns};
    put_row(pause, repeat->call);
    for (const struct stretch *one = repeat->stretches; outcome < FAULTED && one < repeat->stretches + repeat->stretch_count; one++)
        put_row((struct gpu_row){one->begin_ns, one->end_ns, .launch = one->calls, .kind = GPU_REPEATS, .role = (uint8_t)one->role, .call_ns = one->call_ns}, repeat->call);
    repeat->begin_ns = pause.end_ns;
}

static void turn_to(struct repeat *repeat, const struct work *work, struct traced_call call)
{
    if (repeat->replays++)
        store(repeat, repeat->outcome);
    repeat->call = call, repeat->loop_ns = (uint32_t)work->call_ns + 1;
    repeat->outcome = REPEATED, repeat->stretch_count = 0;
}

static void announce(const struct repeat *repeat)
{
    say("replaying %u of about %u (%.3g ms a call): %s", plan->replayed + 1, plan->replayed + plan_still_wanted(), repeat->loop_ns / 1e6,
        name_for_people(repeat->call.symbol, repeat->call.path).text);
}

static bool put_back(struct repeat *repeat)
{
    allow_for_copying(repeat);
    if (repeat->outcome < FAULTED && !restore_memory(&repeat->checkpoint))
        repeat->outcome = NOT_RESTORED;
    return repeat->outcome < FAULTED;
}

/* We wait for each, so that a failure is put down to the right one. */
static bool run_one(struct repeat *repeat, const struct operation *operation, struct traced_call call)
{
    repeat->call = call;
    show_life(repeat);
    if ((operation->context && operation->context != repeat->context) || !launch_again(operation))
        repeat->outcome = REFUSED;
    if (!wait_for_context())
        repeat->outcome = FAULTED;
    return repeat->outcome == REPEATED;
}

bool arrive(struct repeat *repeat)
{
    bool has_arrived = put_back(repeat);
    for (size_t i = 0; !repeat->work && i <= repeat->place && has_arrived; i++)
        has_arrived = !repeat->calls[i].symbol || run_one(repeat, repeat->operations.at[i], repeat->calls[i]);
    show_life(repeat);
    return has_arrived && flush_records();
}

/* A write to the host or to another GPU could not be undone. A skipped kernel may be one that we cannot run. */
static bool may_run(const struct operation *operation)
{
    return writes_to_this_gpu(operation) && !(operation->symbol && is_skipped(operation->symbol, operation->path));
}

/* Returns how many could run. Only calls that may be wanted get a name. */
static size_t time_calls(struct repeat *repeat, struct traced_call *calls, struct traced_call *wanted)
{
    size_t count = 0;
    for (; count < repeat->operations.count; count++) {
        const struct operation *operation = repeat->operations.at[count];
        calls[count] = (struct traced_call){operation->symbol ?: "(copy or memset)", repeat->call.device, operation->path, operation->blocks, 0};
        /* A copy from our own buffer is not as the program's. */
        bool is_timed = plan_may_want(operation, false) && (operation->symbol || !operation->data_bytes);
        if (!may_run(operation)) {
            wanted[count] = is_timed && operation->symbol ? calls[count] : wanted[count];
            calls[count].symbol = NULL;
            continue;
        }
        if (is_timed && flush_records())
            tally_from(0, operation->blocks);
        if (!run_one(repeat, operation, calls[count]))
            break;
        if (is_timed && (calls[count].call_ns = tallied_call_ns())) {
            calls[count].symbol = operation->symbol ?: tallied_transfer();
            wanted[count] = calls[count];
        }
    }
    return count;
}

static void replay_step(struct repeat *repeat, int64_t until_ns)
{
    struct scratch *scratch = give_scratch(&repeat->operations);
    size_t count = repeat->operations.count;
    struct traced_call *calls = repeat->calls = calloc(2 * count, sizeof *calls), *wanted = calls + count;
    count = calls ? time_calls(repeat, calls, wanted) : 0;
    if (repeat->outcome < FAULTED)
        repeat->call.symbol = NULL, repeat->outcome = REPEATED;
    for (struct work *work; repeat->outcome < FAULTED && now_ns() < until_ns && (work = plan_choose(wanted, count, &repeat->place));) {
        turn_to(repeat, work, wanted[repeat->place]);
        if (calls[repeat->place].symbol)
            announce(repeat);
        else
            repeat->outcome = SKIPPED;
        bool is_good = repeat->outcome == REPEATED && arrive(repeat) && measure(repeat);
        /* A second try would be the same. */
        plan_close(work, is_good ? REPLAYED : repeat->outcome == DISTURBED ? OPEN : LEFT_OUT);
    }
    free(calls);
    free_scratch(scratch);
}

/* To repeat one copy or memset changes nothing. */
bool must_save(const struct repeat *repeat) { return !repeat->work || repeat->call.blocks; }

static void replay(struct repeat *repeat)
{
    int64_t begin_ns = now_ns();
    if (repeat->work)
        turn_to(repeat, repeat->work, repeat->call);
    allow_for_copying(repeat);
    if (must_save(repeat) && (repeat->outcome = save_memory(&repeat->checkpoint, repeat->context)) != REPEATED)
        return;
    show_life(repeat);
    if (repeat->work) {
        repeat->place = repeat->operations.count - 1;
        announce(repeat);
        plan_close(repeat->work, measure(repeat) ? REPLAYED : OPEN);
    } else {
        /* To free the copy takes a quarter as long as to save it. */
        replay_step(repeat, begin_ns + plan_time_left_ns() - (now_ns() - begin_ns) / 4);
    }
    if (must_save(repeat) && put_back(repeat))
        free_checkpoint(&repeat->checkpoint);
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

struct repeat *repeat_prepare(void *context)
{
    struct repeat *repeat = calloc(1, sizeof *repeat);
    if (!repeat)
        return NULL;
    repeat->context = context, repeat->deadline_ns = now_ns() + DRAIN_NS;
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
    repeat->begin_ns = now_ns();
    claim_records(repeat->call.device);
    show_life(repeat);
    repeat->step = REPEATING;
    /* After a job was suspended, the deadline has passed for a moment. */
    for (int late = 0; repeat->step != FINISHED && late < LATE_CHECKS; sleep_ns(5 * MILLISECOND)) {
        late = now_ns() > repeat->deadline_ns ? late + 1 : 0;
        keep_holding();
    }
    enum replay_outcome outcome = repeat->step == FINISHED ? repeat->outcome : repeat->is_copying ? NOT_RESTORED : HUNG;
    store(repeat, outcome);
    if (outcome < FAULTED)
        claim_records(NO_DEVICE);
    return outcome;
}
