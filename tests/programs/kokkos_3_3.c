/* Loads a tool as Kokkos did before 3.4, when a tool could not yet turn its fences off. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CALL(name, types, ...) ((void(*) types)dlsym(tool, "kokkosp_" #name))(__VA_ARGS__)

int main(void)
{
    const char *path = getenv("KOKKOS_PROFILE_LIBRARY");
    void *tool = path ? dlopen(path, RTLD_NOW | RTLD_GLOBAL) : NULL;
    if (path && !tool)
        fprintf(stderr, "Unable to load KokkosP library %s\n", path);
    if (tool) {
        CALL(init_library, (int, uint64_t, uint32_t, void *), 0, 20200625, 0, NULL);
        CALL(push_profile_region, (const char *), "solve");
        CALL(pop_profile_region, (void));
    }
    return 0;
}
