// A solver's step that exchanges halos on the host while its kernel runs. Arguments: steps, and the milliseconds of each.
#include <chrono>
#include <cstdio>

#include "as_kokkos.cuh"

using Clock = std::chrono::steady_clock;

__device__ long long gpu_ns()
{
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__global__ void interior(long long length_ns)
{
    for (long long begin = gpu_ns(); gpu_ns() - begin < length_ns;) {
    }
}

int main(int, char **arguments)
{
    Tool tool;
    std::chrono::nanoseconds length = std::chrono::milliseconds(atoi(arguments[2]));
    interior<<<1, 32>>>(0);
    cudaDeviceSynchronize();

    auto begin = Clock::now();
    for (int step = atoi(arguments[1]); step--;) {
        tool.push("interior");
        interior<<<132, 128>>>(length.count());
        tool.pop();
        tool.push("halo");
        for (auto end = Clock::now() + length; Clock::now() < end;) {
        }
        tool.pop();
        if (cudaDeviceSynchronize() != cudaSuccess)
            return 1;
    }
    printf("%.5f s\n", std::chrono::duration<double>(Clock::now() - begin).count());
}
