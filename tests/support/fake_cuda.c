/* Stands in for libcuda.so.1. Its GPUs are FAKE_CUDA_UUIDS.
 *
 * As on an H200: the count of launches goes on while no tool is attached, a graph's kernels keep their
 * numbers, all graphs and captures are numbered in turn, waiting for the GPU breaks an open capture, and a
 * tool sees nothing of a graph that was made before it came. A context's event breaks an open capture too, and
 * blocks the host once 1,020 wait, or while another thread waits in a copy.
 *
 * A kernel's name says what it does when someone other than the program launches it: see `as_repeated`.
 * It also says what it does with the GPU's data: see `run`. A copy of under 1 MiB takes a nanosecond for each byte.
 */
#include "fake_cuda.h"

#include "../../launch/hook/replay/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { DEVICES = 8, STREAMS = 32, NAMES = 1024, GRAPHS = 16, NODES = 64, PROBE_STREAM = STREAMS - 1 };
enum { KERNEL_KIND = 10, COPY_KIND = 1, FILL_KIND = 2, CHILD_KIND = 100, ALLOCATION_KIND, FREE_KIND, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NOT_CAPTURING = 401, CAPTURE_BROKEN = 901 };
enum { NOT_READY = 600, ILLEGAL_ADDRESS = 700, CONTEXT_DESTROYED = 709 };

static struct graph {
    struct fake_work nodes[NODES];
    int count;
    bool is_broken, is_seen;
    int more_turns;
} graphs[GRAPHS];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const struct fake_tool *_Atomic tool;
static _Atomic uint32_t correlations;
static _Atomic bool is_active[DEVICES];
static int64_t busy_until_ns[DEVICES][STREAMS], launches;
static int capturing[STREAMS], graph_count;
static uint64_t graph_ids, probe_id;
static char uuids[DEVICES][41];
static int device_count;
static __thread void *current;

/* For tests to read, and to make each launch stay so long inside the driver. */
_Atomic int fake_syncs, fake_launch_microseconds, fake_memory, fake_data, fake_fading, fake_word, fake_checkpoints, fake_allocations;
/* For tests to set. */
_Atomic int fake_blocks = 1, fake_buffer, fake_used_megabytes = 1024, fake_word_is_not_saved;
static _Atomic int lasting_error;
static __thread const void *parameters_now;
static __thread const char *symbol_now;
static _Atomic bool is_counter_clear;
int *_Atomic fake_registered;
const void *_Atomic fake_first_cupti;

void fake_attach(const struct fake_tool *new_tool) { tool = new_tool; }

int64_t fake_epoch_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

#define GPU_ADDRESS (UINT64_C(1) << 40)
#define GRAPH_ADDRESS (GPU_ADDRESS - 4096)

static void report(const struct fake_work *work)
{
    const struct fake_tool *seen_by = tool;
    if (seen_by)
        seen_by->work(work);
}

static void start(void)
{
    const char *all = getenv("FAKE_CUDA_UUIDS"), *visible = getenv("CUDA_VISIBLE_DEVICES");
    for (size_t i = 0; i < (visible ? strlen(visible) + 1 : strlen(all) + 1) / (visible ? 2 : 41); i++)
        memcpy(uuids[device_count++], all + 41 * (visible ? (size_t)(visible[2 * i] - '0') : i), 40);
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialize)(void) = library ? dlsym(library, "InitializeInjection") : NULL;
    if (initialize)
        initialize();
}

int cuInit(unsigned flags)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return flags ? INVALID_VALUE : 0;
}

/* Work of the driver's own, which belongs to no call. */
void fake_unprompted_fill(void) { report(&(struct fake_work){.kind = FILL_KIND, .start_ns = fake_epoch_ns()}); }

static uint32_t enter(enum fake_call call)
{
    cuInit(0);
    const struct fake_tool *seen_by = tool;
    uint32_t correlation = ++correlations;
    if (seen_by)
        seen_by->call(call, false, correlation, 0, parameters_now, symbol_now);
    return correlation;
}

static int leave(enum fake_call call, uint32_t correlation, int result)
{
    const struct fake_tool *seen_by = tool;
    if (seen_by)
        seen_by->call(call, true, correlation, result, parameters_now, symbol_now);
    return result;
}

static const char *kept(const char *name)
{
    static char *names[NAMES];
    int i = 0;
    while (names[i] && strcmp(names[i], name) != 0)
        i++;
    return names[i] ? names[i] : (names[i] = strdup(name));
}

static void enqueue(struct fake_work *work)
{
    int64_t *until_ns = &busy_until_ns[work->device][work->stream], now_ns = fake_epoch_ns();
    work->start_ns = *until_ns > now_ns ? *until_ns : now_ns;
    *until_ns = work->start_ns + work->length_ns;
}

static void run(struct fake_work *work)
{
    static const char *last_name;
    fake_memory += work->name != NULL;
    if (work->name && strstr(work->name, "adds to the data"))
        fake_data++;
    if (work->name && strstr(work->name, "needs the data") && fake_data != 1)
        lasting_error = ILLEGAL_ADDRESS;
    if (work->name && strstr(work->name, "clears the data"))
        fake_data = 0;
    if (work->name && strstr(work->name, "makes its array fade"))
        fake_fading++;
    if ((work->name && strstr(work->name, "fills the array")) || (work->kind == COPY_KIND && work->address == GPU_ADDRESS))
        fake_fading = 0;
    if (work->name && strstr(work->name, "fits in the cache") && last_name == work->name)
        work->length_ns /= 2;
    last_name = work->name;
    enqueue(work);
}

static int submit(enum fake_call call, struct fake_work work)
{
    work.correlation = enter(call);
    if (work.device >= device_count)
        return leave(call, work.correlation, INVALID_DEVICE);
    if (fake_launch_microseconds)
        usleep((unsigned)fake_launch_microseconds);
    is_active[work.device] = true;
    current = &is_active[work.device];
    pthread_mutex_lock(&lock);
    work.grid_id = work.name ? ++launches : 0;
    struct graph *graph = capturing[work.stream] ? &graphs[capturing[work.stream]] : NULL;
    if (graph)
        graph->nodes[graph->count++] = work;
    else
        run(&work);
    pthread_mutex_unlock(&lock);
    if (!graph)
        report(&work);
    return leave(call, work.correlation, 0);
}

static int launch(const struct plain_launch *parameters, struct fake_work work)
{
    parameters_now = parameters, symbol_now = parameters->function;
    int result = submit(LAUNCH, work);
    symbol_now = NULL;
    return result;
}

static struct fake_work kernel_work(const char *name, int device, int stream, double seconds)
{
    pthread_mutex_lock(&lock);
    name = kept(name);
    pthread_mutex_unlock(&lock);
    return (struct fake_work){KERNEL_KIND, 0, device, stream, name, (int64_t)(seconds * 1e9 + 0.5), .blocks = (uint32_t)fake_blocks,
                              .address = GPU_ADDRESS + (uint64_t)fake_buffer};
}

/* A function is its name, and its one argument is its work. */
int fake_launch(const char *name, int device, int stream, double seconds)
{
    struct fake_work work = kernel_work(name, device, stream, seconds);
    return launch(&(struct plain_launch){(void *)work.name, {{work.blocks, 1, 1}, {32, 1, 1}, 0}, NULL, (void *[]){&work}, NULL}, work);
}

int cuFuncGetName(const char **name, void *function) { return *name = function, 0; }
int cuKernelGetName(void) { return INVALID_VALUE; }
int cuKernelGetParamInfo(void) { return INVALID_VALUE; }

int cuFuncGetParamInfo(void *function, size_t index, size_t *offset, size_t *bytes)
{
    *offset = 0, *bytes = sizeof(struct fake_work);
    return function && index == 0 ? 0 : INVALID_VALUE;
}

static bool is_on_gpu(uint64_t address) { return address >> 40 == 1 || address == (uint64_t)&fake_word; }

static struct fake_work as_repeated(struct fake_work work)
{
    if (strstr(work.name, "finds no work") && !atomic_exchange(&is_counter_clear, false))
        work.length_ns /= 20;
    if (strstr(work.name, "hangs"))
        work.length_ns = INT64_C(1000000000000);
    if (strstr(work.name, "faults") || !is_on_gpu(work.address))
        lasting_error = ILLEGAL_ADDRESS;
    return work;
}

int cuLaunchKernelEx(const struct launch_configuration *configuration, void *function, void **arguments, void **extra)
{
    struct fake_work work = as_repeated(*(struct fake_work *)arguments[0]);
    work.blocks = configuration->shape.grid[0], work.stream = 7;
    return launch(&(struct plain_launch){function, configuration->shape, NULL, arguments, extra}, work);
}

int cuPointerGetAttributes(unsigned count, const int *attributes, int **values, uint64_t address)
{
    for (unsigned i = 0; i < count; i++)
        *values[i] = attributes[i] == POINTER_MEMORY_TYPE && is_on_gpu(address) ? DEVICE_MEMORY : 0;
    return 0;
}

int cuMemsetD8Async(uint64_t address, uint8_t byte, size_t count)
{
    is_counter_clear = byte == 0;
    parameters_now = &(struct plain_fill){address, 0xeeeeee00 | byte, count};
    return submit(FILL, (struct fake_work){FILL_KIND, .stream = 7, .length_ns = count < 1000 ? 1000 : (int64_t)count});
}

int cuMemcpyAsync(uint64_t to, uint64_t from, size_t bytes)
{
    parameters_now = &(struct plain_copy){to, from, bytes};
    return submit(COPY, (struct fake_work){COPY_KIND, !is_on_gpu(from) ? 1 : is_on_gpu(to) ? 8 : 2, .stream = 7,
                                           .length_ns = bytes >> 20 ? 200000 : (int64_t)bytes, .address = to});
}

/* Apart from the one word, the GPU's memory reads as noise, or as zeros once it has faded. */
int cuMemcpy(uint8_t *to, const void *from, size_t bytes)
{
    if ((uint64_t)from >> 40 != 1)
        memcpy(to, from, bytes);
    for (size_t i = 0; (uint64_t)from >> 40 == 1 && !is_on_gpu((uint64_t)to) && i < bytes; i++)
        to[i] = fake_fading < 5 ? (uint8_t)(i * i * 37 + i) : 0;
    return 0;
}

int cuMemGetAddressRange_v2(uint64_t *base, size_t *bytes, uint64_t address) { return *base = address >> 32 << 32, *bytes = 1 << 27, 0; }
int cuDeviceGetAttribute(int *value, int attribute) { return *value = 200000, attribute == CACHE_BYTES ? 0 : INVALID_VALUE; }

int cuMemAlloc_v2(uint64_t *address, size_t bytes)
{
    if (!bytes || getenv("FAKE_CUDA_HAS_NO_MEMORY"))
        return OUT_OF_MEMORY;
    *address = GPU_ADDRESS + ((uint64_t)++fake_allocations << 32);
    return 0;
}

int cuMemFree_v2(void) { return fake_allocations-- > 0 ? 0 : INVALID_VALUE; }
int cuMemsetD16Async(void) { return INVALID_VALUE; }
int cuMemsetD32Async(void) { return INVALID_VALUE; }
int cuMemcpy3DAsync_v2(void) { return INVALID_VALUE; }

static int tell_of(enum fake_call call, const void *parameters)
{
    parameters_now = parameters;
    return leave(call, enter(call), 0);
}

int fake_allocate(enum fake_call call)
{
    void *address = &fake_word;
    return tell_of(call, &(struct registration){call == MAP || call == FREE_MEMORY ? address : &address, sizeof fake_word, 0});
}

/* One integer can be registered. */
int cuMemHostRegister_v2(int *address, size_t bytes, unsigned flags)
{
    parameters_now = &(struct registration){address, bytes, flags};
    uint32_t correlation = enter(REGISTER);
    fake_registered = address;
    return leave(REGISTER, correlation, 0);
}

int cuMemHostUnregister(int *address) { return atomic_exchange(&fake_registered, NULL) == address ? 0 : INVALID_VALUE; }

int cuMemGetInfo_v2(size_t *free_bytes, size_t *all_bytes)
{
    if (fake_used_megabytes < 0)
        return INVALID_VALUE;
    *all_bytes = (size_t)80 << 30;
    *free_bytes = *all_bytes - ((size_t)fake_used_megabytes << 20);
    return 0;
}

int fake_transfer(int kind, int direction, int device, int stream, double seconds)
{
    struct fake_work work = {kind, direction, device, stream, NULL, .length_ns = (int64_t)(seconds * 1e9 + 0.5)};
    static char host[1 << 24];
    parameters_now = &(struct plain_copy){direction == 2 ? (uint64_t)host : GPU_ADDRESS, direction == 1 ? (uint64_t)host : GPU_ADDRESS, (size_t)work.length_ns};
    return submit(kind == FILL_KIND ? FILL : COPY, work);
}

/* When the work of these devices ends. Asking for that breaks every capture. */
static int64_t end_of_work(int first, int last)
{
    int64_t until_ns = fake_epoch_ns();
    pthread_mutex_lock(&lock);
    for (int stream = 0; stream < STREAMS; stream++) {
        graphs[capturing[stream]].is_broken = true;
        for (int device = first; device <= last; device++)
            until_ns = busy_until_ns[device][stream] > until_ns ? busy_until_ns[device][stream] : until_ns;
    }
    pthread_mutex_unlock(&lock);
    return until_ns;
}

static void wait_until(int64_t until_ns)
{
    for (int64_t rest_ns; (rest_ns = until_ns - fake_epoch_ns()) > 0;)
        usleep(rest_ns < 1000000000 ? (unsigned)(rest_ns / 1000) : 999999);
}

int cuCtxSynchronize(void)
{
    wait_until(end_of_work(0, DEVICES - 1));
    fake_syncs++;
    return lasting_error;
}

/* A stream is a small number. So is a graph, and the one that an empty probe gives is 0. */
int cuStreamBeginCapture_v2(intptr_t stream, int mode)
{
    (void)mode;
    uint32_t correlation = enter(BEGIN_CAPTURE);
    pthread_mutex_lock(&lock);
    graph_ids++;
    if (stream == PROBE_STREAM)
        probe_id = graph_ids;
    else
        graphs[capturing[stream] = graph_count++ % (GRAPHS - 1) + 1] = (struct graph){0};
    pthread_mutex_unlock(&lock);
    return leave(BEGIN_CAPTURE, correlation, 0);
}

int cuStreamEndCapture(intptr_t stream, intptr_t *graph)
{
    uint32_t correlation = enter(END_CAPTURE);
    pthread_mutex_lock(&lock);
    *graph = capturing[stream];
    capturing[stream] = 0;
    int result = stream == PROBE_STREAM ? 0 : !*graph ? NOT_CAPTURING : graphs[*graph].is_broken ? CAPTURE_BROKEN : 0;
    pthread_mutex_unlock(&lock);
    return leave(END_CAPTURE, correlation, result);
}

int fake_instantiate(int graph)
{
    parameters_now = (void *[]){(intptr_t[]){graph}, (void *)(intptr_t)graph};
    uint32_t correlation = enter(INSTANTIATE);
    graphs[graph].is_seen = tool != NULL;
    return leave(INSTANTIATE, correlation, 0);
}

/* Makes a graph the body of a while node. A tool sees only its first turn. */
int fake_make_loop(int graph, int turns)
{
    parameters_now = (void *[]){NULL, (void *)(intptr_t)graph};
    graphs[graph].more_turns = turns - 1;
    return leave(MAKE_CONDITION, enter(MAKE_CONDITION), 0);
}

static void run_nodes(int graph, int launched, uint32_t correlation)
{
    for (int i = 0; i < graphs[graph].count * (1 + graphs[graph].more_turns); i++) {
        struct fake_work work = graphs[graph].nodes[i % graphs[graph].count];
        if (work.kind == CHILD_KIND)
            run_nodes(work.direction, launched, correlation);
        if (work.kind >= CHILD_KIND || work.is_disabled)
            continue;
        work.correlation = correlation;
        work.graph = (uint32_t)launched;
        pthread_mutex_lock(&lock);
        run(&work);
        pthread_mutex_unlock(&lock);
        if (graphs[launched].is_seen && i < graphs[graph].count)
            report(&work);
    }
}

int fake_replay(int graph)
{
    parameters_now = (intptr_t[]){graph};
    uint32_t correlation = enter(REPLAY);
    run_nodes(graph, graph, correlation);
    return leave(REPLAY, correlation, 0);
}

/* Adds a child graph to the open capture of stream 7. Or else it allocates or frees the graph's own buffer. */
void fake_add_node(int kind, int child)
{
    struct graph *graph = &graphs[capturing[7]];
    graph->nodes[graph->count++] = (struct fake_work){.kind = kind, .direction = child};
}

int fake_set_kernel(enum fake_call call, intptr_t graph, int place, const char *name, double seconds)
{
    struct fake_work work = graphs[graph].nodes[place] = kernel_work(name, 0, 7, seconds);
    struct any_node any = {KERNEL_NODE, .kernel = {(void *)work.name, {{work.blocks, 1, 1}, {32, 1, 1}, 0}, (void *[]){&work}}};
    return tell_of(call, &(struct node_change){(void *)graph, &graphs[graph].nodes[place], {call == SET_NODE ? (void *)&any : &any.kernel}});
}

int fake_disable(intptr_t graph, int place)
{
    graphs[graph].nodes[place].is_disabled = true;
    return tell_of(SET_ENABLED, &(struct node_change){(void *)graph, &graphs[graph].nodes[place], .is_enabled = 0});
}

int fake_update(intptr_t executable, intptr_t graph)
{
    memcpy(graphs[executable].nodes, graphs[graph].nodes, sizeof graphs->nodes);
    return tell_of(UPDATE, &(struct graph_change){(void *)executable, (void *)graph});
}

/* A graph is a chain, whose nodes are listed last first. A while loop is one node of a type of its own. */
int cuGraphGetNodes(intptr_t graph, struct fake_work **nodes, size_t *count)
{
    *count = (size_t)graphs[graph].count;
    for (size_t i = 0; nodes && i < *count; i++)
        nodes[i] = &graphs[graph].nodes[*count - 1 - i];
    return 0;
}

int cuGraphGetEdges_v2(intptr_t graph, struct fake_work **from, struct fake_work **to, uint64_t *data, size_t *count)
{
    *count = graphs[graph].count ? (size_t)graphs[graph].count - 1 : 0;
    for (size_t i = 0; from && i < *count; i++)
        from[i] = &graphs[graph].nodes[i], to[i] = from[i] + 1, data[i] = 0;
    return 0;
}

int cuGraphNodeGetType(struct fake_work *node, int *type)
{
    enum { CONDITIONAL_NODE = 13 };
    bool is_loop = graphs[((char *)node - (char *)graphs) / (ptrdiff_t)sizeof *graphs].more_turns;
    *type = is_loop ? CONDITIONAL_NODE : node->kind == CHILD_KIND ? CHILD_NODE
            : node->kind > CHILD_KIND ? ALLOCATION_NODE + node->kind - ALLOCATION_KIND : node->kind == FILL_KIND ? FILL_NODE : node->name ? KERNEL_NODE : COPY_NODE;
    return 0;
}

int cuGraphKernelNodeGetParams_v2(struct fake_work *node, struct kernel_node *parameters)
{
    static __thread void *argument;
    argument = node;
    *parameters = (struct kernel_node){(void *)node->name, {{node->blocks, 1, 1}, {32, 1, 1}, 0}, .arguments = &argument};
    return 0;
}

int cuGraphMemcpyNodeGetParams(struct fake_work *node, struct copy_3d *copy)
{
    struct side gpu = {.memory = DEVICE_MEMORY, .device = GPU_ADDRESS}, host = {.memory = HOST_MEMORY, .host = (uint64_t)node};
    *copy = (struct copy_3d){node->direction == 1 ? host : gpu, node->direction == 2 ? host : gpu, (size_t)node->length_ns, 1, 1};
    return 0;
}

int cuGraphMemsetNodeGetParams(struct fake_work *node, struct fill_node *fill)
{
    *fill = (struct fill_node){GPU_ADDRESS, 0, 0, 1, (size_t)node->length_ns, 1};
    return 0;
}

int cuGraphMemAllocNodeGetParams(void *node, struct allocation_node *parameters) { return parameters->bytes = 4096, parameters->address = GRAPH_ADDRESS, !node; }
int cuGraphMemFreeNodeGetParams(void *node, uint64_t *address) { return *address = GRAPH_ADDRESS, !node; }
int cuGraphKernelNodeGetAttribute(void) { return 0; }
int cuGraphChildGraphNodeGetGraph(struct fake_work *node, intptr_t *graph) { return *graph = node->direction, 0; }

int cuStreamGetCaptureInfo(intptr_t stream, int *status, uint64_t *id)
{
    *status = 1;
    *id = probe_id;
    return stream == PROBE_STREAM ? 0 : INVALID_VALUE;
}

int cuDeviceGetUuid(uint8_t *uuid, int device)
{
    if (device >= device_count)
        return INVALID_DEVICE;
    for (const char *digits = uuids[device] + strlen("GPU"); *digits; digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", uuid++);
    }
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    *flags = 0;
    *active = device < device_count && is_active[device];
    return device < device_count ? 0 : INVALID_DEVICE;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &is_active[device], 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return device < device_count ? 0 : INVALID_DEVICE; }
int cuCtxGetCurrent(void **context) { return *context = current, 0; }
int cuCtxSetCurrent(void *context) { return current = context, 0; }
int cuStreamCreate(intptr_t *stream, unsigned flags) { return (void)flags, *stream = PROBE_STREAM, 0; }
int cuStreamDestroy_v2(intptr_t stream) { return stream == PROBE_STREAM ? 0 : INVALID_VALUE; }
int cuGraphDestroy(intptr_t graph) { return graph ? INVALID_VALUE : 0; }

static _Atomic uint64_t resets;
static _Atomic int64_t locked_until_ns;
_Atomic int fake_edges, fake_clock_ppm;

struct event {
    int64_t reached_ns;
    uint64_t resets;
};

/* The real driver may crash on an event whose context has gone. */
static struct event *alive(struct event *event) { return event->resets == resets ? event : (abort(), NULL); }

int cuDevicePrimaryCtxReset_v2(int device)
{
    resets++;
    is_active[device] = false;
    return 0;
}

int cuCtxGetDevice(int *device) { return *device = (int)((_Atomic bool *)current - is_active), 0; }
int cuCtxGetId(_Atomic bool *context, uint64_t *id) { return *id = resets, *context ? 0 : CONTEXT_DESTROYED; }

int cuEventCreate(struct event **event, unsigned flags)
{
    static struct event events[1 << 14];
    static _Atomic int used;
    *event = &events[used++];
    (*event)->resets = resets;
    return flags ? INVALID_VALUE : 0;
}

int fake_blocking_copy(void)
{
    wait_until(locked_until_ns = end_of_work(0, DEVICES - 1));
    return 0;
}

#ifndef BEFORE_CUDA_12_5
int cuCtxRecordEvent(_Atomic bool *context, struct event *event)
{
    static int64_t queue[1020];
    int64_t *oldest_ns = &queue[fake_edges++ % 1020];
    wait_until(*oldest_ns);
    wait_until(locked_until_ns);
    *oldest_ns = alive(event)->reached_ns = end_of_work((int)(context - is_active), (int)(context - is_active));
    return 0;
}
#endif

int cuEventElapsedTime(float *milliseconds, struct event *first, struct event *second)
{
    *milliseconds = (float)((alive(second)->reached_ns - alive(first)->reached_ns) * (1e-6 + fake_clock_ppm * 1e-12));
    return second->reached_ns > fake_epoch_ns() ? NOT_READY : 0;
}

int cuStreamBeginRecaptureToGraph(intptr_t stream, int mode) { return cuStreamBeginCapture_v2(stream, mode); }

/* How a runtime finds the driver's functions. */
int cuGetProcAddress_v2(const char *name, void **found)
{
    *found = !strcmp(name, "cuStreamBeginCapture")           ? (void *)cuStreamBeginCapture_v2
             : !strcmp(name, "cuStreamBeginRecaptureToGraph") ? (void *)cuStreamBeginRecaptureToGraph
             : !strcmp(name, "cuStreamEndCapture")            ? (void *)cuStreamEndCapture
             : !strcmp(name, "cuGetProcAddress")              ? (void *)cuGetProcAddress_v2
                                                              : NULL;
    return *found ? 0 : INVALID_VALUE;
}
