// Compiles only if what a replay declares agrees with NVIDIA's headers. That of the checkpoints is C++.
#include <cupti.h>
#include <cupti_checkpoint.h>

#include "../../launch/hook/replay/driver.h"

using NV::Cupti::Checkpoint::CUpti_Checkpoint;

#define SAME_FIELD(our_type, ours, their_type, theirs)                                                 \
    static_assert(offsetof(our_type, ours) == offsetof(their_type, theirs), #ours " is " #theirs);     \
    static_assert(sizeof(((our_type *)0)->ours) == sizeof(((their_type *)0)->theirs), #ours " is " #theirs);
#define SAME_SHAPE(our_type, shape, their_type)                                                        \
    SAME_FIELD(our_type, shape grid[0], their_type, gridDimX)                                          \
    SAME_FIELD(our_type, shape block[2], their_type, blockDimZ)                                        \
    SAME_FIELD(our_type, shape shared_bytes, their_type, sharedMemBytes)
#define SAME_PLAIN_LAUNCH(their_type)                                                                  \
    SAME_FIELD(plain_launch, function, their_type, f)                                                  \
    SAME_SHAPE(plain_launch, shape., their_type)                                                       \
    SAME_FIELD(plain_launch, stream, their_type, hStream)                                              \
    SAME_FIELD(plain_launch, arguments, their_type, kernelParams)

SAME_PLAIN_LAUNCH(cuLaunchKernel_params)
SAME_PLAIN_LAUNCH(cuLaunchKernel_ptsz_params)
SAME_PLAIN_LAUNCH(cuLaunchCooperativeKernel_params)
SAME_FIELD(plain_launch, extra, cuLaunchKernel_params, extra)

SAME_SHAPE(launch_shape, , CUlaunchConfig)
SAME_FIELD(configured_launch, configuration, cuLaunchKernelEx_params, config)
SAME_FIELD(configured_launch, function, cuLaunchKernelEx_params, f)
SAME_FIELD(configured_launch, arguments, cuLaunchKernelEx_params, kernelParams)
SAME_FIELD(configured_launch, extra, cuLaunchKernelEx_params, extra)

SAME_FIELD(fill_parameters, address, cuMemsetD8Async_params, dstDevice)
SAME_FIELD(fill_parameters, byte, cuMemsetD8Async_params, uc)
SAME_FIELD(fill_parameters, word, cuMemsetD32Async_params, ui)
SAME_FIELD(fill_parameters, count, cuMemsetD8Async_params, N)
SAME_FIELD(fill_parameters, stream, cuMemsetD32Async_params, hStream)
SAME_FIELD(registration, address, cuMemHostUnregister_params, p)
SAME_FIELD(registration, bytes, cuMemHostRegister_v2_params, bytesize)
SAME_FIELD(registration, flags, cuMemHostRegister_v2_params, Flags)

SAME_FIELD(checkpoint, size, CUpti_Checkpoint, structSize)
SAME_FIELD(checkpoint, context, CUpti_Checkpoint, ctx)
SAME_FIELD(checkpoint, private_data, CUpti_Checkpoint, pPriv)
static_assert(sizeof(checkpoint) == CUpti_Checkpoint_STRUCT_SIZE, "the size that it must be given");
static_assert(CHECKPOINT_OUT_OF_MEMORY == (int)CUPTI_ERROR_OUT_OF_MEMORY, "the error for too little memory");
