/* A second thread makes 10,000 captures among dense regions. The first argument says how it finds the driver.
 * A busy machine leaves the hook little budget, so it goes on until there are as many edges as the second one says. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "hpcenergy.h"

int cuStreamBeginCapture_v2(intptr_t stream, int mode);
int cuStreamEndCapture(intptr_t stream, intptr_t *graph);
int fake_launch(const char *name, int device, int stream, double seconds);
extern _Atomic int fake_edges;

static int (*begin)(intptr_t, int) = cuStreamBeginCapture_v2;
static int (*end)(intptr_t, intptr_t *) = cuStreamEndCapture;
static _Atomic int is_done, broken;
static int wanted_edges;

static void *capture(void *unused)
{
    time_t deadline = time(NULL) + 120;
    for (int i = 0; i < 10000 || (fake_edges < wanted_edges && time(NULL) < deadline); i++) {
        intptr_t graph;
        begin(9, 0);
        nanosleep(&(struct timespec){0, 1000}, NULL);
        broken += end(9, &graph) != 0;
        nanosleep(&(struct timespec){0, 1000}, NULL);
    }
    is_done = 1;
    return unused;
}

int main(int count, char **words)
{
    const char *way = words[1];
    wanted_edges = count > 2 ? atoi(words[2]) : 0;
    void *driver = !strcmp(way, "default") ? RTLD_DEFAULT : !strcmp(way, "next") ? RTLD_NEXT : dlopen("libcuda.so.1", RTLD_NOW);
    if (!strcmp(way, "runtime")) {
        int (*find)(const char *, void *) = dlsym(driver, "cuGetProcAddress_v2");
        find("cuGetProcAddress", &find);
        find("cuStreamBeginCapture", &begin);
        find("cuStreamEndCapture", &end);
    } else if (strcmp(way, "linked") != 0) {
        begin = dlsym(driver, "cuStreamBeginCapture_v2");
        end = dlsym(driver, "cuStreamEndCapture");
    }
    pthread_t thread;
    fake_launch("first", 0, 7, 1e-6);
    pthread_create(&thread, NULL, capture, NULL);
    while (!is_done) {
        hpcenergy_push("step");
        fake_launch("kernel", 0, 7, 1e-6);
        nanosleep(&(struct timespec){0, 1000}, NULL);
        hpcenergy_pop();
    }
    pthread_join(thread, NULL);
    printf("%d %d\n", broken, fake_edges);
}
