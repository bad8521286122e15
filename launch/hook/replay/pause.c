/* Pausing the program for a replay: at which launch, who must wait meanwhile, and how it all ends.
 *
 * Putting the memory back would undo whatever else ran in the meantime, and that would also spoil the reading.
 * So all the node's threads and ranks are held at their next call. Every wait here has a limit, and the hold
 * lapses if its holder dies, so nothing can deadlock on us.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../common/ask.h"
#include "replay.h"

#define HOLD_NS SECOND
/* After a launch at which the GPU, or another thread, would not come to rest. */
#define BACK_OFF_NS (5 * SECOND)
/* For the wrapper to end the launcher, which is tidier than a rank that leaves by itself. */
#define ENDING_NS (3 * SECOND)
/* For all ranks' last records to reach their spools. */
#define STORING_NS (1500 * MILLISECOND)

/* A save that takes longer is for a whole step. We watch the program for so long at least, and at most. */
#define QUICK_SAVE_NS (300 * MILLISECOND)
#define LEAST_TAPE_NS SECOND
#define MOST_TAPE_NS (6 * SECOND)

static _Atomic int calls_open, refusals;
static __thread int own_calls_open;
static _Atomic int64_t next_try_ns, next_save_ns;

void keep_holding(void) { plan->held_until_ns = now_ns() + HOLD_NS; }

/* The cause is noted for the summary, and said once for the node. */
static void give_up(const char *cause, const char *words)
{
    if (atomic_exchange(&plan->is_over, true))
        return;
    hpcenergy_hook_note("replay", cause);
    say("no %skernel is replayed: %s. The job goes on with a plain trace.", plan->replayed ? "further " : "", words);
}

/* The first rank may start later than this one, so this is tried until it works. */
static void join_plan(void)
{
    if (!rank->replay.is_on || plan)
        return;
    plan = map_node_file(REPLAY_FILE, sizeof *plan);
    if (plan && !can_repeat())
        give_up("old_driver", "the driver is older than CUDA 11.8");
    if (plan && !load_checkpoint())
        give_up("no_library", "libcheckpoint.so is not beside libcupti; give --cupti a folder that has both");
}

void replay_start(void)
{
    /* Detaching would only save time, which this run does not need. */
    if (rank->replay.is_on)
        must_stay_attached = true;
    join_plan();
}

void replay_sees_peers(void)
{
    if (plan)
        give_up("peers", "the program uses NCCL or NVSHMEM, whose messages could be lost; replay it on one GPU");
}

bool replay_needs_trace(void)
{
    return plan && (plan->held_until_ns > now_ns() || (!plan->is_settled && now_ns() - rank->begin_ns >= rank->replay.after_ns));
}

static _Noreturn void end_program(int status)
{
    sleep_ns(STORING_NS + ENDING_NS);
    _exit(status);
}

/* Everything is stored before the wrapper hears of it, since Slurm kills the sampler along with the job. */
static _Noreturn void end_job(int status)
{
    plan->exit_status = status + 1;
    sleep_ns(STORING_NS / 3);
    if (status == 0)
        flush_records();
    sleep_ns(2 * STORING_NS / 3);
    ask_samplers();
    char path[sizeof rank->replay.end_path + 1] = "";
    memcpy(path, rank->replay.end_path, sizeof rank->replay.end_path);
    int fd = open(path, O_WRONLY | O_CLOEXEC | O_NOFOLLOW);
    if (fd >= 0)
        write_without_signal(fd, status ? "1" : "0", 1);
    end_program(status);
}

void replay_tick(void)
{
    join_plan();
    if (!plan || plan->exit_status || !plan_update())
        return;
    if (!plan->is_over || rank->replay.ends_program)
        say("replayed %u kinds of kernel in %.0f s; %s.", plan->replayed, (double)plan->spent_ns / 1e9,
            rank->replay.ends_program ? "ending the program, as --replay-exit asks" : "the program runs on");
    if (rank->replay.ends_program) {
        put_row((struct gpu_row){now_ns(), now_ns(), .kind = GPU_PAUSE, .outcome = ENDED}, (struct traced_call){0});
        end_job(0);
    }
}

void replay_call_begins(void)
{
    if (own_calls_open++)
        return;
    for (calls_open++; plan && (plan->held_until_ns > now_ns() || plan->exit_status); calls_open++) {
        calls_open--;
        if (plan->exit_status)
            end_program(plan->exit_status - 1);
        sleep_ns(MILLISECOND / 4);
    }
}

void replay_call_ends(void)
{
    if (own_calls_open && --own_calls_open == 0)
        calls_open--;
}

static bool other_threads_have_stopped(void)
{
    for (int64_t since_ns = now_ns(); calls_open > 0 && now_ns() - since_ns < HOLD_NS / 2;)
        sleep_ns(MILLISECOND / 20);
    return calls_open == 0 && !is_capturing();
}

static void say_why_not_saved(enum replay_outcome outcome)
{
    char words[256] = "CUPTI could not save the GPU's memory";
    if (outcome == NO_MEMORY)
        snprintf(words, sizeof words, "a copy of the GPU's memory needs %.0f GiB of the host's, and the job has only %.0f GiB left. Ask for more",
                 (double)host_bytes_needed() / (1 << 30), (double)free_host_bytes("") / (1 << 30));
    else if (unsaved_kind)
        snprintf(words, sizeof words, "this CUPTI does not save the program's %s memory. Give --cupti a newer one", unsaved_kind);
    give_up(outcome == NO_MEMORY ? "no_memory" : unsaved_kind ? "not_held" : "not_saved", words);
}

/* Returns the number of replays. */
static int pause_for(struct repeat *repeat)
{
    int64_t begin_ns = now_ns();
    enum replay_outcome outcome = repeat_run(repeat);
    if (outcome == NOT_RESTORED)
        say("the GPU's memory could not be put back, so the job is ended. The results so far are kept.");
    else if (outcome >= FAULTED)
        say("the kernel %s when it was repeated, so the job is ended. The results so far are kept. To go past this kernel, add: --replay-skip '%s'",
            outcome == FAULTED ? "faulted" : "hung", name_for_people(repeat->call.symbol, repeat->call.path).text);
    if (outcome >= FAULTED)
        end_job(1);
    if (outcome == NO_MEMORY || outcome == NOT_SAVED)
        say_why_not_saved(outcome);
    plan->paused_ns = now_ns();
    plan->spent_ns += plan->paused_ns - begin_ns;
    if (!repeat->work || repeat->call.blocks)
        stop_taping();
    int replays = repeat->replays;
    free(repeat);
    return replays;
}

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

static struct repeat *come_to_rest(void *context)
{
    struct repeat *repeat = repeat_prepare(context);
    if (repeat) {
        refusals = 0;
        return repeat;
    }
    next_try_ns = now_ns() + BACK_OFF_NS;
    if (++refusals == 2)
        give_up("never_idle", "the GPU never comes to rest, as with a kernel that waits for the program");
    return NULL;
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
    if (graph && (graph->ends_by_itself != (occasion == BEFORE_GRAPH) || now_ns() < graph->next_try_ns))
        return;
    if (!other_threads_have_stopped()) {
        next_try_ns = now_ns() + BACK_OFF_NS * (calls_open > 0);
        return;
    }
    struct sequence step = {0};
    bool must_save = graph ? occasion == BEFORE_GRAPH : operations.at[operations.count - 1]->symbol != NULL;
    int64_t save_ns = must_save ? time_to_save_ns() : 0;
    bool is_slow = save_ns > QUICK_SAVE_NS;
    struct repeat *repeat = !is_slow || is_worth_saving(api->context, operations, save_ns, &step) ? come_to_rest(api->context) : NULL;
    if (repeat && occasion == AFTER_GRAPH) {
        graph->ends_by_itself = true;
        repeat_cancel(repeat);
    } else if (repeat && (graph || step.count)) {
        /* Kernels with the same names and grids as the wanted ones may be of other kinds. */
        int64_t begin_ns = now_ns();
        if (!replay_operations(repeat, step.count ? step : operations) && graph)
            graph->next_try_ns = now_ns() + HOLD_NS / 2 + 20 * (now_ns() - begin_ns);
    } else if (repeat) {
        replay_launch(repeat, operations);
    }
    let_go_of_all(step);
}

static bool may_pause(void)
{
    return plan && RELAXED(plan->wanted_count) && !plan->is_over && !own_calls_open && !is_capturing() && now_ns() >= next_try_ns && gpu_state == IN_WINDOW;
}

static void hold_and_consider(const struct api_call *api, enum occasion occasion, struct sequence operations)
{
    if (!take_lease(&plan->held_until_ns, HOLD_NS))
        return;
    await_record(api->correlation);
    consider(api, occasion, operations);
    plan->held_until_ns = 0;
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
    if (!plan || (call == KERNEL && (!may_pause() || now_ns() < next_save_ns)) || !read_call(api, last))
        return;
    if (is_small_fill(last) && fill_count < MOST_FILLS)
        fills[fill_count++] = last->fill;
    if (!may_pause() || !plan_may_want(last, true) ||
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
        note_graph_call(api);
    if (call == MEMORY || call == FREE)
        note_memory_call(api);
    if (is_taping && (!plan->wanted_count || plan->is_over))
        stop_taping();
    if (is_taping && call <= TRANSFER)
        tape_call(call, api);
    else if (is_taping && (call == FREE || call == UNLOAD))
        clear_tape();
}
