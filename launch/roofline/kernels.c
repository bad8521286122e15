/* The CPU kernels of hpcenergy roofline. Each call runs on one thread, over that thread's own memory.
 * hpcenergy/roofline/plan.py explains the arithmetic. */
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))

/* A whole number of every kernel's tiles. As in cpu.py, like the two enums. */
#define BLOCK_BYTES 57344
enum kernel { ROTATE_FP64, ROTATE_FP32, TRIAD };
enum instructions { BASELINE, AVX2, AVX512 };

/* A long chain of FMAs fills the processor's window, which then cannot reach the next loads. */
#define PREFETCH_BYTES 4096
#define SHORTEST_PAUSE_SECONDS 0.004

#define UNROLLED _Pragma("GCC unroll 16")
#define ADD(x, y, type) x += shear * y
#define SUBTRACT(x, y, type) x -= shear * y

#define ROTATE(name, attributes, real, type, width, pairs, add, subtract)              \
    attributes static void name(char *block, int rounds, double factor)                \
    {                                                                                  \
        typedef real vector __attribute__((vector_size(width)));                       \
        const vector shear = (vector){0} + (real)factor;                               \
        vector *end = (vector *)(block + BLOCK_BYTES);                                 \
        for (vector *tile = (vector *)block; tile < end; tile += 2 * pairs) {          \
            vector x[pairs], y[pairs];                                                 \
            UNROLLED for (int line = 0; line < 2 * pairs * width; line += 64)          \
                __builtin_prefetch((void *)((uintptr_t)tile + PREFETCH_BYTES + line)); \
            UNROLLED for (int k = 0; k < pairs; k++) {                                 \
                x[k] = tile[2 * k];                                                    \
                y[k] = tile[2 * k + 1];                                                \
            }                                                                          \
            for (int left = rounds; left > 0; left--) {                                \
                UNROLLED for (int k = 0; k < pairs; k++) add(x[k], y[k], type);        \
                UNROLLED for (int k = 0; k < pairs; k++) subtract(y[k], x[k], type);   \
            }                                                                          \
            UNROLLED for (int k = 0; k < pairs; k++) {                                 \
                tile[2 * k] = x[k];                                                    \
                tile[2 * k + 1] = y[k];                                                \
            }                                                                          \
        }                                                                              \
    }

#define KERNELS(name, attributes, width, pairs, add, subtract)                                       \
    ROTATE(name##_fp64, attributes, double, "pd", width, pairs, add, subtract)                       \
    ROTATE(name##_fp32, attributes, float, "ps", width, pairs, add, subtract)                        \
    attributes static void name##_triad(double *restrict a, const double *restrict b,                \
                                        const double *restrict c, double factor)                     \
    {                                                                                                \
        for (size_t i = 0; i < BLOCK_BYTES / sizeof *a; i++)                                         \
            a[i] = b[i] + factor * c[i];                                                             \
    }

/* A pair is one chain of dependent FMAs, so there are as many pairs as the registers hold. */
#ifdef __x86_64__
/* Eight chains take all 16 registers. A compiler would spill a chain sooner than the factor. */
#define ADD_AVX2(x, y, type) __asm__("vfmadd231" type " %2, %1, %0" : "+x"(x) : "x"(y), "m"(shear))
#define SUBTRACT_AVX2(x, y, type) __asm__("vfnmadd231" type " %2, %1, %0" : "+x"(x) : "x"(y), "m"(shear))
KERNELS(baseline, , 16, 7, ADD, SUBTRACT)
KERNELS(avx2, __attribute__((target("avx2,fma"))), 32, 8, ADD_AVX2, SUBTRACT_AVX2)
KERNELS(avx512, __attribute__((target("avx512f"))), 64, 14, ADD, SUBTRACT)
#else
/* NEON is part of every 64-bit Arm processor. */
KERNELS(baseline, , 16, 14, ADD, SUBTRACT)
#endif

static const struct {
    void (*rotate[2])(char *, int, double);
    void (*triad)(double *, const double *, const double *, double);
} kernels[] = {
    [BASELINE] = {{baseline_fp64, baseline_fp32}, baseline_triad},
#ifdef __x86_64__
    [AVX2] = {{avx2_fp64, avx2_fp32}, avx2_triad},
    [AVX512] = {{avx512_fp64, avx512_fp32}, avx512_triad},
#endif
};

EXPORT int roofline_best_instructions(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        return AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return AVX2;
#endif
    return BASELINE;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void sleep_until(double due)
{
    struct timespec time = {.tv_sec = (time_t)due};
    time.tv_nsec = (long)(1e9 * (due - (double)time.tv_sec));
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

/* Works from block `first` on, round and round, until the monotonic clock reads `end`, and starts a block
 * no more often than every `interval` seconds on average. Returns how many it did, which is at least one.
 * A triad takes its three arrays from the thirds of `data`. */
EXPORT int64_t roofline_run(int instructions, int kernel, char *data, int64_t blocks, int64_t first,
                            int rounds, double factor, double end, double interval)
{
    int64_t length = kernel == TRIAD ? blocks / 3 : blocks, done = 0;
    double begin = now();
    for (;;) {
        char *block = data + (first + done) % length * BLOCK_BYTES;
        if (kernel == TRIAD)
            kernels[instructions].triad((double *)block, (double *)(block + length * BLOCK_BYTES),
                                        (double *)(block + 2 * length * BLOCK_BYTES), factor);
        else
            kernels[instructions].rotate[kernel](block, rounds, factor);
        double due = begin + (double)++done * interval, time = now();
        if (due > time + SHORTEST_PAUSE_SECONDS) {
            sleep_until(due < end ? due : end);
            time = now();
        }
        if (time >= end)
            return done;
    }
}
