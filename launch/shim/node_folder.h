/* The private, node-local folder in which one run's ranks and samplers meet.
 *
 *   rank-PID-TIME   a rank file
 *   ask-*           a sampler's FIFO; the folder is in use while one of them has a reader
 *   view-KEY        which GPUs the ranks with this key can see
 *   settings        the shim's path and settings, for launches that start from a rank
 *   closing         the samplers saw the last rank end, and are leaving
 *
 * Whoever adds a rank, or decides that none is left, holds flock on the folder.
 */
#ifndef HPCENERGY_NODE_FOLDER_H
#define HPCENERGY_NODE_FOLDER_H

#include <stdbool.h>
#include <stdint.h>

enum { FOLDER_BYTES = 160 };

/* Find or make the folder for a run. Returns its locked descriptor, or -1. */
int folder_enter(const char *run, char path[FOLDER_BYTES]);
int folder_lock(const char *path, int timeout_ms);
void folder_unlock(int folder);
/* Remove a locked folder unless a sampler still listens in it. */
void folder_remove_if_unused(int folder, const char *path);

uint64_t hash_text(uint64_t hash, const char *text);

#endif
