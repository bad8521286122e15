/* Pausing the program for a replay: who must wait meanwhile, and how it all ends.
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
/* The node's hold lapses if the job is suspended. That on our own threads must not, as their work would be undone. */
static _Atomic bool is_holding;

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
    for (calls_open++; plan && (is_holding || plan->held_until_ns > now_ns() || plan->exit_status); calls_open++) {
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

bool may_pause(void)
{
    return plan && RELAXED(plan->wanted_count) && !plan->is_over && !own_calls_open && !is_capturing() && now_ns() >= next_try_ns && gpu_state == IN_WINDOW;
}

bool take_hold(void) { return !is_holding && take_lease(&plan->held_until_ns, HOLD_NS) && !atomic_exchange(&is_holding, true); }

void release_hold(void)
{
    plan->held_until_ns = 0;
    is_holding = false;
}

bool other_threads_have_stopped(void)
{
    for (int64_t since_ns = now_ns(); calls_open > 0 && now_ns() - since_ns < HOLD_NS / 2;)
        sleep_ns(MILLISECOND / 20);
    bool have_stopped = calls_open == 0;
    if (!have_stopped)
        next_try_ns = now_ns() + BACK_OFF_NS;
    return have_stopped && !is_capturing();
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

int pause_for(struct repeat *repeat)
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
    if (must_save(repeat))
        stop_taping();
    int replays = repeat->replays;
    free(repeat);
    return replays;
}

struct repeat *come_to_rest(void *context)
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
