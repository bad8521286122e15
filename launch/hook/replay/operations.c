/* A kernel, a copy or a memset in one form, whichever call or node it came from, and launching it again. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "replay.h"

enum { SMALL_FILL = 4096 };

struct replay_driver driver;
static bool has_repeating = true, has_keeping = true;

static void look_up(void)
{
#define LOOK_UP(name, parameters) *is_whole &= (*(void **)&driver.name = cuda_function(#name)) != NULL;
    bool *is_whole = &has_repeating;
    REPLAY_FUNCTIONS(LOOK_UP)
    is_whole = &has_keeping;
    KEEPING_FUNCTIONS(LOOK_UP)
}

bool can_repeat(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_up);
    return has_repeating;
}

bool can_keep(void) { return can_repeat() && has_keeping; }

/* A call has twins, which do not wait, are of a later version, or are for a stream of the thread's own. */
static bool is_call_of(const struct api_call *api, const char *name)
{
    size_t length = strlen(name);
    if (strncmp(api->function, name, length) != 0)
        return false;
    const char *rest = api->function + length + (strncmp(api->function + length, "Async", 5) == 0 ? 5 : 0);
    return !*rest || *rest == '_';
}

static bool read_launch(const struct api_call *api, struct operation *operation)
{
    struct kernel_launch *kernel = &operation->kernel;
    if (is_call_of(api, "cuLaunchKernelEx")) {
        const struct configured_launch *launch = api->parameters;
        const struct launch_configuration *configuration = launch->configuration;
        kernel->shape = configuration->shape, operation->stream = configuration->stream;
        kernel->function = launch->function, kernel->arguments = launch->arguments, kernel->extra = launch->extra;
        for (unsigned i = 0; i < configuration->attribute_count; i++) {
            int id = configuration->attributes[i].id;
            if (kernel->attribute_count == MOST_ATTRIBUTES)
                return false;
            if (id != PROGRAMMATIC_EVENT && id != COMPLETION_EVENT)
                kernel->attributes[kernel->attribute_count++] = configuration->attributes[i];
        }
    } else if (is_call_of(api, "cuLaunchKernel") || is_call_of(api, "cuLaunchCooperativeKernel")) {
        const struct plain_launch *launch = api->parameters;
        kernel->shape = launch->shape, operation->stream = launch->stream;
        kernel->function = launch->function, kernel->arguments = launch->arguments;
        if (is_call_of(api, "cuLaunchKernel"))
            kernel->extra = launch->extra;
        else
            kernel->attributes[kernel->attribute_count++] = (struct launch_attribute){COOPERATIVE, {1}};
    }
    if (!kernel->function || !api->symbol)
        return false;
    operation->type = KERNEL_NODE, operation->blocks = blocks_of(kernel->shape.grid), operation->path = launching_path();
    operation->symbol = api->symbol, operation->name = hash(api->symbol, strlen(api->symbol));
    return true;
}

static struct side as_3d(struct side_2d side) { return (struct side){side.x, side.y, 0, 0, side.memory, side.host, side.device, side.array, .pitch = side.pitch}; }

struct copy_3d flat_copy(uint64_t to, uint64_t from, size_t bytes)
{
    return (struct copy_3d){{.memory = UNIFIED_MEMORY, .device = from}, {.memory = UNIFIED_MEMORY, .device = to}, bytes, 1, 1};
}

static bool read_copy(const struct api_call *api, struct copy_3d *copy)
{
    if (is_call_of(api, "cuMemcpy") || is_call_of(api, "cuMemcpyHtoD") || is_call_of(api, "cuMemcpyDtoH") || is_call_of(api, "cuMemcpyDtoD")) {
        const struct plain_copy *flat = api->parameters;
        *copy = flat_copy(flat->to, flat->from, flat->bytes);
    } else if (is_call_of(api, "cuMemcpy2D") || is_call_of(api, "cuMemcpy2DUnaligned")) {
        const struct copy_2d *plane = *(const struct copy_2d *const *)api->parameters;
        *copy = (struct copy_3d){as_3d(plane->from), as_3d(plane->to), plane->width, plane->height, 1};
    } else if (is_call_of(api, "cuMemcpy3D")) {
        *copy = **(const struct copy_3d *const *)api->parameters;
    }
    return copy->width;
}

bool read_call(const struct api_call *api, struct operation *operation)
{
    *operation = (struct operation){.type = COPY_NODE, .context = api->context};
    uint32_t bytes = is_call_of(api, "cuMemsetD8") ? 1 : is_call_of(api, "cuMemsetD16") ? 2 : is_call_of(api, "cuMemsetD32") ? 4 : 0;
    if (!bytes)
        return read_launch(api, operation) || read_copy(api, &operation->copy);
    const struct plain_fill *fill = api->parameters;
    operation->type = FILL_NODE;
    operation->fill = (struct fill_node){fill->address, 0, fill->value & UINT32_MAX >> (32 - 8 * bytes), bytes, fill->count, 1};
    return true;
}

typedef int parameter_query(void *function, size_t index, size_t *offset, size_t *bytes);

/* A launch may name its kernel by either kind of handle. */
static parameter_query *query_for(void *function)
{
    size_t offset, bytes;
    return driver.cuFuncGetParamInfo(function, 0, &offset, &bytes) == 0 ? driver.cuFuncGetParamInfo : driver.cuKernelGetParamInfo;
}

static void *extra_value(void **extra, uintptr_t key)
{
    for (; extra && *extra != (void *)EXTRA_END; extra += 2)
        if (*extra == (void *)key)
            return extra[1];
    return NULL;
}

static size_t in_words(size_t bytes) { return (bytes + 7) / 8; }

/* In one block with its data, the pointers into them, and its name. */
static struct operation *copy_of(const struct operation *operation, size_t data_bytes, size_t pointers)
{
    size_t words = in_words(data_bytes) + pointers;
    struct operation *kept = calloc(1, sizeof *kept + 8 * words + (operation->symbol ? strlen(operation->symbol) + 1 : 0));
    if (!kept)
        return NULL;
    *kept = *operation;
    kept->users = 1;
    kept->stream = NULL, kept->key = 0, kept->data_bytes = data_bytes, kept->data = (uint64_t *)(kept + 1);
    if (operation->symbol)
        kept->symbol = strcpy((char *)(kept->data + words), operation->symbol);
    return kept;
}

static struct operation *keep_kernel(const struct operation *operation)
{
    const struct kernel_launch *kernel = &operation->kernel;
    const void *buffer = extra_value(kernel->extra, EXTRA_BUFFER);
    const size_t *buffer_bytes = extra_value(kernel->extra, EXTRA_SIZE);
    bool has_buffer = !kernel->arguments && buffer && buffer_bytes;
    parameter_query *query = query_for(kernel->function);
    size_t count = 0, offset = 0, bytes = 0, all_bytes = has_buffer ? *buffer_bytes : 0;
    for (; kernel->arguments && query(kernel->function, count, &offset, &bytes) == 0; count++)
        all_bytes = offset + bytes > all_bytes ? offset + bytes : all_bytes;

    struct operation *kept = copy_of(operation, all_bytes, has_buffer ? 5 : count);
    if (!kept)
        return NULL;
    void **pointers = (void **)(kept->data + in_words(all_bytes));
    for (size_t i = 0; i < count && query(kernel->function, i, &offset, &bytes) == 0; i++)
        pointers[i] = memcpy((char *)kept->data + offset, kernel->arguments[i], bytes);
    if (has_buffer)
        memcpy(pointers, (void *[]){(void *)EXTRA_BUFFER, memcpy(kept->data, buffer, all_bytes), (void *)EXTRA_SIZE, &kept->data_bytes}, 4 * sizeof *pointers);
    kept->kernel.arguments = count ? pointers : NULL;
    kept->kernel.extra = has_buffer ? pointers : NULL;
    return kept;
}

struct operation *keep(const struct operation *operation, size_t source_bytes)
{
    /* Its first record may still be on its way. */
    if (operation->symbol && waits_for_peers(operation->symbol))
        replay_sees_peers();
    if (operation->type == KERNEL_NODE)
        return keep_kernel(operation);
    struct operation *kept = copy_of(operation, source_bytes, 0);
    if (kept && source_bytes) {
        memcpy(kept->data, (void *)address_of(&operation->copy.from), source_bytes);
        kept->copy.from = (struct side){.memory = HOST_MEMORY, .host = (uint64_t)kept->data};
    }
    return kept;
}

void let_go(struct operation *operation)
{
    if (operation && --operation->users == 0)
        free(operation);
}

void let_go_of_all(struct sequence sequence)
{
    for (size_t i = 0; i < sequence.count; i++)
        let_go(sequence.at[i]);
    free(sequence.at);
}

uint64_t address_of(const struct side *side) { return (side->memory == HOST_MEMORY ? side->host : side->device) + side->x + side->y * side->pitch; }

bool is_flat(const struct copy_3d *copy)
{
    return copy->height <= 1 && copy->depth <= 1 && !copy->from.z && !copy->to.z && copy->from.memory != ARRAY_MEMORY && copy->to.memory != ARRAY_MEMORY;
}

enum place place_of_address(uint64_t address)
{
    int memory = 0, device = -1, own = -2;
    if (driver.cuPointerGetAttributes(2, (int[]){POINTER_MEMORY_TYPE, POINTER_DEVICE}, (void *[]){&memory, &device}, address) != 0)
        return ELSEWHERE;
    return memory != DEVICE_MEMORY ? ON_THE_HOST : driver.cuCtxGetDevice(&own) == 0 && device == own ? ON_THIS_GPU : ELSEWHERE;
}

bool may_be_on_this_gpu(uint64_t word) { return word >> 32 && !(word >> 57) && place_of_address(word) == ON_THIS_GPU; }

enum place place_of_side(const struct side *side) { return side->memory == ARRAY_MEMORY ? ELSEWHERE : place_of_address(address_of(side)); }

bool writes_to_this_gpu(const struct operation *operation)
{
    return operation->type == KERNEL_NODE || (operation->type == COPY_NODE && place_of_side(&operation->copy.to) == ON_THIS_GPU) ||
           (operation->type == FILL_NODE && place_of_address(operation->fill.address) == ON_THIS_GPU);
}

bool is_small_fill(const struct operation *operation)
{
    return operation->type == FILL_NODE && operation->fill.width * operation->fill.height <= SMALL_FILL;
}

/* One of several rows is rare, and goes row by row. */
static int fill_again(const struct fill_node *fill, void *stream)
{
    int (*call)(uint64_t, unsigned, size_t, void *) =
        fill->value_bytes == 1 ? driver.cuMemsetD8Async : fill->value_bytes == 2 ? driver.cuMemsetD16Async : driver.cuMemsetD32Async;
    int error = 0;
    for (size_t row = 0; row < fill->height && !error; row++)
        error = call(fill->address + row * fill->pitch, fill->value, fill->width, stream);
    return error;
}

bool launch_again(const struct operation *operation)
{
    const struct kernel_launch *kernel = &operation->kernel;
    const struct copy_3d *copy = &operation->copy;
    if (operation->type == FILL_NODE)
        return fill_again(&operation->fill, operation->stream) == 0;
    if (operation->type == COPY_NODE)
        return (is_flat(copy) ? driver.cuMemcpyAsync(address_of(&copy->to), address_of(&copy->from), copy->width, operation->stream)
                              : driver.cuMemcpy3DAsync_v2(copy, operation->stream)) == 0;
    struct launch_configuration configuration = {kernel->shape, operation->stream, (void *)kernel->attributes, kernel->attribute_count};
    return driver.cuLaunchKernelEx(&configuration, kernel->function, kernel->arguments, kernel->extra) == 0;
}
