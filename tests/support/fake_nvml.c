/* A libnvidia-ml.so.1 of known power, for tests under the real pynvml.
 *
 * hardware.py writes its configuration beside it. Every value is a function of the wall clock, so
 * all processes agree without sharing anything. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { DRIVER_NOT_LOADED = 9 };
enum { HANG = -1, SEGFAULT = -2 };
enum { UNSIGNED_INT = 1 };
enum { HOPPER = 9, MODULE_SAMPLES = 7, MODULE_SCOPE = 1 };
enum { MAX_GPUS = 16, MAX_MIG = 7, MAX_FAULTS = 16, MAX_PIDS = 256, RING = 119, TEXT = 1024 };
#define SAMPLE_US 20000

typedef struct { char call[TEXT]; int code; double from_s, until_s; } Fault;
typedef struct Gpu Gpu;
typedef struct { Gpu *gpu; int mig; /* -1 for the whole GPU */ } Handle;
struct Gpu {
    int number; /* before confinement */
    char uuid[TEXT], name[TEXT], pids[TEXT], pid_file[TEXT], work_file[TEXT];
    double watts, low_watts, period_seconds, counter_watts, counter_step_seconds, limit_watts;
    double buffer, counter, instant, plain_power, ignores_last_seen, architecture;
    double utilization, clock_mhz, celsius, throttle_reasons, pcie_bytes_per_second, mig;
    double module_watts, module_buffer, ignores_scope, gpu_scope, near_cpu;
    Fault faults[MAX_FAULTS];
    int fault_count;
    Handle whole, children[MAX_MIG];
};

typedef union { unsigned ui; uint64_t ull; } Value;
typedef struct { uint64_t stamp_us; Value value; } Sample;
typedef struct { unsigned id, scope; int64_t stamp_us, latency_us; unsigned type, status; Value value; } Field;
typedef struct { unsigned pid; uint64_t memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;

static Gpu library; /* holds the faults of calls that take no GPU */
static Gpu gpus[MAX_GPUS], *visible[MAX_GPUS];
static unsigned gpu_count, visible_count;
static double origin_seconds, init_seconds;

/* A test that keeps its own time sets this, in seconds since the epoch. */
double fake_nvml_seconds;

static double now(void) {
    if (fake_nvml_seconds) return fake_nvml_seconds;
    struct timespec t;
    clock_gettime(CLOCK_REALTIME, &t);
    return (double)t.tv_sec + (double)t.tv_nsec / 1e9;
}

/* Configuration */

static void set(Gpu *gpu, const char *key, const char *value) {
#define NUMBER(field) if (!strcmp(key, #field)) gpu->field = atof(value)
#define STRING(field) if (!strcmp(key, #field)) snprintf(gpu->field, TEXT, "%s", value)
    STRING(uuid); STRING(name); STRING(pids); STRING(pid_file); STRING(work_file);
    NUMBER(watts); NUMBER(low_watts); NUMBER(period_seconds); NUMBER(limit_watts);
    NUMBER(counter_watts); NUMBER(counter_step_seconds);
    NUMBER(buffer); NUMBER(counter); NUMBER(instant); NUMBER(plain_power); NUMBER(ignores_last_seen);
    NUMBER(architecture); NUMBER(utilization); NUMBER(clock_mhz); NUMBER(celsius);
    NUMBER(throttle_reasons); NUMBER(pcie_bytes_per_second); NUMBER(mig);
    NUMBER(module_watts); NUMBER(module_buffer); NUMBER(ignores_scope); NUMBER(gpu_scope); NUMBER(near_cpu);
    if (!strcmp(key, "origin_seconds")) origin_seconds = atof(value);
    if (!strcmp(key, "fault") && gpu->fault_count < MAX_FAULTS) {
        Fault *fault = &gpu->faults[gpu->fault_count++];
        sscanf(value, "%1023s %d %lf %lf", fault->call, &fault->code, &fault->from_s, &fault->until_s);
    }
}

/* FakeNvml.uuid in hardware.py must give the same. */
static void default_uuid(Gpu *gpu) {
    struct utsname system;
    char seed[TEXT];
    uint32_t hash = 2166136261u;
    uname(&system);
    snprintf(seed, sizeof seed, "%d/%s", gpu->number, system.nodename);
    for (const char *c = seed; *c; c++) hash = (hash ^ (unsigned char)*c) * 16777619u;
    snprintf(gpu->uuid, TEXT, "GPU-%08x-0000-4000-8000-%012x", hash, (unsigned)gpu->number);
}

static Gpu *add_gpu(void) {
    Gpu *gpu = &gpus[gpu_count];
    gpu->number = (int)gpu_count++;
    gpu->counter_watts = gpu->pcie_bytes_per_second = gpu->utilization = gpu->near_cpu = -1;
    gpu->whole = (Handle){gpu, -1};
    for (int i = 0; i < MAX_MIG; i++) gpu->children[i] = (Handle){gpu, i};
    default_uuid(gpu);
    return gpu;
}

static void confine(void) {
    const char *list = getenv("FAKE_NVML_VISIBLE");
    char padded[TEXT], entry[16];
    snprintf(padded, sizeof padded, ",%s,", list ? list : "");
    for (unsigned i = 0; i < gpu_count; i++) {
        snprintf(entry, sizeof entry, ",%u,", i);
        if (!list || strstr(padded, entry)) visible[visible_count++] = &gpus[i];
    }
}

static int configure(void) {
    Dl_info self;
    char path[4096], line[TEXT];
    if (!dladdr(&library, &self)) return 0;
    snprintf(path, sizeof path, "%s.conf", self.dli_fname);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    for (Gpu *gpu = &library; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = 0;
        char *value = strchr(line, ' ');
        if (value) {
            *value = 0;
            set(gpu, line, value + 1);
        } else if (gpu_count < MAX_GPUS) {
            gpu = add_gpu();
        }
    }
    fclose(file);
    confine();
    return 1;
}

static int misbehave(const Gpu *gpu, const char *call) {
    double age = now() - init_seconds;
    for (int i = 0; i < gpu->fault_count; i++) {
        const Fault *fault = &gpu->faults[i];
        if (age < fault->from_s || age >= fault->until_s) continue;
        if (strcmp(fault->call, "*") && strncmp(call, fault->call, strlen(fault->call))) continue;
        while (fault->code == HANG) pause();
        if (fault->code == SEGFAULT) {
            setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
            *(volatile int *)NULL = 0;
        }
        return fault->code;
    }
    return OK;
}

#define ENTER(who) do { int code = misbehave(who, __func__); if (code) return code; } while (0)
#define GIVE(supported, out, value) \
    do { ENTER(h->gpu); if (!(supported)) return NOT_SUPPORTED; *(out) = (value); return OK; } while (0)

/* The load */

/* The wave is high in the first half of each period, counted from the epoch. */
static double high_seconds(const Gpu *gpu, double t) {
    double phase = fmod(t, gpu->period_seconds);
    return (t - phase) / 2 + fmin(phase, gpu->period_seconds / 2);
}

static double worked_seconds(const Gpu *gpu, double t) {
    struct { double begin, end, before; } row, last = {0, 0, 0};
    FILE *file = fopen(gpu->work_file, "rb");
    if (!file) return 0;
    fseek(file, 0, SEEK_END);
    for (long low = 0, high = ftell(file) / (long)sizeof row, middle; low < high;) {
        fseek(file, (middle = (low + high) / 2) * (long)sizeof row, SEEK_SET);
        if (fread(&row, sizeof row, 1, file) == 1 && row.begin <= t) last = row, low = middle + 1;
        else high = middle;
    }
    fclose(file);
    return last.before + fmin(t, last.end) - last.begin;
}

static double busy_part(const Gpu *gpu, double begin, double end) {
    return (worked_seconds(gpu, end) - worked_seconds(gpu, begin)) / fmax(end - begin, 1e-9);
}

static double mean_watts(const Gpu *gpu, double begin, double end) {
    if (*gpu->work_file) return gpu->low_watts + (gpu->watts - gpu->low_watts) * busy_part(gpu, begin, end);
    if (gpu->period_seconds <= 0 || end <= begin) return gpu->watts;
    double high = (high_seconds(gpu, end) - high_seconds(gpu, begin)) / (end - begin);
    return gpu->low_watts + (gpu->watts - gpu->low_watts) * high;
}

static unsigned milliwatts(const Gpu *gpu, double end, double window_seconds) {
    return (unsigned)lround(1000 * mean_watts(gpu, end - window_seconds, end));
}

/* What the module draws besides this GPU. */
static unsigned module_extra_milliwatts(const Gpu *gpu) {
    return gpu->module_watts > 0 ? (unsigned)lround(1000 * (gpu->module_watts - gpu->watts)) : 0;
}

static double latest_refresh(double step_seconds) {
    double t = now();
    return step_seconds > 0 ? t - fmod(t, step_seconds) : t;
}

static uint64_t millijoules(const Gpu *gpu) {
    double t = latest_refresh(gpu->counter_step_seconds);
    double watts = gpu->counter_watts >= 0 ? gpu->counter_watts : mean_watts(gpu, origin_seconds, t);
    if (gpu->counter_watts < 0 && gpu->architecture == HOPPER) watts += module_extra_milliwatts(gpu) / 1e3;
    return (uint64_t)llround(1000 * watts * (t - origin_seconds));
}

/* The library and its devices */

/* The names of one function are aliases, or wrap a static one, so that a test can hide each alone. */
static int nvmlInit(void) {
    if (init_seconds == 0) {
        if (!configure()) return DRIVER_NOT_LOADED;
        init_seconds = now();
    }
    ENTER(&library);
    return OK;
}

int nvmlInitWithFlags(unsigned flags) { (void)flags; return nvmlInit(); }
int nvmlInit_v2(void) { return nvmlInit(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { (void)code; return "Test Error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    ENTER(&library);
    snprintf(text, size, "580.0.test");
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(&library);
    *count = visible_count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle **handle) {
    if (index >= visible_count) return INVALID_ARGUMENT;
    ENTER(visible[index]);
    *handle = &visible[index]->whole;
    return OK;
}

int nvmlDeviceGetHandleByIndex(unsigned, Handle **) __attribute__((alias("nvmlDeviceGetHandleByIndex_v2")));

int nvmlDeviceGetUUID(Handle *h, char *text, unsigned size) {
    ENTER(h->gpu);
    if (h->mig < 0) snprintf(text, size, "%s", h->gpu->uuid);
    else snprintf(text, size, "MIG-%d%s", h->mig, h->gpu->uuid + strlen("GPU-0"));
    return OK;
}

int nvmlDeviceGetName(Handle *h, char *text, unsigned size) {
    ENTER(h->gpu);
    snprintf(text, size, "%s", h->gpu->name);
    return OK;
}

int nvmlDeviceGetPciInfo_v3(Handle *h, Pci *pci) {
    ENTER(h->gpu);
    *pci = (Pci){.bus = 0x10u + (unsigned)h->gpu->number};
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", pci->bus);
    return OK;
}

int nvmlDeviceGetArchitecture(Handle *h, unsigned *out) { GIVE(1, out, (unsigned)h->gpu->architecture); }
int nvmlDeviceGetMaxMigDeviceCount(Handle *h, unsigned *out) { GIVE(1, out, MAX_MIG); }

int nvmlDeviceGetCpuAffinity(Handle *h, unsigned words, uint64_t *mask) {
    int cpu = (int)h->gpu->near_cpu;
    memset(mask, 0, words * sizeof *mask);
    GIVE(cpu >= 0 && (unsigned)cpu / 64 < words, &mask[cpu / 64], UINT64_C(1) << cpu % 64);
}

int nvmlDeviceGetMigMode(Handle *h, unsigned *current, unsigned *pending) {
    GIVE(1, current, *pending = h->gpu->mig > 0);
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle *h, unsigned index, Handle **child) {
    if (index >= h->gpu->mig || index >= MAX_MIG) return NOT_FOUND;
    GIVE(1, child, &h->gpu->children[index]);
}

/* Power */

int nvmlDeviceGetEnforcedPowerLimit(Handle *h, unsigned *out) {
    GIVE(1, out, (unsigned)(h->gpu->limit_watts * 1000));
}

int nvmlDeviceGetPowerUsage(Handle *h, unsigned *out) {
    double window_seconds = h->gpu->architecture < 7 || strstr(h->gpu->name, "A100") ? 0.02 : 1;
    GIVE(h->gpu->plain_power, out, milliwatts(h->gpu, latest_refresh(0.1), window_seconds));
}

int nvmlDeviceGetTotalEnergyConsumption(Handle *h, uint64_t *out) {
    GIVE(h->gpu->counter, out, millijoules(h->gpu));
}

int nvmlDeviceGetSamples(Handle *h, unsigned kind, uint64_t last_seen_us, unsigned *type, unsigned *count,
                         Sample *samples) {
    ENTER(h->gpu);
    int module = kind == MODULE_SAMPLES && h->gpu->module_watts > 0 && h->gpu->module_buffer;
    if (!module && (kind != 0 || !h->gpu->buffer)) return NOT_SUPPORTED;
    unsigned extra = module ? module_extra_milliwatts(h->gpu) : 0;
    *type = UNSIGNED_INT;
    if (!samples) {
        *count = RING;
        return OK;
    }
    uint64_t newest_us = (uint64_t)(now() * 1e6) / SAMPLE_US * SAMPLE_US;
    unsigned filled = 0;
    for (uint64_t us = newest_us - (RING - 1) * SAMPLE_US; us <= newest_us && filled < *count; us += SAMPLE_US) {
        if (us <= last_seen_us && !h->gpu->ignores_last_seen) continue;
        /* The driver leaves the unused half of the union as it finds it. */
        samples[filled] = (Sample){us, {.ull = UINT64_MAX}};
        samples[filled++].value.ui = milliwatts(h->gpu, (double)us / 1e6, SAMPLE_US / 1e6) + extra;
    }
    *count = filled;
    return filled ? OK : NOT_FOUND;
}

int nvmlDeviceGetFieldValues(Handle *h, int count, Field *fields) {
    const Gpu *gpu = h->gpu;
    ENTER(gpu);
    double refreshed = latest_refresh(0.1);
    for (Field *f = fields; f < fields + count; f++) {
        f->stamp_us = (int64_t)(now() * 1e6);
        f->type = UNSIGNED_INT;
        f->status = OK;
        int module = f->scope == MODULE_SCOPE && gpu->module_watts > 0;
        int has_power = (f->id == 186 && gpu->instant) || (f->id == 185 && gpu->plain_power);
        if (has_power && ((f->scope == 0 && gpu->gpu_scope) || module || gpu->ignores_scope)) {
            f->value.ui = milliwatts(gpu, refreshed, f->id == 186 ? 0.02 : 1);
            if (module) f->value.ui += module_extra_milliwatts(gpu);
        } else if ((f->id == 197 || f->id == 198) && gpu->pcie_bytes_per_second >= 0) {
            f->value.ui = (uint32_t)(uint64_t)(gpu->pcie_bytes_per_second * (now() - origin_seconds));
        } else {
            f->status = NOT_SUPPORTED;
        }
    }
    return OK;
}

/* Telemetry */

int nvmlDeviceGetUtilizationRates(Handle *h, unsigned *rates) {
    double percent = *h->gpu->work_file ? 100 * busy_part(h->gpu, now() - 0.2, now()) : h->gpu->utilization;
    GIVE(percent >= 0 && !h->gpu->mig, rates, rates[1] = (unsigned)lround(percent));
}

int nvmlDeviceGetPcieThroughput(Handle *h, unsigned direction, unsigned *kilobytes) {
    GIVE(direction < 2 && h->gpu->pcie_bytes_per_second >= 0, kilobytes, (unsigned)(h->gpu->pcie_bytes_per_second / 1000));
}

int nvmlDeviceGetClockInfo(Handle *h, unsigned clock, unsigned *out) {
    GIVE(clock == 1, out, (unsigned)h->gpu->clock_mhz);
}

int nvmlDeviceGetTemperature(Handle *h, unsigned sensor, unsigned *out) {
    GIVE(sensor == 0, out, (unsigned)h->gpu->celsius);
}

int nvmlDeviceGetCurrentClocksEventReasons(Handle *h, uint64_t *out) {
    GIVE(1, out, (uint64_t)h->gpu->throttle_reasons);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Handle *h, uint64_t *out) {
    GIVE(1, out, (uint64_t)h->gpu->throttle_reasons);
}

static unsigned list_pids(const Gpu *gpu, unsigned *pids) {
    unsigned count = 0;
    int used;
    for (const char *p = gpu->pids; count < MAX_PIDS && sscanf(p, "%u%n", &pids[count], &used) == 1; p += used)
        count++;
    FILE *file = fopen(gpu->pid_file, "r");
    if (!file) return count;
    char folder[32];
    while (count < MAX_PIDS && fscanf(file, "%u", &pids[count]) == 1) {
        /* A process that has ended no longer holds the GPU. */
        snprintf(folder, sizeof folder, "/proc/%u", pids[count]);
        if (access(folder, F_OK) == 0) count++;
    }
    fclose(file);
    return count;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle *h, unsigned *count, Process *processes) {
    ENTER(h->gpu);
    if (!h->gpu->pids[0] && !h->gpu->pid_file[0]) return NOT_SUPPORTED;
    unsigned pids[MAX_PIDS], room = *count;
    *count = list_pids(h->gpu, pids);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) processes[i] = (Process){pids[i], 1u << 30, ~0u, ~0u};
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v2(Handle *, unsigned *, Process *)
    __attribute__((alias("nvmlDeviceGetComputeRunningProcesses_v3")));
