/* Linked with the hook's sources and the test driver: launches through a detach, and then from several threads. */
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "../../launch/hook/gpu/gpu.h"
#include "../support/fake_cuda.h"

enum { THREADS = 3, STEPS = 3000 };

int InitializeInjection(void);

static void *work(void *unused)
{
    for (int step = 0; step < STEPS; step++) {
        hpcenergy_hook_push("step", CANNOT_FENCE);
        fake_launch("in a thread", 0, 1 + step % 4, 1e-6);
        fake_transfer(ACTIVITY_COPY, HOST_TO_DEVICE, 0, 5, 1e-6);
        hpcenergy_hook_pop(CANNOT_FENCE);
    }
    return unused;
}

int main(void)
{
    InitializeInjection();
    _Atomic int *detaches = dlsym(dlopen("libcupti.so.13", RTLD_NOW | RTLD_NOLOAD), "fake_detaches");
    for (int step = 0; !*detaches || gpu_state != IN_WINDOW; step++) {
        fake_launch("alone", 0, 0, 1e-6);
        if (gpu_state != IN_WINDOW || step % 200 == 0)
            usleep(1000);
    }
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, work, NULL);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    return cuCtxSynchronize();
}
