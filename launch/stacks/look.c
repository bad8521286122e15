/* One look at a thread, which gives one sample.
 *
 * A blocked thread is read through /proc. A running one has a perf event that is off between looks: a look lets it
 * fire once, a moment later, and the kernel then copies the thread's registers and stack.
 */
#include <errno.h>
#include <inttypes.h>
#include <linux/perf_event.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/rank_file.h"
#include "stacks.h"

/* As ThreadState in hpcenergy/model/stacks.py. A thread that is READY waits for a core. */
enum state { RUNNING, READY, BLOCKED };
enum { RING_BYTES = 32768, STACK_BYTES = RING_BYTES - 512, BLOCKED_STACK_BYTES = 8192 };
/* An event ticks in the thread's CPU time, and lets a tick pass if the thread is in the kernel then. So a thread
 * that gets well past its first tick was there. In a virtual machine, quicker ticks leave it no time between. */
enum { TICK_NS = 100000, LATE_NS = 80000, WAIT_NS = 200000 };
/* Where we take a rank's core, the others soon wait for that rank, as they do during its interrupt. So each thread
 * gets a slow tick, which comes when that and the tick before have passed. */
enum { SLOW_TICK_NS = 1500000, STAGGER_NS = 700000 };
/* A user may lock 516 KiB for each CPU in all perf events. Half of that is left to other tools. */
enum { LOCKED_BYTES_PER_CPU = 258 << 10, MOST_RINGS = 256 };

#ifdef __aarch64__
#define REGISTER_MASK ((UINT64_C(1) << 33) - 1)
#else
#define REGISTER_MASK UINT64_C(0xff01ff)
#endif

struct look {
    int state_fd, event;
    bool can_see_registers;
    struct perf_event_mmap_page *ring;
    /* Whether the event has still to fire, and what it had counted before. */
    bool is_armed, has_shot_left;
    uint64_t counted_ns, tick_ns;
    int64_t fires_by_ns;
    /* At how many looks in a row the thread ran its own code. */
    int steady_looks;
    /* The sample in the making, if `time_ns` is not 0. */
    int64_t time_ns, begin_ns, end_ns;
    enum state state;
    struct registers registers;
    struct stack_copy copy;
    struct python_stack python;
};

static struct look *ring_owners[MOST_RINGS];
/* When the quick and the slow ticks of this moment will have come, or 0. */
static int64_t ticks_ns[2];
static uint64_t slow_ticks;

static size_t ring_bytes(void) { return (size_t)(getpagesize() + (getpagesize() > RING_BYTES ? getpagesize() : RING_BYTES)); }

static void close_event(struct look *look)
{
    for (size_t i = 0; look->ring && i < MOST_RINGS; i++)
        ring_owners[i] = ring_owners[i] == look ? NULL : ring_owners[i];
    if (look->ring) {
        munmap(look->ring, ring_bytes());
        close(look->event);
    }
    look->ring = NULL;
    look->is_armed = look->has_shot_left = false;
    look->counted_ns = 0;
}

/* Find a free place for a ring, or else take that of a thread which is not being looked at. */
static struct look **place_for_ring(void)
{
    static size_t most, next;
    if (!most)
        most = (size_t)sysconf(_SC_NPROCESSORS_ONLN) * LOCKED_BYTES_PER_CPU / ring_bytes();
    most = most > MOST_RINGS ? MOST_RINGS : most;
    for (size_t i = 0; i < most; i++)
        if (!ring_owners[i])
            return &ring_owners[i];
    for (size_t i = 0; i < most; i++) {
        struct look **place = &ring_owners[next++ % most];
        if (!(*place)->is_armed) {
            close_event(*place);
            return place;
        }
    }
    return NULL;
}

static void open_event(struct look *look, pid_t tid)
{
    static bool is_forbidden;
    struct perf_event_attr attributes = {
        .size = sizeof attributes, .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_TASK_CLOCK, .sample_period = TICK_NS,
        .sample_type = PERF_SAMPLE_TIME | PERF_SAMPLE_READ | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER,
        .sample_regs_user = REGISTER_MASK, .sample_stack_user = STACK_BYTES, .disabled = 1, .exclude_kernel = 1, .exclude_hv = 1,
        /* perf knows nothing of time namespaces, so its monotonic clock may not be ours. */
        .use_clockid = 1, .clockid = CLOCK_REALTIME};
    struct look **place = is_forbidden ? NULL : place_for_ring();
    if (!place)
        return;
    /* The first event on a node makes the kernel rewrite its own code on every core, and so does the end of the last. */
    static int keeps_them_on;
    if (!keeps_them_on && (keeps_them_on = (int)syscall(SYS_perf_event_open, &attributes, 0, -1, -1, 0)) < 0) {
        is_forbidden = true;
        report_missing("perf", strerror(errno));
        return;
    }
    look->event = (int)syscall(SYS_perf_event_open, &attributes, tid, -1, -1, 0);
    void *ring = look->event < 0 ? MAP_FAILED : mmap(NULL, ring_bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, look->event, 0);
    if (ring != MAP_FAILED) {
        look->ring = ring;
        *place = look;
    } else if (look->event >= 0) {
        report_missing("locked_memory", strerror(errno));
        close(look->event);
    }
}

static void arm(struct look *look, pid_t tid, bool is_slow)
{
    if (!look->ring)
        open_event(look, tid);
    /* Setting the period also forgets what was left of the last tick. */
    look->tick_ns = is_slow ? SLOW_TICK_NS + slow_ticks++ * STAGGER_NS : TICK_NS;
    if (!look->ring || ioctl(look->event, PERF_EVENT_IOC_PERIOD, &look->tick_ns) != 0 ||
        ioctl(look->event, look->has_shot_left ? PERF_EVENT_IOC_ENABLE : PERF_EVENT_IOC_REFRESH, !look->has_shot_left) != 0)
        return;
    look->is_armed = look->has_shot_left = true;
    ticks_ns[is_slow] = look->fires_by_ns = now_ns() + (int64_t)look->tick_ns + (1 + 2 * is_slow) * WAIT_NS;
}

/* Read whether the thread runs. The line of one that does not ends in its stack pointer and its instruction. */
static bool read_state(struct thread *thread, char *line, size_t room)
{
    struct look *look = thread->look;
    if (look->can_see_registers) {
        if (read_text(look->state_fd, line, room) > 0)
            return *line == 'r';
        if ((thread->has_ended = errno == ESRCH || (errno == ENOENT && look->state_fd >= 0)))
            return false;
        int refusal = errno;
        look->can_see_registers = false;
        close(look->state_fd);
        look->state_fd = open_task_file(thread->process->pid, thread->tid, "stat");
        if (look->state_fd >= 0)
            report_missing(refusal == EPERM ? "memory" : "blocked", strerror(refusal));
    }
    const char *name_end = read_text(look->state_fd, line, room) > 0 ? strrchr(line, ')') : NULL;
    thread->has_ended = !name_end || name_end[2] == 'Z' || name_end[2] == 'X';
    return name_end && name_end[2] == 'R';
}

static void copy_blocked(struct thread *thread, char *line)
{
    struct look *look = thread->look;
    char again[512], *pc = strrchr(line, ' '), *sp = pc ? memrchr(line, ' ', (size_t)(pc - line)) : NULL;
    if (!sp || sscanf(sp, "%" SCNx64 " %" SCNx64, &look->registers.value[SP], &look->registers.pc) < 2)
        return;
    thread->has_ended = !look->registers.pc;
    unsigned char *bytes = grown(NULL, 0, BLOCKED_STACK_BYTES);
    ssize_t size = read_memory(thread->process->pid, look->registers.value[SP], bytes, BLOCKED_STACK_BYTES);
    look->copy = (struct stack_copy){bytes, look->registers.value[SP], size > 0 ? (uint64_t)size : 0};
    read_python_stack(thread, &look->python);
    /* If it has woken since, only its place is sure. */
    if (read_text(look->state_fd, again, sizeof again) > 0 && strcmp(again, line) == 0)
        look->registers.known = UINT64_C(1) << SP;
    else
        look->copy.begin = UINT64_MAX;
}

bool begin_look(struct thread *thread, bool displaces)
{
    if (!thread->look) {
        *(thread->look = grown(NULL, 0, sizeof *thread->look)) = (struct look){.can_see_registers = true};
        thread->look->state_fd = open_task_file(thread->process->pid, thread->tid, "syscall");
    }
    finish_look(thread, true);
    struct look *look = thread->look;
    char line[512];
    bool runs = read_state(thread, line, sizeof line);
    if (thread->has_ended)
        return false;
    look->time_ns = now_ns();
    look->begin_ns = thread->begin_ns;
    look->end_ns = thread->end_ns;
    look->state = runs ? RUNNING : BLOCKED;
    look->registers = (struct registers){0};
    look->copy = (struct stack_copy){0};
    look->python.count = 0;
    look->steady_looks = runs ? look->steady_looks + 1 : 0;
    /* Python's frames are read now, so after a slow tick the native ones may be those of a later line. That is the
     * lesser error only if the thread has others to wait for. */
    const struct process *process = thread->process;
    bool may_be_slow = !process->python || process->has_mpi || process->busy_workers;
    if (runs)
        arm(look, thread->tid, displaces && look->steady_looks > 1 && may_be_slow);
    if (!runs && look->can_see_registers)
        copy_blocked(thread, line);
    else
        read_python_stack(thread, &look->python);
    return runs;
}

bool wait_for_ticks(void)
{
    int64_t *next_ns = ticks_ns[0] ? &ticks_ns[0] : &ticks_ns[1];
    if (*next_ns)
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){*next_ns / (1000 * MS), *next_ns % (1000 * MS)}, NULL);
    *next_ns = 0;
    slow_ticks = 0;
    return ticks_ns[1];
}

static void take_registers(const uint64_t *sampled, struct registers *registers)
{
#ifdef __aarch64__
    memcpy(registers->value, sampled, sizeof registers->value);
    registers->pc = sampled[32];
#else
    static const int dwarf_numbers[] = {0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15};
    for (int i = 0; i < REGISTERS; i++)
        registers->value[dwarf_numbers[i]] = sampled[i];
    registers->pc = registers->value[LINK];
#endif
    registers->known = (UINT64_C(1) << REGISTERS) - 1;
}

/* Turn a tick's time of day into our monotonic time. If the clock was set meanwhile, it is that of the look's begin. */
static int64_t tick_time_ns(int64_t of_day_ns, int64_t begin_ns)
{
    struct timespec today;
    clock_gettime(CLOCK_REALTIME, &today);
    int64_t age_ns = (int64_t)today.tv_sec * 1000 * MS + today.tv_nsec - of_day_ns, time_ns = now_ns() - age_ns;
    return age_ns >= 0 && time_ns > begin_ns ? time_ns : begin_ns;
}

/* Take the event's sample out of its ring, if it has fired. Returns the event's count then, or 0. */
static uint64_t take_sample(struct look *look)
{
    static uint64_t record[RING_BYTES / 8];
    struct perf_event_mmap_page *ring = look->ring;
    const unsigned char *data = (unsigned char *)ring + getpagesize();
    size_t size = ring_bytes() - (size_t)getpagesize(), sampled = (size_t)__builtin_popcountll(REGISTER_MASK);
    uint64_t head = __atomic_load_n(&ring->data_head, __ATOMIC_ACQUIRE), count = 0;
    for (uint64_t tail = ring->data_tail; tail < head && !count;) {
        const struct perf_event_header *header = (const void *)(data + tail % size);
        size_t first = header->size < size - tail % size ? header->size : size - tail % size;
        tail += header->size;
        if (header->type != PERF_RECORD_SAMPLE)
            continue;
        memcpy(mempcpy(record, header, first), data, header->size - first);
        /* After the header: the time, the count, the registers' kind, those, and the stack between its room and its size. */
        count = record[2];
        if (record[3] != PERF_SAMPLE_REGS_ABI_64)
            break;
        /* The thread may be in another region by its tick. Python's frames are those of the look's begin. */
        if (!look->python.count)
            look->time_ns = tick_time_ns((int64_t)record[1], look->time_ns);
        take_registers(record + 4, &look->registers);
        const uint64_t *stack = record + 4 + sampled;
        look->copy = (struct stack_copy){(const void *)(stack + 1), look->registers.value[SP], *stack ? stack[1 + *stack / 8] : 0};
    }
    __atomic_store_n(&ring->data_tail, head, __ATOMIC_RELEASE);
    return count;
}

static uint64_t count_of(const struct look *look)
{
    uint64_t count;
    return read(look->event, &count, sizeof count) == sizeof count ? count : look->counted_ns;
}

/* Tell whether the thread was in the kernel, or return -1 if it has not come to its tick yet. */
static int disarm(struct thread *thread, bool must)
{
    struct look *look = thread->look;
    if (!must && now_ns() < look->fires_by_ns)
        return -1;
    uint64_t fired_at = take_sample(look), late_ns = look->tick_ns + (look->tick_ns == TICK_NS ? LATE_NS : WAIT_NS);
    char line[512];
    bool is_early = !fired_at && count_of(look) - look->counted_ns < late_ns;
    if (is_early && read_state(thread, line, sizeof line))
        look->state = READY;
    /* One that blocks before a quick tick was on its way into the kernel. */
    is_early &= look->state == READY || look->tick_ns != TICK_NS;
    if (is_early && !must)
        return -1;
    ioctl(look->event, PERF_EVENT_IOC_DISABLE, 0);
    fired_at = fired_at ? fired_at : take_sample(look);
    bool in_kernel = fired_at ? fired_at - look->counted_ns >= late_ns : !is_early;
    look->counted_ns = count_of(look);
    look->is_armed = false;
    look->has_shot_left = !fired_at;
    look->steady_looks *= !in_kernel;
    return in_kernel;
}

void finish_look(struct thread *thread, bool must)
{
    struct look *look = thread->look;
    int in_kernel = look && look->is_armed ? disarm(thread, must) : 0;
    if (!look || !look->time_ns || in_kernel < 0)
        return;
    uint32_t frames[MOST_FRAMES + 1] = {in_kernel ? frame_number("(kernel)", "(kernel)", NULL, 0, NULL, 0) : 0};
    struct process *process = thread->process;
    int count = unwind(process, look->registers.pc ? &look->registers : NULL, look->copy, &look->python, frames + in_kernel);
    uint32_t stack = stack_number(frames, count + in_kernel);
    if (!process->is_foreign)
        printf("r\t%" PRId64 "\t%" PRId64 "\t%" PRId64 "\t%u\t%d\t%d\t%d\t%d\n", look->time_ns, look->begin_ns, look->end_ns,
               stack, process->pid, thread->tid, look->state, process->rank.number);
    if (look->state == BLOCKED)
        free((void *)look->copy.bytes);
    look->time_ns = 0;
}

void close_look(struct thread *thread)
{
    if (!thread->look)
        return;
    finish_look(thread, true);
    close_event(thread->look);
    close(thread->look->state_fd);
    free(thread->look);
}
