/* Saving a GPU's memory, and putting it back. What does not fit on the GPU, the library keeps on the host.
 *
 * CUPTI's checkpoint also holds host memory that the program has registered. An MPI that knows of CUDA registers
 * its message queues, and putting those back would lose what other ranks have sent meanwhile. So such memory is
 * unregistered for the moment of saving.
 */
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "replay.h"

/* The first is also for renewal.c. */
#define SPARE_DEVICE_BYTES ((size_t)1 << 30)
#define SPARE_HOST_BYTES ((size_t)1 << 30)
/* To pin the host's memory took 0.5 s for each GiB. */
#define HOST_BYTES_PER_SECOND 2.1e9

static int (*save)(struct checkpoint *), (*restore)(struct checkpoint *), (*release)(struct checkpoint *);

/* NVIDIA does not say whether a checkpoint holds the first three, so each gets a trial. */
enum kind_of_memory { POOL, MAPPED, MANAGED, PINNED, REGISTERED, ORDINARY };
static const char *const tried_kinds[] = {"pool", "VMM", "managed"};
const char *unsaved_kind;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct allocation {
    struct registration parameters;
    enum kind_of_memory kind;
    bool is_hidden;
    struct allocation *next;
} *allocations;

bool load_checkpoint(void)
{
    char path[PATH_MAX];
    Dl_info place;
    const char *slash = dladdr(*(void **)&cupti.GetVersion, &place) ? strrchr(place.dli_fname, '/') : NULL;
    snprintf(path, sizeof path, "%.*slibcheckpoint.so", slash ? (int)(slash + 1 - place.dli_fname) : 0, slash ? place.dli_fname : "");
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (library) {
        *(void **)&save = dlsym(library, "cuptiCheckpointSave");
        *(void **)&restore = dlsym(library, "cuptiCheckpointRestore");
        *(void **)&release = dlsym(library, "cuptiCheckpointFree");
    }
    dlerror();
    return save && restore && release;
}

static enum kind_of_memory kind_made_by(const char *function)
{
    if (strncmp(function, "cuMemAlloc", 10) == 0 && strstr(function, "Async"))
        return POOL;
    return strcmp(function, "cuMemMap") == 0 ? MAPPED : strstr(function, "Managed") ? MANAGED
           : strstr(function, "HostAlloc") || strstr(function, "AllocHost") ? PINNED : strstr(function, "HostRegister") ? REGISTERED : ORDINARY;
}

void note_allocation(const struct api_call *api)
{
    enum kind_of_memory kind = kind_made_by(api->function);
    const struct registration *parameters = api->parameters;
    struct allocation *added = kind == ORDINARY ? NULL : malloc(sizeof *added);
    if (!added)
        return;
    /* The others are given a place for the address. */
    void *address = kind == MAPPED || kind == REGISTERED ? parameters->address : *(void **)parameters->address;
    pthread_mutex_lock(&lock);
    *added = (struct allocation){{address, parameters->bytes, kind == REGISTERED ? parameters->flags : 0}, kind, false, allocations};
    allocations = added;
    pthread_mutex_unlock(&lock);
}

void note_free(const struct api_call *api)
{
    const struct registration *parameters = api->parameters;
    pthread_mutex_lock(&lock);
    struct allocation **place = &allocations;
    while (*place && (*place)->parameters.address != parameters->address)
        place = &(*place)->next;
    struct allocation *old = *place;
    if (old)
        *place = old->next;
    pthread_mutex_unlock(&lock);
    free(old);
}

/* Managed memory may be on the host, or be counted already. */
static size_t bytes_beyond_gpu(bool with_managed)
{
    size_t free_bytes = 0, all_bytes = 0;
    driver.cuMemGetInfo_v2(&free_bytes, &all_bytes);
    size_t bytes = all_bytes - free_bytes + SPARE_DEVICE_BYTES;
    pthread_mutex_lock(&lock);
    for (struct allocation *one = allocations; one; one = one->next)
        bytes += one->kind == PINNED || (one->kind == MANAGED && with_managed) ? one->parameters.bytes : 0;
    pthread_mutex_unlock(&lock);
    return bytes > free_bytes ? bytes - free_bytes : 0;
}

int64_t time_to_save_ns(void) { return (int64_t)((double)bytes_beyond_gpu(false) / HOST_BYTES_PER_SECOND * SECOND); }

bool restore_memory(struct checkpoint *checkpoint) { return restore(checkpoint) == 0 && wait_for_context(); }
void free_checkpoint(struct checkpoint *checkpoint) { release(checkpoint); }

static bool copy_word(uint64_t to, uint64_t from) { return driver.cuMemcpy(to, from, sizeof(uint32_t)) == 0 && wait_for_context(); }

/* Change a word of each kind of memory that is new to us, and see whether it comes back. If not, we put it back. */
static enum replay_outcome try_kinds(struct checkpoint *checkpoint)
{
    static bool is_held[PINNED];
    uint64_t addresses[PINNED] = {0};
    uint32_t words[PINNED], word;
    bool has_changed = false;
    for (struct allocation *one = allocations; one; one = one->next) {
        uint64_t address = (uint64_t)one->parameters.address;
        if (one->kind >= PINNED || is_held[one->kind] || addresses[one->kind] || one->parameters.bytes < sizeof word ||
            place_of_address(address) != ON_THIS_GPU || !copy_word((uint64_t)&words[one->kind], address))
            continue;
        word = ~words[one->kind];
        if (copy_word(address, (uint64_t)&word))
            addresses[one->kind] = address, has_changed = true;
    }
    enum replay_outcome outcome = !has_changed || restore_memory(checkpoint) ? REPEATED : NOT_RESTORED;
    for (int kind = 0; kind < PINNED && outcome != NOT_RESTORED; kind++) {
        if (!addresses[kind] || (is_held[kind] = copy_word((uint64_t)&word, addresses[kind]) && word == words[kind]))
            continue;
        unsaved_kind = tried_kinds[kind];
        outcome = copy_word(addresses[kind], (uint64_t)&words[kind]) ? NOT_SAVED : NOT_RESTORED;
    }
    return outcome;
}

size_t host_bytes_needed(void)
{
    size_t bytes = bytes_beyond_gpu(true);
    return bytes ? bytes + bytes / 20 + SPARE_HOST_BYTES : 0;
}

enum replay_outcome save_memory(struct checkpoint *checkpoint, void *context)
{
    if (driver.cuMemGetInfo_v2(&(size_t){0}, &(size_t){0}) != 0)
        return NOT_SAVED;
    size_t needed = host_bytes_needed();
    double seconds = (double)time_to_save_ns() / SECOND;
    /* The library would get the job killed, or fall back on files. */
    if (needed && needed > free_host_bytes(""))
        return NO_MEMORY;
    if (seconds > 2)
        say("the GPU is over half full, so we save %.0f GiB of its memory on the host. That takes about %.0f s.",
            seconds * HOST_BYTES_PER_SECOND / (1 << 30), seconds);

    pthread_mutex_lock(&lock);
    for (struct allocation *one = allocations; one; one = one->next)
        one->is_hidden = one->kind == REGISTERED && driver.cuMemHostUnregister(one->parameters.address) == 0;
    *checkpoint = (struct checkpoint){.size = sizeof *checkpoint, .context = context, .spare_device_megabytes = SPARE_DEVICE_BYTES >> 20};
    int error = save(checkpoint);
    bool is_whole = true;
    for (struct allocation *one = allocations; one; one = one->next)
        is_whole &= !one->is_hidden || driver.cuMemHostRegister_v2(one->parameters.address, one->parameters.bytes, one->parameters.flags) == 0;
    enum replay_outcome outcome = !is_whole ? NOT_RESTORED : error == CHECKPOINT_OUT_OF_MEMORY ? NO_MEMORY : error ? NOT_SAVED : try_kinds(checkpoint);
    pthread_mutex_unlock(&lock);
    if (!error && outcome == NOT_SAVED)
        release(checkpoint);
    return outcome;
}
