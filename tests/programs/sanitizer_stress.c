/* Everything that the hook and the drain do, at once. Prints "LABEL CALLS" as the drain saw them.
 *
 * ThreadSanitizer sees one process and goes by address, so the drain runs here as a thread, on
 * the hook's own mapping. With the argument "sampler", this stands in for the Python sampler. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "../../launch/common/variables.h"
#include "../../launch/drain.c"
#include "../../launch/hook/kokkos_tool.h"

enum { THREADS = 4, STEPS = 40000, LABELS = 10000, SECTIONS = 500, CHILDREN = 20, ROOM = 1000 };

static struct reader *reader;
static _Atomic bool done;
static uint32_t shared_section;
static char *names[MAX_PATHS];
static uint64_t on_timeline[MAX_PATHS], in_totals[MAX_PATHS], edges[RESUME + 1];

static void drain(int last)
{
    static struct event_row events[ROOM];
    static struct total_row totals[ROOM];
    size_t count;
    drain_reap(reader);
    for (struct path_row row; drain_path(reader, last, &row);)
        names[row.number] = strndup(row.text, (size_t)row.length);
    while ((count = drain_events(reader, last, 0, events, ROOM))) {
        for (size_t i = 0; i < count; i++) {
            uint8_t edge = (uint8_t)(events[i].what >> 32);
            edges[edge]++;
            on_timeline[events[i].what & 0xffff] += edge == BEGIN;
        }
    }
    do {
        count = drain_totals(reader, now_ns(), true, 0, totals, ROOM);
        for (size_t i = 0; i < count; i++)
            in_totals[totals[i].path] = totals[i].calls;
    } while (count == ROOM);
    drain_forget(reader);
}

static void *keep_draining(void *unused)
{
    for (struct status status; !done; usleep(2000)) {
        drain_status(reader, 1, &status);
        drain(0);
    }
    return unused;
}

static void call(const char *label)
{
    hpcenergy_hook_push(label, CANNOT_FENCE);
    hpcenergy_hook_pop(CANNOT_FENCE);
}

static void *steps(void *unused)
{
    kokkosp_push_profile_region("steps");
    for (int i = 0; i < STEPS; i++) {
        call("step");
        hpcenergy_hook_add_work(1);
    }
    kokkosp_pop_profile_region();
    return unused;
}

static void *kokkos(void *unused)
{
    for (int i = 0; i < SECTIONS; i++) {
        uint64_t kernel = 0;
        uint32_t section = 0;
        kokkosp_create_profile_section("section", &section);
        kokkosp_start_profile_section(section);
        kokkosp_start_profile_section(shared_section);
        kokkosp_begin_parallel_for("kernel", (uint32_t)(i % 3) << 24, &kernel);
        kokkosp_end_parallel_for(kernel);
        kokkosp_begin_deep_copy((struct kokkos_space){"A"}, "a", NULL, (struct kokkos_space){"B"}, "b", NULL, 8);
        kokkosp_end_deep_copy();
        kokkosp_stop_profile_section(shared_section);
        if (i % 2)
            kokkosp_stop_profile_section(section);
        kokkosp_destroy_profile_section(section);
    }
    for (int i = 0; i < 2 * MAX_DEPTH; i++)
        kokkosp_push_profile_region("deep");
    return unused;
}

static void *labels(void *unused)
{
    for (int i = 0; i < LABELS; i++) {
        static _Atomic int number;
        char label[64];
        snprintf(label, sizeof label, "label %0*d", i % 40, number++);
        call(label);
    }
    return unused;
}

static void fork_children(void)
{
    for (int i = 0; i < CHILDREN; i++) {
        pid_t child = fork();
        if (child == 0) {
            hpcenergy_hook_push("child", CANNOT_FENCE);
            if (i % 2)
                raise(SIGKILL);
            _exit(0);
        }
        waitpid(child, NULL, 0);
    }
}

static void on_threads(void *(*function)(void *), void (*meanwhile)(void))
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, function, NULL);
    if (meanwhile)
        meanwhile();
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

/* Dies at its first start, so that the keeper has work, and then answers until the test says. */
static int be_sampler(const char *first_start, const char *stop)
{
    if (open(first_start, O_CREAT | O_EXCL, 0600) >= 0)
        return 1;
    for (int turn = 0; turn < 9000 && access(stop, F_OK) != 0; turn++)
        if (poll(&(struct pollfd){.events = POLLIN}, 1, 20) > 0 && read(0, (char[64]){0}, 64) < 0)
            return 1;
    return 0;
}

static void fence(uint32_t device) { (void)device; }

int main(int count, char **words)
{
    if (count > 3 && strcmp(words[1], "sampler") == 0)
        return be_sampler(words[2], words[3]);

    kokkosp_provide_tool_programming_interface(1, (struct kokkos_interface){.fence = fence});
    /* The threads race to attach, and with nobody draining they overflow the ring. */
    on_threads(steps, NULL);
    reader = drain_open(getenv(RANK_VARIABLE));
    struct rank_file *own_mapping = reader->file;
    reader->file = rank;
    drain(0);

    pthread_t drainer;
    pthread_create(&drainer, NULL, keep_draining, NULL);
    on_threads(steps, fork_children);
    kokkosp_create_profile_section("shared", &shared_section);
    kokkosp_start_profile_section(shared_section);
    on_threads(kokkos, fork_children);
    kokkosp_destroy_profile_section(shared_section);
    on_threads(labels, NULL);
    done = true;
    pthread_join(drainer, NULL);
    drain(1);

    for (int path = 1; path < MAX_PATHS; path++)
        if (on_timeline[path] + in_totals[path])
            printf("%s %lu\n", names[path], on_timeline[path] + in_totals[path]);
    struct status status;
    drain_status(reader, 1, &status);
    printf("work %.0f\ntoo_deep %ld\nunnamed %ld\nstray_ends %ld\npauses %lu\nresumes %lu\n", status.work,
           status.too_deep, status.unnamed, status.stray_ends, edges[PAUSE], edges[RESUME]);
    reader->file = own_mapping;
    drain_close(reader);
    return 0;
}
