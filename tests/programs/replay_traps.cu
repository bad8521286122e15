// replay_traps MODE STEPS: loops that a replay could harm. Each prints what it counted, which must equal STEPS.
//   plain, managed, pinned, pool    a counter in that kind of memory
//   cooperative               the kernel waits for its whole grid
//   threads                   a second thread counts on a stream of its own, and allocates
//   mailbox                   a second thread counts in shared memory that is registered, as MPI's queues are
//   faults, hangs             the kernel does so when it runs twice in one step
//   full                      over half of the GPU's memory is in use
//   captured, nested, set, updated, allocating
//                             a graph of two kernels; the second faults unless the first has just run once
#include <atomic>
#include <cooperative_groups.h>
#include <cstdio>
#include <string>
#include <sys/mman.h>
#include <thread>

enum Trap { NONE, FAULT, HANG, GRID };

__device__ void spin(long cycles)
{
    for (long begin = clock64(); clock64() - begin < cycles;)
        continue;
}

__global__ void count(long *counter, long step, Trap trap)
{
    spin(400000);
    if (trap == GRID)
        cooperative_groups::this_grid().sync();
    if (blockIdx.x || threadIdx.x)
        return;
    if (*counter > step && trap == FAULT)
        counter[1l << 40] = 1;
    if (*counter == step + 1 && trap == HANG)
        spin(40000000000);
    ++*counter;
}

__global__ void lend(long *loan, long amount)
{
    spin(600000);
    if (!blockIdx.x && !threadIdx.x)
        *loan += amount;
}

__global__ void repay(long *counter, long *loan, long *seen)
{
    spin(400000);
    cooperative_groups::this_grid().sync();
    if (blockIdx.x || threadIdx.x)
        return;
    if (*loan != 1 && !(*loan == 0 && *seen))
        counter[1l << 40] = 1;
    *counter += *loan, *loan = 0, *seen = 1;
}

cudaGraph_t capture(cudaStream_t stream, long *counter, long *loan, long amount, bool allocates = false)
{
    cudaGraph_t graph;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    if (allocates && cudaMallocAsync(&loan, 24, stream) == cudaSuccess)
        cudaMemsetAsync(loan, 0, 24, stream);
    long *seen = loan + 1;
    void *parameters[] = {&counter, &loan, &seen};
    cudaMemcpyAsync(seen, loan + 2, 8, cudaMemcpyDefault, stream);
    lend<<<16, 32, 0, stream>>>(loan, amount);
    cudaLaunchCooperativeKernel((void *)repay, 32, 32, parameters, 0, stream);
    if (allocates)
        cudaFreeAsync(loan, stream);
    cudaStreamEndCapture(stream, &graph);
    return graph;
}

cudaGraphExec_t make_graph(const std::string &mode, cudaStream_t stream, long *counter)
{
    long *loan, one = 1;
    cudaMalloc(&loan, 24);
    cudaMemset(loan, 0, 24);
    cudaGraph_t graph = capture(stream, counter, loan, mode == "set" || mode == "updated" ? 5 : 1, mode == "allocating"), parent;
    cudaGraphNode_t nodes[3];
    if (mode == "nested") {
        cudaGraphCreate(&parent, 0);
        cudaGraphAddChildGraphNode(nodes, parent, nullptr, 0, graph);
        graph = parent;
    }
    cudaGraphExec_t executable;
    cudaGraphInstantiate(&executable, graph, 0);
    if (mode == "set") {
        size_t count = 3;
        void *parameters[] = {&loan, &one};
        cudaKernelNodeParams changed = {(void *)lend, 16, 32, 0, parameters};
        cudaGraphGetNodes(graph, nodes, &count);
        cudaGraphExecKernelNodeSetParams(executable, nodes[1], &changed);
    }
    cudaGraphExecUpdateResultInfo result;
    if (mode == "updated")
        cudaGraphExecUpdate(executable, capture(stream, counter, loan, 1), &result);
    cudaGraphDestroy(graph);
    return executable;
}

int main(int, char **arguments)
{
    std::string mode = arguments[1];
    long steps = atol(arguments[2]), *counter, *other, counted = 0, other_counted = steps;
    size_t free_bytes, all_bytes;
    cudaMemGetInfo(&free_bytes, &all_bytes);
    cudaMalloc(&other, mode == "full" ? all_bytes / 100 * 52 : 8);
    mode == "managed" ? cudaMallocManaged(&counter, 8) : mode == "pinned" ? cudaMallocHost(&counter, 8)
    : mode == "pool" ? cudaMallocAsync(&counter, 8, 0) : cudaMalloc(&counter, 8);
    cudaMemset(counter, 0, 8);
    cudaMemset(other, 0, 8);
    cudaDeviceSynchronize();

    std::atomic<bool> is_over{false};
    auto mailbox = (volatile long *)mmap(nullptr, 1 << 20, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (mode == "mailbox")
        cudaHostRegister((void *)mailbox, 1 << 20, cudaHostRegisterDefault);
    std::thread second([&] {
        for (long sent = 0; mode == "mailbox" && !is_over; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
            other_counted -= *mailbox != sent;
            *mailbox = ++sent;
        }
        if (mode != "threads")
            return;
        for (long step = 0; step < steps; step++) {
            void *scratch;
            count<<<2, 32, 0, cudaStreamPerThread>>>(other, step, NONE);
            cudaStreamSynchronize(cudaStreamPerThread);
            if (step % 100 == 0 && cudaMalloc(&scratch, 8 << 20) == cudaSuccess)
                cudaFree(scratch);
        }
        cudaMemcpy(&other_counted, other, 8, cudaMemcpyDefault);
    });

    cudaStream_t stream;
    cudaStreamCreate(&stream);
    Trap trap = mode == "faults" ? FAULT : mode == "hangs" ? HANG : mode == "cooperative" ? GRID : NONE;
    bool has_graph = mode == "captured" || mode == "nested" || mode == "set" || mode == "updated" || mode == "allocating";
    cudaGraphExec_t graph = has_graph ? make_graph(mode, stream, counter) : nullptr;
    for (long step = 0; step < steps; step++) {
        void *parameters[] = {&counter, &step, &trap};
        if (has_graph)
            cudaGraphLaunch(graph, stream);
        else if (trap == GRID)
            cudaLaunchCooperativeKernel((void *)count, 32, 32, parameters, 0, stream);
        else
            count<<<32, 32, 0, stream>>>(counter, step, trap);
    }
    cudaMemcpy(&counted, counter, 8, cudaMemcpyDefault);
    is_over = true;
    second.join();
    printf("%ld %ld\n", counted, other_counted);
    return cudaDeviceSynchronize() != cudaSuccess;
}
