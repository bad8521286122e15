#ifndef HPCENERGY_SHIM_H
#define HPCENERGY_SHIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../common/rank_file.h"
#include "node_folder.h"

enum { MAX_WORDS = 64 };

struct words {
    int count;
    char *at[MAX_WORDS];
};

/* From the command line, as built by hpcenergy/wrapper/shim_command.py. */
struct settings {
    const char *run, *spool, *beside, *hook, *launcher, *name, *replay_end, *role, *step, *follower, *outputs;
    struct hook_options options;
    uint64_t replay_after_ms;
    bool preload, old_kokkos, search_first;
    bool replay, replay_exit, follow, whole_lines;
    struct words sampler, sampler_environment, search, interposers, replay_skips, facts;
    char **words, **program;
};

/* -1 where the launcher does not say. */
struct place {
    long rank, size, local_rank;
};

/* identity.c */
struct place find_place(const char *launcher);
uint64_t view_key(struct place place);
void describe_rank(char *facts, size_t room, const struct settings *settings, struct place place, uint64_t view);

/* settings.c */
void parse_settings(char **words, struct settings *settings);
/* Leave the settings that all ranks share in the node's folder, which must be locked. */
void share_settings(const struct settings *settings, int folder);

/* roles.c: a launcher that a rank has started, and the watcher of an allocation's node. */
bool has_role(const struct settings *settings, const char *role);
void describe_role(char *facts, size_t room, const struct settings *settings);
void become_follower(const struct settings *settings);
_Noreturn void watch_node(struct rank_file *file, const char *folder);

/* start_sampler.c. Start one with the folder locked. */
void clean_environment(const struct words *wanted);
void start_sampler_if_needed(const struct settings *settings, int folder, const char *path, uint64_t view);

/* environment.c */
void set_hook_variables(const struct settings *settings, const char *rank_file);

#endif
