/* Copies that go between a kernel's repeats, so that each finds its data as a call in the program does.
 *
 * A kernel that works in place can turn its data into zeros or infinities. Those flip few bits, and draw much less
 * power in the same time. So we sample the arrays that its arguments point to, and copy back those that fade.
 * And a kernel that finds its data still in the cache gets a copy as large as the cache.
 */
#include <stdlib.h>

#include "replay.h"

enum { SAMPLES = 64, SAMPLE_WORDS = 8, LEAST_FLIPS = 40 };
/* More than any GPU can change in place. */
#define BYTES_PER_NS 4000

struct arrays {
    size_t count, reach;
    struct array {
        uint64_t address;
        size_t stride, faded_bytes;
        int flips[SAMPLES];
    } at[MOST_ARRAYS];
    /* The copies, and our memory that each reads. */
    size_t copy_count;
    struct operation copies[MOST_ARRAYS + 1];
};

/* How many bits differ from one word to the next, or -1. */
static int flips_at(uint64_t address)
{
    uint64_t words[SAMPLE_WORDS];
    int flips = 0;
    if (driver.cuMemcpy((uint64_t)words, address, sizeof words) != 0)
        return -1;
    for (int i = 1; i < SAMPLE_WORDS; i++)
        flips += __builtin_popcountll(words[i] ^ words[i - 1]);
    return flips;
}

/* A framework cuts its arrays from one allocation, so an array is taken to end where the next begins. */
static size_t length_of(uint64_t address, const struct operation *kernel, size_t reach)
{
    uint64_t base = 0;
    size_t bytes = 0;
    if (!may_be_on_this_gpu(address) || driver.cuMemGetAddressRange_v2(&base, &bytes, address) != 0)
        return 0;
    uint64_t end = base + bytes < address + reach ? base + bytes : address + reach;
    for (size_t i = 0; i < kernel->data_bytes / 8; i++)
        end = kernel->data[i] > address && kernel->data[i] < end ? kernel->data[i] : end;
    return end - address;
}

struct arrays *watch_arrays(const struct operation *operation, uint32_t call_ns)
{
    struct arrays *arrays = calloc(1, sizeof *arrays);
    struct operation *kernel = arrays && operation->type == KERNEL_NODE && can_keep() ? keep(operation, 0) : NULL;
    for (size_t i = 0; kernel && i < kernel->data_bytes / 8 && arrays->count < MOST_ARRAYS; i++) {
        arrays->reach = (size_t)call_ns * BYTES_PER_NS;
        struct array array = {.address = kernel->data[i], .stride = length_of(kernel->data[i], kernel, arrays->reach) / SAMPLES / 8 * 8};
        bool is_new = array.stride >= 8 * SAMPLE_WORDS;
        for (size_t other = 0; other < arrays->count; other++)
            is_new &= arrays->at[other].address != array.address;
        for (int sample = 0; is_new && sample < SAMPLES; sample++)
            array.flips[sample] = flips_at(array.address + (size_t)sample * array.stride);
        if (is_new)
            arrays->at[arrays->count++] = array;
    }
    let_go(kernel);
    return arrays;
}

/* A few sums that overflow are too little to matter. */
bool have_faded(struct arrays *arrays)
{
    size_t bytes = 0;
    for (struct array *array = arrays->at; array < arrays->at + arrays->count; array++) {
        for (size_t sample = 0; sample < SAMPLES; sample++) {
            if (array->flips[sample] < LEAST_FLIPS || 3 * flips_at(array->address + sample * array->stride) >= array->flips[sample])
                continue;
            bytes += array->stride;
            array->faded_bytes = (sample + 1) * array->stride;
        }
    }
    return bytes > arrays->reach / 50;
}

static struct operation *add_copy(struct arrays *arrays, size_t own_bytes, size_t bytes)
{
    uint64_t own;
    if (driver.cuMemAlloc_v2(&own, own_bytes) != 0)
        return NULL;
    struct operation *copy = &arrays->copies[arrays->copy_count++];
    *copy = (struct operation){.type = COPY_NODE, .copy = flat_copy(own + bytes, own, bytes)};
    return copy;
}

bool add_renewals(struct arrays *arrays)
{
    for (struct array *array = arrays->at; array < arrays->at + arrays->count; array++) {
        if (!array->faded_bytes)
            continue;
        struct operation *copy = add_copy(arrays, array->faded_bytes, array->faded_bytes);
        if (!copy || driver.cuMemcpy(copy->copy.from.device, array->address, array->faded_bytes) != 0)
            return false;
        copy->copy.to.device = array->address;
    }
    return wait_for_context();
}

bool add_eviction(struct arrays *arrays)
{
    int device, bytes;
    return driver.cuCtxGetDevice(&device) == 0 && driver.cuDeviceGetAttribute(&bytes, CACHE_BYTES, device) == 0 &&
           add_copy(arrays, 2 * (size_t)bytes, (size_t)bytes);
}

size_t list_copies(struct arrays *arrays, void *stream, struct operation **copies)
{
    for (size_t i = 0; i < arrays->copy_count; i++)
        (copies[i] = &arrays->copies[i])->stream = stream;
    return arrays->copy_count;
}

void free_arrays(struct arrays *arrays)
{
    for (size_t i = 0; arrays && i < arrays->copy_count; i++)
        driver.cuMemFree_v2(arrays->copies[i].copy.from.device);
    free(arrays);
}
