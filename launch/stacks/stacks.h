/* The collector of stacks. It reads a job's threads from outside: it sends no signal, and stops none. */
#ifndef HPCENERGY_STACKS_H
#define HPCENERGY_STACKS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <time.h>

#include "libdw.h"

#define MS INT64_C(1000000)
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { MOST_FRAMES = 256, NAME_BYTES = 4096 };

static inline int64_t cpu_time_ns(void)
{
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return used.tv_sec * 1000 * MS + used.tv_nsec;
}

/* output.c: the lines that hpcenergy/sampler/stacks.py reads. Numbers start at 1, and 0 is nothing. */

struct map { struct slot *slots; size_t size, used; };
/* Find the value of a key, which is 0 if it is new. The pointer holds until the next call. */
uint32_t *map_at(struct map *map, uint64_t key);
void map_clear(struct map *map);
uint64_t mix(uint64_t hash, uint64_t word);
/* Make room for one more item in an array that holds `count`. */
void *grown(void *items, size_t count, size_t item_bytes);

/* `binary` and `address` say where the merge can look up a line that is not known yet. */
uint32_t frame_number(const char *function, const char *library, const char *file, int line, const char *binary,
                      uint64_t address);
/* Frames come innermost first. */
uint32_t stack_number(const uint32_t *frames, int count);
/* Say, once, what could not be had. */
void report_missing(const char *what, const char *detail);

/* binary.c: an executable or a shared library. Addresses are those in the file. */

struct binary {
    struct binary *next;
    char *path, identity[80];
    const char *name;
    uint64_t key, number, debug_bytes;
    int users, fd, debug_fd;
    bool is_open, is_indexed;
    struct segment { uint64_t offset, address, bytes; } segments[16];
    struct symbol_table { int fd; uint64_t offset, bytes, names; } table;
    struct symbol { uint64_t address; uint32_t bytes, name; } *symbols;
    size_t symbol_count;
    void *elf, *cfi, *dwarf;
};

/* Read a file's headers, and find its debug information. `root` is where its process sees "/". */
void binary_open(struct binary *binary, int fd, const char *root);
void binary_close(struct binary *binary);
/* Give back the memory that can be read again. */
void binary_shrink(struct binary *binary);
uint64_t address_of_offset(const struct binary *binary, uint64_t offset);
bool read_code(const struct binary *binary, uint64_t address, void *to, size_t bytes);
/* Name the function at an address and return its start, or return 0. */
uint64_t function_at(struct binary *binary, uint64_t address, char name[NAME_BYTES]);
/* The addresses of some exported variables, or 0 for each that is not there. */
void find_variables(const struct binary *binary, const char *const *names, uint64_t *addresses, size_t count);

/* lines.c */

struct source_line { const char *function; char *file; int line; };
/* An address, and its line in each inlined function, outermost first. The first has no `function`. */
struct place { uint64_t address; struct source_line *lines; size_t count; };
/* Fill in places that are sorted by address. */
void find_lines(struct binary *binary, struct place *places, size_t count);
void free_lines(struct place *place);
int print_lines(const char *path, const char *identity);

/* processes.c */

struct mapping { uint64_t begin, end, offset; struct binary *binary; };

struct process {
    struct process *next;
    struct thread *threads;
    pid_t pid;
    int pidfd, busy_workers;
    struct rank { int number; char name[64]; } rank;
    /* A process that another recording, or another step of this one, has started is left to that. */
    bool is_foreign;
    bool has_mpi;
    struct mapping *mappings;
    size_t mapping_count;
    int64_t found_ns, mapped_ns;
    struct python *python;
};

struct python_stack { uint32_t frames[MOST_FRAMES]; bool was_called_from_c[MOST_FRAMES]; int count; };

struct thread {
    struct thread *next;
    struct process *process;
    pid_t tid;
    bool is_listed, has_run, has_ended;
    /* The time that its next look stands for, and from when on that look is due. 0 once it is taken. */
    int64_t begin_ns, end_ns, due_ns;
    int blocked_looks;
    struct look *look;
    /* For python.c: its number in its own pid namespace, and its PyThreadState. */
    pid_t inner_tid;
    uint64_t python_state;
};

extern struct process *processes;
void add_rank(struct rank rank, pid_t pid);
void remove_rank(int number);
void remove_process(struct process *process);
/* Find new threads and children, if there can be any and that is affordable. */
void update_processes(void);
/* Read what a process has mapped, if what is known is older than this. */
bool refresh_mappings(struct process *process, int64_t age_ns);
const struct mapping *mapping_at(const struct process *process, uint64_t address);
ssize_t read_memory(pid_t pid, uint64_t address, void *to, size_t bytes);
ssize_t read_text(int fd, char *to, size_t room);
int open_task_file(pid_t pid, pid_t tid, const char *name);
void keep_memory_low(void);

/* unwind.c */

#ifdef __aarch64__
enum { REGISTERS = 32, SP = 31, LINK = 30 };
#else
enum { REGISTERS = 17, SP = 7, LINK = 16 };
#endif

/* By DWARF's numbers. `known` has a bit for each. */
struct registers { uint64_t pc, known, value[REGISTERS]; };
/* The top of a stack, from its pointer on. It is the user's data, and never leaves this process. */
struct stack_copy { const unsigned char *bytes; uint64_t begin, size; };

/* Join a thread's native frames, if there are `registers`, with Python's. Returns how many, innermost first. */
int unwind(struct process *process, const struct registers *registers, struct stack_copy copy,
           const struct python_stack *python, uint32_t *frames);

/* python.c */

/* Find a process's interpreter among its mappings. Free the result. */
struct python *find_python(const struct process *process);
bool is_interpreter(const struct binary *binary);
void read_python_stack(struct thread *thread, struct python_stack *stack);

/* look.c */

/* Start a look at a thread, and tell whether it runs. `displaces` says that we run on a core of the job's. */
bool begin_look(struct thread *thread, bool displaces);
/* Wait until the next running threads have had their interrupt, and tell whether others have still to. */
bool wait_for_ticks(void);
/* Write a thread's sample if it is ready, or with `must`, as far as it has come. */
void finish_look(struct thread *thread, bool must);
void close_look(struct thread *thread);

#endif
