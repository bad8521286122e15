// short_kernels MODE SECONDS [PERCENT]: four unlike kernels, with so much of the GPU's memory in use.
//   solo, mix, loop          each alone, in random order for 1 to 8 ms, or in a fixed cycle of 11 ms; fenced
//   brief-solo, brief-mix    alone or in random order for 0.05 to 0.7 ms, with no fence and no label
//   cycle-solo, cycle        alone or in a fixed cycle, for 0.1 to 0.5 ms each, likewise
//   fading, cached           one kernel: whose repeats make its data zero, or find it in the cache
//   cycle-graph, graph       that cycle, or one of 0.2 ms, as a CUDA graph
#include <chrono>
#include <cstdio>
#include <random>
#include <string>

#include "as_kokkos.cuh"

constexpr size_t SIDE = 8192, CELLS = SIDE * SIDE, THREADS = 256;

__device__ size_t first() { return blockIdx.x * THREADS + threadIdx.x; }
__device__ size_t stride() { return gridDim.x * THREADS; }

__global__ void fill(double *cells)
{
    for (size_t i = first(); i < CELLS; i += stride())
        cells[i] = 1 + 0.4 * __sinf(i % 7919);
}

__global__ void stencil(double *out, const double *in, long rows)
{
    for (size_t step = first(); step < rows * SIDE; step += stride()) {
        size_t i = step % CELLS;
        out[i] = 0.25 * (in[(i + 1) % CELLS] + in[(i - 1) % CELLS] + in[(i + SIDE) % CELLS] + in[(i - SIDE) % CELLS]);
    }
}

__global__ void waves(double *out, const double *in, long rounds)
{
    float x = in[first()], y = in[first() + 1];
    for (long round = 0; round < rounds; round++) {
        x = __sinf(3.1f * x + y);
        y = __cosf(2.7f * y - x);
    }
    out[first()] = x + y;
}

__global__ void histogram(double *out, const double *, long rounds)
{
    unsigned state = first();
    for (long round = 0; round < rounds; round++) {
        state = state * 747796405u + 2891336453u;
        atomicAdd(&out[state >> 12], 1.0);
    }
}

__global__ void recurrence(double *out, const double *in, long rounds)
{
    double x = in[first()] / 2;
    for (long round = 0; round < rounds; round++)
        x = 3.9 * x * (1 - x);
    out[first()] = x;
}

__global__ void scale(double *cells, size_t count, double factor)
{
    for (size_t i = first(); i < count; i += stride())
        cells[i] *= factor;
}

struct Kernel {
    const char *name;
    void (*function)(double *, const double *, long);
    int blocks;
    double loop_ms;
    double size_per_ms = 0;
};

static double now_ms()
{
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int main(int count, char **arguments)
{
    std::string mode = arguments[1];
    double duration_ms = 1000 * atof(arguments[2]), *in, *out;
    cudaMalloc(&in, CELLS * sizeof *in);
    cudaMalloc(&out, CELLS * sizeof *out);
    size_t free_bytes, all_bytes;
    void *ballast;
    cudaMemGetInfo(&free_bytes, &all_bytes);
    if (count > 3 && cudaMalloc(&ballast, all_bytes / 100 * atol(arguments[3]) - (all_bytes - free_bytes)) != cudaSuccess)
        return 1;
    fill<<<1024, THREADS>>>(in);
    fill<<<1024, THREADS>>>(out);

    // With more blocks the stencil meets the power limit when alone, and is then no reference for a mix.
    Kernel kernels[] = {{"stencil", stencil, 396, 4}, {"recurrence", recurrence, 64, 3},
                        {"waves", waves, 1024, 2}, {"histogram", histogram, 512, 2}};
    auto launch = [&](const Kernel &kernel, double size) {
        kernel.function<<<kernel.blocks, THREADS>>>(out, in, (long)size + 1);
        cudaDeviceSynchronize();
    };
    for (Kernel &kernel : kernels) {
        for (double size = 100, ms = 0; ms < 10; size *= 2) {
            launch(kernel, 1);
            double begin = now_ms();
            launch(kernel, size);
            kernel.size_per_ms = size / (ms = now_ms() - begin);
        }
    }

    Tool tool;
    auto run = [&](const Kernel &kernel, double ms) {
        uint64_t id = 0;
        tool.begin_kernel(kernel.name, Tool::cuda_device, &id);
        launch(kernel, ms * kernel.size_per_ms);
        tool.end_kernel(id);
    };
    auto phase = [&](std::string name, double ms, auto step) {
        tool.push(name.c_str());
        for (double end = now_ms() + ms; now_ms() < end;)
            step();
        tool.pop();
    };
    std::mt19937 random(1);
    std::uniform_real_distribution<> length(1, 8);
    for (Kernel &kernel : kernels) {
        if (mode != "solo")
            break;
        phase("warm-up", 500, [&] { run(kernel, 4.5); });
        phase(std::string("solo ") + kernel.name, duration_ms, [&] { run(kernel, 4.5); });
    }
    if (mode == "mix")
        phase(mode, duration_ms, [&] { run(kernels[random() % 4], length(random)); });
    if (mode == "loop")
        phase(mode, duration_ms, [&] {
            for (Kernel &kernel : kernels)
                run(kernel, kernel.loop_ms);
        });

    cudaStream_t stream;
    cudaStreamCreate(&stream);
    std::uniform_real_distribution<> brief(0.05, 0.7);
    auto enqueue = [&](const Kernel &kernel, double ms) {
        kernel.function<<<kernel.blocks, THREADS, 0, stream>>>(out, in, (long)(ms * kernel.size_per_ms) + 1);
    };
    for (Kernel &kernel : kernels) {
        if (mode != "brief-solo")
            break;
        phase("warm-up", 500, [&] { enqueue(kernel, brief(random)); });
        phase(std::string("solo ") + kernel.name, duration_ms, [&] { enqueue(kernel, brief(random)); });
    }
    if (mode == "brief-mix")
        phase(mode, duration_ms, [&] { enqueue(kernels[random() % 4], brief(random)); });
    auto in_cycle = [&](const Kernel &kernel) { enqueue(kernel, 0.16 * kernel.loop_ms - 0.17); };
    for (Kernel &kernel : kernels) {
        if (mode != "cycle-solo")
            break;
        phase("warm-up", 500, [&] { in_cycle(kernel); });
        phase(std::string("solo ") + kernel.name, duration_ms, [&] { in_cycle(kernel); });
    }
    if (mode == "cycle")
        phase(mode, duration_ms, [&] {
            for (Kernel &kernel : kernels)
                in_cycle(kernel);
        });
    if (mode == "fading")
        phase(mode, duration_ms, [&] {
            for (double factor : {0x1.3p-40, 1 / 0x1.3p-40})
                scale<<<2048, THREADS, 0, stream>>>(out, CELLS / 2, factor);
        });
    if (mode == "cached")
        phase(mode, duration_ms, [&] {
            for (size_t part = 0; part < 32; part++)
                scale<<<2048, THREADS, 0, stream>>>(out + part * (CELLS / 32), CELLS / 32, -1);
        });
    if (mode == "graph" || mode == "cycle-graph") {
        cudaGraph_t graph;
        cudaGraphExec_t executable;
        cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
        for (Kernel &kernel : kernels)
            mode == "graph" ? enqueue(kernel, kernel.loop_ms / 55) : in_cycle(kernel);
        if (cudaStreamEndCapture(stream, &graph) != cudaSuccess || cudaGraphInstantiate(&executable, graph, 0) != cudaSuccess)
            return 1;
        long replays = 0;
        phase(mode, duration_ms, [&] { cudaGraphLaunch(executable, stream), replays++; });
        printf("%ld replays\n", replays);
    }
    return cudaDeviceSynchronize() != cudaSuccess;
}
