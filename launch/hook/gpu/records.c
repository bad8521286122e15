/* From CUPTI's buffers of records to rows in the rank's ring. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpu.h"

/* CUPTI returns a buffer once it is full, so a small one keeps what a kill can lose small. */
enum { BUFFER_BYTES = 128 << 10, MOST_BUFFERS = 256, MOST_DEVICES = 64, CACHED_NAMES = 256 };
/* Each of the rank's processes may overshoot a full ring by one row. */
enum { RING_ROOM = GPU_RING_ROWS - MAX_LANES, MOST_WAIT_MS = 1000 };

_Atomic int buffers_out;
_Atomic bool has_kernel_records;

/* Only one thread at a time may add paths to a lane. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
struct lane *trace_lane;
static uint32_t process, devices[MOST_DEVICES];
static int64_t latest_ns, overflow_ns;

static uint32_t number_of(const char *text) { return find_path(trace_lane, 0, GPU_TEXT, text); }

/* A device is named as its process, and then as NVML names it. CUDA's own number differs between processes. */
static void name_devices(void)
{
    uint8_t u[16];
    char text[128];
    for (int device = 0; device < MOST_DEVICES && cuda_device_uuid(device, u); device++) {
        int length = snprintf(text, sizeof text, "%s GPU", rank->text + rank->paths[process].text);
        for (int i = 0; i < 16; i++)
            length += sprintf(text + length, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", u[i]);
        devices[device] = number_of(text);
    }
}

bool records_start(void)
{
    char text[64];
    snprintf(text, sizeof text, "%d-%lld", getpid(), (long long)now_ns());
    pthread_mutex_lock(&lock);
    trace_lane = back_gpu_ring() ? claim_lane() : NULL;
    bool has_started = trace_lane && (process = number_of(text));
    if (has_started) {
        trace_lane->gpu_track = (uint16_t)process;
        trace_lane->window_checked_ns = 0;
        name_devices();
    }
    pthread_mutex_unlock(&lock);
    return has_started;
}

static bool has_room(void) { return RELAXED(rank->gpu_head) - ACQUIRE(rank->gpu_tail) < RING_ROOM; }

static void store(struct gpu_row row, uint64_t name, uint64_t path, uint64_t track)
{
    uint64_t index = gpu_ring_put(rank, row, name | path << 16 | track << 32);
    if ((index + 1) % (GPU_RING_ROWS / 4) == 0)
        wake_sampler();
}

/* This runs in a thread of CUPTI's or ours, so it may wait a little for the sampler. What still finds no
 * room is dropped, and its time is marked as lost with the next row that fits. */
static void put(struct gpu_row row, uint64_t name, uint64_t path, uint64_t track)
{
    for (int waited = 0; !has_room() && !overflow_ns && waited < MOST_WAIT_MS; waited += 10) {
        wake_sampler();
        sleep_ns(10 * MILLISECOND);
    }
    if (!has_room()) {
        overflow_ns = overflow_ns && overflow_ns < row.begin_ns ? overflow_ns : row.begin_ns;
        return;
    }
    if (overflow_ns)
        store((struct gpu_row){.begin_ns = overflow_ns, .end_ns = now_ns(), .kind = GPU_LOST}, 0, 0, process);
    overflow_ns = 0;
    store(row, name, path, track);
}

void put_mark(enum gpu_kind kind, int64_t begin_ns, int64_t end_ns)
{
    pthread_mutex_lock(&lock);
    put((struct gpu_row){.begin_ns = begin_ns, .end_ns = end_ns, .kind = (uint8_t)kind}, 0, 0, process);
    latest_ns = kind == GPU_WINDOW_OPENS ? begin_ns : latest_ns;
    pthread_mutex_unlock(&lock);
}

void put_row(struct gpu_row row, struct traced_call call)
{
    pthread_mutex_lock(&lock);
    put(row, call.symbol ? number_of(call.symbol) : 0, call.path, devices[call.device]);
    pthread_mutex_unlock(&lock);
}

uint32_t blocks_of(const unsigned grid[3])
{
    uint64_t blocks = (uint64_t)grid[0] * grid[1] * grid[2];
    return blocks < UINT32_MAX ? (uint32_t)blocks : UINT32_MAX;
}

static void put_loss(int64_t begin_ns)
{
    put((struct gpu_row){.begin_ns = begin_ns, .end_ns = now_ns(), .kind = GPU_LOST}, 0, 0, process);
}

/* A kernel's name keeps its address within one buffer, and may be kilobytes long. */
struct names {
    const char *text[CACHED_NAMES];
    uint16_t number[CACHED_NAMES];
};

bool waits_for_peers(const char *symbol) { return strstr(symbol, "nccl") || strstr(symbol, "nvshmem"); }

static uint32_t number_of_name(struct names *names, const char *text)
{
    size_t slot = (size_t)((uintptr_t)text * UINT64_C(0x9e3779b97f4a7c15) >> 56) % CACHED_NAMES;
    if (names->text[slot] != text) {
        names->text[slot] = text;
        names->number[slot] = (uint16_t)number_of(text);
        /* Such a kernel waits for others, which could wait for ever while detaching holds back launches. */
        if (waits_for_peers(text)) {
            must_stay_attached = true;
            replay_sees_peers();
        }
    }
    return names->number[slot];
}

static const char TO_GPU[] = "(copy to GPU)", FROM_GPU[] = "(copy from GPU)";

bool is_copy_with_host(const char *symbol) { return symbol == TO_GPU || symbol == FROM_GPU; }

static const char *transfer_name(const struct record *record)
{
    if (record->kind == ACTIVITY_FILL)
        return "(memset)";
    if (record->kind == ACTIVITY_PEER_COPY)
        return "(copy to another GPU)";
    switch (record->direction) {
    case HOST_TO_DEVICE:
    case HOST_TO_ARRAY:
        return TO_GPU;
    case DEVICE_TO_HOST:
    case ARRAY_TO_HOST:
        return FROM_GPU;
    default:
        return "(copy within GPU)";
    }
}

static void take_record(const struct record *record, int64_t offset_ns, struct names *names)
{
    static uint32_t first_device = UINT32_MAX;
    struct gpu_row row = {.begin_ns = (int64_t)record->start + offset_ns, .end_ns = (int64_t)record->end + offset_ns};
    uint32_t device, correlation;
    const char *name;
    bool is_in_graph = false;
    if (record->kind == ACTIVITY_KERNEL) {
        const struct kernel_record *kernel = (const void *)record;
        device = kernel->device, correlation = kernel->correlation, name = kernel->name ? kernel->name : "(unnamed)";
        row.kind = GPU_KERNEL, row.stream = (uint16_t)kernel->stream, row.blocks = blocks_of(kernel->grid);
        is_in_graph = kernel->graph != 0;
        /* The driver numbers its launches even while we are detached. A graph's kernels keep their numbers. */
        row.launch = is_in_graph ? 0 : (uint32_t)kernel->grid_id;
        has_kernel_records = true;
    } else if (record->kind == ACTIVITY_COPY || record->kind == ACTIVITY_FILL || record->kind == ACTIVITY_PEER_COPY) {
        const struct copy_record *copy = (const void *)record;
        if (record->kind == ACTIVITY_COPY && record->direction == HOST_TO_HOST)
            return;
        device = copy->device, name = transfer_name(record);
        correlation = record->kind == ACTIVITY_PEER_COPY ? copy->peer_correlation : copy->correlation;
        row.kind = GPU_COPY, row.stream = (uint16_t)copy->stream;
    } else {
        return;
    }
    if (replay_takes_record(device, &row, name))
        return;
    row.launch = row.launch ? without_repeats(row.launch) : 0;
    struct launch launch = take_launch(correlation);
    uint32_t number = number_of_name(names, name);
    if (!can_disable_kernels && row.kind == GPU_KERNEL && !launch.is_in_window)
        return;
    traced_work += is_in_graph;
    /* Work that has not ended, or for whose times the device had no memory. */
    if (!record->start || record->end < record->start || device >= MOST_DEVICES || !devices[device]) {
        put_loss(record->start ? row.begin_ns : latest_ns);
        return;
    }
    /* One device's work may wait for what the program has yet to launch on another. */
    if (first_device != device && first_device != UINT32_MAX)
        must_stay_attached = true;
    first_device = device;
    int64_t lost_ns = unreported_before(correlation, row.end_ns);
    if (lost_ns && lost_ns < row.begin_ns)
        put((struct gpu_row){.begin_ns = lost_ns, .end_ns = row.begin_ns, .kind = GPU_LOST}, 0, 0, process);
    row.starts_call = launch.starts_call;
    latest_ns = row.end_ns;
    put(row, number, launch.path, devices[device]);
    if (record->kind != ACTIVITY_PEER_COPY && row.end_ns - row.begin_ns < UINT32_MAX)
        replay_sees_call(correlation, (struct traced_call){name, device, launch.path, row.blocks, (uint32_t)(row.end_ns - row.begin_ns)});
}

void give_buffer(uint8_t **buffer, size_t *size, size_t *most_records)
{
    *buffer = buffers_out < MOST_BUFFERS ? malloc(BUFFER_BYTES) : NULL;
    *size = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
    buffers_out += *buffer != NULL;
}

/* CUPTI's clock is the time of day, and ours is monotonic. The quickest reading is the one least interrupted. */
static int64_t clock_offset_ns(void)
{
    int64_t offset_ns = 0, quickest_ns = INT64_MAX;
    for (int reading = 0; reading < 3; reading++) {
        uint64_t theirs = 0;
        int64_t before_ns = now_ns();
        cupti.GetTimestamp(&theirs);
        int64_t took_ns = now_ns() - before_ns;
        if (took_ns < quickest_ns)
            quickest_ns = took_ns, offset_ns = before_ns + took_ns / 2 - (int64_t)theirs;
    }
    return offset_ns;
}

void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used)
{
    (void)size;
    int64_t offset_ns = clock_offset_ns();
    size_t dropped = 0;
    cupti.ActivityGetNumDroppedRecords(context, stream, &dropped);

    struct names names = {0};
    pthread_mutex_lock(&lock);
    /* Before the first launch there is no ring, and a record can only be of the driver's own work. */
    if (process && dropped)
        put_loss(latest_ns);
    for (struct record *record = NULL; process && used && cupti.ActivityGetNextRecord(buffer, used, &record) == 0;)
        take_record(record, offset_ns, &names);
    pthread_mutex_unlock(&lock);
    buffers_out -= buffer != NULL;
    free(buffer);
}
