/* The functions of the CUDA driver that the hook calls. devices.c finds them. */
#ifndef HPCENERGY_DRIVER_H
#define HPCENERGY_DRIVER_H

#include "../interpose/interpose.h"

#define CUDA_FUNCTIONS(X)                                                                              \
    X(cuCtxGetCurrent, (void **))                                                                      \
    X(cuCtxSetCurrent, (void *))                                                                       \
    X(cuCtxSynchronize, (void))                                                                        \
    X(cuDeviceGetUuid, (uint8_t *, int))                                                               \
    X(cuDevicePrimaryCtxGetState, (int, unsigned *, int *))                                            \
    X(cuDevicePrimaryCtxRetain, (void **, int))                                                        \
    X(cuDevicePrimaryCtxRelease_v2, (int))                                                             \
    X(cuStreamCreate, (void **, unsigned))                                                             \
    X(cuStreamDestroy_v2, (void *))                                                                    \
    X(cuStreamBeginCapture_v2, (void *, int))                                                          \
    X(cuStreamGetCaptureInfo, (void *, int *, uint64_t *))                                             \
    X(cuStreamEndCapture, (void *, void **))                                                           \
    X(cuGraphDestroy, (void *))

/* The first of these came with the driver for CUDA 12.5. */
#define EDGE_FUNCTIONS(X)                                                                              \
    X(cuCtxRecordEvent, (void *, void *))                                                              \
    X(cuCtxGetDevice, (int *))                                                                         \
    X(cuCtxGetId, (void *, uint64_t *))                                                                \
    X(cuEventCreate, (void **, unsigned))                                                              \
    X(cuEventElapsedTime, (float *, void *, void *))

#define DECLARE(name, parameters) int(*_Atomic name) parameters;
extern struct cuda {
    CUDA_FUNCTIONS(DECLARE)
    EDGE_FUNCTIONS(DECLARE)
} cuda;

#endif
