"""The GPU's kernels, and what its architecture allows. arithmetic.py explains the arithmetic."""

from __future__ import annotations

VECTOR_BYTES = 16
#: Vectors a thread, and threads a block.
SHAPES = [(1, 256), (2, 128), (2, 256), (2, 512), (4, 128), (4, 256)]

SOURCE = r"""
template <typename Real> struct alignas(16) Vector { Real at[16 / sizeof(Real)]; };

// A block takes one tile. All of a thread's loads are in flight before its first FMA.
template <typename Real, int vectors>
__device__ __forceinline__ void rotate(Vector<Real> *data, int rounds, Real shear) {
    const int lanes = 16 / sizeof(Real);
    Vector<Real> *mine = data + (unsigned long long)blockIdx.x * blockDim.x * vectors + threadIdx.x;
    Vector<Real> v[vectors];
    #pragma unroll
    for (int k = 0; k < vectors; k++) v[k] = mine[k * blockDim.x];
    #pragma unroll 16
    for (int i = 0; i < rounds; i++) {
        #pragma unroll
        for (int k = 0; k < vectors; k++) {
            #pragma unroll
            for (int x = 0; x < lanes; x += 2) {
                v[k].at[x] += shear * v[k].at[x + 1];
                v[k].at[x + 1] -= shear * v[k].at[x];
            }
        }
    }
    #pragma unroll
    for (int k = 0; k < vectors; k++) mine[k * blockDim.x] = v[k];
}

// Uniform within half of `range` from zero, by a hash of the index.
template <typename Real> __device__ __forceinline__ void fill(Real *data, Real range) {
    unsigned long long i = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x, bits = i + 1;
    for (int k = 0; k < 3; k++) {
        bits *= 0x9e3779b97f4a7c15ull;
        bits ^= bits >> 31;
    }
    data[i] = range == 0 ? 0 : range * (Real)(long long)bits * (Real)5.421010862427522e-20;
}

#define ROTATE(name, Real, vectors) \
    extern "C" __global__ void rotate_##name##_##vectors(Vector<Real> *data, int rounds, Real shear) { \
        rotate<Real, vectors>(data, rounds, shear); \
    }
#define KERNELS(name, Real) \
    ROTATE(name, Real, 1) ROTATE(name, Real, 2) ROTATE(name, Real, 4) \
    extern "C" __global__ void fill_##name(Real *data, Real range) { fill(data, range); }

KERNELS(fp64, double)
KERNELS(fp32, float)
"""

#: FP64 and FP32 FMAs a clock a multiprocessor, by compute capability: the table of instruction
#: throughput in NVIDIA's CUDA programming guide.
_LANES = {
    "60": (32, 64),
    "61": (4, 128),
    "70": (32, 64),
    "75": (2, 64),
    "80": (32, 64),
    "86": (2, 128),
    "89": (2, 128),
    "90": (64, 128),
    "100": (64, 128),
    "120": (2, 128),
}


def peaks(capability: str, multiprocessors: int, hertz: float) -> dict[str, float]:
    """Compute the peak flops per second without tensor cores, by precision.

    It is empty for an unknown GPU.
    """
    if capability not in _LANES or not hertz:
        return {}
    each = zip(("fp64", "fp32"), _LANES[capability], strict=True)
    return {precision: 2 * lanes * multiprocessors * hertz for precision, lanes in each}
