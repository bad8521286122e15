/* Asking things of the GPU's own libraries: waiting for a device, and telling whether that is safe.
 *
 * Only a library that the program has already loaded is used, and only a context that it already has,
 * so nothing here opens a GPU.
 */
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stddef.h>
#include <string.h>

#include "driver.h"

enum { NON_BLOCKING = 1, RELAXED_CAPTURE = 2 };

struct cuda cuda;

static int has_name(struct dl_phdr_info *library, size_t size, void *part)
{
    (void)size;
    return strstr(library->dlpi_name, part) != NULL;
}

/* dlopen would search the file system for a library that is not loaded. */
bool is_loaded(const char *part_of_path) { return dl_iterate_phdr(has_name, (void *)part_of_path); }

enum { CUDA_RUNTIME = 1, OTHER_RUNTIME = 2 };

static _Atomic int runtimes;

static int note_runtime(struct dl_phdr_info *library, size_t size, void *is_first)
{
    static const char *const others[] = {
        "/libamdhip64", "/libhsa-runtime64", "/libamdocl", "/libze_intel_gpu", "/libigdrcl", "/libnvidia-opencl"};
    static _Atomic unsigned long long loads_seen;
    (void)size;
    if (*(bool *)is_first && atomic_exchange(&loads_seen, library->dlpi_adds) == library->dlpi_adds)
        return 1;
    *(bool *)is_first = false;
    if (strstr(library->dlpi_name, "/libcuda.so"))
        runtimes |= CUDA_RUNTIME;
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        if (strstr(library->dlpi_name, others[i]))
            runtimes |= OTHER_RUNTIME;
    return 0;
}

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

static bool sees_captures(void)
{
    static _Atomic int sees = -1;
    if (sees < 0)
        sees = sees_lookups(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD));
    return sees && !has_lost_sight();
}

bool can_time_edges(void)
{
    bool whole = true;
    EDGE_FUNCTIONS(LOOK_UP)
    dlerror();
    return whole && sees_captures();
}

/* Waiting for a context breaks every capture in it. */
static bool wait_for_cuda(void)
{
    void *context = NULL;
    if (cuda.cuCtxGetCurrent(&context) != 0 || !context)
        return true;
    bool is_seen = sees_captures();
    if (is_seen ? !hold_off_captures() : program_has_graphs()) {
        hpcenergy_hook_note("graph_capture", is_seen ? "seen" : "unseen");
        return false;
    }
    cuda.cuCtxSynchronize();
    if (is_seen)
        allow_captures();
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

/* The runtime uses only primary contexts. `last` gets the last device whose is active. */
static int active_devices(int *last)
{
    int count = 0, active;
    unsigned flags;
    for (int device = 0; has_cuda() && cuda.cuDevicePrimaryCtxGetState(device, &flags, &active) == 0; device++)
        if (active)
            *last = device, count++;
    return count;
}

static int only_active_device(void)
{
    int device;
    return active_devices(&device) == 1 ? device : -1;
}

bool has_cuda_context(void)
{
    void *context = NULL;
    int device;
    dl_iterate_phdr(note_runtime, &(bool){true});
    if (runtimes & CUDA_RUNTIME && !has_cuda())
        runtimes = OTHER_RUNTIME; /* It is too old to be asked. */
    return runtimes & CUDA_RUNTIME && cuda.cuCtxGetCurrent(&context) == 0 && (context || active_devices(&device));
}

bool has_other_gpu_runtime(void) { return runtimes & OTHER_RUNTIME; }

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
