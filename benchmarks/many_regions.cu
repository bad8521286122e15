// A GPU program that opens a region around each launch. Arguments: their number, and a kernel's microseconds.
#include <chrono>
#include <cstdio>

#include "as_kokkos.cuh"

__global__ void spin(long long ticks)
{
    for (long long begin = clock64(); clock64() - begin < ticks;) {
    }
}

int main(int, char **arguments)
{
    Tool tool;
    int kilohertz, regions = atoi(arguments[1]);
    cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, 0);
    long long ticks = kilohertz * atoll(arguments[2]) / 1000;
    for (int i = 0; i < 5000; i++)
        spin<<<1, 32>>>(ticks);
    cudaDeviceSynchronize();

    const char *names[] = {"pack", "flux", "update", "unpack"};
    auto begin = std::chrono::steady_clock::now();
    for (int i = 0; i < regions; i++) {
        tool.push(names[i % 4]);
        spin<<<1, 32>>>(ticks);
        tool.pop();
    }
    if (cudaDeviceSynchronize() != cudaSuccess)
        return 1;
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - begin;
    printf("%.0f regions a second in %.5f s\n", regions / seconds.count(), seconds.count());
}
