/* Asking things of the GPU's own libraries: waiting for a device, and telling whether that is safe.
 *
 * Only a library that the program has already loaded is used, and only a context that it already has,
 * so nothing here opens a GPU.
 */
#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>

#include "hook.h"

enum { NON_BLOCKING = 1, RELAXED_CAPTURE = 2 };

#define CUDA_FUNCTIONS(X)                                                                              \
    X(cuCtxGetCurrent, (void **))                                                                      \
    X(cuCtxSetCurrent, (void *))                                                                       \
    X(cuCtxSynchronize, (void))                                                                        \
    X(cuDeviceGetUuid, (uint8_t *, int))                                                               \
    X(cuDevicePrimaryCtxGetState, (int, unsigned *, int *))                                            \
    X(cuDevicePrimaryCtxRetain, (void **, int))                                                        \
    X(cuDevicePrimaryCtxRelease_v2, (int))                                                             \
    X(cuStreamCreate, (void **, unsigned))                                                             \
    X(cuStreamDestroy_v2, (void *))                                                                    \
    X(cuStreamBeginCapture_v2, (void *, int))                                                          \
    X(cuStreamGetCaptureInfo, (void *, int *, uint64_t *))                                             \
    X(cuStreamEndCapture, (void *, void **))                                                           \
    X(cuGraphDestroy, (void *))

static struct {
#define DECLARE(name, parameters) int(*_Atomic name) parameters;
    CUDA_FUNCTIONS(DECLARE)
} cuda;

/* What the interposer has seen of the program's graph captures. */
static _Atomic int open_captures;
static _Atomic bool sees_captures;

static void *loaded(const char *library, const char *name)
{
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    return handle ? dlsym(handle, name) : NULL;
}

void *cuda_function(const char *name) { return loaded("libcuda.so.1", name); }

static bool has_cuda(void)
{
    static _Atomic bool found;
    if (!found && cuda_function("cuCtxSynchronize")) {
        bool whole = true;
#define LOOK_UP(name, parameters) whole &= (cuda.name = cuda_function(#name)) != NULL;
        CUDA_FUNCTIONS(LOOK_UP)
        found = whole;
    }
    return found;
}

/* Any call that could tell whether some stream is being captured also breaks that capture. But the driver
 * numbers all graphs in turn, so an empty capture of our own shows whether anyone else has made one. */
static bool program_has_graphs(void)
{
    static _Atomic uint64_t probes;
    static _Atomic bool has_graphs;
    void *stream, *graph = NULL;
    uint64_t id = 0;
    int status;
    if (has_graphs || cuda.cuStreamCreate(&stream, NON_BLOCKING) != 0)
        return true;
    this_thread.is_probing = true;
    probes++;
    bool is_known = false;
    if (cuda.cuStreamBeginCapture_v2(stream, RELAXED_CAPTURE) == 0) {
        is_known = cuda.cuStreamGetCaptureInfo(stream, &status, &id) == 0;
        if (cuda.cuStreamEndCapture(stream, &graph) == 0)
            cuda.cuGraphDestroy(graph);
    }
    this_thread.is_probing = false;
    cuda.cuStreamDestroy_v2(stream);
    if (id > probes)
        has_graphs = true;
    return has_graphs || !is_known;
}

void hpcenergy_hook_capture(int change)
{
    sees_captures = true;
    /* The program may try to end a capture that it never began. */
    for (int open = open_captures; open + change >= 0;)
        if (atomic_compare_exchange_weak(&open_captures, &open, open + change))
            break;
}

/* Waiting for a context breaks every capture in it. */
static bool wait_for_cuda(void)
{
    void *context = NULL;
    if (cuda.cuCtxGetCurrent(&context) != 0 || !context)
        return true;
    if (sees_captures ? open_captures > 0 : program_has_graphs()) {
        hpcenergy_hook_note("graph_capture", sees_captures ? "seen" : "unseen");
        return false;
    }
    cuda.cuCtxSynchronize();
    return true;
}

bool wait_for_device(void)
{
    static int (*_Atomic hip_wait)(void);
    static const char *const hip_libraries[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"};
    int program_errno = errno;
    bool is_cuda = !hip_wait && has_cuda();
    for (size_t i = 0; i < sizeof hip_libraries / sizeof *hip_libraries && !hip_wait && !is_cuda; i++)
        hip_wait = loaded(hip_libraries[i], "hipDeviceSynchronize");
    if (hip_wait)
        hip_wait();
    bool has_waited = !is_cuda || wait_for_cuda();
    errno = program_errno;
    return has_waited;
}

bool use_context(void *context) { return has_cuda() && cuda.cuCtxSetCurrent(context) == 0; }
bool wait_for_context(void) { return cuda.cuCtxSynchronize() == 0; }

bool cuda_device_uuid(int device, uint8_t uuid[16]) { return has_cuda() && cuda.cuDeviceGetUuid(uuid, device) == 0; }

/* The one device whose primary context is active, or -1. The runtime uses no other contexts. */
static int only_active_device(void)
{
    int found = -1, count = 0, active;
    unsigned flags;
    for (int device = 0; has_cuda() && cuda.cuDevicePrimaryCtxGetState(device, &flags, &active) == 0; device++)
        if (active)
            found = device, count++;
    return count == 1 ? found : -1;
}

bool cuda_uses_one_primary_context(void) { return only_active_device() >= 0; }

bool cuda_wait_unless_graphs(void)
{
    int device = only_active_device();
    void *context;
    if (device < 0 || cuda.cuDevicePrimaryCtxRetain(&context, device) != 0)
        return false;
    bool has_waited = cuda.cuCtxSetCurrent(context) == 0 && !program_has_graphs() && cuda.cuCtxSynchronize() == 0;
    cuda.cuCtxSetCurrent(NULL);
    cuda.cuDevicePrimaryCtxRelease_v2(device);
    return has_waited;
}
