/* Environment variables that both the shim and the hook deal with. */
#ifndef HPCENERGY_VARIABLES_H
#define HPCENERGY_VARIABLES_H

#include <stdbool.h>

#define HOOK_VARIABLE "HPCENERGY_HOOK"
#define RANK_VARIABLE "HPCENERGY_RANK_FILE"
#define NEXT_KOKKOS_VARIABLE "HPCENERGY_NEXT_KOKKOS_TOOL"
#define NEXT_NVTX_VARIABLE "HPCENERGY_NEXT_NVTX_TOOL"
#define LINES_VARIABLE "HPCENERGY_WHOLE_LINES"
#define OUTPUTS_VARIABLE "HPCENERGY_OUTPUTS"
#define NVTX_VARIABLE "NVTX_INJECTION64_PATH"
#define CUDA_VARIABLE "CUDA_INJECTION64_PATH"
#define KOKKOS_VARIABLE "KOKKOS_TOOLS_LIBS"
#define OLD_KOKKOS_VARIABLE "KOKKOS_PROFILE_LIBRARY"

/* The variables that select GPUs, ended by NULL. */
extern const char *const device_variables[];

/* Name the hook as the Kokkos tool, and remember the user's own tool so that it is chained. */
void claim_kokkos_variables(const char *hook, bool old_kokkos);
/* The same for NVTX. */
void claim_nvtx_variable(const char *hook);
/* Whether a program is one of NVIDIA's tools. Nsight Compute refuses to start if CUDA's variable is set. */
bool wants_cuda_variable(const char *program);

#endif
