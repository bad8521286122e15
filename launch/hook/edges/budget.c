/* Whether a process can be ahead of a GPU, and which of its edges are timed there. */
#include "edges.h"

/* No program loads a GPU runtime and gives it work in so short a time. */
enum { LOOK_NS = 1000000 };

_Atomic enum gpu_use known_use = NO_GPU_WORK;
_Atomic int64_t use_known_until_ns;
static _Atomic int64_t looked_ns;
static _Atomic bool is_looking;

static bool is_settled(void) { return use_known_until_ns == INT64_MAX; }

enum gpu_use find_gpu_use(int64_t time_ns)
{
    int program_errno = errno;
    void *context = NULL;
    if (cuda.cuCtxGetCurrent)
        cuda.cuCtxGetCurrent(&context);
    if ((context || time_ns - RELAXED(looked_ns) >= LOOK_NS) && !atomic_exchange(&is_looking, true)) {
        looked_ns = time_ns;
        if (is_settled() || has_cuda_context()) {
            known_use = can_time_edges() ? TIMED_GPU_WORK : UNTIMED_GPU_WORK;
            use_known_until_ns = INT64_MAX;
        } else {
            known_use = has_other_gpu_runtime() ? UNTIMED_GPU_WORK : NO_GPU_WORK;
            /* Once the driver is loaded, each edge asks it for this thread's context. */
            use_known_until_ns = cuda.cuCtxGetCurrent ? 0 : time_ns + LOOK_NS;
        }
        is_looking = false;
    }
    errno = program_errno;
    return context && !is_settled() ? UNTIMED_GPU_WORK : known_use;
}

bool is_timing_edges(void) { return gpu_use(now_ns()) == TIMED_GPU_WORK && !have_edges_failed() && !has_lost_sight(); }

/* CUDA does not work in the child of a process that has used it. A thread that was looking at the loaded libraries
 * may have left their lock taken. */
void edges_in_forked_child(void)
{
    if (is_settled() || is_looking) {
        known_use = is_settled() ? NO_GPU_WORK : UNTIMED_GPU_WORK;
        use_known_until_ns = INT64_MAX;
    }
    events_in_forked_child();
    captures_in_forked_child();
}

/* There are two budgets, each of one part in SHARE of the time. A quiet time saves up SAVED_NS of that time.
 * One is for runs of RUN edges in a row, with a random number skipped in between. The other is for regions whose
 * calls begin RARE_NS apart, and for the end of any call whose begin was timed. That one may be overdrawn. */
enum { SHARE = 400, SAVED_NS = 400000000, RUN = 24, RARE_NS = 10000000 };
#define OVERDRAFT_NS INT64_C(2000000000)

static _Atomic int64_t paid_until_ns[2];

void charge(enum budget budget, int64_t cost_ns) { paid_until_ns[budget] += cost_ns * SHARE; }

static int64_t credit_ns(enum budget budget, int64_t time_ns)
{
    int64_t credit = time_ns - RELAXED(paid_until_ns[budget]);
    return credit < SAVED_NS ? credit : SAVED_NS;
}

/* Skip as many edges as come, on the mean, while the budget fills to a half. They are skipped by count, and not by
 * time, so that each has the same chance. */
static void end_run(int64_t time_ns)
{
    struct sampling *own = &this_thread.sampling;
    double rate = (double)(own->skipped + own->in_run) / (double)(time_ns - own->since_ns + 1);
    double mean = rate * (double)(SAVED_NS / 2 - credit_ns(FOR_RUNS, time_ns));
    double chance = (double)((uint64_t)time_ns * UINT64_C(0x9e3779b97f4a7c15) >> 40) / (1 << 24);
    uint32_t skip = mean > 0 ? (uint32_t)((mean < 1e9 ? mean : 1e9) * (0.25 + 1.5 * chance)) + 1 : 0;
    *own = (struct sampling){.to_skip = skip, .skipped = skip, .since_ns = time_ns};
}

void time_edge(struct lane *lane, struct path *path, enum edge edge, int64_t time_ns)
{
    if (edge == BEGIN)
        path->is_frequent = time_ns - path->begin_ns <= RARE_NS;
    bool is_due = edge == BEGIN ? !path->is_frequent : path->is_timed;
    struct sampling *own = &this_thread.sampling;
    bool is_in_run = !own->to_skip;
    own->to_skip -= !is_in_run;
    path->is_timed = false;
    if (!(is_in_run || is_due) || RELAXED(lane->paused))
        return;
    /* A run is made whole or not at all. */
    if (is_in_run && (++own->in_run > RUN || (own->in_run == 1 && credit_ns(FOR_RUNS, time_ns) <= 0))) {
        end_run(time_ns);
        is_in_run = !own->to_skip;
    }
    enum budget budget = is_in_run ? FOR_RUNS : FOR_RARE;
    int64_t credit = credit_ns(budget, time_ns);
    if (!is_in_run && !(is_due && credit > (edge == BEGIN ? -1 : -2) * OVERDRAFT_NS))
        return;
    int program_errno = errno;
    /* The first starts a thread, which says nothing of what the next will cost. */
    bool is_first = !paid_until_ns[FOR_RUNS];
    if (credit == SAVED_NS)
        paid_until_ns[budget] = time_ns - SAVED_NS;
    path->is_timed = make_edge(lane, time_ns, budget, path->is_frequent);
    charge(budget, is_first ? 0 : now_ns() - time_ns);
    errno = program_errno;
}
