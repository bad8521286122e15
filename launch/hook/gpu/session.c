/* A process's life with CUPTI: attaching when CUDA starts, windows, detaching between them, and the end.
 *
 * CUPTI slows every launch for as long as it is attached, even with nothing enabled, so we detach between
 * windows. Attaching and detaching both wait for the GPU and hold back launches meanwhile. Where that
 * could harm the program (see must_stay_attached), we only disable. Where even that is not safe (see
 * can_disable_kernels), the records keep coming between windows, and are thrown away.
 */
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "gpu.h"

#define CHECK_NS (20 * MILLISECOND)
#define FLUSH_NS (250 * MILLISECOND)
#define DRAIN_NS (3000 * MILLISECOND)
#define CALL_WAIT_NS (50 * MILLISECOND)
#define END_WAIT_NS (2000 * MILLISECOND)
#define LEAVE_WAIT_NS (1000 * MILLISECOND)

_Atomic enum gpu_state gpu_state;

static _Atomic enum { DETACHED, ATTACHED, ASKED_TO_DETACH, DETACHING } attachment;
static _Atomic enum { NOT_ASKED, ASKED_TO_STOP, STOPPING } stop;
/* For _exit and exec, which run no exit handlers. */
static _Atomic enum { STAYING, ABOUT_TO_LEAVE, FREE_TO_LEAVE } leaving;
/* Held by whoever calls CUPTI to change something, which is nearly always our own thread. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool is_over, has_launched, has_thread;
static bool has_other_tool;
static pid_t our_pid;
static void *subscriber;
static int64_t opened_ns, closed_ns; /* the second is 0 once the window has been judged */

static const int activities[] = {ACTIVITY_KERNEL, ACTIVITY_COPY, ACTIVITY_FILL, ACTIVITY_PEER_COPY};

static void tell(const char *status) { hpcenergy_hook_note("gpu_trace", status); }

static bool must_hurry(void) { return is_over || leaving != STAYING; }

/* Ends early if the sampler has made a further request, or if the process is about to leave. */
static void nap(int64_t length_ns, uint32_t requests)
{
    struct timespec length = {length_ns / (1000 * MILLISECOND), length_ns % (1000 * MILLISECOND)};
    if (leaving == STAYING)
        syscall(SYS_futex, &rank->window_requests, FUTEX_WAIT, requests, &length, NULL, 0);
}

static void disable(void)
{
    for (size_t i = can_disable_kernels ? 0 : 1; i < sizeof activities / sizeof *activities; i++)
        cupti.ActivityDisable(activities[i]);
}

static bool open_window(void)
{
    if (attachment == DETACHED) {
        int error = cupti.Subscribe(&subscriber, on_api_call, NULL);
        has_other_tool = error == ERROR_OTHER_SUBSCRIBER;
        if (error)
            return false;
    }
    /* Before enabling, so that no call of this window can seem to belong to the one before. */
    opened_ns = now_ns();
    watch_calls(subscriber, true);
    if ((attachment == DETACHED && cupti.ActivityRegisterCallbacks(give_buffer, take_buffer) != 0) ||
        cupti.ActivityEnable(ACTIVITY_KERNEL) != 0) {
        cupti.Unsubscribe(subscriber);
        attachment = DETACHED;
        return false;
    }
    for (size_t i = 1; i < sizeof activities / sizeof *activities; i++)
        cupti.ActivityEnable(activities[i]);
    attachment = ATTACHED;
    await_launches(true);
    gpu_state = IN_WINDOW;
    if (has_launched)
        put_mark(GPU_WINDOW_OPENS, opened_ns, opened_ns);
    return true;
}

/* Until its closing mark is stored, a window reads as one that a kill cut short. */
static void judge_window(void)
{
    if (has_launched && closed_ns) {
        int64_t lost_ns = unreported_at_close();
        if (launches_went_missing())
            lost_ns = opened_ns;
        if (lost_ns)
            put_mark(GPU_LOST, lost_ns, closed_ns);
        put_mark(GPU_WINDOW_CLOSES, closed_ns, closed_ns);
    }
    closed_ns = 0;
}

/* A record may come after its window has closed, even though CUPTI held no buffer for it. */
static void collect_late_records(void)
{
    while (attachment == ATTACHED && !must_hurry() && closed_ns && now_ns() - closed_ns < DRAIN_NS &&
           cupti.ActivityFlushAll(0) == 0 && launches_went_missing())
        sleep_ns(CHECK_NS);
    if (attachment == ATTACHED)
        cupti.ActivityFlushAll(FLUSH_FORCED);
    judge_window();
}

/* Disabling in the middle of a launch can leave a record that never completes, and that thread is never
 * traced again. So it is done as a call returns, and the other threads wait for it as theirs return. */
static void stop_if_asked(bool at_any_price)
{
    __typeof__(+stop) asked = ASKED_TO_STOP;
    if (RELAXED(stop) == NOT_ASKED)
        return;
    int64_t since_ns = now_ns();
    if (!atomic_compare_exchange_strong(&stop, &asked, STOPPING)) {
        while (stop == STOPPING && now_ns() - since_ns < CALL_WAIT_NS)
            sleep_ns(MILLISECOND / 10);
        return;
    }
    if (has_concurrent_calls)
        sleep_ns(MILLISECOND / 2);
    if (threads_inside > 0 && !at_any_price) {
        stop = ASKED_TO_STOP;
        return;
    }
    closed_ns = now_ns();
    gpu_state = BETWEEN_WINDOWS;
    await_launches(false);
    disable();
    stop = NOT_ASKED;
}

/* Of the window that has closed. */
static bool holds_records(void) { return can_disable_kernels ? buffers_out > 0 : awaits_records(); }

/* Waits so long for the work that was launched in the window. False if some of it has not ended by then. */
static bool close_window(int64_t patience_ns)
{
    stop = ASKED_TO_STOP;
    for (int64_t asked_ns = now_ns(); stop != NOT_ASKED; sleep_ns(MILLISECOND)) {
        bool is_late = is_over || now_ns() - asked_ns > CALL_WAIT_NS * 4;
        if (is_late || must_hurry() || now_ns() - asked_ns > CALL_WAIT_NS)
            stop_if_asked(is_late);
    }
    while (cupti.ActivityFlushAll(0) == 0 && holds_records() && now_ns() - closed_ns < patience_ns && !must_hurry())
        sleep_ns(MILLISECOND + (now_ns() - closed_ns) / 8);
    bool has_drained = !holds_records();
    cupti.ActivityFlushAll(FLUSH_FORCED);
    if (!launches_went_missing())
        judge_window();
    return has_drained;
}

/* CUPTI can be detached only as one of the program's own calls returns. So it is with callbacks: turned off
 * in the middle of a call, they leave that thread's correlation id stuck for good. */
void call_returns(void)
{
    stop_if_asked(false);
    __typeof__(+attachment) asked = ASKED_TO_DETACH;
    if (RELAXED(attachment) != asked || !atomic_compare_exchange_strong(&attachment, &asked, DETACHING))
        return;
    if (!can_disable_kernels && !must_stay_attached)
        cupti.ActivityFlushAll(FLUSH_FORCED);
    bool is_detached = !must_stay_attached && cupti.Finalize() == 0;
    has_detached |= is_detached;
    if (!is_detached && !has_concurrent_calls && !rank->replay.is_on)
        watch_calls(subscriber, false);
    attachment = is_detached ? DETACHED : ATTACHED;
}

static void stop_asking_to_detach(void)
{
    __typeof__(+attachment) asked = ASKED_TO_DETACH;
    atomic_compare_exchange_strong(&attachment, &asked, ATTACHED);
    while (attachment == DETACHING)
        sleep_ns(MILLISECOND);
}

static void give_up(const char *status)
{
    is_over = true;
    if (has_launched)
        put_mark(GPU_LOST, now_ns(), INT64_MAX);
    else
        gpu_state = NOT_TRACED;
    tell(status);
}

/* Takes the lock, unless tracing has ended meanwhile. */
static bool go_on(void)
{
    pthread_mutex_lock(&lock);
    /* Read once, since take_over() sets it without the lock. */
    if (!is_over)
        return true;
    pthread_mutex_unlock(&lock);
    return false;
}

/* A CUPTI that is older than the program's CUDA may start, and then report no launch. Any records that it
 * does give cannot be told apart by region. */
void expect_launches(void)
{
    if (gpu_state != IN_WINDOW || has_seen_launch || !go_on())
        return;
    disable();
    if (has_launched)
        put_mark(GPU_LOST, opened_ns, now_ns());
    give_up("blind");
    gpu_state = NOT_TRACED;
    pthread_mutex_unlock(&lock);
}

bool flush_records(void)
{
    if (!go_on())
        return false;
    cupti.ActivityFlushAll(0);
    pthread_mutex_unlock(&lock);
    return true;
}

/* False once tracing has ended. */
static bool watch_window(struct schedule *schedule)
{
    uint64_t work = traced_work;
    for (int64_t flushed_ns = now_ns(); leaving == STAYING && !schedule_is_spent(schedule);) {
        /* In this order, a launch that comes meanwhile is not overlooked. */
        trace_lane->holds_records = false;
        if (awaits_records() || has_doubtful_graphs() || (can_disable_kernels && buffers_out))
            trace_lane->holds_records = true;
        trace_lane->window_checked_ns = now_ns();
        nap(CHECK_NS, rank->window_requests);
        if (has_kernel_records)
            expect_launches();
        replay_tick();
        /* A worker that has gone quiet may soon be killed, as those of a pool are. */
        bool is_quiet = work == traced_work && trace_lane->holds_records;
        work = traced_work;
        if (now_ns() - flushed_ns < FLUSH_NS && !is_quiet)
            continue;
        if (!flush_records())
            return false;
        flushed_ns = now_ns();
    }
    return true;
}

static bool trace_until_spent(struct schedule *schedule)
{
    bool is_tracing = watch_window(schedule);
    trace_lane->window_checked_ns = 0;
    if (!is_tracing || leaving != STAYING)
        return is_tracing;
    if (!go_on())
        return false;
    /* A kernel that runs on and on may be waiting for the program, which detaching would hold up. */
    if (!close_window(DRAIN_NS) || !cuda_uses_one_primary_context())
        must_stay_attached = true;
    attachment = ASKED_TO_DETACH;
    pthread_mutex_unlock(&lock);
    return true;
}

static bool trace_again(void)
{
    if (!go_on())
        return false;
    stop_asking_to_detach();
    collect_late_records();
    /* If a kernel is waiting for the program, only this thread waits with it, and not the program too. */
    if (attachment == DETACHED && !cuda_wait_unless_graphs())
        must_stay_attached = true;
    if (!is_over && !open_window())
        give_up(has_other_tool ? "other_tool" : "refused");
    pthread_mutex_unlock(&lock);
    return !is_over;
}

/* The sampler asks all the node's ranks for a window when the work has changed. Under --replay, another rank may
 * find new kernels at any time. */
static void wait_for_window(int64_t wait_ns)
{
    int64_t until_ns = now_ns() + wait_ns;
    uint32_t requests = rank->window_requests;
    rank->between_windows++;
    for (int64_t rest_ns; (rest_ns = until_ns - now_ns()) > 0 && leaving == STAYING && !schedule_is_free();) {
        if (rank->window_requests != requests && schedule_has_rows())
            break;
        if (!schedule_has_rows())
            requests = rank->window_requests;
        replay_tick();
        nap(rank->replay.is_on && rest_ns > FLUSH_NS ? FLUSH_NS : rest_ns, requests);
    }
    rank->between_windows--;
}

/* An open window lasts to the very end. */
static void store_the_rest(void)
{
    stop_asking_to_detach();
    int64_t end_ns = now_ns();
    if (gpu_state == IN_WINDOW)
        close_window(0);
    collect_late_records();
    put_mark(GPU_PROCESS_ENDS, end_ns, end_ns);
}

/* If this returns, the exec has failed. */
static void let_the_process_leave(void)
{
    if (go_on()) {
        store_the_rest();
        pthread_mutex_unlock(&lock);
    }
    leaving = FREE_TO_LEAVE;
    sleep_ns(FLUSH_NS);
    leaving = STAYING;
}

static void *control(void *unused)
{
    (void)unused;
    struct schedule schedule = {0};
    do {
        schedule_open(&schedule);
        if (!trace_until_spent(&schedule))
            break;
        wait_for_window(schedule_wait_ns(&schedule));
        if (leaving != STAYING)
            let_the_process_leave();
    } while (trace_again());
    return NULL;
}

/* Ends tracing for good, and returns with the lock. Our thread may be stuck waiting for the GPU. */
static bool take_over(void)
{
    is_over = true;
    for (int64_t since_ns = now_ns(); pthread_mutex_trylock(&lock) != 0; sleep_ns(MILLISECOND))
        if (now_ns() - since_ns > END_WAIT_NS)
            return false;
    return true;
}

static void at_cuda_exit(void)
{
    if (getpid() != our_pid || is_over || !take_over())
        return;
    store_the_rest();
    trace_lane->gpu_track = 0;
    pthread_mutex_unlock(&lock);
}

/* Our thread does the work, since the caller may be a signal handler that has interrupted CUPTI or malloc. */
void store_kernels_before_leaving(void)
{
    if (!has_thread || getpid() != our_pid)
        return;
    __typeof__(+leaving) staying = STAYING;
    if (!atomic_compare_exchange_strong(&leaving, &staying, ABOUT_TO_LEAVE))
        return;
    for (int64_t since_ns = now_ns(); leaving == ABOUT_TO_LEAVE && !is_over && now_ns() - since_ns < LEAVE_WAIT_NS;) {
        syscall(SYS_futex, &rank->window_requests, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
        sleep_ns(MILLISECOND);
    }
}

/* The program's signals must not land in a thread of ours. */
bool start_thread(void *(*function)(void *), void *data)
{
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool has_started = pthread_create(&thread, NULL, function, data) == 0 && pthread_detach(thread) == 0;
    sigprocmask(SIG_SETMASK, &before, NULL);
    return has_started;
}

static void start_tracing(void)
{
    int program_errno = errno;
    if (!records_start()) {
        tell("no_space");
        is_over = true;
        disable();
        gpu_state = NOT_TRACED;
        return;
    }
    put_mark(GPU_WINDOW_OPENS, opened_ns, opened_ns);
    has_launched = true;
    /* Registered after CUDA's own handlers, so that it runs before them. */
    atexit(at_cuda_exit);
    replay_start();
    has_thread = start_thread(control, NULL);
    errno = program_errno;
}

/* Many helpers of a program start CUDA and launch nothing. They get no thread, and leave no trace. */
void first_launch(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_tracing);
}

static bool try_first_window(void) { return !has_other_tool && open_window(); }

/* CUDA calls this as it starts, if CUDA_INJECTION64_PATH names us. */
EXPORT int InitializeInjection(void)
{
    int program_errno = errno;
    if (attached() && rank->options.trace_gpus && !our_pid) {
        our_pid = getpid();
        char path[sizeof rank->options.cupti] = "";
        for (size_t i = 0; i + 1 < sizeof path && rank->options.cupti[i]; i++)
            path[i] = rank->options.cupti[i];
        const char *failure = is_over ? "other_tool" : find_cupti(path, try_first_window);
        tell(has_other_tool ? "other_tool" : failure ? failure : "cupti");
        is_over = failure != NULL;
    }
    errno = program_errno;
    return 1;
}

/* CUPTI serves one tool at a time. The interposer calls this when the program's own profiler asks for it. */
void hpcenergy_hook_leave_cupti(void)
{
    if (is_over || !take_over())
        return;
    if (getpid() == our_pid) {
        stop_asking_to_detach();
        if (gpu_state == IN_WINDOW)
            close_window(0);
        collect_late_records();
        if (attachment == ATTACHED && (must_stay_attached || cupti.Finalize() != 0))
            cupti.Unsubscribe(subscriber);
        give_up("other_tool");
    }
    pthread_mutex_unlock(&lock);
}
