/* The program's next step, so that one save of a full GPU serves many kernels.
 *
 * A copy of the memory must never be put back once the program has run on, so we cannot watch a step and then
 * go back to its start. But if the program has just run the same operations on the same addresses twice, we
 * can run them a third time. Whatever we could not run again, such as a free, clears the tape.
 */
#include <pthread.h>
#include <stdlib.h>

#include "replay.h"

enum { MOST_OPERATIONS = 1 << 15 };
#define MOST_BYTES ((size_t)256 << 20)

_Atomic bool is_taping;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct operation *tape[MOST_OPERATIONS];
static size_t oldest, next, data_bytes;
static void *_Atomic taped_context;
static int64_t since_ns;

static struct operation *from_the_end(size_t place) { return tape[(next - 1 - place) % MOST_OPERATIONS]; }

static void drop_oldest(void)
{
    data_bytes -= tape[oldest % MOST_OPERATIONS]->data_bytes;
    let_go(tape[oldest++ % MOST_OPERATIONS]);
}

void clear_tape(void)
{
    pthread_mutex_lock(&lock);
    while (oldest < next)
        drop_oldest();
    pthread_mutex_unlock(&lock);
}

int64_t keep_taping(void *context)
{
    if (!is_taping) {
        clear_tape();
        taped_context = context;
        since_ns = now_ns();
        is_taping = true;
    }
    return context == taped_context ? now_ns() - since_ns : 0;
}

void stop_taping(void)
{
    is_taping = false;
    clear_tape();
}

/* Other arguments, such as the time, may change from step to step. */
static uint64_t key_of(const struct operation *operation)
{
    if (operation->type >= FILL_NODE)
        return hash((uint64_t[]){operation->fill.address, operation->fill.width}, 16);
    if (operation->type == COPY_NODE)
        return hash((uint64_t[]){operation->data_bytes ? 0 : address_of(&operation->copy.from), address_of(&operation->copy.to), operation->copy.width}, 24);
    uint64_t key = operation->name + operation->blocks;
    for (const uint64_t *word = operation->data; word < operation->data + operation->data_bytes / 8; word++)
        if (may_be_on_this_gpu(*word))
            key = hash((uint64_t[]){key, *word}, 16);
    return key;
}

/* Takes over the caller's use of it. */
static void append(struct operation *operation)
{
    if (!operation->key)
        operation->key = key_of(operation);
    pthread_mutex_lock(&lock);
    while (oldest < next && (next - oldest == MOST_OPERATIONS || data_bytes + operation->data_bytes > MOST_BYTES))
        drop_oldest();
    tape[next++ % MOST_OPERATIONS] = operation;
    data_bytes += operation->data_bytes;
    pthread_mutex_unlock(&lock);
}

static bool append_graph(const struct api_call *api)
{
    struct sequence sequence;
    bool is_whole = operations_of_graph(api, &sequence);
    for (size_t i = 0; i < sequence.count; i++)
        append(sequence.at[i]);
    free(sequence.at);
    return is_whole;
}

static bool append_call(const struct api_call *api)
{
    struct operation operation, *kept;
    if (!read_call(api, &operation))
        return false;
    if (!writes_to_this_gpu(&operation))
        return true;
    /* The host may free what it has sent, so that is kept too. */
    enum place source = operation.type == COPY_NODE ? place_of_side(&operation.copy.from) : ON_THIS_GPU;
    size_t source_bytes = source == ON_THE_HOST ? operation.copy.width : 0;
    if (source == ELSEWHERE || (source_bytes && !is_flat(&operation.copy)) || source_bytes > MOST_BYTES / 2)
        return false;
    if ((kept = keep(&operation, source_bytes)))
        append(kept);
    return kept;
}

void tape_call(enum call call, const struct api_call *api)
{
    if (api->context == taped_context && (is_capturing() || !can_keep() || !(call == GRAPH ? append_graph(api) : append_call(api))))
        clear_tape();
}

/* Of the periods with which the tape ends, the shortest of those that go back furthest. This is the Z algorithm. */
static size_t period(size_t count)
{
    static uint16_t alike[MOST_OPERATIONS / 2 + 1];
    size_t best = 0, left = 0, right = 0;
    for (size_t shift = 1; shift <= count / 2; shift++) {
        size_t length = shift >= right ? 0 : alike[shift - left] < right - shift ? alike[shift - left] : right - shift;
        while (shift + length < count && from_the_end(length)->key == from_the_end(shift + length)->key)
            length++;
        alike[shift] = (uint16_t)length;
        if (shift + length > right)
            left = shift, right = shift + length;
        if (length >= shift && shift + length > best + alike[best])
            best = shift;
    }
    return best;
}

struct sequence next_step(void)
{
    pthread_mutex_lock(&lock);
    size_t count = period(next - oldest);
    struct sequence step = {calloc(count + 1, sizeof *step.at), 0};
    for (; step.at && step.count < count; step.count++)
        (step.at[step.count] = from_the_end(count - 1 - step.count))->users++;
    pthread_mutex_unlock(&lock);
    return step;
}
