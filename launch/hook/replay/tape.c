/* The program's next step, so that one save of a full GPU serves many kernels.
 *
 * A copy of the memory must never be put back once the program has run on, so we cannot watch a step and then
 * go back to its start. But if the program has just run the same operations on the same addresses twice, we
 * can run them a third time. Whatever we could not run again, such as a free, clears the tape.
 *
 * PyTorch puts its temporaries in other places in each step. Then we wait for the moment at which fewest
 * are in use, as after the optimizer. If none of those has moved, the last step finds all its data where it was.
 */
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>

#include "replay.h"

/* Steps are compared to tell a temporary from others that happen to get its place. */
enum { MOST_OPERATIONS = 1 << 15, LEAST_STEPS = 4, MOST_STEPS = 18 };
#define MOST_BYTES ((size_t)256 << 20)

_Atomic bool is_taping;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct operation *tape[MOST_OPERATIONS];
static size_t oldest, data_bytes;
static _Atomic size_t next;
static _Atomic size_t awaited; /* the `next` of that moment */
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
    awaited = 0;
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

/* The words of an operation that may be addresses. */
static size_t word_count(const struct operation *operation) { return operation->symbol ? operation->data_bytes / 8 : 2; }

static uint64_t word_of(const struct operation *operation, size_t place)
{
    if (operation->type == COPY_NODE)
        return place ? address_of(&operation->copy.to) : operation->data_bytes ? 0 : address_of(&operation->copy.from);
    return operation->symbol ? operation->data[place] : place ? operation->fill.address : 0;
}

static uint64_t shape_of(const struct operation *operation)
{
    uint64_t size = operation->symbol ? operation->blocks : operation->type == COPY_NODE ? operation->copy.width : operation->fill.width;
    return hash((uint64_t[]){operation->name + operation->type, size, operation->data_bytes}, 24);
}

/* Other arguments, such as the time, may change from step to step. */
static uint64_t make_key(const struct operation *operation)
{
    uint64_t key = shape_of(operation);
    for (size_t i = 0; i < word_count(operation); i++)
        if (may_be_on_this_gpu(word_of(operation, i)))
            key = hash((uint64_t[]){key, word_of(operation, i)}, 16);
    return key;
}

static uint64_t key_of(const struct operation *operation) { return operation->key; }

/* Takes over the caller's use of it. */
static void append(struct operation *operation)
{
    if (!operation->key)
        operation->key = make_key(operation);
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
static size_t period(uint64_t (*kind_of)(const struct operation *), size_t *steps)
{
    static uint16_t alike[MOST_OPERATIONS / 2 + 1];
    size_t count = next - oldest, best = 0, left = 0, right = 0;
    for (size_t shift = 1; shift <= count / 2; shift++) {
        size_t length = shift >= right ? 0 : alike[shift - left] < right - shift ? alike[shift - left] : right - shift;
        while (shift + length < count && kind_of(from_the_end(length)) == kind_of(from_the_end(shift + length)))
            length++;
        alike[shift] = (uint16_t)length;
        if (shift + length > right)
            left = shift, right = shift + length;
        if (length >= shift && shift + length > best + alike[best])
            best = shift;
    }
    *steps = best ? 1 + alike[best] / best : 0;
    return best;
}

/* An argument that changes its place from step to step. All that point into one array make the same moves. */
struct use {
    uint64_t moves;
    size_t age;       /* its operation's place from the end */
    bool moves_again; /* from the step before the last, to the last */
};

static int by_moves(const void *first, const void *second)
{
    const struct use *one = first, *other = second;
    return one->moves != other->moves ? (one->moves > other->moves) - (one->moves < other->moves) : (one->age > other->age) - (one->age < other->age);
}

/* Those of the last two steps. */
static size_t find_uses(size_t length, size_t steps, struct use *uses)
{
    size_t count = 0;
    for (size_t age = 0; age < 2 * length; age++) {
        for (size_t word = 0; word < word_count(from_the_end(age)); word++) {
            uint64_t moves[MOST_STEPS], any = 0;
            if (!may_be_on_this_gpu(word_of(from_the_end(age), word)))
                continue;
            for (size_t step = 0; step < steps - 2; step++)
                any |= moves[step] = word_of(from_the_end(age + step * length), word) - word_of(from_the_end(age + (step + 1) * length), word);
            if (any)
                uses[count++] = (struct use){hash(moves, (steps - 2) * sizeof *moves), age,
                                             age >= length && word_of(from_the_end(age - length), word) != word_of(from_the_end(age), word)};
        }
    }
    qsort(uses, count, sizeof *uses, by_moves);
    return count;
}

/* After how many more operations that moment may come: 0 if it has, and more than `length` if there is none. */
static size_t operations_until_clear(size_t length, size_t steps)
{
    size_t words = 0, until = length + 1;
    for (size_t age = 0; age < 2 * length; age++)
        words += word_count(from_the_end(age));
    struct use *uses = malloc((words + 1) * sizeof *uses);
    /* The arrays that are between two of their uses, just after the operation of each age. */
    int *in_use = calloc(2 * length + 1, sizeof *in_use), fewest = INT_MAX;
    size_t count = uses && in_use ? find_uses(length, steps, uses) : 0;
    bool is_clear = true;
    for (size_t i = 1; i < count; i++) {
        if (uses[i].moves != uses[i - 1].moves)
            continue;
        in_use[uses[i - 1].age + 1]++, in_use[uses[i].age + 1]--;
        is_clear &= uses[i - 1].age >= length || !uses[i].moves_again;
    }
    for (size_t age = 1; in_use && age < 2 * length; age++)
        in_use[age] += in_use[age - 1];
    for (size_t ahead = !is_clear; uses && in_use && ahead <= length; ahead++) {
        size_t age = (length - ahead) % length;
        int arrays = in_use[age] + in_use[age + length];
        /* We can pause only after a kernel's own launch. Of equal moments to come we take the last, to look once a step. */
        if ((arrays < fewest || (arrays == fewest && until)) && from_the_end(age)->symbol && from_the_end(age)->context)
            fewest = arrays, until = ahead;
    }
    free(uses), free(in_use);
    return until;
}

bool is_awaited_moment(void) { return awaited && awaited == next; }

struct sequence next_step(void)
{
    pthread_mutex_lock(&lock);
    size_t steps, count = period(key_of, &steps), length = period(shape_of, &steps);
    if (length > count && steps >= LEAST_STEPS) {
        size_t ahead = operations_until_clear(length, steps < MOST_STEPS ? steps : MOST_STEPS);
        awaited = ahead <= length ? next + ahead : 0;
        count = ahead ? count : length;
    }
    struct sequence step = {calloc(count + 1, sizeof *step.at), 0};
    for (; step.at && step.count < count; step.count++)
        (step.at[step.count] = from_the_end(count - 1 - step.count))->users++;
    pthread_mutex_unlock(&lock);
    return step;
}
