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

static _Atomic int calls_open, refusals;
static __thread int own_calls_open;
static _Atomic int64_t next_try_ns;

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

/* The stretch whose calls came nearest to the loop's time, as a part of that time. */
static double least_mismatch(const struct repeat *repeat)
{
    double least = 1;
    for (const struct stretch *one = repeat->stretches; one < repeat->stretches + repeat->stretch_count; one++) {
        double mismatch = (labs((long)one->call_ns - (long)repeat->loop_ns) - 500.0) / repeat->loop_ns;
        least = one->calls && mismatch < least ? mismatch : least;
    }
    return least;
}

static void store(const struct repeat *repeat, enum replay_outcome outcome, struct traced_call call, int64_t begin_ns)
{
    struct gpu_row pause = {begin_ns, now_ns(), .kind = GPU_PAUSE, .outcome = (uint8_t)outcome, .blocks = call.blocks, .call_ns = repeat->loop_ns};
    put_row(pause, call);
    for (const struct stretch *one = repeat->stretches; outcome < FAULTED && one < repeat->stretches + repeat->stretch_count; one++)
        put_row((struct gpu_row){one->begin_ns, one->end_ns, .launch = one->calls, .kind = GPU_REPEATS, .call_ns = one->call_ns}, call);
}

static void pause_for(struct repeat *repeat, struct work *work, struct traced_call call)
{
    static bool has_rested;
    struct kernel_name name = name_for_people(repeat->api->symbol, call.path);
    int64_t begin_ns = now_ns();
    repeat->loop_ns = (uint32_t)work->call_ns + 1;
    repeat->wants_rest = !has_rested;
    snprintf(repeat->progress, sizeof repeat->progress, "replaying %u of about %u (%.3g ms a call): %s", plan->replayed + 1,
             plan->replayed + plan_still_wanted(), work->call_ns / 1e6, name.text);
    claim_records(call.device, call.blocks);
    enum replay_outcome outcome = repeat_run(repeat);
    store(repeat, outcome, call, begin_ns);
    if (outcome >= FAULTED) {
        say("%s, so the job is ended. The results so far are kept. To go past this kernel, add: --replay-skip '%s'",
            outcome == FAULTED ? "the kernel faulted when it was repeated" : outcome == HUNG ? "the kernel hung when it was repeated"
            : "the GPU's memory could not be put back", name.text);
        end_job(1);
    }
    claim_records(NO_DEVICE, 0);
    if (outcome == NO_MEMORY)
        give_up("no_memory", "the GPU has no room for a copy of its memory; use a problem that fills under half of it");
    if (outcome == NOT_SAVED)
        give_up("not_saved", "CUPTI could not save the GPU's memory");
    has_rested |= outcome == REPEATED;
    plan_close(work, outcome == REPEATED && least_mismatch(repeat) <= 0.15 ? REPLAYED : OPEN);
    free(repeat);
}

static void consider(const struct api_call *api, const struct fills *fills)
{
    if (!other_threads_have_stopped()) {
        next_try_ns = now_ns() + BACK_OFF_NS * (calls_open > 0);
        return;
    }
    struct repeat *repeat = repeat_prepare(api);
    if (!repeat) {
        next_try_ns = now_ns() + BACK_OFF_NS;
        if (++refusals == 2)
            give_up("never_idle", "the GPU never comes to rest, as with a kernel that waits for the program");
        return;
    }
    refusals = 0;
    repeat->fills = *fills;
    int64_t begin_ns = now_ns();
    /* Only now that it has run is it known which kind of work this call was. */
    const struct traced_call *call = awaited_record();
    struct work *work = call && !plan->is_over ? plan_wanted(api->symbol, call->blocks, call->call_ns) : NULL;
    if (work && is_skipped(api->symbol, call->path)) {
        put_row((struct gpu_row){now_ns(), now_ns(), .kind = GPU_PAUSE, .outcome = SKIPPED, .blocks = call->blocks, .call_ns = (uint32_t)work->call_ns}, *call);
        plan_close(work, LEFT_OUT);
        work = NULL;
    }
    if (work)
        pause_for(repeat, work, *call);
    else
        repeat_cancel(repeat);
    plan->spent_ns += now_ns() - begin_ns;
}

void replay_call_succeeded(const struct api_call *api)
{
    note_fill(api);
    note_registration(api);
}

void replay_kernel_launched(const struct api_call *api)
{
    struct fills fills = take_fills();
    if (!plan || !RELAXED(plan->wanted_count) || plan->is_over || !api->symbol || own_calls_open || is_capturing())
        return;
    uint32_t blocks = repeatable_blocks(api);
    if (!blocks || now_ns() < next_try_ns || gpu_state != IN_WINDOW || !plan_may_want(api->symbol, blocks) ||
        !take_lease(&plan->held_until_ns, HOLD_NS))
        return;
    int program_errno = errno;
    await_record(api->correlation);
    consider(api, &fills);
    plan->held_until_ns = 0;
    errno = program_errno;
}
