/* hpcenergy-stacks: samples the stacks of a node's ranks. The leading sampler starts it, and writes these lines:
 *
 *   + NUMBER PID NAME SIZE     a rank, the name of its file, and how many ranks its launch has
 *   - NUMBER                   its end
 *
 * hpcenergy-stacks PATH IDENTITY looks up source lines instead; see lines.c.
 *
 * Time is cut into blocks, and each block has one moment, at random. The moments follow from the time of day alone,
 * so all nodes look at once, and coupled ranks wait for the looks only once. docs/stacks.md has the budgets.
 */
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/rank_file.h"
#include "stacks.h"

#define SHORTEST_BLOCK_NS (20 * MS)
/* Blocks grow with the time since the start, from this on, so a week has only a few times an hour's samples. */
#define YOUNG_NS (300000 * MS)
/* Looks a second. */
#define NODE_BUDGET 200.0
#define JOB_BUDGET 1000.0
enum { MOST_LOOKS_AT_ONCE = 16 };
/* A thread's looks get half as frequent each time that two have found it blocked, so idle pools cost little. */
enum { FIRST_BLOCKED_LOOKS = 6, MOST_HALVINGS = 6 };
/* A main thread, which most often feeds the GPU, keeps its looks for longer. Its workers share those of a few. */
enum { MAIN_PATIENCE = 30, MAIN_HALVINGS = 2, WORKERS_LOOKS = 4 };
/* Our part of one core, and what a short job may take beyond that. With no core to spare, our time is a rank's. */
#define SHARE_OF_SPARE_CORE 0.012
#define SHARE_OF_BUSY_CORE 0.002
#define CREDIT_NS (50.0 * MS)

static int64_t started_ns, time_of_day_ns;
static struct { int number; double part; } *ranks;
static size_t rank_count;

static void obey(const char *line)
{
    struct rank rank;
    int pid, size;
    if (sscanf(line, "+ %d %d %63s %d", &rank.number, &pid, rank.name, &size) == 4) {
        ranks = grown(ranks, rank_count, sizeof *ranks);
        ranks[rank_count].number = rank.number;
        ranks[rank_count++].part = 1.0 / MAX(size, 1);
        add_rank(rank, pid);
    } else if (sscanf(line, "- %d", &rank.number) == 1) {
        for (size_t i = 0; i < rank_count; i++)
            if (ranks[i].number == rank.number)
                ranks[i] = ranks[--rank_count];
        remove_rank(rank.number);
    }
}

static void read_orders(void)
{
    static char text[4096];
    static size_t used;
    ssize_t count = read(STDIN_FILENO, text + used, sizeof text - used);
    if (count <= 0)
        exit(0);
    used += (size_t)count;
    for (char *end; (end = memchr(text, '\n', used)); memmove(text, end + 1, used)) {
        *end = 0;
        obey(text);
        used -= (size_t)(end + 1 - text);
    }
}

/* Until then, take orders, and let go of each process as it ends. */
static void sleep_until(int64_t time_ns)
{
    fflush(stdout);
    for (int64_t left_ns; (left_ns = time_ns - now_ns()) > 0;) {
        size_t count = 1;
        for (struct process *process = processes; process; process = process->next)
            count++;
        struct pollfd watched[count];
        watched[count = 0] = (struct pollfd){STDIN_FILENO, POLLIN, 0};
        for (struct process *process = processes; process; process = process->next)
            watched[++count] = (struct pollfd){process->pidfd, POLLIN, 0};
        if (ppoll(watched, count + 1, &(struct timespec){left_ns / 1000000000, left_ns % 1000000000}, NULL) <= 0)
            continue;
        count = 0;
        for (struct process *process = processes, *next; process; process = next) {
            next = process->next;
            if (watched[++count].revents)
                remove_process(process);
        }
        if (watched[0].revents)
            read_orders();
    }
}

/* A block takes the moment of one of its halves, so nodes with blocks of different lengths still meet. */
static int64_t moment_of(int64_t begin_ns, int64_t length_ns)
{
    uint64_t at = (uint64_t)(begin_ns + time_of_day_ns), length = (uint64_t)length_ns;
    for (; length > SHORTEST_BLOCK_NS; length /= 2)
        at += mix(at, length) >> 32 & 1 ? length / 2 : 0;
    return (int64_t)(at + mix(at, length) % length) - time_of_day_ns;
}

/* A thread gets one in this many of the looks that a busy main thread gets. */
static int parts_of(const struct thread *thread)
{
    if (thread->tid == thread->process->pid)
        return thread->blocked_looks < MAIN_PATIENCE ? 1 : 1 << MAIN_HALVINGS;
    int looks = thread->blocked_looks + (thread->has_run ? 0 : FIRST_BLOCKED_LOOKS);
    return MAX(1 << MIN(looks / 2, MOST_HALVINGS), thread->process->busy_workers / WORKERS_LOOKS);
}

#define EACH_THREAD(thread) \
    for (struct process *each = processes; each; each = each->next) \
        for (struct thread *thread = each->threads; thread; thread = thread->next)

static double wanted_looks(void)
{
    double looks = 0;
    for (struct process *process = processes; process; process = process->next)
        process->busy_workers = 0;
    EACH_THREAD(thread)
        each->busy_workers += thread->has_run && thread->blocked_looks < 2 && thread->tid != each->pid;
    EACH_THREAD(thread)
        looks += thread->has_ended ? 0 : 1.0 / parts_of(thread);
    return looks;
}

static double aging(void) { return MAX(1.0, (double)(now_ns() - started_ns) / YOUNG_NS); }

static double looks_a_second(void)
{
    double part = 0;
    for (size_t i = 0; i < rank_count; i++)
        part += ranks[i].part;
    return (rank_count ? MIN(NODE_BUDGET, JOB_BUDGET * part) : NODE_BUDGET) / aging();
}

/* Each thread gets one look in a span of whole blocks, at the moment of any one of them. */
static void plan_looks(int64_t begin_ns, int64_t length_ns)
{
    double allowed = MIN(MOST_LOOKS_AT_ONCE, looks_a_second() * (double)length_ns / 1e9);
    int64_t blocks = (int64_t)(wanted_looks() / allowed + 0.999);
    EACH_THREAD(thread) {
        if (thread->end_ns > begin_ns)
            continue;
        int64_t span = MAX(blocks, 1) * parts_of(thread);
        thread->begin_ns = begin_ns;
        thread->end_ns = begin_ns + span * length_ns;
        thread->due_ns = begin_ns + (int64_t)(mix((uint64_t)begin_ns, (uint64_t)thread->tid) % (uint64_t)span) * length_ns;
    }
}

/* Returns about how many threads are running. */
static double take_looks(int64_t begin_ns, int64_t length_ns, bool displaces)
{
    double running = 0;
    EACH_THREAD(thread) {
        if (!thread->due_ns || thread->due_ns >= begin_ns + length_ns || thread->has_ended)
            continue;
        thread->due_ns = 0;
        /* A library may have been loaded in the place of another. */
        refresh_mappings(each, each->python ? MAX(2000 * MS, (now_ns() - each->found_ns) / 4) : MAX(20 * MS, (now_ns() - each->found_ns) / 2));
        if (!begin_look(thread, displaces)) {
            thread->blocked_looks++;
            continue;
        }
        running += (double)(thread->end_ns - thread->begin_ns) / (double)length_ns;
        thread->has_run = true;
        thread->blocked_looks = 0;
    }
    for (bool is_more = true; is_more;) {
        is_more = wait_for_ticks();
        EACH_THREAD(thread)
            finish_look(thread, false);
    }
    return running;
}

static void be_harmless(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* No core file, which would hold the job's stacks. */
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    int score = open("/proc/self/oom_score_adj", O_WRONLY);
    dprintf(score, "1000");
    close(score);
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    /* With a short slice, Linux 6.12 and later let us in at once, and not just when a thread blocks. */
    struct { uint32_t size, policy; uint64_t flags; int32_t nice; uint32_t priority; uint64_t slice_ns, unused[2]; }
    scheduling = {.size = sizeof scheduling, .nice = getpriority(PRIO_PROCESS, 0), .slice_ns = 500000};
    syscall(SYS_sched_setattr, 0, &scheduling, 0);
    prctl(PR_SET_TIMERSLACK, 1000);
}

int main(int count, char **words)
{
    load_libdw();
    if (count == 3)
        return print_lines(words[1], words[2]);
    be_harmless();
    if (!dw.is_loaded)
        report_missing("libdw", "");
    cpu_set_t allowed;
    int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : (int)sysconf(_SC_NPROCESSORS_ONLN);
    struct timespec today;
    clock_gettime(CLOCK_REALTIME, &today);
    started_ns = now_ns();
    time_of_day_ns = today.tv_sec * 1000 * MS + today.tv_nsec - started_ns;

    double credit_ns = CREDIT_NS, cost_ns = 0, running = 0;
    for (int64_t begin_ns = 0, length_ns = 0, used_ns = cpu_time_ns();; begin_ns += length_ns) {
        double share = running + 0.5 < cores ? SHARE_OF_SPARE_CORE : SHARE_OF_BUSY_CORE;
        double wanted_ns = cost_ns / (share + MAX(credit_ns, 0) / (8000 * MS));
        wanted_ns = MAX(wanted_ns, MIN(wanted_looks() / looks_a_second() * 1e9, 8 * SHORTEST_BLOCK_NS * aging()));
        /* We are new, or were held up. Nothing is known of the time between. */
        if (now_ns() > begin_ns + 2 * MAX(length_ns, SHORTEST_BLOCK_NS))
            begin_ns = (now_ns() + time_of_day_ns) / SHORTEST_BLOCK_NS * SHORTEST_BLOCK_NS - time_of_day_ns;
        for (length_ns = SHORTEST_BLOCK_NS; (begin_ns + time_of_day_ns) % (2 * length_ns) == 0; length_ns *= 2)
            if ((double)length_ns >= wanted_ns && (double)(2 * length_ns) > SHORTEST_BLOCK_NS * aging())
                break;

        sleep_until(moment_of(begin_ns, length_ns));
        update_processes();
        plan_looks(begin_ns, length_ns);
        /* More threads than cores hold each other up in any case. */
        bool displaces = running + 0.5 >= cores && running - 0.5 < cores;
        running += (take_looks(begin_ns, length_ns, displaces) - running) / 4;

        double spent_ns = (double)(cpu_time_ns() - used_ns);
        used_ns += (int64_t)spent_ns;
        /* Reading a library's symbols is slow, but is done once. */
        spent_ns = MIN(spent_ns, 4 * cost_ns + 0.5 * MS);
        cost_ns += (spent_ns - cost_ns) / 8;
        credit_ns = MAX(MIN(credit_ns + share * (double)length_ns - spent_ns, CREDIT_NS), 0);
    }
}
