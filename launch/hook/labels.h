/* Labels that carry numbers. */
#ifndef HPCENERGY_LABELS_H
#define HPCENERGY_LABELS_H

#include <stdbool.h>

enum { LABEL_ROOM = 1024 };

/* The label without the counters that PyTorch or XLA put in it: either `label` itself, or `room`. */
const char *without_counters(const char *label, char room[LABEL_ROOM]);

/* Take note of a label. True if this process has had many that differ from it only in their numbers. */
bool joins_flood(const char *label);

#endif
