/* The driver calls that start work on a GPU: which region made each, and whether its record came. */
#include <errno.h>
#include <string.h>

#include "gpu.h"

enum { MOST_IDS = 2048, REMEMBERED = 1 << 18, STARTS_CALL = 1 << 16, AWAITED = 1 << 17, IN_A_WINDOW = 1 << 18, LAP_SHIFT = 19 };

_Atomic bool must_stay_attached, has_detached, has_concurrent_calls, has_seen_launch;
_Atomic int threads_inside;
_Atomic uint64_t traced_work;

static uint8_t calls[MOST_IDS];
/* By correlation id, which counts the driver's calls: the path, the three flags above, and the id's high bits. */
static _Atomic uint32_t launches[REMEMBERED];
static _Atomic bool awaiting;
static _Atomic int64_t awaited, arrived;
static _Atomic int captures;
/* A window may open in the middle of a call, of which we then see only the exit. */
static __thread int calls_entered;

/* By name, since each CUDA adds variants of these. */
static enum call call_named(const char *name)
{
    static const struct {
        const char *prefix;
        enum call call;
    } known[] = {
        {"cuLaunchHostFunc", OTHER},          {"cuLaunch", KERNEL},
        {"cuGraphLaunch", GRAPH},             {"cuMemcpy", TRANSFER},
        {"cuMemset", TRANSFER},               {"cuStreamBeginCapture", CAPTURE_BEGIN},
        {"cuStreamEndCapture", CAPTURE_END},  {"cuGraphInstantiate", GRAPH_MADE},
        {"cuMemAlloc", MEMORY},               {"cuMemFree", FREE},
        {"cuMemHostAlloc", MEMORY},           {"cuMemHostRegister", MEMORY},
        {"cuMemHostUnregister", FREE},        {"cuMemMap", MEMORY},
        {"cuMemUnmap", FREE},                 {"cuGraphDestroyNode", OTHER},
        {"cuGraphDestroy", GRAPH_DESTROYED},  {"cuGraphConditionalHandleCreate", CONDITION_MADE},
        {"cuGraphExecGet", OTHER},            {"cuGraphExec", GRAPH_CHANGED},
        {"cuGraphNodeSetEnabled", GRAPH_CHANGED},
        {"cuMemCreate", MEMORY},              {"cuDevicePrimaryCtxReset", OTHER_CHANGE},
        {"cuModuleUnload", OTHER_CHANGE},     {"cuLibraryUnload", OTHER_CHANGE},
        {"cuCtxDestroy", OTHER_CHANGE},       {"cuStreamWriteValue", OTHER_CHANGE},
        {"cuStreamBatchMemOp", OTHER_CHANGE},
    };
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (strncmp(name, known[i].prefix, strlen(known[i].prefix)) == 0)
            return known[i].call >= MEMORY && !rank->replay.is_on ? OTHER : known[i].call;
    return OTHER;
}

void watch_calls(void *subscriber, bool watch)
{
    static bool named;
    for (uint32_t id = 1; id < MOST_IDS; id++) {
        const char *name = NULL;
        if (!named && cupti.GetCallbackName(DOMAIN_DRIVER, id, &name) == 0 && name)
            calls[id] = (uint8_t)call_named(name);
        /* A capture may begin in one window and end in a later one. */
        if (calls[id] != OTHER && (watch || calls[id] < CAPTURE_BEGIN))
            cupti.EnableCallback(watch, subscriber, DOMAIN_DRIVER, id);
    }
    named = true;
}

static uint32_t lap_of(uint32_t correlation) { return correlation / REMEMBERED << LAP_SHIFT; }

static void remember(enum call call, const struct api_call *api)
{
    uint32_t correlation = api->correlation;
    bool is_in_window = RELAXED(awaiting), gives_record = call != TRANSFER && is_in_window && RELAXED(captures) <= 0;
    if (call == GRAPH && gives_record)
        gives_record = graph_is_launched(*(void *const *)api->parameters, correlation);
    uint32_t entry = launching_path() | (gives_record ? AWAITED : 0) | (is_in_window ? IN_A_WINDOW : 0) | lap_of(correlation);
    if (this_thread.is_new_call) {
        this_thread.is_new_call = false;
        entry |= STARTS_CALL;
    }
    PUBLISH(launches[correlation % REMEMBERED], entry);
    awaited += gives_record;
    traced_work++;
    if (trace_lane)
        PUBLISH(trace_lane->holds_records, 1);
}

static void follow_graphs(enum call call, const struct api_call *api)
{
    bool has_worked = *api->result == 0;
    if (call == CAPTURE_BEGIN && has_worked)
        captures++;
    else if (call == CAPTURE_END && captures > 0)
        captures--;
    else if (call == GRAPH_MADE && has_worked)
        graph_is_instantiated(api->parameters);
    else if (call == CONDITION_MADE && has_worked)
        graph_gets_condition(api->parameters);
    else if (call == GRAPH_DESTROYED && has_worked)
        graph_is_destroyed(*(void *const *)api->parameters);
}

static void follow(enum call call, const struct api_call *api)
{
    /* Detaching waits for the GPU, which would break a capture, and has crashed programs with graphs. */
    if (call == GRAPH || (call >= CAPTURE_BEGIN && call != GRAPH_DESTROYED))
        must_stay_attached = true;
    if (call >= CAPTURE_BEGIN) {
        if (api->site != SITE_ENTER)
            follow_graphs(call, api);
    } else if (api->site == SITE_ENTER) {
        /* Nor is it safe while another thread submits work. */
        calls_entered++;
        if (threads_inside++ > 0)
            must_stay_attached = has_concurrent_calls = true;
        if (call != TRANSFER && !RELAXED(has_seen_launch))
            has_seen_launch = true;
        first_launch();
        remember(call, api);
    } else if (calls_entered) {
        calls_entered--;
        threads_inside--;
        if (*api->result != 0)
            take_launch(api->correlation);
        call_returns();
    }
}

void on_api_call(void *data, int domain, uint32_t id, const struct api_call *api)
{
    (void)data;
    enum call call = domain == DOMAIN_DRIVER && id < MOST_IDS && !this_thread.is_probing ? calls[id] : OTHER;
    bool may_replay = call != OTHER && rank->replay.is_on;
    int program_errno = errno;
    if (may_replay && api->site == SITE_ENTER) {
        if (call == GRAPH)
            replay_graph_is_next(api);
        replay_call_begins();
    }
    if (call != OTHER && call < MEMORY)
        follow(call, api);
    if (may_replay && api->site != SITE_ENTER) {
        /* A pause waits for every open call, so a call is noted before it ends, and may lead to a pause only after. */
        if (*api->result == 0)
            replay_call_succeeded(call, api);
        replay_call_ends();
        if (call <= TRANSFER && *api->result == 0)
            replay_work_is_queued(call, api);
    }
    errno = program_errno;
}

bool is_capturing(void) { return captures > 0; }

struct launch take_launch(uint32_t correlation)
{
    uint32_t entry = atomic_fetch_and(&launches[correlation % REMEMBERED], ~(uint32_t)(AWAITED | STARTS_CALL));
    arrived += (entry & AWAITED) != 0;
    return (struct launch){(uint16_t)entry, entry & STARTS_CALL,
                           (entry & -(uint32_t)IN_A_WINDOW) == (lap_of(correlation) | IN_A_WINDOW)};
}

bool is_awaited(uint32_t correlation) { return launches[correlation % REMEMBERED] & AWAITED; }
bool awaits_records(void) { return arrived < awaited; }

void await_launches(bool await)
{
    if (await)
        awaited = arrived = 0;
    awaiting = await;
}

/* Then the GPU was not idle where it seems so: another tool took the records, or CUPTI cannot see into a
 * graph that was made without it. One launch may have been under way as the window closed. */
bool launches_went_missing(void) { return awaited - arrived > 1 + awaited / 100; }
