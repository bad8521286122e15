/* The sampler's side of a rank file, called from hpcenergy/sampler/ranks.py.
 *
 * It copies out rows in the spool's format. A faulty program can overwrite anything in the file,
 * so no index is trusted, and times and counts are held to what is possible.
 */
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/lane.h"
#include "common/process.h"

#define EXPORT __attribute__((visibility("default")))

struct status {
    int64_t pid, alive, begin_ns, end_ns, no_space, over_budget;
    int64_t kernels, fences, fence_ns, stray_ends, too_deep, unnamed, laneless;
    double work;
    int64_t is_traced, is_between_windows, launches;
};

struct path_row {
    const char *text;
    int64_t length, number, parent, kind, lane;
};

struct claim_row {
    int64_t time_ns, owner, lane, identity, is_main;
};

struct event_row {
    int64_t time_ns;
    uint64_t what; /* as in the ring, with the rank in place of the lap */
};

struct __attribute__((packed)) total_row {
    int64_t time_ns;
    uint64_t calls, own_ns, unfenced_calls, fenced_calls;
    uint16_t path, rank;
};

/* A process that is killed between taking a slot or a path's number and filling it leaves a gap.
 * A live writer may be slow too, so a gap is passed only if it outlasts a death by this much. */
#define GAP_WAIT_NS INT64_C(2000000000)

/* A process that lives looks at its open window several times in so long. */
#define MOST_UNCHECKED_NS INT64_C(100000000)

struct place {
    uint64_t event, gpu_row, edge;
    uint32_t path;
};

struct reader {
    struct rank_file *file;
    int32_t pid;
    uint64_t start_ticks;
    int64_t begin_ns;
    bool same_namespace, new_death;
    int64_t death_ns;
    struct place at_death, gaps_before;
    uint32_t next_path, next_total, next_claim;
    uint64_t text_sent;
    uint8_t depth[MAX_PATHS];
    struct {
        uint64_t calls, own_ns;
    } sent[MAX_PATHS];
};

static uint32_t at_most(uint32_t value, uint32_t limit) { return value < limit ? value : limit; }

static int64_t within(int64_t value, int64_t low, int64_t high)
{
    return value < low ? low : value > high ? high : value;
}

/* Nothing that a rank counts gets this far, and a whole job's sum still fits in 64 bits. */
static int64_t believed(uint64_t count) { return count < UINT64_C(1) << 52 ? (int64_t)count : 0; }

static uint32_t lane_count(struct rank_file *file) { return at_most(ACQUIRE(file->lanes_used), MAX_LANES); }

static uint32_t path_count(struct rank_file *file)
{
    return ACQUIRE(file->has_body) ? at_most(ACQUIRE(file->paths_used), MAX_PATHS) : 0;
}

EXPORT struct reader *drain_open(const char *path)
{
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (fd < 0)
        return NULL;
    struct rank_file *file = MAP_FAILED;
    if (lseek(fd, 0, SEEK_END) == (off_t)sizeof *file)
        file = mmap(NULL, sizeof *file, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (file == MAP_FAILED)
        return NULL;
    struct reader *reader = file->magic == RANK_MAGIC ? calloc(1, sizeof *reader) : NULL;
    if (!reader) {
        munmap(file, sizeof *file);
        return NULL;
    }
    reader->file = file;
    reader->pid = file->pid;
    reader->start_ticks = file->start_ticks;
    reader->begin_ns = within(file->begin_ns, 0, now_ns());
    reader->same_namespace = file->pid_namespace == pid_namespace();
    reader->next_path = 1;
    return reader;
}

EXPORT void drain_close(struct reader *reader)
{
    munmap(reader->file, sizeof *reader->file);
    free(reader);
}

EXPORT size_t drain_facts(struct reader *reader, const char **text)
{
    *text = reader->file->facts;
    return strnlen(*text, sizeof reader->file->facts);
}

static bool is_out_of_events(struct rank_file *file) { return file->head >= file->events_allowed && file->ever_paused; }

/* Let a rank that is out of events have some more each time that it has run a quarter longer. Ranks that
 * began together have their windows together. */
EXPORT void drain_open_window(struct reader *reader)
{
    struct rank_file *file = reader->file;
    int64_t time_ns = now_ns(), age_ns = 1000000000;
    if (!is_out_of_events(file))
        return;
    file->over_budget = 1;
    if (!file->next_window_ns) {
        while (age_ns < time_ns - reader->begin_ns)
            age_ns += age_ns / 4;
        file->next_window_ns = reader->begin_ns + age_ns;
    } else if (time_ns >= file->next_window_ns) {
        uint64_t head = file->head, share = head < file->options.max_events ? (file->options.max_events - head) / WINDOW_PARTS : 0;
        file->next_window_ns = 0;
        if (share >= LEAST_WINDOW_EVENTS)
            PUBLISH(file->events_allowed, head + share);
    }
}

/* Have the rank trace its kernels now, unless another sampler has asked for that since the change began. */
EXPORT void drain_request_trace(struct reader *reader, int64_t change_ns)
{
    struct rank_file *file = reader->file;
    if (file->window_requested_ns > change_ns)
        return;
    file->window_requested_ns = now_ns();
    file->window_requests++;
    syscall(SYS_futex, &file->window_requests, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Looking in /proc is the dear part, so the caller says when it has no cheaper way to know. */
EXPORT void drain_status(struct reader *reader, int check_alive, struct status *status)
{
    struct rank_file *file = reader->file;
    bool alive = !check_alive || !reader->same_namespace || process_start_ticks(reader->pid) == reader->start_ticks;
    int64_t begin_ns = file->begin_ns, end_ns = file->end_ns, time_ns = now_ns();
    /* The shim moves the beginning on, once the samplers have answered. */
    if (begin_ns > reader->begin_ns && begin_ns <= time_ns)
        reader->begin_ns = begin_ns;
    *status = (struct status){
        .pid = reader->same_namespace ? reader->pid : 0,
        .alive = alive,
        .begin_ns = reader->begin_ns,
        .end_ns = end_ns >= reader->begin_ns && end_ns <= time_ns ? end_ns : 0,
        .no_space = file->no_space,
        .over_budget = file->over_budget || is_out_of_events(file),
        .stray_ends = believed(file->stray_ends),
        .too_deep = believed(file->too_deep),
        .unnamed = believed(file->unnamed),
        .laneless = believed(file->laneless),
        .is_traced = file->has_gpu_ring,
        .is_between_windows = file->between_windows > 0,
        .launches = believed(file->gpu_launches),
    };
    for (uint32_t i = 0; i < lane_count(file); i++) {
        status->kernels += believed(file->lanes[i].kernels);
        status->fences += believed(file->lanes[i].fences);
        status->fence_ns += believed(file->lanes[i].fence_ns);
        status->work += file->lanes[i].work;
    }
    if (!isfinite(status->work))
        status->work = 0;
}

static void give_up_old_gaps(struct reader *reader)
{
    struct rank_file *file = reader->file;
    if (reader->death_ns && now_ns() - reader->death_ns > GAP_WAIT_NS) {
        reader->gaps_before = reader->at_death;
        reader->death_ns = 0;
    }
    if (reader->new_death && !reader->death_ns) {
        reader->at_death = (struct place){file->head, file->gpu_head, file->edge_head, path_count(file)};
        reader->death_ns = now_ns();
        reader->new_death = false;
    }
}

/* Without these marks, all the rest of the rank's time would count as lost. */
static void end_trace(struct rank_file *file, struct lane *lane)
{
    uint64_t track = (uint64_t)lane->gpu_track << 32;
    if (!track || !ACQUIRE(file->has_gpu_ring) || file->gpu_head - file->gpu_tail > GPU_RING_ROWS - MAX_LANES)
        return;
    int64_t end_ns = now_ns(), checked_ns = lane->window_checked_ns;
    if (checked_ns > 0 && checked_ns < end_ns - MOST_UNCHECKED_NS)
        end_ns = checked_ns + MOST_UNCHECKED_NS;
    if (checked_ns && !lane->holds_records)
        gpu_ring_put(file, (struct gpu_row){end_ns, end_ns, .kind = GPU_WINDOW_CLOSES}, track);
    gpu_ring_put(file, (struct gpu_row){end_ns, end_ns, .kind = GPU_PROCESS_ENDS}, track);
}

/* Close the lanes of the rank's child processes that have died. */
EXPORT void drain_reap(struct reader *reader)
{
    struct rank_file *file = reader->file;
    int32_t living = reader->pid;
    for (uint32_t i = 0; reader->same_namespace && i < lane_count(file); i++) {
        struct lane *lane = &file->lanes[i];
        int32_t owner = ACQUIRE(lane->owner);
        if (owner <= 0 || owner == living || owner == reader->pid)
            continue;
        if (process_start_ticks(owner)) {
            living = owner;
            continue;
        }
        reader->new_death = true;
        /* The process may have freed the lane just before it went, or a hook may be freeing it. */
        if (atomic_compare_exchange_strong(&lane->owner, &owner, getpid())) {
            end_trace(file, lane);
            lane_release(file, lane, lane->exit_ns ? lane->exit_ns : now_ns());
        }
    }
    give_up_old_gaps(reader);
}

/* The next new path. With `last`, skip any that a killed thread left half made. */
EXPORT int drain_path(struct reader *reader, int last, struct path_row *row)
{
    struct rank_file *file = reader->file;
    for (; reader->next_path < path_count(file); reader->next_path++) {
        uint32_t number = reader->next_path;
        struct path *path = &file->paths[number];
        if (!ACQUIRE(path->ready)) {
            if (last || number < reader->gaps_before.path)
                continue;
            return 0;
        }
        uint64_t text = path->text, length = path->length, parent = path->parent;
        if (text + length > TEXT_BYTES || reader->text_sent + length > TEXT_BYTES || parent >= number ||
            reader->depth[parent] >= MAX_DEPTH)
            continue;
        reader->text_sent += length;
        reader->depth[number] = reader->depth[parent] + 1;
        *row = (struct path_row){file->text + text, (int64_t)length, reader->next_path++, (int64_t)parent, path->kind, path->lane};
        return 1;
    }
    return 0;
}

/* The next new claim. One that was overwritten, or left half made before a later one, is passed over. */
EXPORT int drain_claim(struct reader *reader, struct claim_row *row)
{
    uint32_t made = ACQUIRE(reader->file->claims_made);
    if (made - reader->next_claim > MAX_CLAIMS)
        reader->next_claim = made - MAX_CLAIMS;
    for (uint32_t next = reader->next_claim; next != made; next++) {
        struct claim *claim = &reader->file->claims[next % MAX_CLAIMS];
        if (ACQUIRE(claim->number) != next + 1)
            continue;
        *row = (struct claim_row){
            within(claim->time_ns, 0, now_ns()), claim->owner, claim->lane, claim->identity, claim->is_main != 0};
        reader->next_claim = next + 1;
        return 1;
    }
    return 0;
}

/* The flops, bytes and work in a path of the kind COUNTS. */
EXPORT void drain_counts(struct reader *reader, size_t number, double counts[3])
{
    struct path *path = &reader->file->paths[number % MAX_PATHS];
    counts[0] = path->flops;
    counts[1] = path->bytes;
    counts[2] = path->work;
}

/* Move events out of the ring, up to the first one whose path has not been handed over. */
EXPORT size_t drain_events(struct reader *reader, int last, uint64_t rank, struct event_row *rows, size_t room)
{
    struct rank_file *file = reader->file;
    uint64_t tail = RELAXED(file->tail), head = ACQUIRE(file->head);
    int64_t latest_ns = now_ns();
    size_t count = 0;
    if (head - tail > RING_EVENTS)
        tail = head - RING_EVENTS;
    for (; tail != head && count < room && ACQUIRE(file->has_body); tail++) {
        struct event *event = &file->ring[tail % RING_EVENTS];
        uint64_t what = ACQUIRE(event->what);
        bool filled = what >> 48 == ring_lap(tail);
        if (!filled || (what & 0xffff) >= reader->next_path) {
            if (last || (!filled && tail < reader->gaps_before.event))
                continue;
            break;
        }
        if ((uint16_t)(what >> 16) < MAX_LANES && (uint8_t)(what >> 32) <= RESUME && (uint8_t)(what >> 40) <= AT_REST)
            rows[count++] = (struct event_row){
                within(event->time_ns, reader->begin_ns, latest_ns), what << 16 >> 16 | rank << 48};
    }
    PUBLISH(file->tail, tail);
    return count;
}

/* Move GPU rows out of their ring in the same way. The rank takes the place of the lap. */
EXPORT size_t drain_gpu_rows(struct reader *reader, int last, uint64_t rank, struct gpu_row *rows, size_t room)
{
    struct rank_file *file = reader->file;
    uint64_t tail = RELAXED(file->gpu_tail), head = ACQUIRE(file->gpu_head);
    int64_t latest_ns = now_ns();
    size_t count = 0;
    if (head - tail > GPU_RING_ROWS)
        tail = head - GPU_RING_ROWS;
    for (; tail != head && count < room && ACQUIRE(file->has_gpu_ring); tail++) {
        struct gpu_row *slot = &file->gpu_ring[tail % GPU_RING_ROWS], *row = &rows[count];
        uint64_t what = ACQUIRE(slot->what);
        bool filled = what >> 48 == gpu_ring_lap(tail), is_named = true;
        for (int shift = 0; shift < 48; shift += 16)
            is_named &= (uint16_t)(what >> shift) < reader->next_path;
        if (!filled || !is_named) {
            if (last || (!filled && tail < reader->gaps_before.gpu_row))
                continue;
            break;
        }
        memcpy(row, slot, offsetof(struct gpu_row, what));
        row->begin_ns = within(row->begin_ns, reader->begin_ns, latest_ns);
        /* What is lost may be all that is yet to come. */
        if (row->kind != GPU_LOST || row->end_ns != INT64_MAX)
            row->end_ns = within(row->end_ns, row->begin_ns, latest_ns);
        PUBLISH(row->what, what << 16 >> 16 | rank << 48);
        count += row->kind <= GPU_REPEATS && (row->kind != GPU_PAUSE || row->outcome <= ENDED);
    }
    PUBLISH(file->gpu_tail, tail);
    return count;
}

/* And likewise the times of edges on the GPU. */
EXPORT size_t drain_edges(struct reader *reader, int last, uint64_t rank, struct edge_row *rows, size_t room)
{
    struct rank_file *file = reader->file;
    uint64_t tail = RELAXED(file->edge_tail), head = ACQUIRE(file->edge_head);
    int64_t latest_ns = now_ns();
    size_t count = 0;
    if (head - tail > EDGE_RING_ROWS)
        tail = head - EDGE_RING_ROWS;
    for (; tail != head && count < room && ACQUIRE(file->has_body); tail++) {
        struct edge_row *slot = &file->edge_ring[tail % EDGE_RING_ROWS], *row = &rows[count];
        uint64_t what = ACQUIRE(slot->what);
        if (what >> 48 != edge_ring_lap(tail)) {
            if (last || tail < reader->gaps_before.edge)
                continue;
            break;
        }
        row->time_ns = within(slot->time_ns, reader->begin_ns, latest_ns);
        row->gpu_ns = within(slot->gpu_ns, row->time_ns, latest_ns);
        PUBLISH(row->what, what << 16 >> 16 | rank << 48);
        count++;
    }
    PUBLISH(file->edge_tail, tail);
    return count;
}

/* The running totals that have changed since they were last kept, as of `time_ns`. Call until it returns less
 * than `room`. The first row is for path 0, and only marks the time. */
EXPORT size_t drain_totals(struct reader *reader, int64_t time_ns, int keep, uint16_t rank, struct total_row *rows,
                           size_t room)
{
    struct rank_file *file = reader->file;
    size_t count = 0;
    if (!ACQUIRE(file->ever_paused))
        return 0;
    /* Nanoseconds, or calls, that one path can have. One more second covers our own look. */
    uint64_t most = (uint64_t)(now_ns() - reader->begin_ns) + 1000000000;
    for (; reader->next_total < reader->next_path; reader->next_total++) {
        if (count == room)
            return count;
        uint32_t number = reader->next_total;
        struct path *path = &file->paths[number];
        struct lane *lane = &file->lanes[path->lane % MAX_LANES];
        uint64_t own_ns = ACQUIRE(path->own_ns), calls = ACQUIRE(path->calls);
        if (number && ACQUIRE(lane->paused) && ACQUIRE(lane->current) == number)
            own_ns += (uint64_t)(time_ns - within(ACQUIRE(lane->since_ns), 0, time_ns));
        if (!number || own_ns > most || calls > most) {
            own_ns = reader->sent[number].own_ns;
            calls = reader->sent[number].calls;
        }
        if (number && calls == reader->sent[number].calls && own_ns == reader->sent[number].own_ns)
            continue;
        if (keep) {
            reader->sent[number].calls = calls;
            reader->sent[number].own_ns = own_ns;
        }
        uint64_t unfenced = path->unfenced_calls, fenced = path->fenced_calls;
        rows[count++] = (struct total_row){
            time_ns, calls, own_ns, unfenced < calls ? unfenced : calls, fenced < calls ? fenced : calls,
            (uint16_t)number, rank};
    }
    reader->next_total = 0;
    return count;
}

/* Unmap the pages just read, or a node's worth of rings would count as the sampler's memory. */
EXPORT void drain_forget(struct reader *reader)
{
    madvise(reader->file->table, sizeof *reader->file - offsetof(struct rank_file, table), MADV_DONTNEED);
}
