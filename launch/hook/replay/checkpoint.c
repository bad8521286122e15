/* Saving a GPU's memory, and putting it back.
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

#define SPARE_BYTES ((size_t)256 << 20)

static int (*save)(struct checkpoint *), (*restore)(struct checkpoint *), (*release)(struct checkpoint *);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct registered {
    struct registration parameters;
    bool is_hidden;
    struct registered *next;
} *registered;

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

void note_registration(const struct api_call *api)
{
    bool adds = strncmp(api->function, "cuMemHostRegister", strlen("cuMemHostRegister")) == 0;
    if (!adds && strcmp(api->function, "cuMemHostUnregister") != 0)
        return;
    const struct registration *parameters = api->parameters;
    pthread_mutex_lock(&lock);
    struct registered **place = &registered;
    while (*place && (*place)->parameters.address != parameters->address)
        place = &(*place)->next;
    struct registered *old = *place;
    if (old) {
        *place = old->next;
        free(old);
    }
    struct registered *added = adds ? malloc(sizeof *added) : NULL;
    if (added) {
        *added = (struct registered){*parameters, false, registered};
        registered = added;
    }
    pthread_mutex_unlock(&lock);
}

enum replay_outcome save_memory(struct checkpoint *checkpoint, void *context)
{
    int (*get_memory)(size_t *, size_t *) = cuda_function("cuMemGetInfo_v2");
    int (*hide)(void *) = cuda_function("cuMemHostUnregister");
    int (*show)(void *, size_t, unsigned) = cuda_function("cuMemHostRegister_v2");
    size_t free_bytes = 0, all_bytes = 0;
    if (!get_memory || !hide || !show || get_memory(&free_bytes, &all_bytes) != 0)
        return NOT_SAVED;
    /* The library would fall back on the host's memory and then on files, which takes far too long. */
    if (free_bytes < all_bytes - free_bytes + SPARE_BYTES)
        return NO_MEMORY;

    pthread_mutex_lock(&lock);
    for (struct registered *one = registered; one; one = one->next)
        one->is_hidden = hide(one->parameters.address) == 0;
    *checkpoint = (struct checkpoint){.size = sizeof *checkpoint, .context = context};
    int error = save(checkpoint);
    bool is_whole = true;
    for (struct registered *one = registered; one; one = one->next)
        is_whole &= !one->is_hidden || show(one->parameters.address, one->parameters.bytes, one->parameters.flags) == 0;
    pthread_mutex_unlock(&lock);
    return !is_whole ? NOT_RESTORED : error == CHECKPOINT_OUT_OF_MEMORY ? NO_MEMORY : error ? NOT_SAVED : REPEATED;
}

bool restore_memory(struct checkpoint *checkpoint)
{
    bool is_back = restore(checkpoint) == 0 && wait_for_context();
    release(checkpoint);
    return is_back;
}
