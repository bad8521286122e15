// What an edge on a real GPU could harm. The argument names the case, and the program prints one number.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <string>
#include <thread>

#include "hpcenergy.h"

using Clock = std::chrono::steady_clock;

__global__ void nothing() {}

__global__ void wait_for(volatile int *flag)
{
    while (!*flag) {
    }
}

static void spin(int microseconds)
{
    for (auto end = Clock::now() + std::chrono::microseconds(microseconds); Clock::now() < end;) {
    }
}

// The number of captures that broke, of 10,000 in a second thread.
static int captures()
{
    std::atomic<int> broken{0}, is_done{0};
    cudaStream_t busy, captured;
    cudaStreamCreateWithFlags(&busy, cudaStreamNonBlocking);
    cudaStreamCreateWithFlags(&captured, cudaStreamNonBlocking);
    std::thread other([&] {
        for (int i = 0; i < 10000; i++) {
            cudaGraph_t graph = nullptr;
            spin(i * 7919 % 300);
            cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal);
            nothing<<<1, 1, 0, captured>>>();
            spin(20);
            broken += cudaStreamEndCapture(captured, &graph) != cudaSuccess;
            cudaGraphDestroy(graph);
        }
        is_done = 1;
    });
    while (!is_done) {
        hpcenergy_push("step");
        nothing<<<1, 1, 0, busy>>>();
        spin(50);
        hpcenergy_pop();
    }
    other.join();
    return broken;
}

// The milliseconds of the longest of 100,000 regions, while a kernel waits for this thread. Another thread is
// meanwhile held in the driver, by the call that `how` names.
static int waiting_kernel(std::string how)
{
    int *flag, *memory, copy;
    cudaHostAlloc(&flag, sizeof *flag, cudaHostAllocMapped);
    cudaMalloc(&memory, sizeof *memory);
    *flag = 0;
    wait_for<<<1, 1>>>(flag);
    std::thread other([&] {
        if (how == "free")
            cudaFree(memory);
        else if (how == "copy")
            cudaMemcpy(&copy, memory, sizeof copy, cudaMemcpyDeviceToHost);
        else if (how == "synchronize")
            cudaDeviceSynchronize();
        for (int i = 0; how == "launch" && i < 5000; i++)
            nothing<<<1, 1>>>();
    });
    std::thread([flag] { std::this_thread::sleep_for(std::chrono::seconds(2)), *(volatile int *)flag = 1; }).detach();
    spin(100000);
    Clock::duration longest{};
    for (int i = 0; i < 100000; i++) {
        auto begin = Clock::now();
        hpcenergy_push("step");
        spin(3);
        hpcenergy_pop();
        longest = std::max(longest, Clock::now() - begin);
    }
    *(volatile int *)flag = 1;
    other.join();
    return longest / std::chrono::milliseconds(1);
}

static int resets()
{
    for (int i = 0; i < 3; i++) {
        hpcenergy_push("step");
        nothing<<<1, 1>>>();
        hpcenergy_pop();
        cudaDeviceReset();
    }
    return 0;
}

int main(int, char **arguments)
{
    std::string name = arguments[1];
    nothing<<<1, 1>>>();
    cudaDeviceSynchronize();
    printf("%d\n", name == "captures" ? captures() : name == "resets" ? resets() : waiting_kernel(name));
    return cudaDeviceSynchronize() != cudaSuccess || cudaGetLastError() != cudaSuccess;
}
