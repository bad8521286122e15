/* The little of CUPTI's interface that we use, so that building needs no CUDA.
 *
 * Records grow from version to version, but these fields have kept their places from 11.8 to 13.x.
 * tests/programs/cupti_layout.c holds them to NVIDIA's headers.
 */
#ifndef HPCENERGY_CUPTI_H
#define HPCENERGY_CUPTI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    OLDEST_CUPTI = 18, /* 11.8. From 13 on, a version is written like 130001. */
    DEADLOCKING_CUPTI = 130000, /* 13.0 before its Update 1: disabling the records of kernels can deadlock */
    FIRST_UNKNOWN_CUPTI = 140000,
    ERROR_OTHER_SUBSCRIBER = 39,
    DOMAIN_DRIVER = 1,
    SITE_ENTER = 0,
    FLUSH_FORCED = 1,
};

enum activity { ACTIVITY_COPY = 1, ACTIVITY_FILL = 2, ACTIVITY_KERNEL = 10, ACTIVITY_PEER_COPY = 22 };
enum direction { HOST_TO_DEVICE = 1, DEVICE_TO_HOST, HOST_TO_ARRAY, ARRAY_TO_HOST, HOST_TO_HOST = 9 };

/* All four kinds of record begin like this. */
struct record {
    uint32_t kind;
    uint8_t direction; /* of a copy */
    uint8_t unused[11];
    uint64_t start, end;
};

struct kernel_record {
    struct record head;
    uint64_t completed;
    uint32_t device, context, stream;
    unsigned grid[3];
    uint32_t unused[7];
    uint32_t correlation;
    int64_t grid_id;
    const char *name;
    uint8_t unused_too[44];
    uint32_t graph;
};

/* Also that of a fill. A copy between two devices has its correlation further on. */
struct copy_record {
    struct record head;
    uint32_t device, context, stream, correlation;
    uint32_t unused[3];
    uint32_t peer_correlation;
};

struct api_call {
    int site;
    const char *function;
    const void *parameters;
    const int *result;
    const char *symbol;
    void *context;
    uint32_t context_id;
    uint64_t *shared;
    uint32_t correlation;
};

/* How the parameters of cuGraphConditionalHandleCreate and of each form of cuGraphInstantiate begin. */
struct made_from_graph {
    void *const *made;
    void *graph;
};

typedef void api_callback(void *data, int domain, uint32_t id, const struct api_call *call);
typedef void buffer_request(uint8_t **buffer, size_t *size, size_t *most_records);
typedef void buffer_return(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used);

#define CUPTI_FUNCTIONS(X)                                                                             \
    X(GetVersion, (uint32_t *))                                                                        \
    X(GetTimestamp, (uint64_t *))                                                                      \
    X(GetCallbackName, (int, uint32_t, const char **))                                                 \
    X(Subscribe, (void **, api_callback *, void *))                                                    \
    X(Unsubscribe, (void *))                                                                           \
    X(EnableCallback, (uint32_t, void *, int, uint32_t))                                               \
    X(ActivityRegisterCallbacks, (buffer_request *, buffer_return *))                                  \
    X(ActivityEnable, (int))                                                                           \
    X(ActivityDisable, (int))                                                                          \
    X(ActivityGetNextRecord, (uint8_t *, size_t, struct record **))                                    \
    X(ActivityGetNumDroppedRecords, (void *, uint32_t, size_t *))                                      \
    X(ActivityFlushAll, (uint32_t))                                                                    \
    X(Finalize, (void))

struct cupti {
#define DECLARE(name, parameters) int(*name) parameters;
    CUPTI_FUNCTIONS(DECLARE)
#undef DECLARE
};

#endif
