/* The little of the driver's calls and of CUPTI's checkpoints that a replay uses.
 * tests/programs/replay_layout.cpp holds it to NVIDIA's headers. */
#ifndef HPCENERGY_REPLAY_DRIVER_H
#define HPCENERGY_REPLAY_DRIVER_H

#include <stddef.h>
#include <stdint.h>

struct launch_shape {
    unsigned grid[3], block[3], shared_bytes;
};

enum {
    ACCESS_WINDOW = 1, COOPERATIVE = 2, CLUSTER_SHAPE = 4, CLUSTER_POLICY = 5, PROGRAMMATIC_EVENT = 7,
    PREFERRED_CLUSTER_SHAPE = 11, COMPLETION_EVENT = 12, DEVICE_UPDATABLE = 13,
};

struct launch_attribute {
    int id;
    uint64_t value[8];
};

struct launch_configuration {
    struct launch_shape shape;
    void *stream;
    struct launch_attribute *attributes;
    unsigned attribute_count;
};

/* The keys of a launch's `extra`, which gives all arguments in one buffer. */
enum { EXTRA_END, EXTRA_BUFFER, EXTRA_SIZE };

/* The parameters of cuLaunchKernel. Those of cuLaunchCooperativeKernel lack the last. */
struct plain_launch {
    void *function;
    struct launch_shape shape;
    void *stream, **arguments, **extra;
};

/* Those of cuLaunchKernelEx. */
struct configured_launch {
    const struct launch_configuration *configuration;
    void *function, **arguments, **extra;
};

/* Those of cuMemcpy, and of its forms for one direction. */
struct plain_copy {
    uint64_t to, from;
    size_t bytes;
};

/* Those of cuMemsetD8, and of its forms for wider values. */
struct plain_fill {
    uint64_t address;
    uint32_t value;
    size_t count;
};

enum { HOST_MEMORY = 1, DEVICE_MEMORY = 2, ARRAY_MEMORY = 3, UNIFIED_MEMORY = 4 };
enum { POINTER_MEMORY_TYPE = 2, POINTER_DEVICE = 9, CACHE_BYTES = 38 };

struct copy_2d {
    struct side_2d {
        size_t x, y;
        int memory;
        uint64_t host, device, array;
        size_t pitch;
    } from, to;
    size_t width, height;
};

struct copy_3d {
    struct side {
        size_t x, y, z, level;
        int memory;
        uint64_t host, device, array, reserved;
        size_t pitch, height;
    } from, to;
    size_t width, height, depth;
};

enum node_type { KERNEL_NODE, COPY_NODE, FILL_NODE, HOST_NODE, CHILD_NODE, EMPTY_NODE, WAIT_NODE, RECORD_NODE, ALLOCATION_NODE = 10, FREE_NODE };

/* Its first version ends before `kernel`, which counts only if there is no function. */
struct kernel_node {
    void *function;
    struct launch_shape shape;
    void **arguments, **extra, *kernel, *context;
};

struct fill_node {
    uint64_t address;
    size_t pitch;
    uint32_t value, value_bytes;
    size_t width, height;
};

struct allocation_node {
    uint64_t unused[13];
    size_t bytes;
    uint64_t address;
};

/* The parameters of any type of node. */
struct any_node {
    int type, reserved[3];
    union {
        struct kernel_node kernel;
        struct {
            uint64_t flags, context;
            struct copy_3d parameters;
        } copy;
        struct fill_node fill;
        void *child;
    };
};

/* Those of the calls that change one node of an executable graph. */
struct node_change {
    void *executable, *node;
    union {
        const void *parameters;
        void *child;
        unsigned is_enabled;
    };
};

/* Those of cuGraphExecUpdate. Those of cuGraphLaunch and cuGraphExecDestroy begin with the first. */
struct graph_change {
    void *executable, *graph;
};

/* Those of cuMemHostRegister. The calls that allocate, map or free begin likewise, as far as they go. */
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

#define REPLAY_FUNCTIONS(X)                                                                            \
    X(cuCtxGetDevice, (int *))                                                                         \
    X(cuDeviceGetAttribute, (int *, int, int))                                                         \
    X(cuMemAlloc_v2, (uint64_t *, size_t))                                                             \
    X(cuMemFree_v2, (uint64_t))                                                                        \
    X(cuMemGetAddressRange_v2, (uint64_t *, size_t *, uint64_t))                                       \
    X(cuLaunchKernelEx, (const struct launch_configuration *, void *, void **, void **))               \
    X(cuMemcpy, (uint64_t, uint64_t, size_t))                                                          \
    X(cuMemcpyAsync, (uint64_t, uint64_t, size_t, void *))                                             \
    X(cuMemcpy3DAsync_v2, (const struct copy_3d *, void *))                                            \
    X(cuMemsetD8Async, (uint64_t, unsigned, size_t, void *))                                           \
    X(cuMemsetD16Async, (uint64_t, unsigned, size_t, void *))                                          \
    X(cuMemsetD32Async, (uint64_t, unsigned, size_t, void *))                                          \
    X(cuMemGetInfo_v2, (size_t *, size_t *))                                                           \
    X(cuMemHostRegister_v2, (void *, size_t, unsigned))                                                \
    X(cuMemHostUnregister, (void *))                                                                   \
    X(cuPointerGetAttributes, (unsigned, const int *, void **, uint64_t))

/* To keep an operation for later. The last of these came with the driver for CUDA 12.4. */
#define KEEPING_FUNCTIONS(X)                                                                           \
    X(cuGraphGetNodes, (void *, void **, size_t *))                                                    \
    X(cuGraphGetEdges_v2, (void *, void **, void **, uint64_t *, size_t *))                            \
    X(cuGraphNodeGetType, (void *, int *))                                                             \
    X(cuGraphKernelNodeGetParams_v2, (void *, struct kernel_node *))                                   \
    X(cuGraphKernelNodeGetAttribute, (void *, int, uint64_t *))                                        \
    X(cuGraphMemcpyNodeGetParams, (void *, struct copy_3d *))                                          \
    X(cuGraphMemsetNodeGetParams, (void *, struct fill_node *))                                        \
    X(cuGraphMemAllocNodeGetParams, (void *, struct allocation_node *))                                \
    X(cuGraphMemFreeNodeGetParams, (void *, uint64_t *))                                               \
    X(cuGraphChildGraphNodeGetGraph, (void *, void **))                                                \
    X(cuFuncGetName, (const char **, void *))                                                          \
    X(cuKernelGetName, (const char **, void *))                                                        \
    X(cuFuncGetParamInfo, (void *, size_t, size_t *, size_t *))                                        \
    X(cuKernelGetParamInfo, (void *, size_t, size_t *, size_t *))

struct replay_driver {
#define DECLARE(name, parameters) int(*name) parameters;
    REPLAY_FUNCTIONS(DECLARE)
    KEEPING_FUNCTIONS(DECLARE)
#undef DECLARE
};

#endif
