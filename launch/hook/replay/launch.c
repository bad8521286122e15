/* Making a program's launch again.
 *
 * Many library kernels take their work from a counter, which a small memset clears just before them. Without
 * it a repeat finds nothing to do, so such memsets are repeated along with the kernel.
 */
#include <string.h>

#include "replay.h"

#define SMALL_FILL 4096

/* Those that this thread has made since its last launch. */
static __thread struct fills recent;

/* Each call has a twin for a stream of the thread's own. */
static bool is_call_of(const struct api_call *api, const char *name)
{
    size_t length = strlen(name);
    return strncmp(api->function, name, length) == 0 && (!api->function[length] || strcmp(api->function + length, "_ptsz") == 0);
}

void note_fill(const struct api_call *api)
{
    int bytes = is_call_of(api, "cuMemsetD8Async") ? 1 : is_call_of(api, "cuMemsetD32Async") ? 4 : 0;
    const struct fill_parameters *fill = api->parameters;
    if (!bytes || fill->count > SMALL_FILL || recent.count == MOST_FILLS)
        return;
    recent.at[recent.count].name = api->function;
    recent.at[recent.count].parameters = *fill;
    recent.at[recent.count++].parameters.word = bytes == 1 ? fill->byte : fill->word;
}

struct fills take_fills(void)
{
    struct fills fills = recent;
    recent.count = 0;
    return fills;
}

uint32_t repeatable_blocks(const struct api_call *api)
{
    const struct launch_shape *shape = NULL;
    if (is_call_of(api, "cuLaunchKernelEx"))
        shape = ((const struct configured_launch *)api->parameters)->configuration;
    else if (is_call_of(api, "cuLaunchKernel") || is_call_of(api, "cuLaunchCooperativeKernel"))
        shape = &((const struct plain_launch *)api->parameters)->shape;
    return shape ? blocks_of(shape->grid) : 0;
}

static int launch_kernel(void *function, const struct api_call *api)
{
    if (is_call_of(api, "cuLaunchKernelEx")) {
        const struct configured_launch *one = api->parameters;
        int (*call)(const void *, void *, void **, void **) = function;
        return call(one->configuration, one->function, one->arguments, one->extra);
    }
    const struct plain_launch *one = api->parameters;
    const unsigned *grid = one->shape.grid, *block = one->shape.block;
    int (*call)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **) = function;
    return call(one->function, grid[0], grid[1], grid[2], block[0], block[1], block[2], one->shape.shared_bytes, one->stream,
                one->arguments, is_call_of(api, "cuLaunchKernel") ? one->extra : NULL);
}

bool launch_again(const struct api_call *api, const struct fills *fills, int64_t calls)
{
    void *kernel = cuda_function(api->function);
    int (*fill[MOST_FILLS])(uint64_t, unsigned, size_t, void *);
    for (int i = 0; i < fills->count; i++)
        fill[i] = cuda_function(fills->at[i].name);
    for (; calls > 0; calls--) {
        for (int i = 0; i < fills->count; i++) {
            const struct fill_parameters *one = &fills->at[i].parameters;
            if (!fill[i] || fill[i](one->address, one->word, one->count, one->stream) != 0)
                return false;
        }
        if (!kernel || launch_kernel(kernel, api) != 0)
            return false;
    }
    return true;
}
