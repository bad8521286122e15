/* Finding libcupti, which the driver does not bring. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpu.h"

struct cupti cupti;
bool can_disable_kernels;
static void *_Atomic attached_library;

static const char *const names[] = {"libcupti.so.13", "libcupti.so.12", "libcupti.so.11.8", NULL};
static const char *const in_wheels[] = {"nvidia/cu13/lib", "nvidia/cuda_cupti/lib", NULL};
static const char *const in_toolkit[] = {"lib64", "extras/CUPTI/lib64", "lib", ".", NULL};
static const char *const near_runtime[] = {".", "../extras/CUPTI/lib64", "../../../extras/CUPTI/lib64", NULL};
static const char *const toolkit_variables[] = {"CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDATOOLKIT_HOME", "NVHPC_CUDA_HOME", "CONDA_PREFIX", NULL};

struct search {
    bool (*accept)(void);
    const char *failure;
    /* Of the last library that was tried. */
    uint32_t version;
    char path[PATH_MAX];
};

static bool try_file(struct search *search, const char *path)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        dlerror();
        return false;
    }
    bool whole = true;
#define LOOK_UP(name, parameters) whole &= (*(void **)&cupti.name = dlsym(library, "cupti" #name)) != NULL;
    CUPTI_FUNCTIONS(LOOK_UP)
    Dl_info place;
    bool is_placed = cupti.GetVersion && dladdr(*(void **)&cupti.GetVersion, &place);
    snprintf(search->path, sizeof search->path, "%s", is_placed ? place.dli_fname : path);
    if (!cupti.GetVersion || cupti.GetVersion(&search->version) != 0)
        search->version = 0;
    if (!whole || search->version < OLDEST_CUPTI || search->version >= FIRST_UNKNOWN_CUPTI) {
        dlerror();
        dlclose(library);
        search->failure = "version";
        return false;
    }
    can_disable_kernels = search->version != DEADLOCKING_CUPTI;
    /* One that is newer than the driver refuses. It stays loaded, as it may have started a thread. */
    search->failure = "refused";
    if (!search->accept())
        return false;
    attached_library = library;
    return true;
}

/* Once one copy of CUPTI has been attached, another cannot subscribe, even after the first has detached. Triton's
 * Proton brings a copy of its own, so it gets the functions of ours. A check of its installation is left alone. */
void *in_attached_cupti(const char *name, void *found)
{
    if (!found || !attached_library || strcmp(name, "cuptiGetVersion") == 0)
        return found;
    void *ours = dlsym(attached_library, name);
    if (!ours)
        dlerror();
    return ours ? ours : found;
}

static bool try_folders(struct search *search, const char *root, size_t length, const char *const *folders)
{
    char path[PATH_MAX];
    for (; root && length && *folders; folders++)
        for (const char *const *name = names; *name; name++)
            if (snprintf(path, sizeof path, "%.*s/%s/%s", (int)length, root, *folders, *name) < PATH_MAX &&
                access(path, R_OK) == 0 && try_file(search, path))
                return true;
    return false;
}

struct loaded {
    const char *part;
    int skip;
    char path[PATH_MAX];
};

static int match_loaded(struct dl_phdr_info *info, size_t size, void *data)
{
    (void)size;
    struct loaded *loaded = data;
    if (!strstr(info->dlpi_name, loaded->part) || loaded->skip-- > 0)
        return 0;
    snprintf(loaded->path, sizeof loaded->path, "%s", info->dlpi_name);
    return 1;
}

/* The path of the nth loaded library that has `part` in it. dlopen must wait until the walk is over. */
static bool find_loaded(struct loaded *loaded, const char *part, int nth)
{
    loaded->part = part;
    loaded->skip = nth;
    return dl_iterate_phdr(match_loaded, loaded);
}

/* Every Python whose extensions are loaded, which includes the one that holds this library. */
static bool try_wheels(struct search *search)
{
    static const char packages[] = "-packages/";
    struct loaded loaded;
    char tried[PATH_MAX] = "";
    for (int nth = 0; find_loaded(&loaded, packages, nth); nth++) {
        strstr(loaded.path, packages)[sizeof packages - 2] = '\0';
        if (strcmp(loaded.path, tried) != 0 && try_folders(search, loaded.path, strlen(loaded.path), in_wheels))
            return true;
        strcpy(tried, loaded.path);
    }
    return false;
}

static bool try_toolkits(struct search *search)
{
    for (const char *const *variable = toolkit_variables; *variable; variable++) {
        const char *root = getenv(*variable);
        if (root && try_folders(search, root, strlen(root), in_toolkit))
            return true;
    }
    /* The toolkit of an nvcc on PATH. */
    for (const char *folder = getenv("PATH"); folder && *folder; folder += strspn(folder, ":")) {
        int length = (int)strcspn(folder, ":");
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%.*s/nvcc", length, folder);
        if (folder[0] == '/' && access(path, X_OK) == 0) {
            snprintf(path, sizeof path, "%.*s/..", length, folder);
            if (try_folders(search, path, strlen(path), in_toolkit))
                return true;
        }
        folder += length;
    }
    return try_folders(search, "/usr/local/cuda", strlen("/usr/local/cuda"), in_toolkit);
}

static bool try_all(struct search *search)
{
    struct loaded loaded;
    /* Two copies in one process would fight over the driver. */
    if (find_loaded(&loaded, "/libcupti", 0))
        return try_file(search, loaded.path);
    if (find_loaded(&loaded, "/libcudart", 0) &&
        try_folders(search, loaded.path, (size_t)(strrchr(loaded.path, '/') - loaded.path), near_runtime))
        return true;
    if (try_wheels(search))
        return true;
    for (const char *const *name = names; *name; name++)
        if (try_file(search, *name))
            return true;
    return try_toolkits(search);
}

const char *find_cupti(const char *users_path, bool (*accept)(void))
{
    struct search search = {.accept = accept, .failure = "absent"};
    bool is_found = *users_path ? try_folders(&search, users_path, strlen(users_path), in_toolkit) || try_file(&search, users_path)
                                : try_all(&search);
    char version[16];
    snprintf(version, sizeof version, "%u", search.version);
    if (*search.path)
        hpcenergy_hook_note("cupti_path", search.path);
    if (search.version)
        hpcenergy_hook_note("cupti_version", version);
    return is_found ? NULL : search.failure;
}
