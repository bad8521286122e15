/* Tracing a CUDA program's kernels with CUPTI: what its parts share. docs/kernels.md has the design. */
#ifndef HPCENERGY_GPU_H
#define HPCENERGY_GPU_H

#include "../hook.h"
#include "cupti.h"

/* find_cupti.c: load each libcupti in turn into `cupti`, until `accept` returns true for one.
 * Returns NULL, or why there is none, and notes the path and version of the last that it tried. */
extern struct cupti cupti;
extern bool can_disable_kernels;
const char *find_cupti(const char *users_path, bool (*accept)(void));

/* launches.c: the calls that start work on a GPU. */
/* Those from MEMORY on are watched only under --replay. */
enum call { OTHER, KERNEL, GRAPH, TRANSFER, CAPTURE_BEGIN, CAPTURE_END, GRAPH_MADE, CONDITION_MADE, GRAPH_DESTROYED, MEMORY, FREE, OTHER_CHANGE, GRAPH_CHANGED };
struct launch {
    uint16_t path;
    bool starts_call; /* the first work of this call of a Kokkos kernel */
    bool is_in_window;
};
void watch_calls(void *subscriber, bool watch);
void on_api_call(void *data, int domain, uint32_t id, const struct api_call *call);
/* The launch that a record belongs to, which then no longer counts as awaited. */
struct launch take_launch(uint32_t correlation);
void await_launches(bool await);
bool launches_went_missing(void);
bool is_awaited(uint32_t correlation);
bool awaits_records(void);
bool is_capturing(void);
/* Why detaching could harm the program, once that is so. It is never unset. */
extern _Atomic bool must_stay_attached;
extern _Atomic bool has_detached;
/* Whether two threads have ever submitted work at once, and whether any has launched a kernel or a graph. */
extern _Atomic bool has_concurrent_calls, has_seen_launch;
extern _Atomic int threads_inside; /* a call that starts work */
/* The launches seen, and the kernels of graphs. Tracing costs the program about the same for each. */
extern _Atomic uint64_t traced_work;

/* graphs.c: the time of graphs whose kernels CUPTI does not report. */
void graph_gets_condition(const struct made_from_graph *call);
void graph_is_instantiated(const struct made_from_graph *call);
void graph_is_destroyed(void *graph);
bool graph_is_launched(void *executable, uint32_t correlation); /* false if no record need come of it */
/* When the lost span began that lasts until this record, or until the window's close; or 0 if there is none. */
int64_t unreported_before(uint32_t correlation, int64_t end_ns);
int64_t unreported_at_close(void);
bool has_doubtful_graphs(void);

/* records.c: from CUPTI's buffers to the rank's ring. */
bool records_start(void);
extern struct lane *trace_lane; /* from then on */
void give_buffer(uint8_t **buffer, size_t *size, size_t *most_records);
void take_buffer(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used);
void put_mark(enum gpu_kind kind, int64_t begin_ns, int64_t end_ns);
struct traced_call {
    const char *symbol; /* of a kernel, it lasts only as long as its record */
    uint32_t device, path, blocks, call_ns;
};
void put_row(struct gpu_row row, struct traced_call call);
uint32_t blocks_of(const unsigned grid[3]);
bool waits_for_peers(const char *symbol);
bool is_copy_with_host(const char *symbol);
extern _Atomic int buffers_out;
extern _Atomic bool has_kernel_records;

/* schedule.c: when to trace. */
struct schedule {
    int64_t credit_ns, opened_ns, checked_ns;
    uint64_t work_at_opening, work_at_check;
    int windows;
};
void schedule_open(struct schedule *schedule);
bool schedule_has_rows(void);
bool schedule_is_free(void); /* of any limit, for now */
bool schedule_is_spent(struct schedule *schedule);
int64_t schedule_wait_ns(const struct schedule *schedule);

/* session.c */
void first_launch(void);
void call_returns(void);
bool flush_records(void); /* false once tracing has ended */
bool start_thread(void *(*function)(void *), void *data);

/* What tracing tells replay/pause.c and occasions.c. Without --replay, none of these does anything. */
void replay_start(void);
void replay_tick(void);
bool replay_needs_trace(void);
void replay_call_begins(void); /* waits while a replay is under way */
void replay_call_ends(void);
void replay_call_succeeded(enum call call, const struct api_call *api);
void replay_graph_is_next(const struct api_call *api);
void replay_work_is_queued(enum call call, const struct api_call *api);
void replay_sees_peers(void);

/* And replay/records.c. True means that the record is a replay's own. */
bool replay_takes_record(uint32_t device, const struct gpu_row *row, const char *symbol);
void replay_sees_call(uint32_t correlation, struct traced_call call);
uint32_t without_repeats(uint32_t launch); /* the driver's count of launches */

#endif
