/* known_stacks CASE SECONDS: functions whose shares of the time are known. Tests find lines by their comments. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "hpcenergy.h"

#define APART __attribute__((noinline, noclone, optimize("no-optimize-sibling-calls")))

static double seconds;
static volatile double sink;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

#define WORK(length) for (double end = now() + (length); now() < end;) for (int i = 0; i < 20000; i++) sink += i

static inline __attribute__((always_inline)) void inlined_part(double length)
{
    WORK(length); /* inlined line */
}

APART void heavy(double length) { WORK(length); /* heavy line */ }
APART void light(double length) { inlined_part(length); }
APART void nap(double length) { usleep(length * 1e6); }
APART void recurse(int depth, double length) { depth ? recurse(depth - 1, length) : heavy(length); }

APART void large_array(double length)
{
    volatile char room[200000];
    room[0] = 0;
    heavy(length + room[0]);
}

APART void *in_thread(void *unused) { return light(seconds), unused; }

static pthread_barrier_t all_started;
static void *in_crowd(void *unused) { return pthread_barrier_wait(&all_started), in_thread(unused); }

int main(int count, char **words)
{
    const char *which = count > 2 ? words[1] : "";
    seconds = count > 2 ? atof(words[2]) : 0;
    char secret[] = "a secret on the stack";
    for (size_t i = 0; secret[i]; i++)
        ((volatile char *)secret)[i] ^= secret[i] == ' ' ? 0 : 32;
    pthread_t thread;
    if (strcmp(which, "mixed") == 0) {
        for (double end = now() + seconds; now() < end;)
            heavy(0.09), light(0.03); /* far longer than a wait for a core */
    } else if (strcmp(which, "regions") == 0) {
        hpcenergy_push("first"), heavy(seconds / 2), hpcenergy_pop();
        hpcenergy_push("second"), light(seconds / 2), hpcenergy_pop();
    } else if (strcmp(which, "turns") == 0) {
        for (double end = now() + seconds; now() < end;) {
            hpcenergy_push("first"), heavy(0.003), hpcenergy_pop();
            hpcenergy_push("second"), light(0.003), hpcenergy_pop();
        }
    } else if (strcmp(which, "blocked") == 0) {
        heavy(seconds / 2), nap(seconds / 2);
    } else if (strcmp(which, "deep") == 0) {
        recurse(40, seconds / 2), large_array(seconds / 2);
    } else if (strcmp(which, "family") == 0) {
        if (fork() == 0)
            heavy(seconds), _exit(0);
        pthread_create(&thread, NULL, in_thread, NULL), pthread_join(thread, NULL), wait(NULL);
    } else if (strcmp(which, "crowd") == 0) {
        /* Threads start slowly among busy ones, so all wait for the last. */
        pthread_barrier_init(&all_started, NULL, 128);
        for (int i = 0; i < 127; i++)
            pthread_create(&thread, NULL, in_crowd, NULL);
        in_crowd(NULL);
    }
    return !secret[0];
}
