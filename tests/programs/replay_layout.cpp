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

#define SAME_SIZE(ours, theirs) static_assert(sizeof(ours) == sizeof(theirs), #ours " is " #theirs);
#define SAME(ours, theirs) static_assert((long)ours == (long)theirs, #ours " is " #theirs);

SAME_SHAPE(launch_configuration, shape., CUlaunchConfig)
SAME_FIELD(launch_configuration, stream, CUlaunchConfig, hStream)
SAME_FIELD(launch_configuration, attributes, CUlaunchConfig, attrs)
SAME_FIELD(launch_configuration, attribute_count, CUlaunchConfig, numAttrs)
SAME_FIELD(launch_attribute, value, CUlaunchAttribute, value)
SAME_SIZE(launch_attribute, CUlaunchAttribute)
SAME(ACCESS_WINDOW, CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW)
SAME(COOPERATIVE, CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
SAME(CLUSTER_SHAPE, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
SAME(CLUSTER_POLICY, CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE)
SAME(PROGRAMMATIC_EVENT, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT)
SAME(EXTRA_BUFFER, CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT)
SAME(EXTRA_SIZE, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT)
SAME_FIELD(configured_launch, configuration, cuLaunchKernelEx_params, config)
SAME_FIELD(configured_launch, function, cuLaunchKernelEx_params, f)
SAME_FIELD(configured_launch, arguments, cuLaunchKernelEx_params, kernelParams)
SAME_FIELD(configured_launch, extra, cuLaunchKernelEx_params, extra)

SAME_FIELD(plain_fill, address, cuMemsetD8Async_params, dstDevice)
SAME_FIELD(plain_fill, value, cuMemsetD32Async_params, ui)
SAME_FIELD(plain_fill, count, cuMemsetD8_v2_params, N)
SAME_FIELD(plain_copy, to, cuMemcpyDtoHAsync_v2_params, dstHost)
SAME_FIELD(plain_copy, from, cuMemcpyHtoD_v2_params, srcHost)
SAME_FIELD(plain_copy, bytes, cuMemcpy_params, ByteCount)
#define SAME_SIDE(our_type, side, their_type, prefix)                                                  \
    SAME_FIELD(our_type, side.x, their_type, prefix##XInBytes)                                         \
    SAME_FIELD(our_type, side.y, their_type, prefix##Y)                                                \
    SAME_FIELD(our_type, side.memory, their_type, prefix##MemoryType)                                  \
    SAME_FIELD(our_type, side.host, their_type, prefix##Host)                                          \
    SAME_FIELD(our_type, side.device, their_type, prefix##Device)                                      \
    SAME_FIELD(our_type, side.pitch, their_type, prefix##Pitch)
SAME_SIDE(copy_2d, from, CUDA_MEMCPY2D, src)
SAME_SIDE(copy_2d, to, CUDA_MEMCPY2D, dst)
SAME_FIELD(copy_2d, height, CUDA_MEMCPY2D, Height)
SAME_SIDE(copy_3d, from, CUDA_MEMCPY3D, src)
SAME_SIDE(copy_3d, to, CUDA_MEMCPY3D, dst)
SAME_FIELD(copy_3d, depth, CUDA_MEMCPY3D, Depth)
SAME(HOST_MEMORY, CU_MEMORYTYPE_HOST)
SAME(DEVICE_MEMORY, CU_MEMORYTYPE_DEVICE)
SAME(ARRAY_MEMORY, CU_MEMORYTYPE_ARRAY)
SAME(UNIFIED_MEMORY, CU_MEMORYTYPE_UNIFIED)
SAME(POINTER_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
SAME(CACHE_BYTES, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
SAME(POINTER_DEVICE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)

SAME_FIELD(registration, address, cuMemHostUnregister_params, p)
SAME_FIELD(registration, bytes, cuMemHostRegister_v2_params, bytesize)
SAME_FIELD(registration, flags, cuMemHostRegister_v2_params, Flags)
SAME_FIELD(registration, bytes, cuMemHostAlloc_params, bytesize)
SAME_FIELD(registration, bytes, cuMemAllocManaged_params, bytesize)
SAME_FIELD(registration, bytes, cuMemAllocFromPoolAsync_params, bytesize)
SAME_FIELD(registration, address, cuMemMap_params, ptr)

SAME(FILL_NODE, CU_GRAPH_NODE_TYPE_MEMSET)
SAME(CHILD_NODE, CU_GRAPH_NODE_TYPE_GRAPH)
SAME(RECORD_NODE, CU_GRAPH_NODE_TYPE_EVENT_RECORD)
SAME(ALLOCATION_NODE, CU_GRAPH_NODE_TYPE_MEM_ALLOC)
SAME(FREE_NODE, CU_GRAPH_NODE_TYPE_MEM_FREE)
SAME_FIELD(allocation_node, bytes, CUDA_MEM_ALLOC_NODE_PARAMS, bytesize)
SAME_SIZE(allocation_node, CUDA_MEM_ALLOC_NODE_PARAMS)
SAME_SHAPE(kernel_node, shape., CUDA_KERNEL_NODE_PARAMS)
SAME_FIELD(kernel_node, extra, CUDA_KERNEL_NODE_PARAMS, extra)
SAME_FIELD(fill_node, value_bytes, CUDA_MEMSET_NODE_PARAMS, elementSize)
SAME_SIZE(fill_node, CUDA_MEMSET_NODE_PARAMS)
SAME_FIELD(node_change, node, cuGraphExecMemcpyNodeSetParams_params, hNode)
SAME_FIELD(node_change, parameters, cuGraphExecMemsetNodeSetParams_params, memsetParams)
SAME_FIELD(node_change, child, cuGraphExecChildGraphNodeSetParams_params, childGraph)
SAME_FIELD(node_change, is_enabled, cuGraphNodeSetEnabled_params, isEnabled)
#if CUDA_VERSION >= 12080
SAME(PREFERRED_CLUSTER_SHAPE, CU_LAUNCH_ATTRIBUTE_PREFERRED_CLUSTER_DIMENSION)
SAME(COMPLETION_EVENT, CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT)
SAME(DEVICE_UPDATABLE, CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE)
SAME_FIELD(kernel_node, kernel, CUDA_KERNEL_NODE_PARAMS, kern)
SAME_SIZE(kernel_node, CUDA_KERNEL_NODE_PARAMS)
SAME_SIZE(uint64_t, CUgraphEdgeData)
SAME_FIELD(any_node, kernel, CUgraphNodeParams, kernel)
SAME_FIELD(any_node, copy.parameters, CUgraphNodeParams, memcpy.copyParams)
SAME_FIELD(any_node, fill.height, CUgraphNodeParams, memset.height)
SAME_FIELD(any_node, child, CUgraphNodeParams, graph.graph)
SAME_FIELD(graph_change, graph, cuGraphExecUpdate_v2_params, hGraph)
#endif

SAME_FIELD(checkpoint, size, CUpti_Checkpoint, structSize)
SAME_FIELD(checkpoint, context, CUpti_Checkpoint, ctx)
SAME_FIELD(checkpoint, private_data, CUpti_Checkpoint, pPriv)
static_assert(sizeof(checkpoint) == CUpti_Checkpoint_STRUCT_SIZE, "the size that it must be given");
static_assert(CHECKPOINT_OUT_OF_MEMORY == (int)CUPTI_ERROR_OUT_OF_MEMORY, "the error for too little memory");
