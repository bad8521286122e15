#include "variables.h"

#include <stdlib.h>
#include <string.h>

const char *const device_variables[] = {
    "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ROCR_VISIBLE_DEVICES",     "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",   "ZE_AFFINITY_MASK",  "ZE_FLAT_DEVICE_HIERARCHY", NULL,
};

/* The list may name the hook too, as when a script adds its own tool to what it found there. */
static void chain(const char *variable, const char *next_variable, const char *hook)
{
    const char *value = getenv(variable), *earlier_hook = getenv(HOOK_VARIABLE);
    char *list = value ? strdup(value) : NULL, *others = list ? calloc(strlen(list) + 2, 1) : NULL, *rest;
    for (char *tool = others ? strtok_r(list, ";", &rest) : NULL; tool; tool = strtok_r(NULL, ";", &rest))
        if (strcmp(tool, hook) != 0 && !(earlier_hook && strcmp(tool, earlier_hook) == 0))
            strcat(strcat(others, ";"), tool);
    if (others && *others)
        setenv(next_variable, others + 1, 1);
    free(others);
    free(list);
}

void claim_kokkos_variables(const char *hook, bool old_kokkos)
{
    chain(OLD_KOKKOS_VARIABLE, NEXT_KOKKOS_VARIABLE, hook);
    chain(KOKKOS_VARIABLE, NEXT_KOKKOS_VARIABLE, hook);
    setenv(KOKKOS_VARIABLE, hook, 1);
    /* Kokkos 3.7 and later warn when the old variable is set, and abort if the two differ. */
    if (old_kokkos || getenv(OLD_KOKKOS_VARIABLE))
        setenv(OLD_KOKKOS_VARIABLE, hook, 1);
}

bool wants_cuda_variable(const char *program)
{
    static const char *const tools[] = {"ncu", "nv-nsight-cu-cli", "nsys", "nvprof", "compute-sanitizer", NULL};
    const char *slash = strrchr(program, '/');
    for (const char *const *tool = tools; *tool; tool++)
        if (strcmp(slash ? slash + 1 : program, *tool) == 0)
            return true;
    return false;
}

void claim_nvtx_variable(const char *hook)
{
    chain(NVTX_VARIABLE, NEXT_NVTX_VARIABLE, hook);
    setenv(NVTX_VARIABLE, hook, 1);
}
