/* The little of the driver's calls and of CUPTI's checkpoints that a replay uses.
 * tests/programs/replay_layout.cpp holds it to NVIDIA's headers. */
#ifndef HPCENERGY_REPLAY_DRIVER_H
#define HPCENERGY_REPLAY_DRIVER_H

#include <stddef.h>
#include <stdint.h>

struct launch_shape {
    unsigned grid[3], block[3], shared_bytes;
};

/* The parameters of cuLaunchKernel. Those of cuLaunchCooperativeKernel lack the last. */
struct plain_launch {
    void *function;
    struct launch_shape shape;
    void *stream, **arguments, **extra;
};

/* Those of cuLaunchKernelEx, whose configuration goes on with a stream and attributes. */
struct configured_launch {
    const struct launch_shape *configuration;
    void *function, **arguments, **extra;
};

/* Those of cuMemsetD8Async and cuMemsetD32Async. */
struct fill_parameters {
    uint64_t address;
    union {
        uint8_t byte;
        uint32_t word;
    };
    size_t count;
    void *stream;
};

/* Those of cuMemHostRegister. cuMemHostUnregister has only the first. */
struct registration {
    void *address;
    size_t bytes;
    unsigned flags;
};

enum { CHECKPOINT_OUT_OF_MEMORY = 8 };

struct checkpoint {
    size_t size;
    void *context;
    size_t spare_device_megabytes, spare_host_megabytes;
    uint8_t may_overwrite, optimizations;
    void *private_data;
};

#endif
