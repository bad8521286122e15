/* Processes that are registered as ranks are, and are none.
 *
 * A launcher is one that a recorded script has started. Its life tells when that step ran, and it has a rank
 * file of its own so that the launchers that it starts in turn, for its daemons, are left alone.
 * A watcher only keeps a node's sampler going, for as long as its standard input is open.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/ask.h"
#include "../common/caller.h"
#include "../common/variables.h"
#include "shim.h"

/* Where the script stands among the sampler's words, which end in the import path and its own settings. */
enum { SCRIPT_FROM_END = 3, LAST_READING_MS = 2000 };

bool has_role(const struct settings *settings, const char *role) { return settings->role && strcmp(settings->role, role) == 0; }

static void add_fact(char *facts, size_t room, const char *name, const char *value)
{
    size_t used = strlen(facts);
    if (value && snprintf(facts + used, room - used, "%s%s\n", name, value) >= (int)(room - used))
        facts[used] = 0;
}

void describe_role(char *facts, size_t room, const struct settings *settings)
{
    add_fact(facts, room, "role=", settings->role);
    add_fact(facts, room, "step=", settings->step);
    /* Slurm's name for the node need not be its host name. */
    add_fact(facts, room, "SLURMD_NODENAME=", getenv("SLURMD_NODENAME"));
    if (has_role(settings, "launcher") && getenv(RANK_VARIABLE))
        add_fact(facts, room, "parent=", basename(getenv(RANK_VARIABLE)));
    for (int i = 0; i < settings->facts.count; i++)
        add_fact(facts, room, "", settings->facts.at[i]);
}

/* The "program" is the launcher's file, and then its words. */
void become_follower(const struct settings *settings)
{
    int python_words = settings->sampler.count - 1, own_words = 0;
    while (settings->words[own_words])
        own_words++;
    char **command = calloc((size_t)(settings->sampler.count + own_words + 1), sizeof *command);
    bool can_follow = command && settings->follower && access(settings->follower, R_OK) == 0 && settings->sampler.count > SCRIPT_FROM_END;
    char **given = environ;
    if (can_follow) {
        memcpy(mempcpy(command, settings->sampler.at, (size_t)python_words * sizeof *command), settings->words,
               (size_t)own_words * sizeof *command);
        command[settings->sampler.count - SCRIPT_FROM_END] = (char *)settings->follower;
        note_caller();
        clean_environment(&settings->sampler_environment);
        execv(command[0], command);
    }
    environ = given;
    unsetenv(RANK_VARIABLE);
    execv(settings->program[0], settings->program + 1);
    _exit(126);
}

void watch_node(struct rank_file *file, const char *folder)
{
    /* Slurm sends the signals that are meant for the job to all of its steps. */
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    write_without_signal(STDOUT_FILENO, "\n", 1);
    char byte;
    while (read(STDIN_FILENO, &byte, 1) > 0)
        continue;

    struct samplers samplers;
    samplers_open(&samplers, folder);
    file->end_ns = now_ns();
    samplers_ask(&samplers, LAST_READING_MS);
    _exit(0);
}
