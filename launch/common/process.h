/* Telling one process from another, although pids are reused and containers renumber them. */
#ifndef HPCENERGY_PROCESS_H
#define HPCENERGY_PROCESS_H

#include <stdbool.h>
#include <stdint.h>

/* The identity of this process's pid namespace, or 0 without /proc. */
uint64_t pid_namespace(void);

/* When the process started, in clock ticks plus one; 0 if it has ended. */
uint64_t process_start_ticks(int pid);

/* Under Yama, let the sampler that this link in a node's folder names read this process. It holds until a fork. */
#define TRACER_FILE "tracer"
bool allow_tracer(const char *node_folder);

/* The digits at the start of `text`. strtoul would need glibc 2.38 if built against it. */
uint64_t parse_digits(const char *text);

#endif
