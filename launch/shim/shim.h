#ifndef HPCENERGY_SHIM_H
#define HPCENERGY_SHIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "node_folder.h"

enum { MAX_WORDS = 64 };

struct words {
    int count;
    char *at[MAX_WORDS];
};

/* From the command line, as built by hpcenergy/wrapper/shim_command.py. */
struct settings {
    const char *run, *spool, *hook, *launcher, *name, *cupti, *replay_end;
    uint32_t fence_mode;
    uint64_t event_budget, replay_after_ms;
    bool time_kernels, space_kernels, sync_devices, trace_gpus, all_kernels, preload, old_kokkos, search_first;
    bool replay, replay_exit;
    struct words sampler, sampler_environment, search, interposers, replay_skips;
    char **program;
};

/* -1 where the launcher does not say. */
struct place {
    long rank, size, local_rank;
};

/* identity.c */
struct place find_place(const char *launcher);
uint64_t view_key(struct place place);
void describe_rank(char *facts, size_t room, const struct settings *settings, struct place place, uint64_t view);

/* start_sampler.c: call with the folder locked. */
void start_sampler_if_needed(const struct settings *settings, int folder, const char *path, uint64_t view);

/* environment.c */
void set_hook_variables(const struct settings *settings, const char *rank_file);

#endif
