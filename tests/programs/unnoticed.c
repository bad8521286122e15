/* Lawful programs that a sampler with signals, a thread or an unwinder inside the job would change.
 * `unnoticed CASE` exits with 0 if it noticed nothing. With no argument, it lists the cases. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

void __register_frame(void *);
static volatile int surprises;
static sigset_t every, none;

static long milliseconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

#define FOR_A_WHILE for (long end = milliseconds() + 400; milliseconds() < end;)

static void compute(void) { FOR_A_WHILE; }
static void count_signal(int number) { surprises += number != 0; }
static void block_signals(void) { sigprocmask(SIG_SETMASK, &every, NULL); }

static void handle_signals(void (*handler)(int))
{
    for (int number = 1; number < NSIG; number++)
        signal(number, handler);
}

static void short_waits(void)
{
    int nothing = epoll_create1(0);
    struct epoll_event event;
    FOR_A_WHILE surprises += (poll(NULL, 0, 1) | usleep(200) | epoll_wait(nothing, &event, 1, 1) |
                              select(0, NULL, NULL, NULL, &(struct timeval){0, 200})) != 0;
}

static void busy_poll(void)
{
    int ends[2];
    struct pollfd many[100];
    surprises += pipe(ends) != 0;
    for (int i = 0; i < 100; i++)
        many[i] = (struct pollfd){ends[0], POLLIN, 0};
    FOR_A_WHILE surprises += poll(many, 100, 0) != 0;
}

static void long_read(void)
{
    static char room[32 << 20];
    int zeros = open("/dev/zero", O_RDONLY);
    FOR_A_WHILE surprises += read(zeros, room, sizeof room) != sizeof room;
}

static void late_ppoll(void) { block_signals(), compute(), surprises += ppoll(NULL, 0, &(struct timespec){0, 1000}, &none) != 0; }
static void late_sigwait(void) { block_signals(), compute(), surprises += sigtimedwait(&every, NULL, &(struct timespec){0}) > 0; }
static void default_handlers(void) { handle_signals(SIG_DFL), compute(); }
static void own_handlers(void) { handle_signals(count_signal), compute(); }
static void unblock(void) { sigprocmask(SIG_SETMASK, &none, NULL), compute(); }
static void bare_exec(void) { compute(), execle("/proc/self/exe", "unnoticed", "unblock", NULL, (char *[]){NULL}), surprises++; }
static void blocked_exec(void) { block_signals(), bare_exec(); }
static void reload(void) { FOR_A_WHILE surprises += dlclose(dlopen("libm.so.6", RTLD_NOW)) != 0; }

static void child(void)
{
    int status = 1;
    if (fork() == 0)
        default_handlers(), _exit(0);
    wait(&status);
    surprises += status != 0 || wait(NULL) != -1;
}

static void tiny_stack(void)
{
    static ucontext_t home, coroutine;
    char *pages = mmap(NULL, 2 << 16, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + (1 << 16), 1 << 16, PROT_READ | PROT_WRITE);
    milliseconds(), getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = pages + (1 << 16), .ss_size = 2048};
    coroutine.uc_link = &home;
    makecontext(&coroutine, compute, 0), swapcontext(&home, &coroutine);
}

static _Unwind_Reason_Code go_on(struct _Unwind_Context *context, void *unused) { return (void)context, (void)unused, _URC_NO_REASON; }

/* With registered frames, libgcc unwinds under a lock. These are one CIE, one FDE for an unused address, and the end. */
static void generated_frames(void)
{
    static unsigned frames[] = {12, 0, 0x78010001, 16, 20, 20, 0x2000, 0, 8, 0, 0};
    __register_frame(frames);
    FOR_A_WHILE _Unwind_Backtrace(go_on, NULL);
}

static void one_thread(void)
{
    struct stat tasks;
    compute();
    surprises += stat("/proc/self/task", &tasks) != 0 || tasks.st_nlink != 3;
}

#define CASE(function) {#function, function}
static const struct { const char *name; void (*run)(void); } cases[] = {
    CASE(short_waits), CASE(busy_poll), CASE(long_read), CASE(late_ppoll), CASE(late_sigwait), CASE(default_handlers),
    CASE(own_handlers), CASE(child), CASE(bare_exec), CASE(blocked_exec), CASE(unblock), CASE(tiny_stack), CASE(reload),
    CASE(generated_frames), CASE(one_thread)};

int main(int count, char **words)
{
    sigfillset(&every), sigemptyset(&none);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        if (count < 2)
            puts(cases[i].name);
        else if (strcmp(words[1], cases[i].name) == 0)
            return cases[i].run(), surprises != 0;
    }
    return count > 1;
}
