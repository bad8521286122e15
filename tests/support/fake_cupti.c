/* Stands in for libcupti, on top of fake_cuda.c. Compile it with VERSION and REFUSES.
 *
 * As the real one: it has one subscriber, its times are those of the day, it holds a buffer while work is
 * under way, a forced flush gives unfinished work without times, and detaching waits for the GPU. In
 * version 13.0 before its Update 1, disabling the records of kernels may deadlock. Here it always does.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../launch/hook/gpu/cupti.h"
#include "fake_cuda.h"

enum { RECORD_BYTES = 216, RECORDS_PER_TURN = 512, IDS = 1024, KINDS = 64 };
enum { INVALID_PARAMETER = 1, NO_MORE_RECORDS = 12, NOT_INITIALIZED = 15 };

static const char *const names[IDS] = {
    [LAUNCH] = "cuLaunchKernel",       [COPY] = "cuMemcpyAsync",
    [FILL] = "cuMemsetD8Async",        [BEGIN_CAPTURE] = "cuStreamBeginCapture_v2",
    [REPLAY] = "cuGraphLaunch",        [END_CAPTURE] = "cuStreamEndCapture",
    [INSTANTIATE] = "cuGraphInstantiateWithFlags", [REGISTER] = "cuMemHostRegister_v2",
    [MAKE_CONDITION] = "cuGraphConditionalHandleCreate", [SET_KERNEL] = "cuGraphExecKernelNodeSetParams_v2",
    [SET_NODE] = "cuGraphExecNodeSetParams", [SET_ENABLED] = "cuGraphNodeSetEnabled",
    [UPDATE] = "cuGraphExecUpdate_v2",
    [FROM_POOL] = "cuMemAllocAsync",   [MANAGED] = "cuMemAllocManaged",
    [MAP] = "cuMemMap",                [FREE_MEMORY] = "cuMemFree_v2"};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static api_callback *_Atomic callback;
static _Atomic bool is_watched[IDS], is_enabled[KINDS];
static buffer_request *request;
static buffer_return *give_back;
static uint8_t *buffer;
static size_t buffer_bytes, dropped;
static struct fake_work *queue;
static size_t queued, queue_room;

/* For tests to read. */
_Atomic int fake_windows, fake_tracing, fake_detaches;
/* How often tracing or a callback was turned off while a thread was in a call. The real one never recovers. */
_Atomic int fake_cut_calls;
static _Atomic int open_calls;
/* For tests to set: how many of the next records to drop, and whether a graph's records take no buffer and
 * ignore a forced flush until their kernels have run. */
_Atomic int fake_drops, fake_late_graphs;

static bool is_late(const struct fake_work *work) { return fake_late_graphs && work->graph; }

static void hold_buffer(void)
{
    size_t most_records;
    if (!buffer)
        request(&buffer, &buffer_bytes, &most_records);
}

static void return_buffer(size_t used)
{
    if (buffer)
        give_back(NULL, 0, buffer, buffer_bytes, used);
    buffer = NULL;
}

static void write_record(void *place, const struct fake_work *work, bool has_ended)
{
    struct record head = {.kind = (uint32_t)work->kind, .direction = (uint8_t)work->direction};
    head.start = has_ended ? (uint64_t)work->start_ns : 0;
    head.end = has_ended ? (uint64_t)(work->start_ns + work->length_ns) : 0;
    memset(place, 0xee, RECORD_BYTES);
    if (work->kind == ACTIVITY_KERNEL) {
        *(struct kernel_record *)place = (struct kernel_record){
            head, .device = (uint32_t)work->device, .stream = (uint32_t)work->stream, .correlation = work->correlation,
            .grid = {work->blocks, 1, 1}, .grid_id = work->grid_id, .name = work->name, .graph = work->graph};
    } else {
        struct copy_record *copy = place;
        copy->head = head, copy->device = (uint32_t)work->device, copy->stream = (uint32_t)work->stream;
        *(work->kind == ACTIVITY_PEER_COPY ? &copy->peer_correlation : &copy->correlation) = work->correlation;
    }
}

static void deliver(bool is_forced)
{
    int64_t now_ns = fake_epoch_ns();
    size_t used = 0, left = 0;
    bool needs_buffer = false;
    for (size_t i = 0; i < queued; i++) {
        bool has_ended = queue[i].start_ns + queue[i].length_ns <= now_ns;
        if (!has_ended && (!is_forced || is_late(&queue[i]))) {
            needs_buffer |= !is_late(&queue[i]);
            queue[left++] = queue[i];
            continue;
        }
        if (buffer && used + RECORD_BYTES > buffer_bytes)
            return_buffer(used), used = 0;
        hold_buffer();
        write_record(buffer + used, &queue[i], has_ended);
        used += RECORD_BYTES;
    }
    queued = left;
    return_buffer(used);
    if (needs_buffer)
        hold_buffer();
}

static void on_work(const struct fake_work *work)
{
    static size_t count;
    pthread_mutex_lock(&lock);
    if (is_enabled[work->kind] && fake_drops > 0) {
        fake_drops--;
        dropped++;
    } else if (is_enabled[work->kind]) {
        if (queued == queue_room)
            queue = realloc(queue, (queue_room = 2 * queue_room + RECORDS_PER_TURN) * sizeof *queue);
        queue[queued++] = *work;
        if (!is_late(work))
            hold_buffer();
        if (++count % RECORDS_PER_TURN == 0)
            deliver(false);
    }
    pthread_mutex_unlock(&lock);
}

static void on_call(enum fake_call id, bool is_exit, uint32_t correlation, int result, const void *parameters, const char *symbol)
{
    api_callback *function = callback;
    struct api_call call = {is_exit, names[id], parameters, is_exit ? &result : NULL, symbol, .correlation = correlation};
    cuCtxGetCurrent(&call.context);
    open_calls += is_exit ? -1 : 1;
    if (function && is_watched[id])
        function(NULL, DOMAIN_DRIVER, id, &call);
}

int cuptiGetVersion(uint32_t *version) { return *version = VERSION, 0; }
int cuptiGetTimestamp(uint64_t *time_ns) { return *time_ns = (uint64_t)fake_epoch_ns(), 0; }

int cuptiGetCallbackName(int domain, uint32_t id, const char **name)
{
    *name = domain == DOMAIN_DRIVER && id < IDS ? names[id] : NULL;
    return *name ? 0 : INVALID_PARAMETER;
}

int cuptiSubscribe(void **subscriber, api_callback *function, void *data)
{
    static const struct fake_tool tool = {on_call, on_work};
    (void)data;
    if (REFUSES || callback || (fake_first_cupti && fake_first_cupti != &lock))
        return REFUSES ? NOT_INITIALIZED : ERROR_OTHER_SUBSCRIBER;
    fake_first_cupti = *subscriber = &lock;
    callback = function;
    fake_attach(&tool);
    return 0;
}

int cuptiUnsubscribe(void *subscriber)
{
    callback = NULL;
    for (int id = 0; id < IDS; id++)
        is_watched[id] = false;
    return subscriber == &lock ? 0 : INVALID_PARAMETER;
}

int cuptiEnableCallback(uint32_t enable, void *subscriber, int domain, uint32_t id)
{
    if (!callback || subscriber != &lock || domain != DOMAIN_DRIVER || id >= IDS)
        return INVALID_PARAMETER;
    fake_cut_calls += !enable && open_calls > 0;
    is_watched[id] = enable;
    return 0;
}

int cuptiActivityRegisterCallbacks(buffer_request *new_request, buffer_return *new_return)
{
    pthread_mutex_lock(&lock);
    request = new_request, give_back = new_return;
    pthread_mutex_unlock(&lock);
    return 0;
}

static int enable(int kind, bool is_on)
{
    pthread_mutex_lock(&lock);
    int result = request ? 0 : NOT_INITIALIZED;
    is_enabled[kind] = is_on && request;
    if (kind == ACTIVITY_KERNEL) {
        fake_cut_calls += !is_on && open_calls > 0;
        fake_tracing = is_on;
        fake_windows += is_on;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

int cuptiActivityEnable(int kind) { return enable(kind, true); }

int cuptiActivityDisable(int kind)
{
    while (VERSION == 130000 && kind == ACTIVITY_KERNEL)
        pause();
    return enable(kind, false);
}

int cuptiActivityGetNextRecord(uint8_t *records, size_t used, struct record **record)
{
    uint8_t *next = *record ? (uint8_t *)*record + RECORD_BYTES : records;
    *record = (struct record *)next;
    return next < records + used ? 0 : NO_MORE_RECORDS;
}

/* Only for a buffer's callback, which runs under the lock. */
int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *count)
{
    (void)context, (void)stream;
    *count = dropped;
    dropped = 0;
    return 0;
}

int cuptiActivityFlushAll(uint32_t flags)
{
    pthread_mutex_lock(&lock);
    int result = request ? 0 : NOT_INITIALIZED;
    if (request)
        deliver(flags & FLUSH_FORCED);
    pthread_mutex_unlock(&lock);
    return result;
}

int cuptiFinalize(void)
{
    cuCtxSynchronize();
    cuptiActivityFlushAll(FLUSH_FORCED);
    for (int kind = 0; kind < KINDS; kind++)
        enable(kind, false);
    cuptiActivityRegisterCallbacks(NULL, NULL);
    cuptiUnsubscribe(&lock);
    fake_attach(NULL);
    fake_detaches++;
    return 0;
}
