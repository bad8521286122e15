/* The hook's life in a process: loading, the first event, threads, fork, and exit. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/ask.h"
#include "../common/container.h"
#include "../common/lane.h"
#include "../common/process.h"
#include "../common/variables.h"
#include "hook.h"

enum { EXIT_WAIT_MS = 2000 };

struct rank_file *rank;
__thread struct thread this_thread;

/* Copied at load, since programs clear and overwrite their environment. */
static char rank_path[PATH_MAX], node_folder[PATH_MAX];
static _Atomic int32_t self; /* this process as a lane's owner; 0 before its first event */
static pthread_once_t attach_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t thread_exit_key;
static bool has_exit_key;
static struct lane *_Atomic main_lane;

void lock_process(void) { pthread_mutex_lock(&process_lock); }
void unlock_process(void) { pthread_mutex_unlock(&process_lock); }

static void release_thread_lane(void *unused);

/* The process that loaded the hook, as opposed to one that was forked with it. */
static pid_t loading_pid;

static void allow_tracer_in_child(void) { allow_tracer(node_folder); }

/* glibc gives constructors the arguments of main. */
__attribute__((constructor)) static void at_load(int count, char **words)
{
    const char *path = stay_in_job(count > 0 ? words[0] : ""), *hook = getenv(HOOK_VARIABLE);
    const char *name = strrchr(path, '/');
    if (!name || strlen(path) >= sizeof rank_path)
        return;
    /* As stdbuf does. A library that is loaded later may find output under way, and must leave it alone. */
    if (getenv(LINES_VARIABLE) && !__fbufsize(stdout))
        setvbuf(stdout, NULL, _IOLBF, 0);
    loading_pid = getpid();
    strcpy(rank_path, path);
    memcpy(node_folder, path, (size_t)(name - path));
    follow_output(count > 0 ? words[0] : "");
    follow_launcher(count, words, rank_path);
    if (allow_tracer(node_folder))
        pthread_atfork(NULL, NULL, allow_tracer_in_child);
    if (!hook || !getenv(HOOK_VARIABLE))
        return;

    /* A script between the shim and the program may have named a tool of its own. Left so, it
     * would silence us, or make Kokkos abort because its two variables differ. */
    const char *tool = getenv(KOKKOS_VARIABLE), *old_tool = getenv(OLD_KOKKOS_VARIABLE);
    if ((tool && strcmp(tool, hook) != 0) || (old_tool && strcmp(old_tool, hook) != 0))
        claim_kokkos_variables(hook, false);
    if (getenv(NVTX_VARIABLE) && strcmp(getenv(NVTX_VARIABLE), hook) != 0)
        claim_nvtx_variable(hook);

    /* This is Nsight, or a program in which it has put its own library in our place. */
    bool is_tool = count > 0 && wants_cuda_variable(words[0]);
    if (is_tool && getenv(CUDA_VARIABLE) && strcmp(getenv(CUDA_VARIABLE), hook) == 0)
        unsetenv(CUDA_VARIABLE);
    if ((is_tool || (getenv(CUDA_VARIABLE) && strcmp(getenv(CUDA_VARIABLE), hook) != 0)) && attached() && rank->options.trace_gpus)
        hpcenergy_hook_note("gpu_trace", "other_tool");

    /* A script has started a container. Its runtime may never look at libc's environment, so it starts again. */
    const char *preloaded = getenv("LD_PRELOAD");
    if (count > 0 && container_runtime(words[0]) && preloaded && strstr(preloaded, "/libhpcenergy")) {
        const char *self_path = (const char *)getauxval(AT_EXECFN);
        hpcenergy_hook_note("container", container_runtime(words[0]));
        release_thread_lane(NULL);
        execv(self_path, arrange_container(words));
    }
}

/* No descriptor is kept open: the program's descriptors are its own. O_NOATIME is refused to all
 * but the owner, so a process that outlives its job cannot be handed another user's file. */
static int open_ours(const char *path) { return open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NOATIME); }

static void *map_file(const char *path, size_t whole_bytes, size_t bytes)
{
    int fd = open_ours(path);
    if (fd < 0)
        return NULL;
    void *file = MAP_FAILED;
    if (lseek(fd, 0, SEEK_END) == (off_t)whole_bytes)
        file = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (file == MAP_FAILED)
        return NULL;
    madvise(file, bytes, MADV_DONTDUMP);
    return file;
}

static struct rank_file *map_rank_file(size_t bytes)
{
    struct rank_file *file = map_file(rank_path, sizeof *file, bytes);
    return file && file->magic == RANK_MAGIC ? file : NULL;
}

bool may_follow_launchers(void)
{
    const struct rank_file *header = map_rank_file(RANK_BODY);
    return header && !header->is_launcher;
}

int open_node_file(const char *name)
{
    char path[PATH_MAX];
    return rank_path[0] && snprintf(path, sizeof path, "%s/%s", node_folder, name) < PATH_MAX ? open_ours(path) : -1;
}

void *map_node_file(const char *name, size_t bytes)
{
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", node_folder, name) < PATH_MAX ? map_file(path, bytes, bytes) : NULL;
}

/* Touching a page that a full /dev/shm cannot supply is SIGBUS, so reserve pages first. */
static bool reserve(struct rank_file *file, size_t begin, size_t end)
{
    int program_errno = errno, result = -1;
    int fd = open_ours(rank_path);
    if (fd >= 0) {
        do
            result = posix_fallocate(fd, (off_t)begin, (off_t)(end - begin));
        while (result == EINTR);
        close(fd);
    }
    if (result != 0)
        PUBLISH(file->no_space, 1);
    errno = program_errno;
    return result == 0;
}

bool back_text(uint64_t end)
{
    uint64_t backed = ACQUIRE(rank->text_backed), text = offsetof(struct rank_file, text);
    if (end <= backed)
        return true;
    end = (end + TEXT_STEP - 1) / TEXT_STEP * TEXT_STEP;
    if (RELAXED(rank->no_space) || !reserve(rank, text + backed, text + end))
        return false;
    PUBLISH(rank->text_backed, end);
    return true;
}

bool back_gpu_ring(void)
{
    bool is_backed = reserve(rank, offsetof(struct rank_file, gpu_ring), sizeof *rank);
    if (is_backed)
        PUBLISH(rank->has_gpu_ring, 1);
    return is_backed;
}

static int32_t owner_id(const struct rank_file *file)
{
    return pid_namespace() == file->pid_namespace ? getpid() : -getpid();
}

/* The program may have overwritten the count. */
static uint32_t lane_count(struct rank_file *file)
{
    uint32_t used = ACQUIRE(file->lanes_used);
    return used < MAX_LANES ? used : MAX_LANES;
}

static void release_thread_lane(void *unused)
{
    (void)unused;
    struct lane *lane = this_thread.lane;
    this_thread.lane = NULL;
    if (lane)
        lane_release(rank, lane, now_ns());
}

static void in_forked_child(void)
{
    this_thread = (struct thread){.forked = true};
    self = 0;
    main_lane = NULL;
    gpu_state = NOT_TRACED;
    edges_in_forked_child();
    unlock_process();
}

static void attach(void)
{
    struct rank_file *file = map_rank_file(sizeof *file);
    if (!file || !reserve(file, RANK_BODY, offsetof(struct rank_file, text)))
        return;
    PUBLISH(file->has_body, 1);
    has_exit_key = pthread_key_create(&thread_exit_key, release_thread_lane) == 0;
    pthread_atfork(lock_process, unlock_process, in_forked_child);

    /* Lanes under our own pid are those of the program that exec'd this one. */
    int32_t owner = getpid();
    for (uint32_t i = 0; owner == owner_id(file) && i < lane_count(file); i++)
        if (ACQUIRE(file->lanes[i].owner) == owner)
            lane_release(file, &file->lanes[i], now_ns());
    rank = file;
}

enum lane_choice { OUR_OWN, NOBODYS, ANY };

static bool is_of_choice(int32_t last_owner, enum lane_choice choice)
{
    return last_owner == self || choice == ANY || (choice == NOBODYS && (last_owner <= 0 || kill(last_owner, 0) != 0));
}

static struct lane *take_lane(enum lane_choice choice)
{
    for (uint32_t i = 0, end = choice == OUR_OWN ? lane_count(rank) : MAX_LANES; i < end; i++) {
        struct lane *lane = &rank->lanes[i];
        int32_t nobody = 0;
        if (RELAXED(lane->owner) || !is_of_choice(RELAXED(lane->last_owner), choice) ||
            !atomic_compare_exchange_strong(&lane->owner, &nobody, self))
            continue;
        uint32_t used = RELAXED(rank->lanes_used);
        while (used <= i && !atomic_compare_exchange_weak(&rank->lanes_used, &used, i + 1))
            continue;
        return lane;
    }
    return NULL;
}

/* The sampler does this only once a second, and children can die faster than that. */
static void release_lanes_of_the_dead(void)
{
    int32_t living = self;
    for (struct lane *lane = rank->lanes; self > 0 && lane < rank->lanes + MAX_LANES; lane++) {
        int32_t owner = ACQUIRE(lane->owner);
        if (owner <= 0 || owner == living || owner == self)
            continue;
        if (kill(owner, 0) == 0 || errno != ESRCH)
            living = owner;
        else if (atomic_compare_exchange_strong(&lane->owner, &owner, self))
            lane_release(rank, lane, lane->exit_ns ? lane->exit_ns : now_ns());
    }
}

bool attached(void)
{
    if (!rank_path[0])
        return false;
    int program_errno = errno;
    pthread_once(&attach_once, attach);
    errno = program_errno;
    return rank;
}

static struct lane *claim(bool is_main)
{
    if (!attached())
        return NULL;
    int program_errno = errno;
    bool is_first = !self;
    if (is_first)
        self = owner_id(rank);

    struct lane *lane = take_lane(OUR_OWN);
    if (!lane && !(lane = take_lane(NOBODYS))) {
        release_lanes_of_the_dead();
        lane = take_lane(ANY);
    }
    if (!lane)
        rank->laneless++;
    else if (is_first || is_main || RELAXED(lane->last_owner) != self)
        note_claim(lane, is_main);
    errno = program_errno;
    return lane;
}

struct lane *claim_lane(void) { return claim(false); }

bool owns_lane(struct lane *lane) { return self && RELAXED(lane->owner) == self; }

/* The shim cannot see what a binding script sets after it. */
static void note_device_variables(void)
{
    for (const char *const *name = device_variables; *name; name++)
        if (getenv(*name))
            hpcenergy_hook_note(*name, getenv(*name));
}

struct lane *claim_thread_lane(void)
{
    /* Inside a dropped region, a call would land at the top of the tree. */
    if (this_thread.dropped) {
        if (self)
            rank->laneless++;
        return NULL;
    }
    bool first_in_process = !self, is_main = rank_path[0] && syscall(SYS_gettid) == getpid();
    struct lane *lane = this_thread.lane = claim(is_main);
    if (lane && has_exit_key)
        pthread_setspecific(thread_exit_key, lane);
    if (lane && is_main)
        main_lane = lane;
    if (lane && first_in_process)
        note_device_variables();
    return lane;
}

/* A thread with no region open works for the main one, as PyTorch's does in a backward pass. */
uint32_t launching_path(void)
{
    const struct lane *lane = this_thread.lane;
    uint32_t path = this_thread.counted ? this_thread.counted : lane ? RELAXED(lane->current) : 0;
    if (!path && (lane = main_lane) && lane != this_thread.lane)
        path = RELAXED(lane->current);
    return path % MAX_PATHS;
}

void wake_sampler(void)
{
    int program_errno = errno;
    int fifo = fifo_open(node_folder, "drain");
    if (fifo >= 0) {
        fifo_poke(fifo);
        close(fifo);
    }
    errno = program_errno;
}

void ask_samplers(void)
{
    struct samplers samplers;
    samplers_open(&samplers, node_folder);
    samplers_ask(&samplers, EXIT_WAIT_MS);
    samplers_close(&samplers);
}

static bool device_variables_changed(const struct rank_file *file)
{
    for (const char *const *name = device_variables; *name; name++) {
        const char *value = getenv(*name);
        char line[512];
        snprintf(line, sizeof line, "\n%s=%s\n", *name, value ? value : "");
        if (value && !memmem(file->facts, sizeof file->facts, line, strlen(line)))
            return true;
    }
    return false;
}

/* Slurm kills the sampler as soon as the node's last task exits, so wait for its last reading. */
__attribute__((destructor)) static void at_exit(void)
{
    struct rank_file *header = rank_path[0] ? map_rank_file(RANK_BODY) : NULL;
    if (!header)
        return;
    bool is_rank = owner_id(header) == header->pid;
    if (!is_rank && !self)
        return;
    if (is_rank && device_variables_changed(header))
        note_device_variables();

    int32_t owner = self;
    int64_t end_ns = now_ns();
    finish_edges();
    release_thread_lane(NULL);
    /* Other threads may still be writing to their lanes. The sampler ends those. */
    for (uint32_t i = 0; owner && i < lane_count(rank); i++)
        if (ACQUIRE(rank->lanes[i].owner) == owner)
            PUBLISH(rank->lanes[i].exit_ns, end_ns);

    /* The process that forked this one has the hook too, and waits for both. */
    if (!is_rank && getpid() != loading_pid)
        return;
    /* Connect first: once the last rank has ended, the samplers take their FIFOs away. */
    struct samplers samplers;
    samplers_open(&samplers, node_folder);
    if (is_rank)
        header->end_ns = now_ns();
    samplers_ask(&samplers, EXIT_WAIT_MS);
    samplers_close(&samplers);
}
