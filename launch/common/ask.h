/* Asking a node's samplers for a reading, and waiting until it is in the spool.
 *
 * Each sampler listens on a FIFO named ask-* in the node's folder. It takes a byte out only
 * after it has written what the byte asked for, so an empty FIFO is the answer. A FIFO with no
 * reader means that the sampler has gone.
 */
#ifndef HPCENERGY_ASK_H
#define HPCENERGY_ASK_H

#include <stdbool.h>
#include <stddef.h>

#define ASK_PREFIX "ask-"
#define ASK_LEADER ASK_PREFIX "leader"

enum { MAX_SAMPLERS = 64 };

struct samplers {
    int count;
    int fifos[MAX_SAMPLERS];
};

/* Connect to the samplers that are alive. */
void samplers_open(struct samplers *samplers, const char *folder);
void samplers_ask(struct samplers *samplers, int timeout_ms);
void samplers_close(struct samplers *samplers);

/* A descriptor for writing to one FIFO, or -1 if nobody listens. */
int fifo_open(const char *folder, const char *name);
/* Write a byte, without blocking and without any risk of SIGPIPE. */
void fifo_poke(int fifo);
void write_without_signal(int fd, const char *bytes, size_t count);

#endif
