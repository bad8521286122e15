/* The ranks' processes, with their children, threads and mappings. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "../common/process.h"
#include "../common/rank_file.h"
#include "../common/variables.h"
#include "stacks.h"

enum { PIDFD_OPEN = 434, SHRINK_AT_BYTES = 56 << 20 };
/* Looking for new threads may take one part in this many of the time. */
enum { SEARCH_PARTS = 500 };

struct process *processes;
static struct binary *binaries;

ssize_t read_memory(pid_t pid, uint64_t address, void *to, size_t bytes)
{
    ssize_t count = process_vm_readv(pid, &(struct iovec){to, bytes}, 1, &(struct iovec){(void *)address, bytes}, 1, 0);
    if (count < 0 && (errno == EPERM || errno == ENOSYS))
        report_missing("memory", strerror(errno));
    return count;
}

ssize_t read_text(int fd, char *to, size_t room)
{
    ssize_t length = pread(fd, to, room - 1, 0);
    to[length > 0 ? length : 0] = 0;
    return length;
}

int open_task_file(pid_t pid, pid_t tid, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task/%d/%s", pid, tid, name);
    return open(path, O_RDONLY);
}

static FILE *task_stream(pid_t pid, pid_t tid, const char *name)
{
    int fd = open_task_file(pid, tid, name);
    return fd < 0 ? NULL : fdopen(fd, "r");
}

static uint64_t field_of(const char *path, int *fd, int field)
{
    char line[128], *at = line;
    read_text(*fd = *fd > 0 ? *fd : open(path, O_RDONLY), line, sizeof line);
    while (at && field--)
        at = strchr(at + 1, ' ');
    return at ? parse_digits(at + 1) : 0;
}

void keep_memory_low(void)
{
    static int statm;
    static uint64_t after_shrinking;
    uint64_t page = (uint64_t)getpagesize(), bytes = field_of("/proc/self/statm", &statm, 1) * page;
    if (bytes < SHRINK_AT_BYTES || bytes < after_shrinking + (8 << 20))
        return;
    for (struct binary *binary = binaries; binary; binary = binary->next)
        binary_shrink(binary);
    malloc_trim(0);
    after_shrinking = field_of("/proc/self/statm", &statm, 1) * page;
}

/* Mappings */

static struct binary *use_binary(const char *path, uint64_t key)
{
    static uint64_t numbers;
    struct binary *binary = binaries;
    while (binary && !(binary->key == key && strcmp(binary->path, path) == 0))
        binary = binary->next;
    if (!binary) {
        *(binary = grown(NULL, 0, sizeof *binary)) = (struct binary){.next = binaries, .key = key, .number = ++numbers};
        binary->path = strcpy(grown(NULL, 0, strlen(path) + 1), path);
        binary->name = basename(binary->path);
        binaries = binary;
    }
    binary->users++;
    return binary;
}

/* A binary is closed with its last process: on NFS, a folder with an open file cannot be removed. */
static void release_mappings(struct mapping *mappings, size_t count)
{
    for (size_t i = 0; i < count; i++)
        mappings[i].binary->users--;
    free(mappings);
    for (struct binary **link = &binaries, *binary; (binary = *link);) {
        if (binary->users) {
            link = &binary->next;
            continue;
        }
        *link = binary->next;
        binary_close(binary);
        free(binary->path);
        free(binary);
    }
}

/* All processes have the same vDSO, so ours stands for theirs. */
static int copy_of_vdso(uint64_t bytes)
{
    int fd = (int)syscall(SYS_memfd_create, "vdso", 0);
    return write(fd, (void *)getauxval(AT_SYSINFO_EHDR), bytes) < 0 ? close(fd), -1 : fd;
}

static void open_mapped(const struct process *process, const struct mapping *mapping, bool is_deleted)
{
    char root[32], path[PATH_MAX + 32], program[PATH_MAX] = "";
    const char *own = mapping->binary->path;
    snprintf(root, sizeof root, "/proc/%d/root", process->pid);
    snprintf(path, sizeof path, "/proc/%d/exe", process->pid);
    /* The program's own file can be had even after it was deleted or replaced. */
    bool is_program = readlink(path, program, sizeof program - 1) > 0 && strncmp(program, own, strlen(own)) == 0 &&
                      strcmp(program + strlen(own), is_deleted ? " (deleted)" : "") == 0;
    if (!is_program)
        snprintf(path, sizeof path, "%s%s", root, own);
    int fd = strcmp(own, "[vdso]") == 0 ? copy_of_vdso(mapping->end - mapping->begin)
             : *own == '/' && strncmp(own, "/dev/", 5) != 0 && (is_program || !is_deleted) ? open(path, O_RDONLY | O_NONBLOCK)
                                                                                          : -1;
    binary_open(mapping->binary, fd, root);
}

const struct mapping *mapping_at(const struct process *process, uint64_t address)
{
    for (size_t first = 0, after = process->mapping_count; first < after;) {
        const struct mapping *middle = &process->mappings[(first + after) / 2];
        if (address < middle->begin) {
            after = (first + after) / 2;
        } else if (address >= middle->end) {
            first = (first + after) / 2 + 1;
        } else {
            if (!middle->binary->is_open)
                open_mapped(process, middle, middle->binary->key & 1);
            return middle;
        }
    }
    return NULL;
}

/* Two profilers would disturb each other, and share one allowance of locked memory. */
static void stand_down_for(const char *variable)
{
    /* A variable, what its value holds, and whose that is. */
    static const char *const marks[][3] = {
        {"PERF_BUILDID_DIR=", "", "perf"}, {"NSYS_PROFILING_SESSION_ID=", "", "nsys"}, {"LD_PRELOAD=", "libToolsInjection", "nsys"},
        {"HPCRUN_EVENT_LIST=", "", "HPCToolkit"}, {"LD_PRELOAD=", "libhpcrun", "HPCToolkit"}};
    for (size_t i = 0; i < COUNT(marks); i++) {
        if (strncmp(variable, marks[i][0], strlen(marks[i][0])) == 0 && strstr(variable, marks[i][1])) {
            report_missing("profiler", marks[i][2]);
            exit(0);
        }
    }
}

static void read_environment(struct process *process)
{
    FILE *file = task_stream(process->pid, process->pid, "environ");
    char *entry = NULL;
    process->is_foreign = false;
    for (size_t room = 0; file && getdelim(&entry, &room, 0, file) > 0;) {
        stand_down_for(entry);
        if (strncmp(entry, RANK_VARIABLE "=", sizeof RANK_VARIABLE) == 0)
            process->is_foreign = strcmp(basename(entry), process->rank.name) != 0;
    }
    free(entry);
    if (file)
        fclose(file);
}

bool refresh_mappings(struct process *process, int64_t age_ns)
{
    if (now_ns() - process->mapped_ns < age_ns)
        return false;
    process->mapped_ns = now_ns();
    /* The main thread may have left, and then its files are empty. */
    FILE *file = task_stream(process->pid, process->threads ? process->threads->tid : process->pid, "maps");
    struct mapping *mappings = NULL;
    size_t count = 0;
    for (char line[PATH_MAX + 128], *at; file && fgets(line, sizeof line, file);) {
        if (!(at = strchr(line, ' ')) || at[3] != 'x')
            continue;
        struct mapping one;
        unsigned long inode;
        int start;
        line[strcspn(line, "\n")] = 0;
        if (sscanf(line, "%lx-%lx %*s %lx %*s %lu %n", &one.begin, &one.end, &one.offset, &inode, &start) < 4)
            continue;
        char *deleted = strstr(line + start, " (deleted)");
        if (deleted)
            *deleted = 0;
        process->has_mpi |= strstr(line + start, "/libmpi") != NULL;
        one.binary = use_binary(line[start] ? line + start : "(generated code)", inode << 1 | (deleted != NULL));
        mappings = grown(mappings, count, sizeof *mappings);
        mappings[count++] = one;
    }
    if (file)
        fclose(file);
    if (!count)
        return false;
    bool has_changed = count != process->mapping_count || memcmp(mappings, process->mappings, count * sizeof *mappings) != 0;
    release_mappings(process->mappings, process->mapping_count);
    process->mappings = mappings;
    process->mapping_count = count;
    if (has_changed) {
        read_environment(process);
        free(process->python);
        process->python = find_python(process);
    }
    return has_changed;
}

/* Processes and threads */

static bool is_anything_new;

void add_rank(struct rank rank, pid_t pid)
{
    struct process **link = &processes;
    while (*link && (*link)->pid != pid)
        link = &(*link)->next;
    if (*link)
        return;
    *(*link = grown(NULL, 0, sizeof **link)) =
        (struct process){.pid = pid, .pidfd = (int)syscall(PIDFD_OPEN, pid, 0), .rank = rank, .found_ns = now_ns()};
    is_anything_new = true;
}

static void remove_threads(struct process *process, bool all)
{
    for (struct thread **link = &process->threads, *thread; (thread = *link);) {
        if (!all && thread->is_listed && !thread->has_ended) {
            link = &thread->next;
            continue;
        }
        *link = thread->next;
        close_look(thread);
        free(thread);
    }
}

void remove_process(struct process *process)
{
    struct process **link = &processes;
    while (*link != process)
        link = &(*link)->next;
    remove_threads(process, true);
    *link = process->next;
    release_mappings(process->mappings, process->mapping_count);
    close(process->pidfd);
    free(process->python);
    free(process);
}

void remove_rank(int number)
{
    for (struct process *process = processes, *next; process; process = next) {
        next = process->next;
        if (process->rank.number == number)
            remove_process(process);
    }
}

static void add_children(const struct process *process, pid_t tid)
{
    FILE *file = task_stream(process->pid, tid, "children");
    for (pid_t child; file && fscanf(file, "%d", &child) == 1;)
        add_rank(process->rank, child);
    if (file)
        fclose(file);
}

/* Returns whether the process is still there. */
static bool update_threads(struct process *process)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", process->pid);
    DIR *tasks = opendir(path);
    if (!tasks)
        return false;
    for (struct thread *thread = process->threads; thread; thread = thread->next)
        thread->is_listed = false;
    /* A launcher may be in the middle of becoming a step of its own, and a rank of leaving the shim. */
    if (process->is_foreign || now_ns() - process->found_ns < 1000 * MS || !process->threads)
        read_environment(process);
    is_anything_new |= process->is_foreign && now_ns() - process->found_ns < 20000 * MS;
    for (struct dirent *entry; !process->is_foreign && (entry = readdir(tasks));) {
        pid_t tid = (pid_t)parse_digits(entry->d_name);
        struct thread *thread = process->threads;
        while (thread && thread->tid != tid)
            thread = thread->next;
        if (!tid)
            continue;
        if (!thread) {
            *(thread = grown(NULL, 0, sizeof *thread)) = (struct thread){.next = process->threads, .process = process, .tid = tid};
            process->threads = thread;
        }
        thread->is_listed = true;
        add_children(process, tid);
    }
    closedir(tasks);
    remove_threads(process, false);
    return true;
}

void update_processes(void)
{
    static int loadavg;
    static uint64_t last_pid;
    static int64_t next_ns;
    /* The node's newest pid. Some sandboxes always give 0. */
    uint64_t newest = field_of("/proc/loadavg", &loadavg, 4);
    int64_t begin_ns = now_ns(), cpu_ns = cpu_time_ns();
    if (begin_ns < next_ns || (newest && newest == last_pid && !is_anything_new))
        return;
    last_pid = newest;
    is_anything_new = false;
    for (struct process **link = &processes; *link;) {
        if (update_threads(*link))
            link = &(*link)->next;
        else
            remove_process(*link);
    }
    next_ns = begin_ns + (cpu_time_ns() - cpu_ns) * SEARCH_PARTS;
}
