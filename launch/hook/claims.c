/* Saying which process has each lane, so that a rank's workers can be told apart when the job is merged. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../common/variables.h"
#include "hook.h"

static void add_variable(char *text, size_t room, const char *name)
{
    size_t used = strlen(text);
    if (getenv(name) && snprintf(text + used, room - used, "%s=%s\n", name, getenv(name)) >= (int)(room - used))
        text[used] = 0;
}

/* The variables by which a framework gives each of its workers a number and a GPU. */
static uint32_t identity(struct lane *lane)
{
    char text[1024] = "";
    add_variable(text, sizeof text, "LOCAL_RANK");
    if (*text)
        add_variable(text, sizeof text, "RANK");
    for (const char *const *name = device_variables; *name; name++)
        add_variable(text, sizeof text, *name);
    return *text ? find_path(lane, 0, GPU_TEXT, text) : 0;
}

void note_claim(struct lane *lane, bool is_main)
{
    uint16_t path = (uint16_t)identity(lane);
    uint32_t number = rank->claims_made++;
    struct claim *claim = &rank->claims[number % MAX_CLAIMS];
    claim->time_ns = now_ns();
    claim->owner = RELAXED(lane->owner);
    claim->lane = (uint16_t)(lane - rank->lanes);
    claim->identity = path;
    claim->is_main = is_main;
    PUBLISH(claim->number, number + 1);
    PUBLISH(lane->last_owner, RELAXED(lane->owner));
}
