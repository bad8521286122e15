/* At which of the program's calls to pause, and what to replay there: the launch that has just run, the graph
 * that is about to, or on a full GPU the whole next step. */
#include "replay.h"

/* A save that takes longer is for a whole step. We watch the program for so long at least, and at most. */
#define QUICK_SAVE_NS (300 * MILLISECOND)
#define LEAST_TAPE_NS SECOND
#define MOST_TAPE_NS (6 * SECOND)

/* So long after a replay we may stop at any launch that could be the next, and then only for a tenth of the time. */
#define EAGER_NS SECOND

static _Atomic int64_t next_save_ns, next_stop_ns;

/* Returns the number of replays. */
static int replay_operations(struct repeat *repeat, struct sequence operations)
{
    int device = 0;
    driver.cuCtxGetDevice(&device);
    repeat->operations = operations;
    repeat->call = (struct traced_call){.symbol = operations.at[0]->symbol ?: "(copy or memset)", .device = (uint32_t)device};
    return pause_for(repeat);
}

/* The last of the operations has just run, and only now is it known which kind of work it was. */
static void replay_launch(struct repeat *repeat, struct sequence operations)
{
    const struct traced_call *record = awaited_record();
    struct traced_call call = record ? *record : (struct traced_call){0};
    call.symbol = operations.at[operations.count - 1]->symbol ?: call.blocks ? NULL : call.symbol;
    struct work *work = record && call.symbol && !plan->is_over ? plan_wanted(call) : NULL;
    if (work && is_skipped(call.symbol, call.path)) {
        put_row((struct gpu_row){now_ns(), now_ns(), .kind = GPU_PAUSE, .outcome = SKIPPED, .blocks = call.blocks, .call_ns = (uint32_t)work->call_ns}, call);
        plan_close(work, LEFT_OUT);
        work = NULL;
    }
    repeat->operations = operations, repeat->work = work, repeat->call = call;
    if (work)
        pause_for(repeat);
    else
        repeat_cancel(repeat);
}

/* Whether a slow save is worth it by now. If the program's next step holds more than the launch at hand, `step` gets it. */
static bool is_worth_saving(void *context, struct sequence at_hand, int64_t save_ns, struct sequence *step)
{
    float wanted = plan_wanted_part(NULL), own = plan_wanted_part(&at_hand);
    plan->has_full_gpu = true;
    next_save_ns = now_ns() + LEAST_TAPE_NS / 10;
    if (wanted < TRIFLING || (plan->spent_ns > save_ns / 2 && plan_time_left_ns() < 3 * save_ns / 2)) {
        stop_taping();
        return false;
    }
    int64_t taped_ns = keep_taping(context);
    if (taped_ns < LEAST_TAPE_NS)
        return false;
    struct sequence found = next_step();
    float in_step = plan_wanted_part(&found), most = in_step > own ? in_step : own;
    if (taped_ns >= MOST_TAPE_NS && wanted > 0.5f && most < 0.75f * wanted && !atomic_exchange(&plan->has_no_step, true)) {
        hpcenergy_hook_note("replay", "no_step");
        say("few kernels can be replayed: the GPU is over half full, and no step repeats on the same memory. Use a smaller problem.");
    }
    if (in_step > own)
        *step = found;
    else
        let_go_of_all(found);
    return most >= (taped_ns < MOST_TAPE_NS ? 0.9f * wanted : TRIFLING);
}

enum occasion { AFTER_LAUNCH, BEFORE_GRAPH, AFTER_GRAPH };

/* What we know of a graph goes by its kernels, since a program may make it anew for each launch. */
static struct graph_notes {
    uint64_t shape;
    bool ends_by_itself;
    int64_t next_try_ns;
} *notes_on(struct sequence graph)
{
    static struct graph_notes all[1024];
    uint64_t shape = 0;
    for (size_t i = 0; i < graph.count; i++)
        shape = hash((uint64_t[]){shape, graph.at[i]->name}, 16);
    struct graph_notes *notes = &all[(shape >> 32) % 1024];
    if (notes->shape != shape)
        *notes = (struct graph_notes){.shape = shape};
    return notes;
}

/* While we hold the node. A graph that waits for the program would hang in a replay, so first we see one launch of it end. */
static void consider(const struct api_call *api, enum occasion occasion, struct sequence operations)
{
    struct graph_notes *graph = occasion == AFTER_LAUNCH ? NULL : notes_on(operations);
    if ((graph && (graph->ends_by_itself != (occasion == BEFORE_GRAPH) || now_ns() < graph->next_try_ns)) || !other_threads_have_stopped())
        return;
    struct sequence step = {0};
    bool may_save = graph ? occasion == BEFORE_GRAPH : operations.at[operations.count - 1]->symbol != NULL;
    int64_t save_ns = may_save ? time_to_save_ns() : 0;
    bool is_slow = save_ns > QUICK_SAVE_NS;
    struct repeat *repeat = !is_slow || is_worth_saving(api->context, operations, save_ns, &step) ? come_to_rest(api->context) : NULL;
    if (repeat && occasion == AFTER_GRAPH) {
        graph->ends_by_itself = true;
        repeat_cancel(repeat);
    } else if (repeat && (graph || step.count)) {
        /* Kernels with the same names and grids as the wanted ones may be of other kinds. */
        int64_t begin_ns = now_ns();
        if (!replay_operations(repeat, step.count ? step : operations) && graph)
            graph->next_try_ns = now_ns() + SECOND / 2 + 20 * (now_ns() - begin_ns);
    } else if (repeat) {
        replay_launch(repeat, operations);
    }
    let_go_of_all(step);
}

static void hold_and_consider(const struct api_call *api, enum occasion occasion, struct sequence operations)
{
    if (now_ns() < next_stop_ns || !take_hold())
        return;
    int64_t begin_ns = now_ns();
    await_record(api->correlation);
    consider(api, occasion, operations);
    /* Some kinds of work come only while kernels overlap, which they do not if we stop at every launch. */
    if (begin_ns - plan->waiting_since_ns > EAGER_NS && plan->paused_ns < begin_ns && !is_taping)
        next_stop_ns = now_ns() + 9 * (now_ns() - begin_ns < SECOND / 10 ? now_ns() - begin_ns : SECOND / 10);
    release_hold();
}

static void consider_graph(const struct api_call *api, enum occasion occasion)
{
    if (!may_pause() || (occasion == BEFORE_GRAPH && now_ns() < next_save_ns))
        return;
    struct sequence operations;
    bool is_due = false;
    operations_of_graph(api, &operations);
    for (size_t i = 0; i < operations.count && !is_due; i++)
        is_due = plan_may_want(operations.at[i], true) && writes_to_this_gpu(operations.at[i]);
    if (is_due)
        hold_and_consider(api, occasion, operations);
    let_go_of_all(operations);
}

/* A kernel comes with the small memsets that its thread has made since its last launch. */
static void consider_launch(const struct api_call *api, enum call call)
{
    static __thread struct fill_node fills[MOST_FILLS];
    static __thread size_t fill_count;
    size_t count = call == KERNEL ? fill_count : 0;
    fill_count -= count;
    struct operation turn[MOST_FILLS + 1], *pointers[MOST_FILLS + 1], *last = &turn[count];
    bool is_awaited = call == KERNEL && is_taping && is_awaited_moment();
    if (!plan || (call == KERNEL && (!may_pause() || (now_ns() < next_save_ns && !is_awaited))) || !read_call(api, last))
        return;
    if (is_small_fill(last) && fill_count < MOST_FILLS)
        fills[fill_count++] = last->fill;
    if (!may_pause() || !(is_awaited || plan_may_want(last, true)) ||
        (last->type == COPY_NODE && (place_of_side(&last->copy.from) == ELSEWHERE || place_of_side(&last->copy.to) == ELSEWHERE)))
        return;
    for (size_t i = 0; i <= count; i++) {
        pointers[i] = &turn[i];
        if (i < count)
            turn[i] = (struct operation){.type = FILL_NODE, .stream = last->stream, .fill = fills[i]};
    }
    hold_and_consider(api, AFTER_LAUNCH, (struct sequence){pointers, count + 1});
}

void replay_graph_is_next(const struct api_call *api) { consider_graph(api, BEFORE_GRAPH); }

void replay_work_is_queued(enum call call, const struct api_call *api)
{
    if (call == GRAPH)
        consider_graph(api, AFTER_GRAPH);
    else
        consider_launch(api, call);
}

void replay_call_succeeded(enum call call, const struct api_call *api)
{
    if (call == GRAPH_MADE || call == GRAPH_CHANGED)
        note_graph_call(call, api);
    if (call == MEMORY)
        note_allocation(api);
    if (call == FREE)
        note_free(api);
    if (is_taping && (!plan->wanted_count || plan->is_over))
        stop_taping();
    if (is_taping && call <= TRANSFER)
        tape_call(call, api);
    else if (is_taping && (call == FREE || call == OTHER_CHANGE))
        clear_tape();
}
