/* The time of graphs whose kernels CUPTI does not report, so that it is lost and does not pass for idle time.
 *
 * CUPTI may leave out the turns of a conditional node, such as a while loop, and leaves out all of a graph that was made
 * while it was detached. Such a launch is taken to last from the end of the work before it to the start of the work after it.
 */
#include <pthread.h>

#include "gpu.h"

enum { MOST_CONDITIONAL = 256, MOST_DOUBTFUL = 1024 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* The graphs that have a conditional node, and their executables. Once it has overflowed, every graph may have one. */
static void *conditional[MOST_CONDITIONAL];
static size_t conditional_count;
static bool has_overflowed;

/* A queue of the launches that may not be reported in full. */
static struct doubtful {
    int64_t begin_ns;
    uint32_t correlation;
    bool is_surely_lost;
} doubtful[MOST_DOUBTFUL];
static _Atomic uint32_t head, tail;

static size_t place_of(void *handle)
{
    size_t place = 0;
    while (place < conditional_count && conditional[place] != handle)
        place++;
    return place;
}

static bool is_conditional(void *handle) { return has_overflowed || place_of(handle) < conditional_count; }

/* The driver gives a destroyed graph's address to a later one. */
static void set_conditional(void *handle, bool is_so)
{
    size_t place = place_of(handle);
    if (!is_so && place < conditional_count)
        conditional[place] = conditional[--conditional_count];
    else if (is_so && place == MOST_CONDITIONAL)
        has_overflowed = true;
    else if (is_so && place == conditional_count)
        conditional[conditional_count++] = handle;
}

void graph_gets_condition(const struct made_from_graph *call)
{
    pthread_mutex_lock(&lock);
    set_conditional(call->graph, true);
    pthread_mutex_unlock(&lock);
    hpcenergy_hook_note("gpu_lost", "conditional_graph");
}

void graph_is_instantiated(const struct made_from_graph *call)
{
    pthread_mutex_lock(&lock);
    set_conditional(*call->made, is_conditional(call->graph));
    pthread_mutex_unlock(&lock);
}

void graph_is_destroyed(void *graph)
{
    pthread_mutex_lock(&lock);
    set_conditional(graph, false);
    pthread_mutex_unlock(&lock);
}

bool graph_is_launched(void *executable, uint32_t correlation)
{
    pthread_mutex_lock(&lock);
    bool has_condition = is_conditional(executable);
    if (has_condition || has_detached) {
        struct doubtful *newest = &doubtful[(head - 1) % MOST_DOUBTFUL];
        if (head - tail < MOST_DOUBTFUL)
            doubtful[head++ % MOST_DOUBTFUL] = (struct doubtful){now_ns(), correlation, has_condition};
        else if (has_condition)
            *newest = (struct doubtful){newest->begin_ns, correlation, true};
    }
    pthread_mutex_unlock(&lock);
    return !has_condition;
}

bool has_doubtful_graphs(void) { return head != tail; }

/* With no record, all launches so far have ended. */
static int64_t take_unreported(const uint32_t *correlation, int64_t end_ns)
{
    if (head == tail)
        return 0;
    int64_t begin_ns = 0;
    pthread_mutex_lock(&lock);
    for (; head != tail; tail++) {
        struct doubtful *oldest = &doubtful[tail % MOST_DOUBTFUL];
        int32_t later_by = correlation ? (int32_t)(*correlation - oldest->correlation) : 1;
        if (later_by < 0 && end_ns > oldest->begin_ns)
            oldest->begin_ns = end_ns;
        if (later_by <= 0)
            break;
        if (!begin_ns && (oldest->is_surely_lost || is_awaited(oldest->correlation)))
            begin_ns = oldest->begin_ns;
    }
    pthread_mutex_unlock(&lock);
    return begin_ns;
}

int64_t unreported_before(uint32_t correlation, int64_t end_ns) { return take_unreported(&correlation, end_ns); }
int64_t unreported_at_close(void) { return take_unreported(NULL, 0); }
