/* What the parts share that time a region's edges on the GPU. */
#ifndef HPCENERGY_EDGES_H
#define HPCENERGY_EDGES_H

#include "../driver.h"

/* budget.c: take some time that an edge has cost out of a budget. */
enum budget { FOR_RUNS, FOR_RARE };
void charge(enum budget budget, int64_t cost_ns);

/* events.c: have the GPU time the edge that this lane makes now. False if that cannot be done at once.
 * A mere sample is dropped if making it has held up the host, as it then stands for no other call. */
bool make_edge(struct lane *lane, int64_t time_ns, enum budget budget, bool is_sample);
bool have_edges_failed(void);
void events_in_forked_child(void);

/* captures.c: keep edges out, as a capture does. */
void hold_off_edges(void);
void allow_edges(void);
void lose_sight_of_captures(void);
void captures_in_forked_child(void);

/* These stand in for the driver's `real` function. */
int begin_capture(void *real, const word *arguments);
int end_capture(void *real, const word *arguments);
int end_context(void *real, const word *arguments);
int count_launch(void *real, const word *arguments);

#endif
