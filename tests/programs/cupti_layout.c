/* Compiles only if what the hook declares of CUPTI agrees with NVIDIA's headers.
 *
 * KERNEL, COPY, FILL and PEER_COPY name the headers' newest form of each record, which is the one that
 * their library gives.
 */
#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <cupti_version.h>

#include "../../launch/hook/gpu/cupti.h"

#define SAME_VALUE(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), #ours " is " #theirs);
#define SAME_FIELD(our_type, ours, their_type, theirs)                                                 \
    SAME_VALUE(offsetof(struct our_type, ours), offsetof(their_type, theirs))                          \
    SAME_VALUE(sizeof((struct our_type *)0)->ours, sizeof((their_type *)0)->theirs)
#define SAME_START(type, their_type)                                                                   \
    SAME_FIELD(type, head.kind, their_type, kind)                                                      \
    SAME_FIELD(type, head.start, their_type, start)                                                    \
    SAME_FIELD(type, head.end, their_type, end)                                                        \
    SAME_FIELD(type, device, their_type, deviceId)                                                     \
    SAME_FIELD(type, stream, their_type, streamId)

SAME_START(kernel_record, KERNEL)
SAME_FIELD(kernel_record, correlation, KERNEL, correlationId)
SAME_FIELD(kernel_record, grid[0], KERNEL, gridX)
SAME_FIELD(kernel_record, grid[2], KERNEL, gridZ)
SAME_FIELD(kernel_record, grid_id, KERNEL, gridId)
SAME_FIELD(kernel_record, name, KERNEL, name)
SAME_FIELD(kernel_record, graph, KERNEL, graphId)

SAME_START(copy_record, COPY)
SAME_FIELD(copy_record, head.direction, COPY, copyKind)
SAME_FIELD(copy_record, correlation, COPY, correlationId)
SAME_START(copy_record, FILL)
SAME_FIELD(copy_record, correlation, FILL, correlationId)
SAME_START(copy_record, PEER_COPY)
SAME_FIELD(copy_record, peer_correlation, PEER_COPY, correlationId)

SAME_FIELD(api_call, site, CUpti_CallbackData, callbackSite)
SAME_FIELD(api_call, function, CUpti_CallbackData, functionName)
SAME_FIELD(api_call, parameters, CUpti_CallbackData, functionParams)
SAME_FIELD(api_call, symbol, CUpti_CallbackData, symbolName)
SAME_FIELD(api_call, context, CUpti_CallbackData, context)
SAME_FIELD(api_call, result, CUpti_CallbackData, functionReturnValue)
SAME_FIELD(api_call, correlation, CUpti_CallbackData, correlationId)

SAME_VALUE(ERROR_OTHER_SUBSCRIBER, CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED)
SAME_VALUE(DOMAIN_DRIVER, CUPTI_CB_DOMAIN_DRIVER_API)
SAME_VALUE(SITE_ENTER, CUPTI_API_ENTER)
SAME_VALUE(FLUSH_FORCED, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED)
SAME_VALUE(ACTIVITY_COPY, CUPTI_ACTIVITY_KIND_MEMCPY)
SAME_VALUE(ACTIVITY_FILL, CUPTI_ACTIVITY_KIND_MEMSET)
SAME_VALUE(ACTIVITY_KERNEL, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)
SAME_VALUE(ACTIVITY_PEER_COPY, CUPTI_ACTIVITY_KIND_MEMCPY2)
SAME_VALUE(HOST_TO_DEVICE, CUPTI_ACTIVITY_MEMCPY_KIND_HTOD)
SAME_VALUE(DEVICE_TO_HOST, CUPTI_ACTIVITY_MEMCPY_KIND_DTOH)
SAME_VALUE(HOST_TO_ARRAY, CUPTI_ACTIVITY_MEMCPY_KIND_HTOA)
SAME_VALUE(ARRAY_TO_HOST, CUPTI_ACTIVITY_MEMCPY_KIND_ATOH)
SAME_VALUE(HOST_TO_HOST, CUPTI_ACTIVITY_MEMCPY_KIND_HTOH)

_Static_assert(OLDEST_CUPTI <= CUPTI_API_VERSION && CUPTI_API_VERSION < FIRST_UNKNOWN_CUPTI, "a version that we accept");

#define IS_DECLARED(name, parameters) _Static_assert(sizeof &cupti##name, #name);
CUPTI_FUNCTIONS(IS_DECLARED)
